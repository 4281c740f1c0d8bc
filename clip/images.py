"""A batch of images, with the features that a frozen backbone computes from it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from hashlib import sha256
from typing import TYPE_CHECKING, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from coopkit.clip.kernels import is_plain
from coopkit.utils.hardware import to_device

if TYPE_CHECKING:
    from coopkit.backbones import Backbone, FeatureCache
    from coopkit.clip.model import CLIP


class Encoded(NamedTuple):
    """The result of one pass through an image encoder."""

    features: Tensor  # [B, D], not normalised
    pooled: Tensor  # [B, layers, K, W]

    @classmethod
    def of(cls, rows: Tensor, backbone: Backbone, layers: Sequence[int]) -> Encoded:
        """Split the output of `ImageEncoder.encode` into features and pooled tokens."""
        features, pooled = rows[:, : backbone.feature_size], rows[:, backbone.feature_size :]
        shape = (len(layers), -1, backbone.width) if layers else (0, 0, 0)
        return cls(features, pooled.unflatten(1, shape))


class Images:
    """A batch of images. Values that do not depend on a method's parameters are computed lazily, and only once."""

    def __init__(
        self,
        backbone: Backbone,
        pixels: Tensor | Callable[[tuple[int, ...]], Tensor],
        cache: FeatureCache | None = None,
        digests: list[bytes] | None = None,
    ) -> None:
        """If `digests` identify the images, `pixels` may be a function that loads the images at given positions."""
        self.backbone, self.cache, self._digests = backbone, cache, digests
        self._pixels = lru_cache(None)(pixels) if callable(pixels) else pixels
        self._encoded: dict[tuple[int, ...], Encoded] = {}
        self._on: dict[Backbone, Images] = {}

    def __len__(self) -> int:
        return len(self._digests or self.pixels)

    @cached_property
    def pixels(self) -> Tensor:
        return self._pixels(tuple(range(len(self)))) if callable(self._pixels) else self._pixels

    def _some(self, positions: Sequence[int]) -> Tensor:
        return self._pixels(tuple(positions)) if callable(self._pixels) else self._pixels[list(positions)]

    @property
    def clip(self) -> CLIP:
        return cast("CLIP", self.backbone)

    @cached_property
    def tokens(self) -> Tensor:
        """The input of `clip.visual`."""
        return self.clip.visual.embed(to_device(self.pixels, self.backbone.device))

    @cached_property
    def digests(self) -> list[bytes]:
        """A hash that identifies each image: the given one, or else a hash of its pixels."""
        if self._digests:
            return self._digests
        return [sha256(image.numpy().data).digest() for image in self.pixels.detach().float().cpu().contiguous()]

    @cached_property
    def raw_features(self) -> Tensor:
        """Frozen features [B, D], not normalised."""
        if self._encoded:
            return next(iter(self._encoded.values())).features
        if "clip" in self.backbone.offers and not (self.cache or is_plain()):
            return self.clip.visual(self.tokens)  # a prompted pass can reuse these tokens
        return self._encode(()).features

    @cached_property
    def features(self) -> Tensor:
        """Frozen features [B, D], of unit length."""
        return F.normalize(self.raw_features, dim=-1)

    def pooled(self, layers: Sequence[int]) -> Tensor:
        """Return the pooled tokens [B, len(layers), K, W] after the given blocks, numbered from 1 to `depth`.

        Call this before reading `features`, so that both come from the same forward pass.
        """
        if not all(0 < layer <= self.backbone.depth for layer in layers):
            raise ValueError(f"Cannot pool the layers {list(layers)}: the backbone has {self.backbone.depth} blocks.")
        return self._encode(tuple(layers)).pooled

    def on(self, other: Backbone) -> Images:
        """Return the same images, resized and normalised for another backbone."""

        def convert(pixels: Tensor) -> Tensor:
            statistics = [self.backbone.mean, self.backbone.std, other.mean, other.std]
            mean, std, other_mean, other_std = pixels.new_tensor(statistics)[..., None, None]
            if other.image_size != self.backbone.image_size:
                pixels = F.interpolate(pixels, other.image_size, mode="bicubic", antialias=True)
            return pixels * (std / other_std) + (mean - other_mean) / other_std

        if other is self.backbone:
            return self
        if other not in self._on:
            forms = repr([(side.image_size, side.mean, side.std) for side in (self.backbone, other)]).encode()
            if self._digests:
                digests = [digest + forms for digest in self._digests]
                self._on[other] = Images(other, lambda positions: convert(self._some(positions)), self.cache, digests)
            else:
                self._on[other] = Images(other, convert(self.pixels), self.cache)
        return self._on[other]

    def _encode(self, layers: tuple[int, ...]) -> Encoded:
        def encode(positions: list[int] | None = None) -> Tensor:
            pixels = self.pixels if positions is None else self._some(positions)
            return self.backbone.visual.encode(to_device(pixels, self.backbone.device), layers)

        if layers not in self._encoded:
            # A CUDA device encodes an image faster than we can hash it.
            cache = None if self.backbone.device.type == "cuda" or is_plain() else self.cache
            if cache and (self._digests or not self.pixels.requires_grad):
                with torch.no_grad():
                    rows = cache.rows(self.backbone, ("image", layers), self.digests, encode)
            else:
                rows = encode()
            self._encoded[layers] = Encoded.of(rows, self.backbone, layers)
        return self._encoded[layers]
