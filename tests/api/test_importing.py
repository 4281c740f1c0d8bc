"""Ctrl-C must wait while a command imports torch, whose import it can abort."""

import subprocess
import sys

import pytest

INTERRUPTED_IMPORT = """
import os, signal, sys
class Finder:
    def find_spec(self, name, *_):
        if name == "torch":
            signal.raise_signal(signal.SIGINT)
            os._exit(42)
sys.meta_path.insert(0, Finder())
from coopkit.cli import main
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.parametrize(
    "line",
    [
        "predict {photos} --classes cat,dog",
        "export --classes cat,dog -o model.onnx",
        "fit {photos} -o new.model",
        "evaluate {photos} --classes cat,dog",
        "embed {photos} -o features.npz",
        "audit {photos} -o suspects.csv",
        "train --trainer CoOp",
        "protocol base2new --trainer CoOp",
    ],
)
def test_an_interruption_waits_for_the_import(line, photos, tmp_path):
    arguments = [word.format(photos=photos) for word in line.split()]
    assert subprocess.run([sys.executable, "-c", INTERRUPTED_IMPORT, *arguments], cwd=tmp_path).returncode == 42
