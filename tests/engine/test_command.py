import json
import os
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest

from coopkit.cli import main
from support.layouts import make_dataset

TRAIN = Path(__file__).parents[2] / "train.py"


@pytest.fixture
def train(tiny_backbone, tmp_path):
    def run(*words):
        quick = ["DATASET.NUM_SHOTS", 1, "OPTIM.MAX_EPOCH", 1, "TEST.MAX_IMAGES", 4]
        return main(
            list(map(str, ["train", "--backbone", tiny_backbone, "--output-dir", tmp_path / "run", *quick, *words]))
        )

    return run


def test_train_py_runs_from_another_folder(tiny_backbone, tmp_path):
    words = [
        "--trainer",
        "GPE",
        "--backbone",
        tiny_backbone,
        "--seed",
        "0",
        "DATASET.NUM_SHOTS",
        "1",
        "OPTIM.MAX_EPOCH",
        "1",
    ]
    done = subprocess.run(
        [sys.executable, TRAIN, *words], cwd=tmp_path, env=os.environ, capture_output=True, text=True, check=True
    )
    results = json.loads((tmp_path / "output" / "results.json").read_text())
    assert (results["seed"], results["dataset"]) == (0, "Digits")
    assert f"* accuracy: {results['accuracy']:.1f}%" in done.stdout
    assert "scikit-learn's digits" in done.stdout


def test_no_train_builds_and_writes_nothing(train, tmp_path, capsys):
    assert (
        train(
            "--trainer", "GPE", "--no-train", "--head", "x", "--source-domains", "a", "b", "--transforms", "normalize"
        )
        == 0
    )
    assert f"GPE has {24 * (32 + 16)} parameters" in capsys.readouterr().out
    assert not (tmp_path / "run").exists()


def test_mistakes_end_with_a_short_message_and_harm_nothing(train, tmp_path, capsys, monkeypatch):
    def unreachable(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", unreachable)
    make_dataset(tmp_path / "long", "caltech101", classnames=["dog", "a " * 75 + "z"])
    make_dataset(tmp_path / "nosplit", "eurosat")
    (tmp_path / "nosplit" / "eurosat" / "split_zhou_EuroSAT.json").unlink()
    assert train("--trainer", "GPE") == 0
    before = {path: path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()}

    for words, message in [
        (["--trainer", "DZGCop"], "Did you mean 'DZGCoOp'?"),
        (["--dataset", "EuroSTA"], "Did you mean 'eurosat'?"),
        (["OPTIM.MAX_EPOCHS", 3], "Did you mean 'OPTIM.MAX_EPOCH'?"),
        (["--config-file", "a\x1b[2J.yaml"], "a\\x1b[2J.yaml"),
        (["OPTIM.LR"], "come in pairs"),
        (["--dataset", "EuroSAT", "--root", tmp_path / "nowhere"], "nowhere"),
        (["--dataset", "EuroSAT", "--root", tmp_path / "nosplit"], "split_zhou_EuroSAT.json"),
        (["--eval-only"], "--model-dir"),
        (["--eval-only", "--model-dir", tmp_path / "long"], "holds no checkpoint"),
        (["--eval-only", "--model-dir", tmp_path / "gone"], "does not exist"),
        (["--config-file", tmp_path / "gone.yaml"], "gone.yaml"),
        (["--plugin", tmp_path / "gone.py"], "gone.py"),
        (["--backbone", "ViT-B/61"], "Did you mean 'ViT-B/16'?"),
        (["--backbone", "nobody/nothing"], "nobody/nothing"),
        (["--dataset", "Caltech101", "--root", tmp_path / "long", "--output-dir", tmp_path / "new"], "at most 77"),
        (["--seed", 3], "SEED ("),
    ]:
        capsys.readouterr()
        assert train("--trainer", "GPE", *words) == 1, words
        error = capsys.readouterr().err.split("error: ")[1]
        assert message.lower() in error.lower() and len(error) < 1000 and "Traceback" not in error
    assert before == {path: path.read_bytes() for path in before}

    make_dataset(tmp_path / "short", "caltech101", classnames=["dog", "cat"])
    assert (
        train(
            "--trainer",
            "GPE",
            "--dataset",
            "Caltech101",
            "--root",
            tmp_path / "short",
            "--output-dir",
            tmp_path / "new",
        )
        == 0
    )
