"""`coopkit export`: write a model as one ONNX file."""

import argparse

from coopkit.cli.importing import importing
from coopkit.cli.options import CLASSES_HELP, add_model_options, check_model_options, classifier_of, model_arguments
from coopkit.outputs import check_output
from coopkit.utils.errors import ConfigError
from coopkit.utils.logs import log


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="coopkit export",
        description="Write a model as one ONNX file, which takes pictures of any size and runs without PyTorch.",
    )
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help="a model or run folder (none for zero-shot)")
    add("-o", "--output", required=True, metavar="FILE", help="the .onnx file to write")
    add("--int8", action="store_true", help="store the weights in 8 bits, for a file less than a third of the size")
    add("--classes", metavar="NAMES", help=CLASSES_HELP)
    add("--trainer", help="zero-shot only: a method that learns nothing (default: ZeroshotCLIP)")
    add_model_options(parser)
    args = parser.parse_args(argv)
    if args.model is None and args.classes is None:
        raise ConfigError("Give a model, or --classes a,b,c for a zero-shot one.")
    check_model_options(args, args.model)
    target = check_output(args.output, args.overwrite, (args.model, args.classes, args.descriptions))

    with importing():
        from coopkit.export import EXACT, check_libraries

    check_libraries()
    arguments = model_arguments(args)
    arguments["settings"] |= EXACT
    model = classifier_of(args.model, args.classes, arguments)
    log.info("Exporting %s on %s, with %d classes", model.trainer, model.backbone, len(model.classes))
    model.export(target, args.overwrite, int8=args.int8)
    log.info(
        "Wrote %s (%.1f MB), which answers like the model on test pictures", args.output, target.stat().st_size / 1e6
    )
    return 0
