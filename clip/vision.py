"""CLIP's vision transformer."""

import math
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from coopkit.clip.encoder import Encoder, Memory
from coopkit.clip.kernels import Linear, frozen, is_plain
from coopkit.clip.pooling import pool
from coopkit.clip.shards import gather, own_part
from coopkit.clip.transformer import LayerNorm, Transformer
from coopkit.clip.weights import Weights


class VisionTransformer(Encoder):
    least_chunk = 8

    def __init__(self, weights: Weights, dtype: torch.dtype) -> None:
        tensors = weights.tensors.under("visual")
        layers = Transformer.from_tensors(tensors.under("transformer"), weights.vision_heads, weights.quick_gelu, dtype)
        super().__init__(layers, LayerNorm(tensors.under("ln_post")), tensors["proj"], dtype)
        self.patch_size = tensors["conv1.weight"].shape[-1]
        self.patch_embedding = Linear(tensors["conv1.weight"].flatten(1), None, dtype)
        self.class_embedding = frozen(tensors["class_embedding"])
        self.positions = frozen(tensors["positional_embedding"])
        self.ln_pre = LayerNorm(tensors.under("ln_pre"))
        self.image_size = math.isqrt(len(self.positions) - 1) * self.patch_size

    @property
    def special_embedding(self) -> Tensor:
        return self.class_embedding

    def enter(self, x: Tensor) -> Tensor:
        return self.ln_pre(x)

    def embed(self, pixels: Tensor) -> Tensor:
        """Embed pixels [B, 3, size, size] as the first layer's input [B, L, W], which several passes can share."""
        grid = (self.image_size // self.patch_size, self.patch_size)
        patches = pixels.unflatten(3, grid).unflatten(2, grid).permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)
        embedded = self.patch_embedding.exact(patches).float()  # 8-bit weights would erase faint textures
        x = torch.cat([self.class_embedding.expand(pixels.shape[0], 1, -1), embedded], dim=1)
        return self.enter(x + self.positions)

    def forward(self, tokens: Tensor, prompts: Sequence[Tensor] = ()) -> Tensor:
        """Features [B, D], not normalised. `prompts` holds a [K, W] tensor for each of the first layers."""
        return self.in_chunks(lambda images: self._encode(tokens[images], prompts), *tokens.shape[:2])

    def _encode(self, tokens: Tensor, prompts: Sequence[Tensor] = (), record: list[Tensor] | None = None) -> Tensor:
        count, length, _ = tokens.shape
        if prompts:
            tokens = torch.cat([tokens, self.enter(prompts[0]).expand(count, -1, -1)], dim=1)
        states = self.transformer(tokens, deep=prompts[1:], deep_at=length, record=record, rows=_class_token(tokens))
        return self.project(states[:, 0])

    def encode(self, pixels: Tensor, layers: Sequence[int] = (), below: tuple[int, Tensor] | None = None) -> Tensor:
        """This method and the next three implement a backbone's `LayeredEncoder`."""

        def encode(images: slice) -> Tensor:
            done, x = (below[0], below[1][images].float()) if below else (0, self.embed(pixels[images]))
            pooled = {}
            for stop in sorted({*layers, self.depth}):
                blocks = Transformer(list(self.transformer.blocks)[done:stop])
                done, x = stop, blocks(x, rows=None if stop in layers else _class_token(x))
                if stop in layers:
                    pooled[stop] = pool(x[:, 1:]).flatten(1)
            return torch.cat([self.project(x[:, 0]), *(pooled[layer] for layer in layers)], dim=1)

        return encode(slice(None)) if is_plain() else self.in_chunks(encode, len(pixels), len(self.positions))

    def states(self, pixels: Tensor, blocks: int) -> Tensor:
        return self.transformer.below(blocks)(self.embed(pixels))

    def linears(self, block: int) -> dict[str, Linear]:
        parts = self.transformer.blocks[block].named_children()
        return {name: part for name, part in parts if isinstance(part, Linear)}

    def substituted(self, substitutes: Mapping[Linear, nn.Module]) -> "VisionTransformer":
        shared = [*self.parameters(), *(part for part in self.modules() if isinstance(part, Linear))]
        return deepcopy(self, {id(part): part for part in shared} | {id(old): new for old, new in substitutes.items()})

    def states_below(self, top: Encoder, tokens: Tensor) -> Tensor:
        """Return the frozen activations [B, L, W] that enter a `trainable_top`."""
        return self.transformer.below(self.depth - top.depth)(tokens)

    def through(self, top: Encoder, tokens: Tensor, below: Callable[[slice], Tensor] | None = None) -> Tensor:
        """Return the unnormalised features [B, D], with a `trainable_top` in place of the upper layers.

        `below` returns the `states_below` of a slice of the images, for a method that caches them.
        """

        def encode(images: slice) -> Tensor:
            states = below(images) if below else self.states_below(top, tokens[images])
            return top.project(top.transformer(states, rows=_class_token(states))[:, 0])

        return self.in_chunks(encode, *tokens.shape[:2])

    @torch.no_grad()
    def remember(self, tokens: Tensor) -> Memory:
        """Cache the activations of a frozen pass for read-only prompts.

        A process caches only the images that it will `read`.
        """
        record: list[Tensor] = []
        own = own_part(len(tokens))
        features = F.normalize(gather(self._encode(tokens[own], record=record), len(tokens)), dim=-1)
        rows = torch.arange(tokens.shape[:2].numel(), device=tokens.device).view(tokens.shape[:2])
        return Memory(features, [layer.flatten(0, 1) for layer in record], rows - own.start * tokens.shape[1])


def _class_token(tokens: Tensor) -> Tensor:
    return tokens.new_zeros(tokens.shape[0], 1, dtype=torch.long)
