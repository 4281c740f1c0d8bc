"""`coopkit embed`: write the features of images to a NumPy file."""

import argparse
from typing import TYPE_CHECKING, Any

from coopkit.cli.importing import importing
from coopkit.cli.options import add_loading_options, add_overwrite_option, is_model, model_arguments
from coopkit.outputs import check_output
from coopkit.utils.errors import ConfigError, DataError
from coopkit.utils.files import atomic_write
from coopkit.utils.logs import log

if TYPE_CHECKING:
    from coopkit.classifier import Classifier


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="coopkit embed",
        usage="%(prog)s [MODEL] IMAGE_OR_FOLDER... -o FILE.npz [options]",
        description="Write the arrays `paths` and `features`. The exit status is 1 if any image cannot be read.",
    )
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="a model (omit it to use only a backbone), then the images")
    add("-o", "--output", required=True, metavar="FILE", help="the .npz file to write")
    add_overwrite_option(parser)
    add_loading_options(parser)
    args = parser.parse_intermixed_args(argv)
    check_output(args.output, args.overwrite, args.paths)

    with importing():
        import numpy as np

        from coopkit.classifier import load
        from coopkit.inputs import image_files

    source = args.paths[0] if is_model(args.paths[0], zero_shot_possible=True) else None
    if not (paths := image_files(args.paths[bool(source) :])):
        raise ConfigError(f"{source} is not an image or a folder of images, and no images follow it. Check the path.")
    model = load(source, **model_arguments(args)) if source else _backbone_alone(**model_arguments(args))
    features, read = model._embedded(paths, skip_unreadable=True)
    if not read:
        raise DataError("None of the images can be read. Check the paths.")
    with atomic_write(check_output(args.output, args.overwrite)) as file:
        np.savez(file, paths=np.array(read, dtype=str), features=features)
    log.info("Wrote %d features for each of %d image(s) to %s", features.shape[1], len(read), args.output)
    if len(read) < len(paths):
        log.warning("%d of %d images could not be read", len(paths) - len(read), len(paths))
    return int(len(read) < len(paths))


def _backbone_alone(settings: dict[str, Any], backbone: str | None = None) -> "Classifier":
    """Return an unfitted Ridge classifier, which gives the frozen features of any backbone, even an image-only one."""
    from coopkit.classifier import OWN_DATA, Classifier, OwnImages, named_settings
    from coopkit.engine import setup_cfg
    from coopkit.engine.runs.setup import model_for

    cfg = setup_cfg(OWN_DATA | named_settings(trainer="Ridge", backbone=backbone, seed=1) | settings)
    return Classifier(model_for(cfg, OwnImages(classnames=["first", "second"])))
