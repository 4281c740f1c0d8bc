"""`coopkit fit`: train a classifier on labelled images, and save it as a model file."""

import argparse

from coopkit.cli.brief import brief
from coopkit.cli.data_options import DATA_HELP, add_data_options, data_arguments
from coopkit.cli.importing import importing
from coopkit.cli.options import add_model_options, model_arguments
from coopkit.outputs import check_output
from coopkit.utils.logs import log
from coopkit.utils.text import printable

MOST_CLASSES_SHOWN = 30


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="coopkit fit",
        description="Train a classifier on labelled images. If it is interrupted, run the same command to resume.",
    )
    add = parser.add_argument
    add("images", metavar="DATA", help=DATA_HELP)
    add("-o", "--output", required=True, metavar="MODEL", help="the model file to write")
    add(
        "--preset",
        choices=("fast", "default", "best"),
        help="fast uses one backbone; default adds a second where it helps; best also fine-tunes",
    )
    add("--trainer", help="use another method, such as QuickTune or DZGCoOp")
    add("--shots", type=int, metavar="N", help="train on at most N images per class (default: all)")
    add("--epochs", type=int, metavar="N", help="the number of epochs; without --trainer, it selects --preset best")
    add("--seed", type=int, default=1, metavar="N", help="the random seed (default: %(default)s)")
    add("--no-hold-out", action="store_true", help="train on all images instead of holding out a fifth for testing")
    add("--skip-unreadable", action="store_true", help="skip damaged images instead of stopping")
    add("--report", metavar="HTML", help="write a report on accuracy, confusions and doubtful images")
    add("--run-dir", metavar="FOLDER", help="save logs and held-out predictions here, for `coopkit report`")
    add("--verbose", action="store_true", help="show the training log")
    add_model_options(parser)
    add_data_options(parser)
    args = parser.parse_args(argv)
    check_output(args.output, args.overwrite)  # fail early, since importing torch takes seconds

    with importing():
        from coopkit.fitting import fit

    with brief(not args.verbose):
        model = fit(
            args.images,
            args.output,
            preset=args.preset,
            shots=args.shots,
            epochs=args.epochs,
            seed=args.seed,
            hold_out=not args.no_hold_out,
            skip_unreadable=args.skip_unreadable,
            overwrite=args.overwrite,
            run_dir=args.run_dir,
            report=args.report,
            **model_arguments(args),
            **data_arguments(args),
        )
    log.info("Saved the model to %s", args.output)
    log.info("%s", model.held_out or "No accuracy was measured, as there are too few images to hold some out.")
    if held_out := model.held_out:
        weakest = sorted(held_out.trained.per_class.items(), key=lambda pair: pair[1])
        for name, accuracy in weakest[:MOST_CLASSES_SHOWN]:
            log.info("  %5.1f%%  %s", accuracy, printable(name))
        if len(weakest) > MOST_CLASSES_SHOWN:
            log.info("  The other %d classes did at least as well.", len(weakest) - MOST_CLASSES_SHOWN)
    if held_out and held_out.zero_shot and held_out.trained.correct < held_out.zero_shot.correct:
        log.warning("The class names alone did better. Check the labels, add images, or predict with --classes.")
    return 0
