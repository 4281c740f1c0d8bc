"""CLIP's ResNet: three stem convolutions, average pooling before each stride, and attention as the last pooling."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from coopkit.clip.kernels import Linear, attention, frozen, is_plain
from coopkit.clip.shards import gather, own_part
from coopkit.clip.weights import Tensors, Weights

BATCH_NORM_EPSILON = 1e-5
REDUCTION = 32  # pixels per cell of the last feature map


class Convolution(nn.Module):
    """A convolution with the batch norm that follows it folded in."""

    def __init__(self, tensors: Tensors, convolution: str, norm: str, dtype: torch.dtype, stride: int = 1) -> None:
        super().__init__()
        scale, shift, mean, variance = (
            tensors[f"{norm}.{name}"].float() for name in ("weight", "bias", "running_mean", "running_var")
        )
        gain = scale * (variance + BATCH_NORM_EPSILON).rsqrt()
        weight = tensors[f"{convolution}.weight"] * gain.view(-1, 1, 1, 1)
        self.weight = nn.Buffer(weight.to(dtype, memory_format=torch.channels_last))
        self.bias = nn.Buffer((shift - mean * gain).to(dtype))
        self.stride, self.padding = stride, weight.shape[-1] // 2

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.weight, self.bias, self.stride, self.padding)


class Bottleneck(nn.Module):
    def __init__(self, tensors: Tensors, opens_stage: bool, halves: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self.narrow, self.mix, self.widen = (Convolution(tensors, f"conv{n}", f"bn{n}", dtype) for n in (1, 2, 3))
        self.shortcut = Convolution(tensors.under("downsample"), "0", "1", dtype) if opens_stage else nn.Identity()
        self.pool = nn.AvgPool2d(2) if halves else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.mix(self.narrow(x).relu_()).relu_()
        return self.widen(self.pool(hidden)).add_(self.shortcut(self.pool(x))).relu_()


class AttentionPool(nn.Module):
    """Attention pooling with the mean of the cells as the only query, since CLIP discards the other outputs."""

    def __init__(self, tensors: Tensors, heads: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.heads = heads
        self.positions = frozen(tensors["positional_embedding"])
        scale = (self.positions.shape[1] // heads) ** -0.5
        self.query, self.key, self.value, self.out = (
            Linear(tensors[f"{name}_proj.weight"], tensors[f"{name}_proj.bias"], dtype, output_gain=gain)
            for name, gain in {"q": scale, "k": 1.0, "v": 1.0, "c": 1.0}.items()
        )

    def forward(self, cells: Tensor) -> Tensor:
        """[B, L, W] to [B, D]."""
        x = torch.cat([cells.mean(1, keepdim=True), cells], dim=1) + self.positions
        projected = (self.query(x[:, :1]), self.key(x), self.value(x))
        q, k, v = (t.unflatten(-1, (self.heads, -1)).transpose(1, 2) for t in projected)
        return self.out(attention(q, k, v).flatten(1)).float()


class ResNet(nn.Module):
    """CLIP's ResNet image encoder. It is not an `Encoder`, because it has no token sequence to add prompts to."""

    def __init__(self, weights: Weights, dtype: torch.dtype) -> None:
        super().__init__()
        tensors = weights.tensors.under("visual")
        self.dtype = dtype
        self.stem = nn.ModuleList(
            Convolution(tensors, f"conv{n}", f"bn{n}", dtype, stride=2 if n == 1 else 1) for n in (1, 2, 3)
        )
        blocks = [
            Bottleneck(block, opens_stage=n == 0, halves=n == 0 and stage > 1, dtype=dtype)
            for stage in (1, 2, 3, 4)
            for n, block in enumerate(tensors.numbered(f"layer{stage}"))
        ]
        self.blocks = nn.Sequential(*blocks)
        self.pool = AttentionPool(tensors.under("attnpool"), weights.vision_heads, dtype)
        self.image_size = math.isqrt(len(self.pool.positions) - 1) * REDUCTION
        self.feature_size = len(self.pool.out.weight)

    def embed(self, pixels: Tensor) -> Tensor:
        """Run the stem on pixels [B, 3, size, size], and return the first block's input."""
        x = pixels.to(self.dtype, memory_format=torch.channels_last)
        for convolution in self.stem:
            x = convolution(x).relu_()
        return F.avg_pool2d(x, 2)

    def forward(self, tokens: Tensor) -> Tensor:
        """Features [B, D], not normalised."""
        return gather(self._features(tokens[own_part(len(tokens))]), len(tokens))

    def encode(self, pixels: Tensor, layers: Sequence[int] = ()) -> Tensor:
        return self._features(self.embed(pixels)) if is_plain() else self(self.embed(pixels))

    def _features(self, tokens: Tensor) -> Tensor:
        return self.pool(self.blocks(tokens).flatten(2).mT.float())
