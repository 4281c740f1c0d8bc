"""Runs a generator on coopkit's CPU kernels. The results equal those of transformers up to rounding.

The image encoder takes most of a question's time. Its activation is fused with the multiplication before it, and its
attention is computed for a few heads at a time, so that the scores stay in the processor's cache.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from coopkit.clip.kernels import Activation, Linear, attention, has_onednn

NAME = "coopkit_by_head"
LENGTHS = range(256, 2049)  # shorter sequences gain nothing from a loop, and longer ones do not fit in the cache
HEADS, MLP_ROWS = 2, 512  # how many are computed at a time
FUSED: dict[str, Activation] = {"gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh"}  # by transformers' names
MLP_PARTS = (("fc1", "activation_fn"), ("linear_fc1", "act_fn"))  # as SigLIP and CLIP name them, and as Qwen does


def accelerate(model: Any, spare_memory: float) -> None:
    """Change `model` in place. Packed weights are a second copy, so they are made only if `spare_memory` allows."""
    if model.device.type != "cpu":
        return
    vision = getattr(model.config, "vision_config", None)
    if vision and vision._attn_implementation == "sdpa" and model.dtype == torch.bfloat16:
        AttentionInterface.register(NAME, _attention)
        AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
        model.set_attn_implementation({"vision_config": NAME})
    if not has_onednn(model.device, model.dtype):
        return
    encoder = model.get_encoder(modality="image") if vision else model
    if 2 * model.get_memory_footprint() < spare_memory:
        _pack_weights(model)
    if encoder is not model:
        _pack_weights(encoder)
        _tune_mlps(encoder, FUSED.get(getattr(vision, "hidden_act", "")))
        for name, module in encoder.named_modules():
            if name.endswith("embeddings"):  # a transposed residual stream would be copied in every layer
                module.register_forward_hook(lambda _module, _inputs, output: output.contiguous())


def _pack_weights(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is nn.Linear and "forward" not in vars(layer):
            layer.forward = Linear(layer.weight, layer.bias, layer.weight.dtype).fixed.forward  # type: ignore


def _tune_mlps(encoder: nn.Module, activation: Activation) -> None:
    for mlp in [module for name, module in encoder.named_modules() if name.endswith(".mlp")]:
        for first, between in MLP_PARTS:
            if hasattr(mlp, first) and hasattr(mlp, between):
                mlp.forward = partial(_in_pieces, mlp.forward)
                if activation:
                    getattr(mlp, first).forward = partial(getattr(mlp, first).forward, activation=activation)
                    setattr(mlp, between, nn.Identity())


def _attention(module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any) -> tuple[Tensor, Any]:
    """`q`, `k` and `v` are [B, H, L, d]; the result is [B, L, H, d]."""
    causal = options.get("is_causal") or getattr(module, "is_causal", True)
    if causal or attention_mask is not None or q.shape != k.shape or q.shape[2] not in LENGTHS:
        return AttentionInterface()["sdpa"](module, q, k, v, attention_mask, **options)
    scale = options.get("scaling") or q.shape[-1] ** -0.5
    output = torch.empty_like(v.transpose(1, 2), memory_format=torch.contiguous_format)
    for image in range(q.shape[0]):
        for head in range(0, q.shape[1], HEADS):
            part = slice(image, image + 1), slice(head, head + HEADS)
            output.transpose(1, 2)[part] = attention(q[part] * scale, k[part], v[part])
    return output, None


def _in_pieces(mlp: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return torch.cat([mlp(rows) for rows in x.flatten(0, -2).split(MLP_ROWS)]).unflatten(0, x.shape[:-1])
