"""A generator on coopkit's kernels against the same one as transformers runs it."""

import pytest
import torch

from coopkit.clip.kernels import has_onednn
from coopkit.vlm import cpu
from coopkit.vlm.chat import Chat
from support.tiny_vlm import TURN, build_vlm, pictures

needs_onednn = pytest.mark.skipif(not has_onednn(torch.device("cpu"), torch.float32), reason="needs AVX-512")


def assert_same_logits(model, stock, processor):
    """Compare in fp32, where a mistake cannot hide behind rounding."""
    inputs = Chat(processor, thinking=False, max_image_size=512).inputs(["a", "b"], pictures(2))
    with torch.inference_mode():
        tuned, expected = (each.float()(**inputs, logits_to_keep=1).logits for each in (model, stock))
    torch.testing.assert_close(tuned, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("kind", TURN)
def test_attention_by_heads_gives_the_same_logits(kind, monkeypatch):
    lengths = []

    class Anything:
        def __contains__(self, length):
            lengths.append(length)
            return True

    monkeypatch.setattr(cpu, "LENGTHS", Anything())
    monkeypatch.setattr(cpu, "HEADS", 1)
    monkeypatch.setattr(cpu, "has_onednn", lambda *_: False)
    model, processor = build_vlm(kind)
    cpu.accelerate(model.bfloat16(), spare_memory=0)
    assert_same_logits(model, build_vlm(kind)[0].bfloat16(), processor)
    assert lengths


@needs_onednn
@pytest.mark.parametrize("kind", TURN)
@pytest.mark.parametrize("spare_memory", [0, float("inf")])
def test_packed_weights_give_the_same_logits_and_need_spare_memory(kind, spare_memory, monkeypatch):
    monkeypatch.setattr(cpu, "MLP_ROWS", 7)
    model, processor = build_vlm(kind)
    cpu.accelerate(model, spare_memory)
    assert_same_logits(model, build_vlm(kind)[0], processor)
    assert ("forward" in vars(model.lm_head)) == bool(spare_memory)
    layers = [layer for layer in model.get_encoder(modality="image").modules() if isinstance(layer, torch.nn.Linear)]
    assert {"forward" in vars(layer) for layer in layers} == {True}
