"""`coopkit evaluate --verifier` and `Classifier.check_verifier`."""

import csv
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch

import coopkit
from coopkit.engine import Scores
from coopkit.verifier_check import check_verifier, cross_validated
from coopkit.vlm import Verifier, VerifierSettings
from coopkit.vlm.generator import Reply

NAMES = ["cat", "dog"]


class Judge:
    """Names the folder of each image, or the other class if `lies` says so, and scores that label 1 above the rest."""

    def __init__(self, lies=lambda _: False):
        self.lies, self.asked = lies, 0

    def answer(self, questions, decoding):
        for index, question in enumerate(questions):
            self.asked, path = self.asked + 1, Path(question.image)
            scores = [float((label == path.parent.name) != self.lies(path)) for label in question.labels]
            best = int(np.argmax(scores))
            yield {index: Reply(question.labels[best], best, scores)}


@pytest.mark.parametrize("decoding", ["score", "vote"])
def test_the_check_finds_where_a_verifier_is_right(make_photos, decoding):
    """The model is wrong at a confidence of 0.6 and right at 0.8, and the verifier says the opposite each time."""
    paths = sorted(make_photos({"cat": 30}).glob("cat/*"))
    priors = [[0.4, 0.6]] * 10 + [[0.8, 0.2]] * 15 + [[0.95, 0.05]] * 5
    rows = zip(paths, np.array(priors, np.float32), strict=True)
    predictions = [coopkit.Prediction("", p.max(), str(path), p.argmax(), NAMES, p) for path, p in rows]
    verifier = Verifier(VerifierSettings(decoding=decoding, theta_high=0.85, prior_weight=0.5))
    verifier.generator = Judge(lies=lambda path: path not in paths[:10])
    check = check_verifier(verifier, predictions, [0] * 30, NAMES, {})
    assert (check.without.correct, verifier.generator.asked) == (20, 25)
    assert (check.present.accuracy, check.present.rescued, check.present.broken) == (50, 10, 15)
    assert (check.best.accuracy, check.expected.rescued, check.expected.broken, check.helps) == (100, 10, 0, True)
    assert check.settings == {"decoding": decoding, "theta_high": 0.7, "prior_weight": 2}


def test_the_estimate_is_not_inflated_by_choosing_among_useless_settings():
    trials = np.random.default_rng(0).random((100, 25, 60)) < 0.5
    assert trials.mean(2).max(1).mean() > 0.6
    assert np.mean([cross_validated(right, range(60)) for right in trials]) == pytest.approx(0.5, abs=0.03)


def test_a_group_is_not_judged_by_its_own_images():
    right = np.array([[False, False, False, True], [True, True, True, False]])
    assert not cross_validated(right, ["burst", "burst", "burst", "other"]).any()


@pytest.fixture
def unsure(monkeypatch):
    """Every model says "dog", at 0.6."""

    def score(_, images):
        return Scores.of(torch.tensor([[0.4, 0.6]] * len(images.pixels)).log())

    monkeypatch.setattr("coopkit.engine.model.scoring.Scorer.__call__", score)
    monkeypatch.setattr("coopkit.engine.trust.other_things.RejectOtherThings.__call__", lambda _, scores: scores)


@pytest.mark.usefixtures("unsure")
def test_the_command_prints_options_that_predict_takes(photos, command, monkeypatch):
    monkeypatch.setattr("coopkit.vlm.verifier.open_generator", lambda *_: Judge())
    status, out, _ = command("evaluate", photos, "--classes", "cat,dog", "--verifier", "my model")
    assert (status, "without the verifier: 40.0%" in out) == (0, True)
    assert "present settings: 40.0% (0 rescued" in out
    assert "that choice: 100.0% (15 rescued, 0 broken)" in out
    options = shlex.split(out.splitlines()[-1])
    out = command("predict", photos, "--classes", "cat,dog", "--format", "csv", *options)[1]
    assert [row["prediction"] for row in csv.DictReader(out.splitlines())] == ["cat"] * 15 + ["dog"] * 10
    monkeypatch.chdir(photos)  # a path longer than its column would shift the row
    header, row, *_ = command("predict", ".", "--classes", "cat,dog", *options)[1].splitlines()
    assert (row.split()[-2], row.index("false")) == ("verifier", header.index("unknown"))


@pytest.mark.usefixtures("unsure")
def test_a_verifier_that_does_not_help_is_turned_off(photos, command, monkeypatch):
    monkeypatch.setattr("coopkit.vlm.verifier.open_generator", lambda *_: Judge(lies=lambda _: True))
    assert "Predict without it" in command("evaluate", photos, "--classes", "cat,dog", "--verifier", "model")[1]
    check = coopkit.zero_shot(NAMES).with_verifier("model", decoding="cascade").check_verifier(photos)
    assert (check.present.broken, check.helps, check.settings) == (10, False, {"theta_high": 0})


def test_training_images_are_left_out(model, photos, make_photos, monkeypatch):
    monkeypatch.setattr("coopkit.vlm.verifier.open_generator", lambda *_: Judge())
    verified = model.with_verifier("model")
    assert verified.check_verifier(make_photos({"cat": 18, "dog": 12})).without.total == 5
    with pytest.raises(coopkit.DataError, match="were used to train the model"):
        verified.check_verifier(photos)
    with pytest.raises(coopkit.ConfigError, match="no verifier"):
        model.check_verifier(photos)
    with pytest.raises(coopkit.ConfigError, match="THETA_LOW"):
        model.with_verifier("model", theta_low=0.2).check_verifier(photos)
