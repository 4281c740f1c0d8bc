"""A faster image encoder for bf16 on a CPU, where it takes most of a question's time.

Both changes do the same sums in pieces that stay in the processor's cache.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

NAME = "coopkit_by_head"
LENGTHS = range(256, 2049)  # of the sequences whose scores are worth a loop, and small enough for the cache
MLP_ROWS = 1024


def tune_image_encoder(model: Any) -> None:
    if model.device.type != "cpu" or model.dtype != torch.bfloat16 or not hasattr(model.config, "vision_config"):
        return
    if model.config.vision_config._attn_implementation == "sdpa":
        AttentionInterface.register(NAME, _attention)
        AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
        model.set_attn_implementation({"vision_config": NAME})
    encoder = model.get_encoder(modality="image")
    for name, module in encoder.named_modules() if encoder is not model else ():
        if name.endswith(".mlp") and (hasattr(module, "fc2") or hasattr(module, "linear_fc2")):
            module.forward = partial(_in_pieces, module.forward)


def _attention(module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any) -> tuple[Tensor, Any]:
    """`q`, `k` and `v` are [B, H, L, d]; the result is [B, L, H, d]."""
    causal = options.get("is_causal") or getattr(module, "is_causal", True)
    if causal or attention_mask is not None or q.shape != k.shape or q.shape[2] not in LENGTHS:
        return AttentionInterface()["sdpa"](module, q, k, v, attention_mask, **options)
    scale = options.get("scaling") or q.shape[-1] ** -0.5
    output = torch.empty_like(v.transpose(1, 2), memory_format=torch.contiguous_format)
    for image in range(q.shape[0]):
        heads = zip(q[image].contiguous() * scale, k[image].contiguous(), v[image].contiguous(), strict=True)
        for head, (query, key, value) in enumerate(heads):
            output[image, :, head] = (query @ key.T).softmax(-1) @ value
    return output, None


def _in_pieces(mlp: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return torch.cat([mlp(rows) for rows in x.flatten(0, -2).split(MLP_ROWS)]).unflatten(0, x.shape[:-1])
