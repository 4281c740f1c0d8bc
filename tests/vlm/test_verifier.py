"""Shortlists, routing and stored answers, with a scripted generator."""

import json

import numpy as np
import pytest
import torch

from coopkit.utils.errors import ConfigError, DataError, ModelError
from coopkit.vlm import Verifier, VerifierSettings
from coopkit.vlm.generator import Reply
from coopkit.vlm.verifier import shortlist_size
from reference.g2d import shortlist
from support.tiny_vlm import pictures

NAMES = ["cat", "dog", "sea_lion", "cat", "owl"]
SURE, UNSURE, LOST = [0.7, 0.1, 0.1, 0.05, 0.05], [0.1, 0.5, 0.2, 0.15, 0.05], [0.19, 0.2, 0.2, 0.22, 0.19]


class Scripted:
    """Says `text`, finds each label likelier than the one before, and fails after `limit` questions."""

    def __init__(self, text="sea lion", limit=100):
        self.text, self.limit, self.questions = text, limit, []

    def answer(self, questions, decoding):
        for index, question in enumerate(questions):
            if len(self.questions) == self.limit:
                raise ModelError("The generator broke down.")
            self.questions.append(question)
            count = len(question.labels)
            yield {index: Reply(self.text if decoding == "cascade" else None, count - 1, [i / 2 for i in range(count)])}


def decide(priors, generator=None, answers=None, images=None, **settings):
    verifier = Verifier(VerifierSettings(**{"model": "never/loaded"} | settings), answers)
    if generator:
        verifier.generator = generator
    return verifier.decide(images or pictures(len(priors)), priors, NAMES)


def test_k_follows_the_entropy():
    priors = [p for alpha in (0.005, 0.03, 0.3) for p in np.random.default_rng(0).dirichlet([alpha] * 50, 30)]
    sizes = [shortlist_size(p, VerifierSettings()) for p in priors]
    assert sizes == [len(shortlist(p.tolist())) for p in priors]
    assert set(sizes) == set(range(3, 11))
    assert shortlist_size(np.array([0.5, 0.5]), VerifierSettings()) == 2
    assert shortlist_size(priors[0], VerifierSettings(k=7)) == 7


@pytest.mark.parametrize(
    ("settings", "routes"),
    [
        ({}, ["clip", "verifier", "verifier"]),
        ({"theta_low": 0.22}, ["clip", "verifier", "generator"]),
        ({"mode": "verifier"}, ["verifier"] * 3),
        ({"mode": "generator"}, ["generator"] * 3),
    ],
)
def test_routing(settings, routes):
    decisions = decide([SURE, UNSURE, LOST], Scripted(), **settings)
    assert [decision.route for decision in decisions] == routes
    assert [decision.label for decision in decisions] == [0 if route == "clip" else 2 for route in routes]
    assert decisions[1].confidence == 0.2


@pytest.mark.parametrize("settings", [{"mode": "clip"}, {"theta_high": 0.0}, {"theta_high": 0.2}])
def test_no_generator_is_loaded_when_no_image_needs_one(settings):
    assert [d.label for d in decide(torch.tensor([SURE, UNSURE, LOST]), **settings)] == [0, 1, 3]


def test_prompts():
    generator = Scripted()
    decide([UNSURE], generator, ask_all=True, prompt="{candidates}?")
    decide([UNSURE], generator, probabilities=False, k=2, prompt="{candidates}?")
    assert [question.prompt for question in generator.questions] == [
        "dog (50.0%), sea lion (20.0%), cat (15.0%), owl (5.0%)?",
        "cat, dog, sea lion, owl?",
        "dog, sea lion?",
    ]


@pytest.mark.parametrize("mode", ["verifier", "generator"])
def test_a_name_that_repeats_means_the_class_that_ranks_higher(mode):
    assert [d.label for d in decide([SURE, UNSURE], Scripted("Cat"), mode=mode)] == [0, 3]


@pytest.mark.parametrize(
    ("text", "stage", "label"), [("Dog.", "exact", 1), ("sea lions", "fuzzy", 2), ("x", "trie", 4)]
)
def test_the_cascade(text, stage, label):
    (decision,) = decide([UNSURE], Scripted(text))
    assert (decision.verifier.stage, decision.label) == (stage, label)


def test_score_weighs_the_likelihoods_against_the_prior():
    (alone,), (both,) = (decide([UNSURE], Scripted(), decoding="score", prior_weight=w) for w in (0, 1))
    odds = np.exp([0, 0.5, 1, 1.5]) * [0.5, 0.2, 0.15, 0.05]
    assert (alone.label, both.label) == (4, 1)
    assert both.confidence == pytest.approx(odds[0] / odds.sum())


def test_a_large_prior_weight_does_not_inflate_the_confidence():
    (decision,) = decide([UNSURE], Scripted(), decoding="score", prior_weight=4)
    odds = np.exp(np.array([0, 0.5, 1, 1.5]) / 4) * [0.5, 0.2, 0.15, 0.05]
    assert decision.confidence == pytest.approx(odds[0] / odds.sum())


@pytest.mark.parametrize(("weight", "label"), [(0, 2), (1.05, 2), (1.15, 1)])  # log(0.5 / 0.2) is 1 / 1.09
def test_a_vote_wins_only_where_the_prior_is_close(weight, label, tmp_path):
    decide([UNSURE], Scripted(), tmp_path / "answers")
    (decision,) = decide([UNSURE], None, tmp_path / "answers", decoding="vote", prior_weight=weight)
    assert (decision.label, decision.confidence, decision.route) == (label, UNSURE[label], "verifier")


def test_caption_subtracts_half_of_each_names_score_for_a_blank_image(monkeypatch):
    monkeypatch.setattr("coopkit.vlm.verifier.BLANK_NAMES", 3)
    generator = Scripted()
    first, _ = decide([UNSURE, UNSURE], generator, decoding="caption")
    assert [q.labels for q in generator.questions[2:]] == [["cat", "dog", "sea lion"], ["owl"]]
    assert {q.prompt for q in generator.questions} == {"Describe the image briefly."}
    assert first.verifier.scores == {1: 0 - 0.25, 2: 0.5 - 0.5, 3: 1 - 0, 4: 1.5 - 0}


def test_asking_everything_changes_no_decision():
    (decision,) = decide([SURE], Scripted(), ask_all=True)
    assert (decision.label, decision.route, decision.verifier.label, decision.generator.label) == (0, "clip", 2, 2)


def test_a_stopped_run_continues_and_a_finished_one_needs_no_generator(tmp_path):
    file, priors = tmp_path / "answers.jsonl", [UNSURE] * 5
    with pytest.raises(ModelError):
        decide(priors, Scripted(limit=3), file)
    assert json.loads(file.read_text().splitlines()[0])["probabilities"] == [0.5, 0.2, 0.15, 0.1, 0.05]
    file.write_bytes(file.read_bytes()[:-20])  # as a crash would cut it
    second = Scripted()
    assert decide(priors, second, file) == decide(priors, Scripted()) == decide(priors, None, file)
    assert len(second.questions) == 3
    for decoding in ("trie", "score"):
        assert decide(priors, None, file, decoding=decoding)[0].verifier.stage == decoding


@pytest.mark.parametrize("change", [{"model": "other"}, {"max_image_size": 64}, {"thinking": True}, {"k": 2}, {}])
def test_a_stored_answer_serves_only_the_same_question(change, tmp_path):
    file, image, generator = tmp_path / "answers.jsonl", tmp_path / "image.png", Scripted()
    pictures(1)[0].save(image)
    decide([UNSURE], generator, file, [image])
    if not change:
        pictures(1, seed=1)[0].save(image)
    decide([UNSURE], generator, file, [image], **change)
    assert len(generator.questions) == 2


def test_another_kind_of_file_is_not_written_to(tmp_path):
    (file := tmp_path / "predictions.jsonl").write_text('{"path": "a.jpg"}\n')
    with pytest.raises(DataError, match="not a file of stored answers"):
        decide([UNSURE], Scripted(), file)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"theta_low": 0.8}, "THETA_LOW <= THETA_HIGH"),
        ({"theta_high": 70}, "THETA_HIGH <= 1"),
        ({"decoding": "tree"}, "Did you mean 'trie'"),
        ({"k_min": 11}, "K_MIN"),
        ({"batch_size": 0}, "BATCH_SIZE"),
        ({"prompt": "What is it?"}, "{candidates}"),
        ({"server": "localhost:8000"}, "not a web address"),
        ({"server": "http://me:secret@localhost/v1"}, "COOPKIT_API_KEY"),
        ({"server": "http://localhost/v1", "decoding": "score"}, "run the model locally"),
        ({"server": "http://localhost/v1", "decoding": "caption"}, "run the model locally"),
        ({"thinking": True, "decoding": "caption"}, "Leave out THINKING"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ConfigError, match=message) as error:
        VerifierSettings(**settings)
    assert "secret" not in str(error.value)
