"""Several trainers in one command, and sweeps."""

import csv
import json
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F

from coopkit.cli import main
from coopkit.engine import TRAINER_REGISTRY, Method
from coopkit.utils.errors import RunError
from support.layouts import make_dataset

FITS = []


class Guess(Method):
    """It always answers one class, so each setting's accuracy is that class's share of the images."""

    @dataclass(frozen=True)
    class Config:
        answer: int = 0

    has_epochs = False

    def build_model(self):
        self.unused = torch.nn.Parameter(torch.zeros(3))

    def class_features(self):
        return F.one_hot(torch.tensor(self.options.answer), len(self.classes)).float()

    def model_inference(self, images, class_features):
        return class_features.expand(len(images.features), -1)

    def fit(self, train, val):
        if self.options.answer >= len(self.classes):
            raise RunError("The loss is not finite.")
        FITS.append((type(self).__name__, self.options.answer))


class Other(Guess):
    pass


class Fixed(Guess):
    trainable = False


@pytest.fixture(autouse=True)
def _trainers(monkeypatch):
    TRAINER_REGISTRY.names()
    for trainer in (Guess, Other, Fixed):
        monkeypatch.setitem(TRAINER_REGISTRY._classes, trainer.__name__, trainer)
    FITS.clear()


@pytest.fixture
def skewed(tmp_path, monkeypatch):
    """In each half of its classes, validation and test images favour different classes."""
    make_dataset(tmp_path, "dtd", ("striped", "dotted", "woven", "cracked"), val=5)
    (file,) = tmp_path.glob("dtd/*.json")
    splits = json.loads(file.read_text())
    for split, counts in {"val": (1, 3, 3, 1), "test": (2, 1, 1, 2)}.items():
        splits[split] = [row for n in range(4) for row in [r for r in splits[split] if r[1] == n][: counts[n]]]
    file.write_text(json.dumps(splits))
    monkeypatch.setenv("DATA", str(tmp_path))


def means(cells, method):
    return {
        column: cell["mean"] and round(float(cell["mean"]), 1) for (_, m, column), cell in cells.items() if m == method
    }


def results_on(output, split):
    found = {file.parent: json.loads(file.read_text()) for file in output.rglob("results.json")}
    return [(run["trainer"], run["classes"]) for run in found.values() if run["split"] == split]


def test_only_the_winner_on_the_base_classes_is_tested(protocol, skewed, output, saved_table, capsys):
    more = ["--sweep", "TRAINER.GUESS.ANSWER=0,1", "--seeds", "1,2", "--show", "joint,time", "TRAINER.OTHER.ANSWER", 0]
    assert protocol("base2new", "Other,Guess", "dtd", more=more) == 0
    assert sorted(FITS) == [*[("Guess", 0)] * 2, *[("Guess", 1)] * 2, *[("Other", 0)] * 2]
    assert sorted(c for trainer, c in results_on(output, "test") if trainer == "Guess") == sorted(
        ["base", "new", "all"] * 2
    )
    assert set(results_on(output, "val")) == {("Guess", "base")}
    cells = saved_table("base2new")
    assert list(dict.fromkeys(method for _, method, _ in cells)) == ["ZeroshotCLIP", "Other", "Guess"]
    assert means(cells, "Guess").items() >= {"base": 33.3, "new": 66.7, "HM": 44.4, "base+new": 16.7}.items()
    assert (cells["dtd", "Guess", "base"]["against"], cells["dtd", "Guess", "base"]["diff"]) == ("Other", "-33.3333")
    text = capsys.readouterr().out
    assert "dtd, 1-shot: Guess (ANSWER=1) was best on validation images" in text and "75.00" in text

    assert main(["results", str(output), "--format", "csv", "--show", "time"]) == 0
    again = {tuple(line.values())[:3]: line for line in csv.DictReader(capsys.readouterr().out.splitlines())}
    assert [means(again, method) for method in ("ZeroshotCLIP", "Guess")] == [
        means(cells, method) for method in ("ZeroshotCLIP", "Guess")
    ]
    assert len(again) == len(cells)

    FITS.clear()
    assert protocol("base2new", "Guess", "dtd", more=[*more[:4], "--choose-on", "new"]) == 0
    assert "Guess (ANSWER=0) was best" in capsys.readouterr().out and not FITS


def test_a_failed_setting_cannot_win_and_an_untrained_method_is_swept(protocol, skewed, saved_table, capsys):
    more = ["--sweep", "TRAINER.GUESS.ANSWER=9,0,2,1", "--sweep", "TRAINER.FIXED.ANSWER=3,1", "--shots", "1,2"]
    assert protocol("fewshot", "Guess,Fixed", "dtd", more=more) == 1
    text = capsys.readouterr().out
    assert "dtd, 2-shot: Guess (ANSWER=2) was best" in text and "dtd: Fixed (ANSWER=1) was best" in text
    cells = saved_table("fewshot")
    assert (means(cells, "Guess"), means(cells, "Fixed")) == ({"1-shot": 16.7, "2-shot": 16.7}, {"0-shot": 16.7})


def test_a_transfer_chooses_on_its_source(protocol, data, output, saved_table):
    assert protocol("transfer", "Guess", "dtd", "imagenetv2", more=["--sweep", "TRAINER.GUESS.ANSWER=0,1"]) == 0
    assert set(means(saved_table("transfer"), "Guess")) == {"on source", "imagenetv2"}
    assert len(FITS) == 2 and results_on(output, "test").count(("Guess", "all")) == 2


def test_imagenet_takes_the_choice_of_the_other_datasets(protocol, skewed, tmp_path, capsys):
    make_dataset(tmp_path, "imagenet")
    more = ["--sweep", "TRAINER.GUESS.ANSWER=0,1"]
    assert protocol("fewshot", "Guess", "imagenet", more=more) == 1
    assert "the training dataset has none" in capsys.readouterr().err
    assert protocol("fewshot", "Guess", "imagenet", "dtd", more=more) == 0
    assert "imagenet, 1-shot: Guess (ANSWER=1) was best on the other datasets'" in capsys.readouterr().out
    assert [answer for _, answer in FITS] == [0, 1, 1]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--sweep", "TRAINER.GUESS.ANSWER"], "takes a config key and its values"),
        (["--sweep", "TRAINER.GUESS.ANSWR=1,2"], "Did you mean 'TRAINER.GUESS.ANSWER'"),
        (["--sweep", "TRAINER.GUESS.ANSWER=1,x"], "takes a whole number"),
        (["--sweep", "OPTIM.LR=1,2"], "no effect on Guess or Other"),
        (["--sweep", "SEED=1,2"], "The protocol sets SEED"),
        (["--sweep", "TEST.SPLIT=val,test"], "cannot be swept"),
        (["--sweep", "PRECISION=fp32,bf16"], "both set and swept"),
        (["TRAINER.COOP.N_CTX", 4], "Unknown config key"),
        (["--choose-on", "hm"], "applies only to --sweep"),
        (["--against", "Gues"], "Did you mean 'Guess'"),
        (["--show", "joint"], "only base2new"),
        (["--backbone", "RN50"], "different backbones"),
    ],
)
def test_wrong_arguments_start_no_run(protocol, data, output, capsys, more, message):
    assert protocol("fewshot", "Guess,Other", "dtd", more=more) == 1
    assert message in capsys.readouterr().err
    assert not output.exists()
