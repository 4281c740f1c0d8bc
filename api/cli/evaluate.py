"""`coopkit evaluate`: a model's accuracy on labelled images."""

import argparse
import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING

from coopkit.cli.data_options import DATA_HELP, add_data_options, data_arguments
from coopkit.cli.options import CLASSES_HELP, add_loading_options, classifier_of, model_arguments
from coopkit.cli.verifier import VERIFIER_KEYS, add_verifier_options, answers_file, take_verifier_keys, verified
from coopkit.utils.errors import ConfigError
from coopkit.utils.logs import log
from coopkit.utils.text import printable, show

if TYPE_CHECKING:
    from coopkit.predictions import Evaluation, VerifierCheck


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="coopkit evaluate", description="Measure a model on labelled images.")
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help="a model file or a run's folder; for zero-shot, give --classes")
    add("images", metavar="DATA", help=DATA_HELP)
    add("--report", metavar="FILE", help="write an HTML page with the confusions and the mistakes")
    add("--classes", metavar="NAMES", help=CLASSES_HELP)
    add("--split", choices=("all", "train", "val", "test"), default="all", help="the images to score (default: all)")
    add("--skip-unreadable", action="store_true", help="leave out damaged images, rather than stop")
    add_verifier_options(parser, "check whether this generative model helps, and find its threshold and weight")
    add_loading_options(parser)
    add_data_options(parser)
    args = parser.parse_intermixed_args(argv)
    if args.model is None and args.classes is None:
        parser.error("give a model and then the labelled images, or --classes a,b,c and the images")
    if args.verifier and args.report:
        raise ConfigError("The check of a verifier writes no report. Leave out --report or --verifier.")

    arguments = model_arguments(args)
    keys = take_verifier_keys(args, arguments["settings"])
    model = classifier_of(args.model, args.classes, arguments)
    options = {"split": args.split, "skip_unreadable": args.skip_unreadable, **data_arguments(args)}
    if args.verifier:
        answers = answers_file(args, None)
        check = verified(model, args.verifier, args.server, keys, answers).check_verifier(args.images, **options)
        show("\n".join(_verifier_lines(check, args, keys)))
        answers.unlink(missing_ok=True)
        return 0
    show("\n".join(_lines(model.evaluate(args.images, report=args.report, **options), model.classes)))
    if args.report:
        log.info("Wrote the report to %s", args.report)
    return 0


def _verifier_lines(check: "VerifierCheck", args: argparse.Namespace, keys: dict[str, str]) -> Iterator[str]:
    best = {f"{VERIFIER_KEYS}.{name.upper()}": str(value) for name, value in check.best_settings.items()}
    yield f"Accuracy without the verifier: {check.without}"
    yield f"With its present settings: {check.present}"
    if check.best_settings["theta_high"]:
        named = ", ".join(f"{name.upper()} {value}" for name, value in check.best_settings.items())
        yield f"With the settings that did best on these images ({named}): {check.best}"
        yield f"Expected on new images, by cross-validation of that choice: {check.expected}"
    if not check.helps:
        yield "These images do not show that the verifier helps. Predict without it."
        return
    words = ["--verifier", args.verifier, *(["--server", args.server] if args.server else [])]
    words += [word for key, value in (keys | best).items() for word in ("--set", key, value)]
    yield f"The verifier probably helps. To use it, add this to `coopkit predict`:\n  {shlex.join(words)}"


def _lines(result: "Evaluation", classes: list[str]) -> Iterator[str]:
    yield f"Accuracy: {result}"
    for name, part in result.splits.items():
        yield f"  {name} split: {part}"
    if result.trained_on is None:
        yield "The model does not record its training images, so some of these may be among them."
    else:
        inflates = ", which inflates the accuracy" if result.trained_on else ""
        yield f"{result.trained_on:,} of these {result.total:,} images trained the model{inflates}."
    if result.unseen:
        yield f"Accuracy on the others: {result.unseen}"
    yield f"Marked unknown: {result.unknown:,}. Their labels count like any other."
    yield f"Macro F1: {result.macro_f1:.1f}%\n\naccuracy  class"
    for name in classes:
        accuracy = f"{result.per_class[name]:.1f}%" if name in result.per_class else "no image"
        yield f"{accuracy:>8}  {printable(name)}"
