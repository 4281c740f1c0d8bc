import logging
import math

import pytest
import torch
import torch.nn.functional as F

from coopkit.engine import Classes
from coopkit.trainers.dzgcoop import DZGCoOp
from reference import dzgcoop as reference
from support.oracle import CLASSES, assert_matches_textbook, perturbed


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"branches": "strong"},
        {"branches": "weak"},
        {"fusion": "equal", "l1": "sum"},
        {"prompt_depth_text": 12, "prompt_depth_vision": 12, "n_ctx_text": 6, "n_ctx_vision": 2},
        {"prompt_depth_text": 1, "prompt_depth_vision": 0, "n_ctx_text": 2},
        {"visual_weight": 0, "strong_weight": 0, "weak_weight": 0, "kl_weight": 0},
    ],
    ids=str,
)
def test_matches_the_textbook(tiny_clip, tiny_open_clip, options):
    method = perturbed(DZGCoOp, tiny_clip, **options)
    assert_matches_textbook(method, reference.DZGCoOp(tiny_open_clip, method))


def test_the_strong_branch_starts_as_the_hand_made_prompt(tiny_clip):
    method = DZGCoOp(tiny_clip, CLASSES, DZGCoOp.Config(prompt_depth_text=1))
    strong, weak = method.class_features()
    zero_shot = tiny_clip.encode_text(CLASSES.prompts("a photo of a {}."))
    torch.testing.assert_close(strong, zero_shot)
    assert not torch.allclose(weak, zero_shot, atol=1e-2)


def test_classes_without_descriptions_get_templates_and_one_log_line(tiny_clip, caplog):
    with caplog.at_level(logging.INFO, "coopkit"):
        method = DZGCoOp(tiny_clip, Classes(["cat", "dog", "owl"], descriptions=[["with whiskers."], [], []]))
    assert [record.getMessage() for record in caplog.records] == [
        "2 of 3 classes have no descriptions, and use an ensemble of templates: dog, owl"
    ]
    torch.testing.assert_close(method.anchors[0], tiny_clip.encode_text(["a photo of cat, with whiskers."])[0])
    torch.testing.assert_close(method.anchors, F.normalize(method.anchors, dim=-1))
    assert not torch.allclose(method.anchors[1], method.anchors[2])


@pytest.mark.parametrize(
    ("options", "epochs", "mu", "sigma"),
    [
        ({}, 20, 15, 1),
        ({}, 40, 30, 2),
        ({"ewa_window": "early"}, 20, 6, 10),
        ({"ewa_window": "end"}, 5, 5, 1),
        ({"ewa_mu": 2, "ewa_sigma": 3}, 8, 2, 3),
    ],
)
def test_epoch_weights_are_gaussian(tiny_clip, options, epochs, mu, sigma):
    raw = [math.exp(-((t - mu) ** 2) / (2 * sigma**2)) for t in range(1, epochs + 1)]
    weights = perturbed(DZGCoOp, tiny_clip, **options).epoch_weights(epochs)
    assert weights.tolist() == pytest.approx([w / sum(raw) for w in raw])


def test_epoch_weights_of_the_ablations_and_of_a_distant_mean(tiny_clip):
    assert perturbed(DZGCoOp, tiny_clip, ewa="last").epoch_weights(4) is None
    assert perturbed(DZGCoOp, tiny_clip, ewa="uniform").epoch_weights(4).tolist() == [0.25] * 4
    assert perturbed(DZGCoOp, tiny_clip, ewa_mu=100, ewa_sigma=0.1).epoch_weights(2).tolist() == [0, 1]
