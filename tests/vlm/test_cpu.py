"""The tuned image encoder against the stock one."""

import pytest
import torch

from coopkit.vlm import cpu
from coopkit.vlm.chat import Chat
from support.tiny_vlm import TURN, build_vlm, pictures


@pytest.mark.parametrize("kind", TURN)
def test_the_tuned_encoder_gives_the_same_logits(kind, monkeypatch):
    lengths = []

    class Anything:
        def __contains__(self, length):
            lengths.append(length)
            return True

    monkeypatch.setattr(cpu, "LENGTHS", Anything())
    monkeypatch.setattr(cpu, "MLP_ROWS", 7)
    model, processor = build_vlm(kind)
    cpu.tune_image_encoder(model.bfloat16())
    stock = build_vlm(kind)[0].bfloat16().float()
    inputs = Chat(processor, thinking=False, max_image_size=512).inputs(["a", "b"], pictures(2))
    with torch.inference_mode():  # in fp32, where a mistake cannot hide behind rounding
        tuned, expected = (each(**inputs, logits_to_keep=1).logits for each in (model.float(), stock))
    torch.testing.assert_close(tuned, expected, atol=2e-3, rtol=0)
    assert lengths
