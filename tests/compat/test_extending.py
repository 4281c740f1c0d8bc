"""The example of docs/extending.md, taken from the page and run outside the checkout."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from PIL import Image

from support.runs import weights

PAGE = (Path(__file__).parents[2] / "docs" / "extending.md").read_text("utf-8")


def block(language):
    (text,) = re.findall(f"```{language}\n(.*?)```", PAGE, re.DOTALL)
    return text


def install(site):
    """What pip leaves of a package with the page's entry points."""
    record = site / "my_plugin-1.0.dist-info"
    record.mkdir(parents=True)
    (site / "my_plugin.py").write_text(block("python"))
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: my_plugin\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text(block("toml").replace("project.entry-points.", "").replace('"', ""))


def test_the_example_trains_as_a_plugin_file_and_evaluates_through_entry_points(tiny_backbone, tmp_path):
    for split in ("train", "test"):
        for label, name in enumerate(["oak", "maple", "birch", "willow"]):
            (tmp_path / "DATA" / split / name).mkdir(parents=True)
            for n in range(3):
                Image.new("RGB", (40, 40), (60 * label, 80 * n, 0)).save(tmp_path / "DATA" / split / name / f"{n}.png")
    (tmp_path / "my_plugin.py").write_text(block("python"))
    train, evaluate = block("bash").replace("\\\n", "").splitlines()

    def run(line, *more, **env):
        command = [sys.executable, "-m", "coopkit.cli", *shlex.split(line)[1:], *more]
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert " penalty " in run(train, "MODEL.BACKBONE.NAME", tiny_backbone, "OPTIM.MAX_EPOCH", "2")
    assert weights(tmp_path / "output" / "base")["adapter.weight"].any()

    (tmp_path / "my_plugin.py").unlink()
    install(tmp_path / "site")
    run(evaluate.replace("--plugin my_plugin.py", ""), PYTHONPATH=str(tmp_path / "site"))
    results = json.loads((tmp_path / "output" / "new" / "results.json").read_text())
    assert (results["trainer"], results["dataset"], results["total"]) == ("Adapted", "Leaves", 6)
