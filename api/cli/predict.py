"""`coopkit predict`: classify images with a model, or zero-shot."""

import argparse
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from coopkit import outputs
from coopkit.cli.options import (
    CLASSES_HELP,
    add_model_options,
    check_model_options,
    classifier_of,
    is_model,
    model_arguments,
)
from coopkit.cli.verifier import add_verifier_options, answers_beside, answers_file, take_verifier_keys, verified
from coopkit.utils.errors import ConfigError, RunError
from coopkit.utils.logs import log

if TYPE_CHECKING:
    from coopkit.classifier import Classifier
    from coopkit.predictions import Prediction, Unreadable

FORMATS = {"table": ".txt", "csv": ".csv", "jsonl": ".jsonl"}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="coopkit predict",
        usage="%(prog)s [MODEL] IMAGE_OR_FOLDER... [--classes a,b,c] [options]",
        description="Classify images. One that cannot be read is recorded, and makes the exit status 1.",
    )
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="a model or run folder (none for zero-shot), and then the images")
    add("--classes", metavar="NAMES", help=CLASSES_HELP)
    add("-k", "--top-k", type=int, default=1, metavar="K", help="the number of classes to give for each image")
    add("-o", "--output", metavar="FILE", help="write a .csv or .jsonl file instead of printing a table")
    add("--format", choices=FORMATS, help="the output's format; by default, its suffix decides")
    add("--precision", type=float, metavar="P", help="keep only labels confident enough for this precision, e.g. 0.95")
    add("--sort-into", metavar="DIR", help="link or copy each image into its class's folder, _unsure or _unknown")
    add("--to-label", type=int, metavar="N", help="give only the N images that are most worth labelling")
    add("--adapt", action="store_true", help="let similar images inform each other's labels; for many images at once")
    add_verifier_options(parser, "a generative model that helps to decide the doubtful images (G2D)")
    add("--trainer", help="the zero-shot method, when no model is given (default: ZeroshotCLIP)")
    add("--int8", action="store_true", help="use 8-bit inference on a CPU; it is faster, but a few labels change")
    add_model_options(parser)
    args = parser.parse_intermixed_args(argv)
    stdout = sys.stdout
    with redirect_stdout(sys.stderr):  # the results alone go to standard output
        return _predict(args, stdout)


def _predict(args: argparse.Namespace, stdout: TextIO) -> int:
    from coopkit.inputs import class_names, image_files
    from coopkit.sorting import outside, sorting_into

    form, inputs = _format(args), (*args.paths, args.classes, args.descriptions)
    target = outputs.check_output(args.output, args.overwrite, inputs) if args.output else None
    source = args.paths[0] if is_model(args.paths[0], zero_shot_possible=args.classes is not None) else None
    given = args.paths[1:] if source else args.paths
    _check(args, source, given)
    classes = None if args.classes is None else class_names(args.classes)
    paths = image_files(given) if args.sort_into is None else outside(image_files(given), args.sort_into)
    answers = answers_file(args, target) if args.verifier else None
    model = _classifier(args, source, classes, answers)
    threshold = None if args.precision is None else _threshold(model, args.precision)
    names, counts = outputs.columns(min(args.top_k, len(model.classes)), bool(args.verifier)), Counter[str]()

    def rows(results: Iterable["Prediction | Unreadable"]) -> Iterator[outputs.Row]:
        for result in results:
            row = outputs.row_of(result, names, threshold)
            if row["error"]:
                log.warning("%s", row["error"])
            counts.update(rows=1, unreadable=int(bool(row["error"])), kept=int(row["prediction"] is not None))
            yield row

    with ExitStack() as stack:
        sorter = args.sort_into and stack.enter_context(sorting_into(args.sort_into, model.classes, threshold))
        results: Iterable[Prediction | Unreadable]
        if args.to_label:
            results, unreadable = model._to_label(paths, args.to_label, cache="TEST.CACHE_MB" not in dict(args.set))
            counts.update(unreadable=len(unreadable))
        else:
            results = model._resumed(paths, sorter) if sorter else model.stream(paths, progress=True)
        table = rows(sorter.placing(results) if sorter else results)
        lines = {
            "table": outputs.table_lines(table, names, paths, model.classes),
            "csv": outputs.csv_lines(table, names),
            "jsonl": outputs.jsonl_lines(table),
        }[form]
        if target:
            outputs.write_lines(target, lines, args.overwrite)
            log.info("Wrote %d row(s) to %s", counts["rows"], args.output)
        else:
            _print(lines, stdout)
    if leftover := answers or (target and answers_beside(target)):
        leftover.unlink(missing_ok=True)
    if threshold is not None:
        log.info("Kept the labels of %d of %d image(s)", counts["kept"], counts["rows"])
    if sorter:
        _summarise(sorter.counts, args.sort_into)
    if counts["unreadable"]:
        log.warning("%d of %d images could not be read", counts["unreadable"], len(paths))
    return int(counts["unreadable"] > 0)


def _threshold(model: "Classifier", precision: float) -> float:
    threshold, share = model.threshold(precision)
    aim = f"For a precision of {100 * precision:g}%, labels with a confidence below {threshold:.3f} are left out."
    if share is None:
        log.warning("%s No held-out images have tested that, so the share that will be kept is not known.", aim)
    elif share:
        log.info("%s Of images like the labelled ones, expect %.0f%% to be kept.", aim, 100 * share)
    else:
        log.warning("%s The held-out images never reached it, so expect about 0%% to be kept. Label more images.", aim)
    return threshold


def _summarise(counts: Counter[str], folder: str) -> None:
    from coopkit.sorting import UNKNOWN, UNSURE

    parts = (counts.total() - counts[UNSURE] - counts[UNKNOWN], counts[UNSURE], UNSURE, counts[UNKNOWN], UNKNOWN)
    log.info("Sorted into %s: %d image(s) under their class, %d in %s and %d in %s", folder, *parts)


def _format(args: argparse.Namespace) -> str:
    if args.format or not args.output:
        return args.format or "table"
    for form, suffix in FORMATS.items():
        if args.output.lower().endswith(suffix):
            return form
    raise ConfigError(f"The name {args.output} does not say what to write. End it in .csv or .jsonl, or pass --format.")


def _check(args: argparse.Namespace, source: str | None, images: list[str]) -> None:
    if args.classes is None and not (source and images):
        raise ConfigError("Give a model and then images, or --classes a,b,c and images.")
    if not images:
        raise ConfigError(f"{source} is not an image or a folder of them, and none follows it. Check the path.")
    check_model_options(args, source)
    if args.sort_into == "":
        raise ConfigError("--sort-into has an empty name. Give a folder.")
    if args.to_label is not None and args.to_label < 1:
        raise ConfigError(f"--to-label is {args.to_label}, but must be at least 1.")
    if args.top_k < 1:
        raise ConfigError(f"--top-k is {args.top_k}, but must be at least 1.")


def _classifier(
    args: argparse.Namespace, source: str | None, classes: list[str] | None, answers: Path | None
) -> "Classifier":
    arguments = model_arguments(args)
    if args.int8:
        arguments["settings"]["TEST.INT8"] = True
    verifier = take_verifier_keys(args, arguments["settings"])
    model = classifier_of(source, classes, arguments)
    model = model.with_adaptation() if args.adapt else model
    return verified(model, args.verifier, args.server, verifier, answers) if args.verifier else model


def _print(lines: Iterable[str], stdout: TextIO) -> None:
    from tqdm.auto import tqdm

    encoding = stdout.encoding or "utf-8"
    for line in lines:
        try:
            with tqdm.external_write_mode(sys.stderr, nolock=True):
                print(line.encode(encoding, "backslashreplace").decode(encoding), file=stdout, flush=True)
        except BrokenPipeError:
            raise
        except OSError as error:
            raise RunError(f"Cannot write the predictions: {error.strerror}. Free some space.") from error
