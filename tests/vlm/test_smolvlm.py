"""Real weights: SmolVLM-256M in this process, and behind a real `transformers serve`."""

from dataclasses import replace

import pytest
import torch
from PIL import Image
from sklearn.datasets import load_sample_image

from coopkit.engine.device import DTYPES, pick_precision
from coopkit.utils.errors import ModelError
from coopkit.vlm import Verifier, VerifierSettings
from coopkit.vlm.generator import Question
from coopkit.vlm.settings import SMALL_MODEL
from reference.g2d import TextbookG2D
from support.tiny_vlm import one_tile_copy, transformers_serve

pytestmark = pytest.mark.weights

NAMES, PRIOR = ["car", "flower", "flower pot", "pagoda"], [0.3, 0.25, 0.2, 0.25]
SETTINGS = VerifierSettings(SMALL_MODEL, max_new_tokens=8)


@pytest.fixture(scope="module")
def photos():
    return [Image.fromarray(load_sample_image(name)).reduce(n) for name, n in [("flower.jpg", 2), ("china.jpg", 3)]]


def test_labels_and_scores_equal_the_textbook_version(photos):
    verifier = Verifier(SETTINGS)
    decisions = verifier.decide(photos, [PRIOR] * 2, NAMES)
    generator = verifier.generator
    oracle = TextbookG2D(generator.model, generator.chat.processor, SETTINGS.prompt, "<end_of_utterance>", " ", 5, 8)
    assert [decision.label for decision in decisions] == [oracle.classify(photo, PRIOR, NAMES) for photo in photos]
    assert [NAMES[decision.label].split()[0] for decision in decisions] == ["flower", "pagoda"]

    inputs = oracle.inputs(photos[1], "?")
    assert inputs["pixel_values"].shape[1] == 1  # tiles
    ((reply,),) = (batch.values() for batch in generator.answer([Question(photos[1], "?", NAMES)], "trie"))
    assert reply.search == oracle.beam_search(inputs, NAMES)
    assert reply.scores[2:3] == pytest.approx(oracle.likelihoods(inputs, NAMES[2:3]), abs=1e-2)


def test_through_transformers_serve(photos, tmp_path):
    dtype = str(DTYPES[pick_precision("auto", torch.device("cpu"))]).removeprefix("torch.")
    model = one_tile_copy(SMALL_MODEL, tmp_path / "model")
    with transformers_serve(model, dtype, tmp_path / "server.log") as url:
        settings = replace(
            SETTINGS, model=model, server=url, timeout=900, prompt="Is it {candidates}? Answer in one word."
        )
        verifier = Verifier(replace(settings, probabilities=False))
        flower, pagoda = verifier.decide(photos, [PRIOR] * 2, NAMES)
        with pytest.raises(ModelError, match="does not limit its answers"):
            verifier.generator.answer([], "trie")
    assert (NAMES[flower.label], flower.route) == ("flower", "verifier")
    assert pagoda.verifier.text != flower.verifier.text
