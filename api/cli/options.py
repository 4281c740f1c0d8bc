"""Options shared by the commands that work on a user's own images."""

import argparse
import os
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from coopkit.cli.importing import importing
from coopkit.utils.errors import ConfigError, DataError
from coopkit.utils.registry import load_plugin
from coopkit.utils.run_files import IDENTITY

if TYPE_CHECKING:
    from coopkit.classifier import Classifier
    from coopkit.inputs import ClassNames

CLASSES_HELP = "comma-separated class names, or a file with one per line; they may differ from the trained classes"


def add_model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_overwrite_option(parser)
    add("--prompt", metavar="TEXT", help='a template for the class names (default: "a photo of a {}.")')
    add("--descriptions", metavar="JSON", help='a file of the form {"class name": ["description", ...]}')
    add_loading_options(parser)


def add_overwrite_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--overwrite", action="store_true", help="replace the output file, once the new one is complete"
    )


def add_backbone_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--backbone", metavar="NAME", help="pretrained weights: a name such as ViT-B/16, a path or a repository id")
    add("--set", nargs=2, action="append", default=[], metavar=("KEY", "VALUE"), help="set a config key; repeatable")


def add_loading_options(parser: argparse.ArgumentParser) -> None:
    add_backbone_options(parser)
    add = parser.add_argument
    add("--plugin", action="append", default=[], metavar="FILE", help="a Python file with your own trainers")


def model_arguments(args: argparse.Namespace) -> dict[str, Any]:
    """Load the plugins, and return the options that were given as the API's arguments."""
    if args.plugin:
        with importing():
            import_module("coopkit.engine")  # so that a plugin does not import torch outside this guard
    for plugin in args.plugin:
        load_plugin(plugin)
    named = {name: getattr(args, name, None) for name in ("trainer", "backbone", "prompt", "descriptions")}
    return {name: value for name, value in named.items() if value is not None} | {"settings": dict(args.set)}


def check_model_options(args: argparse.Namespace, source: str | None) -> None:
    if source is not None and (args.trainer or args.prompt):
        raise ConfigError("A model brings its own trainer and prompt. Leave out --trainer and --prompt.")


def classifier_of(source: str | None, classes: "ClassNames | None", arguments: dict[str, Any]) -> "Classifier":
    """Load a model and give it `classes`, or without a `source` make a zero-shot one, from `model_arguments`."""
    with importing():
        from coopkit.classifier import load, zero_shot

    if source is None:
        return zero_shot(() if classes is None else classes, **arguments)
    model = load(source, backbone=arguments.get("backbone"), settings=arguments["settings"])
    if classes is None and not arguments.get("descriptions"):
        return model
    return model.with_classes(model.classes if classes is None else classes, arguments.get("descriptions"))


def is_model(first: str, zero_shot_possible: bool) -> bool:
    """Return whether the first argument is a model rather than an image or a folder of images.

    A damaged or misspelt model also counts as a model, so that zero-shot CLIP never silently takes its place.
    """
    from coopkit.utils.images import IMAGE_SUFFIXES, OwnPath, open_image

    path = os.path.expanduser(first)  # noqa: PTH111
    if os.path.isdir(path):  # noqa: PTH112 (Path raises on a name that is too long)
        marks = (IDENTITY, "model*.pth.tar*", "*/checkpoint")
        return not zero_shot_possible or any(any(Path(path).glob(mark)) for mark in marks)
    if path.lower().endswith(IMAGE_SUFFIXES):
        return False
    try:
        open_image(OwnPath(path))
    except DataError:
        return True
    return False
