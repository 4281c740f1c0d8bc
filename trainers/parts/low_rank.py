"""Low-rank updates (LoRA, arXiv 2106.09685) of an encoder's frozen layers."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from coopkit.backbones import Backbone, Encoded, Images
from coopkit.backbones.base import LayeredEncoder
from coopkit.clip.kernels import Activation, Linear, activate, is_plain, plain_product
from coopkit.clip.shards import own_part, sharing
from coopkit.utils.hardware import to_device

KEPT_BYTES = 2 << 30  # the limit on cached activations; those of further images are recomputed every time


class LowRank(nn.Module):
    """A linear layer with the weight W + up @ down, initially W. The frozen W is shared, and is not saved."""

    frozen: Linear

    def __init__(self, frozen: Linear, rank: int) -> None:
        super().__init__()
        vars(self)["frozen"] = frozen
        outputs, inputs = frozen.weight.shape
        self.down = nn.Parameter(torch.randn(rank, inputs) * inputs**-0.5)
        self.up = nn.Parameter(torch.zeros(outputs, rank))

    @property
    def dtype(self) -> torch.dtype:
        return self.frozen.dtype

    def merged(self) -> tuple[Tensor, Tensor | None]:
        weight, bias = self.frozen.with_gains()
        return weight + self.frozen.weight_gain * self.up @ self.down, bias

    def forward(self, x: Tensor, activation: Activation = None) -> Tensor:
        if is_plain():
            return activate(plain_product(x, self, self.merged), activation)
        x, up = x.to(self.dtype), (self.up * self.frozen.weight_gain).to(self.dtype)
        return activate(self.frozen(x) + F.linear(F.linear(x, self.down.to(self.dtype)), up), activation)


class TunedEncoder(nn.ModuleDict):
    """A backbone's vision transformer, with a LoRA update on every linear layer of the blocks from `first` on.

    Its only parameters are the updates, keyed by block and layer.
    """

    encoder: LayeredEncoder

    def __init__(self, backbone: Backbone, first: int, rank: int) -> None:
        frozen = cast(LayeredEncoder, backbone.visual)
        super().__init__({str(n): _updates(frozen.linears(n), rank) for n in range(first, backbone.depth)})
        updates = {part.frozen: part for part in self.modules() if isinstance(part, LowRank)}
        vars(self)["encoder"] = frozen.substituted(updates)
        self.backbone, self.first = backbone, first
        self.kept: dict[bytes, Tensor] = {}

    def forward(self, images: Images, layers: Sequence[int] = (), keep: bool = False, share: float = 1) -> Encoded:
        """Return the features, and the pooled tokens after each of the blocks in `layers`.

        keep: cache the activations below the first tuned block, because these images will be seen again. This is
        ignored when a lower layer is pooled, and on a GPU, which computes them faster than we can hash the images.
        share: the fraction of the patch tokens, chosen at random, that pass through the tuned blocks.
        """
        pixels, below = to_device(images.pixels, self.backbone.device), None
        if keep and self.backbone.device.type == "cpu" and min(layers, default=self.first) >= self.first:
            own = range(len(images))[own_part(len(images))]  # this process encodes only these images
            states = torch.cat([self._states(images, n) for n in own])
            below = (self.first, F.pad(states, (0, 0, 0, 0, own.start, len(images) - own.stop)))
        if share < 1 and self.takes_fewer_tokens:
            with torch.no_grad():
                below = (
                    self.first,
                    _some_tokens(below[1] if below else self.encoder.states(pixels, self.first), share),
                )
        return Encoded.of(self.encoder.encode(pixels, layers, below), self.backbone, layers)

    @cached_property
    @torch.no_grad()
    def takes_fewer_tokens(self) -> bool:
        """Whether patch tokens can be dropped. Blocks with rotary or relative positions need the whole grid."""
        pixels = torch.zeros(1, 3, *[self.backbone.image_size] * 2, device=self.backbone.device)
        with sharing(False), suppress(RuntimeError):
            self.encoder.encode(pixels, (), (self.first, self.encoder.states(pixels, self.first)[:, :-2]))
            return True
        return False

    @torch.no_grad()
    def _states(self, images: Images, n: int) -> Tensor:
        """Return one image's cached activations. It is encoded alone, so that rounding does not depend on the batch."""
        key = images.digests[n]
        if key in self.kept:
            return self.kept[key]
        states = self.encoder.states(images.pixels[n : n + 1], self.first).to(self.backbone.dtype)
        if (len(self.kept) + 1) * states.nbytes <= KEPT_BYTES:
            self.kept[key] = states
        return states


def _some_tokens(states: Tensor, share: float) -> Tensor:
    """Keep the class token, any register tokens, and a random fraction `share` of the patch tokens after them."""
    patches = math.isqrt(states.shape[1]) ** 2
    others = states.shape[1] - patches
    order = F.pad(torch.rand(len(states), patches), (others, 0), value=-1).argsort(dim=1, stable=True)
    return states.take_along_dim(to_device(order[:, : others + math.ceil(share * patches), None], states.device), dim=1)


def _updates(linears: dict[str, Linear], rank: int) -> nn.ModuleDict:
    return nn.ModuleDict({name: LowRank(linear, rank) for name, linear in linears.items()})
