import pytest
import torch

from coopkit.clip import Images, encoder
from coopkit.trainers.gpe import GPE
from reference import gpe as reference
from support.oracle import CLASSES, assert_matches_textbook, perturbed


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"aux_reads_input": True, "covariance": "prompts", "cov_weight": 500},
        {"k_aux": 0, "k": 12, "covariance": "dimensions", "cov_weight": 500},
        {"pairing": "pair", "special_token": False, "covariance": "raw_prompts"},
        {"modality": "text", "ensemble": "probabilities", "special_weight": 6},
        {"modality": "image", "special_weight": 3},
        {"groups": 3, "k": 4, "k_aux": 3},
        {"groups": 3, "k": 2, "k_aux": 2, "aux_reads_input": True},
        {"groups": 1, "cov_weight": 0},
    ],
    ids=str,
)
def test_matches_the_textbook(tiny_clip, tiny_open_clip, options):
    method = perturbed(GPE, tiny_clip, **options)
    assert_matches_textbook(method, reference.GPE(tiny_open_clip, method))


@pytest.mark.parametrize("options", [{}, {"groups": 3, "k": 4, "k_aux": 3}], ids=str)
def test_the_single_pass_of_a_gpu_matches_the_textbook(tiny_clip, tiny_open_clip, monkeypatch, options):
    monkeypatch.setattr(encoder, "SHARES_AUXILIARY", ())
    method = perturbed(GPE, tiny_clip, **options)
    assert_matches_textbook(method, reference.GPE(tiny_open_clip, method))


def test_special_tokens_keep_frozen_clips_features_whatever_the_prompts(tiny_clip, tiny_open_clip):
    method = perturbed(GPE, tiny_clip, ensemble="probabilities")
    for parameter in method.parameters():
        torch.nn.init.normal_(parameter, std=5)
    pixels = torch.randn(2, 3, 32, 32)
    tokens = reference.GPE(tiny_open_clip, method).tokens
    image, text = method.image_features(Images(tiny_clip, pixels)), method.class_features()
    assert image.shape[1] == text.shape[1] == 19
    torch.testing.assert_close(image[:, 0], tiny_open_clip.encode_image(pixels, normalize=True))
    torch.testing.assert_close(text[:, 0], tiny_open_clip.encode_text(tokens, normalize=True))


def test_prompts_start_a_tenth_away_from_the_special_tokens(tiny_clip, tiny_open_clip):
    method = GPE(tiny_clip, CLASSES)
    special = {"image": tiny_open_clip.visual.class_embedding, "text": tiny_open_clip.token_embedding.weight[-1]}
    for side, embedding in special.items():
        prompts = torch.cat([method.main[side], method.aux[side]])
        torch.testing.assert_close((prompts - embedding).norm(dim=-1), torch.full((24,), 0.1))
