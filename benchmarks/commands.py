"""The time of fit, predict, evaluate, embed and audit on few and on many images, as a command and from Python.

    python benchmarks/commands.py FOLDER [--sizes 3x4 50x4] [--backbone NAME]

FOLDER has a subfolder for each class. A size is the number of classes times the images of each. Every job is a process
of its own with an empty feature cache, so loading counts. `fit` and `audit` use the preset fast. All jobs encode each
image once, so the ratio to `coopkit predict` shows what a job costs beyond that.
"""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

from predict import COMMAND, run
from tabulate import tabulate


def jobs(backbone: str | None) -> dict[str, tuple[str, str]]:
    """The command line and the Python call of each job."""
    flags, arguments = "--preset fast" + f" --backbone {backbone}" * bool(backbone), f"preset='fast', {backbone=}"
    return {
        "fit": (f"fit images -o model {flags}", f"fit('images', 'other.model', {arguments})"),
        "predict": ("predict model images -o labels.csv", "load('model').predict('images')"),
        "evaluate": ("evaluate model images", "load('model').evaluate('images')"),
        "embed": ("embed model images -o features.npz", "load('model').embed('images')"),
        "audit": (f"audit images -o suspects.csv {flags}", f"audit('images', {arguments})"),
    }


def measure(source: Path, size: str, backbone: str | None, folder: Path) -> list[list[object]]:
    classes, each = map(int, size.split("x"))
    for own in sorted(source.iterdir())[:classes]:
        (folder / "images" / own.name).mkdir(parents=True)
        for file in sorted(own.iterdir())[:each]:
            shutil.copy(file, folder / "images" / own.name)
    os.environ["COOPKIT_CACHE"] = str(folder / "cache")

    def timed(*command: str) -> float:
        (folder / "cache" / "features" / "features.sqlite").unlink(missing_ok=True)
        return run(*command, cwd=folder)[0]

    seconds = {
        name: (timed(*COMMAND, *line.split()), timed(sys.executable, "-c", f"import coopkit; coopkit.{call}"))
        for name, (line, call) in jobs(backbone).items()
    }
    count = len(list(folder.glob("images/*/*")))
    return [[count, name, *pair, *(took / seconds["predict"][0] for took in pair)] for name, pair in seconds.items()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sizes", nargs="+", default=["3x4", "50x4"])
    parser.add_argument("--backbone", help="a name, or an absolute path without spaces")
    options, rows = parser.parse_args(), []
    for wanted in options.sizes:
        with tempfile.TemporaryDirectory() as scratch:
            rows += measure(options.folder, wanted, options.backbone, Path(scratch))
    print(tabulate(rows, ["images", "job", "command s", "Python s", "ratio", "ratio"], "github", floatfmt=".1f"))
