"""CLIP-LoRA: low-rank updates of both encoders' attention (arXiv 2405.18541)."""

import math
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from coopkit.clip import Encoder, Images
from coopkit.clip.kernels import Linear, additive_mask, is_plain
from coopkit.clip.transformer import Transformer
from coopkit.engine import TRAINER_REGISTRY, Method
from coopkit.engine.classes import PHOTO
from coopkit.engine.options import option
from coopkit.trainers.parts.initial import uniform_weights
from coopkit.utils.errors import ConfigError

QUERY, KEY_VALUE = slice(0, 1), slice(1, 3)  # indices into a layer's three updates


@TRAINER_REGISTRY.register()
class CLIPLoRA(Method):
    """The query, key and value matrices of every layer each get a low-rank update, with dropout on its input."""

    @dataclass(frozen=True)
    class Config:
        rank: int = option(2, minimum=1)
        alpha: float = option(1.0, minimum=0)  # an update is scaled by alpha / sqrt(rank)
        dropout: float = option(0.25, minimum=0)
        steps_per_shot: int = option(50, minimum=0)  # in each epoch; 0 makes an epoch one pass over the images

    checkpoint_name = "clip_lora"
    templates: ClassVar = {"*": PHOTO}

    def build_model(self) -> None:
        if self.options.dropout >= 1:
            raise ConfigError(f"TRAINER.{self.section}.DROPOUT is {self.options.dropout}, but must be below 1.")
        self.image, self.text = Updates(self.vit, self.options), Updates(self.clip.text, self.options)
        # Each prompt has its own dropout masks, so prompts cannot share a prefix as packed text does.
        prompts = [torch.tensor(self.clip.tokenize(prompt)) for prompt in self.classes.prompts()]
        self.tokens = nn.utils.rnn.pad_sequence(prompts, batch_first=True).to(self.clip.device)  # [C, L]
        self.ends = torch.tensor([[len(prompt) - 1] for prompt in prompts], device=self.clip.device)

    def class_features(self) -> Tensor:
        text, length = self.clip.text, self.tokens.shape[1]
        causal = additive_mask(self.tokens.new_ones(1, length, length, dtype=torch.bool).tril(), text.dtype)
        return self.text(
            text, F.embedding(self.tokens, text.token_embedding) + text.positions[:length], self.ends, causal
        )

    def image_features(self, images: Images) -> Tensor:
        return self.image(self.vit, images.tokens, self.ends.new_zeros(len(images), 1))

    def batches(self, labels: Sequence[int], batch_size: int) -> list[list[int]]:
        """Reshuffle the images for each pass, and keep a short last batch."""
        per_pass = math.ceil(len(labels) / batch_size)
        steps = self.options.steps_per_shot * math.ceil(len(labels) / len(set(labels))) or per_pass
        passes = (torch.randperm(len(labels)).split(batch_size) for _ in range(math.ceil(steps / per_pass)))
        return [batch.tolist() for batches in passes for batch in batches][:steps]


class Updates(nn.Module):
    """The LoRA matrices of one encoder, indexed by layer and then by query, key and value."""

    def __init__(self, encoder: Encoder, options: Any) -> None:
        super().__init__()
        self.down = uniform_weights(encoder.depth, 3, options.rank, encoder.width)
        self.up = nn.Parameter(torch.zeros(encoder.depth, 3, encoder.width, options.rank))
        self.scale, self.dropout = options.alpha / math.sqrt(options.rank), options.dropout

    def forward(self, encoder: Encoder, x: Tensor, rows: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return normalised features [N, D], given the first layer's input [N, L, W] and the tokens to read [N, 1]."""
        dropout = self.dropout if self.training else 0.0
        seed = int(torch.randint(1 << 31, ())) if dropout else 0

        def encode(part: slice) -> Tensor:
            down, up = self.down, self.scale / (1 - dropout) * self.up
            kept = None
            if dropout:
                shape = (encoder.depth, 3, *x.shape[1:])
                kept = dropout_masks(range(seed + part.start, seed + part.stop), shape, dropout, x.device)
            blocks = []
            for n, frozen in enumerate(encoder.transformer.blocks):
                block: Any = copy(frozen)
                for name, own in (("query", QUERY), ("key_value", KEY_VALUE)):
                    layer = getattr(frozen, name)
                    vars(block)[name] = Updated(
                        layer, down[n, own], up[n, own], None if kept is None else kept[:, n, own]
                    )
                blocks.append(block)
            masks = None if mask is None else mask.expand(part.stop - part.start, -1, -1, -1)
            return Transformer(blocks)(x[part], masks, rows=rows[part])[:, 0]

        return F.normalize(encoder.project(encoder.in_chunks(encode, *x.shape[:2])), dim=-1)


class Updated:
    """A frozen layer of U concatenated matrices, with a LoRA update for each. It is built for one forward pass."""

    def __init__(self, frozen: Linear, down: Tensor, up: Tensor, kept: Tensor | None) -> None:
        """down: [U, R, W]. up: [U, W, R]. kept: the dropout masks, [N, U, L, W]."""
        self.frozen, self.dtype, self.down, self.kept = frozen, frozen.dtype, down.to(frozen.dtype), kept
        self.up = (frozen.weight_gain * torch.block_diag(*up)).to(self.dtype)

    def __call__(self, x: Tensor) -> Tensor:
        if is_plain():  # an export folds this sum into one weight
            weight, bias = self.frozen.with_gains()
            return F.linear(x, weight + self.up @ self.down.flatten(0, 1), bias)
        inputs = x.to(self.dtype)
        if self.kept is None:
            low = F.linear(inputs, self.down.flatten(0, 1))
        else:
            masks = self.kept[:, :, : x.shape[1]].unbind(1)  # the last layer has a single query
            low = torch.cat(
                [F.linear(inputs * mask, down) for mask, down in zip(masks, self.down, strict=True)], dim=-1
            )
        return self.frozen(x) + F.linear(low, self.up)


def dropout_masks(seeds: Sequence[int], shape: Sequence[int], rate: float, device: torch.device) -> Tensor:
    """Return a mask of zeros and ones for each seed, [len(seeds), *shape].

    With one seed per input, the masks stay the same when a chunk is recomputed or the batch is split across processes.
    Splitting 64 random bits into four numbers is several times faster on a CPU than `F.dropout`.
    """
    size, generator = math.prod(shape), torch.Generator(device)
    bits = torch.empty(math.ceil(size / 4), dtype=torch.int64, device=device)
    masks = torch.empty(len(seeds), size, dtype=torch.bool, device=device)
    for mask, seed in zip(masks, seeds, strict=True):
        numbers = bits.random_(-(1 << 63), None, generator=generator.manual_seed(seed)).view(torch.int16)
        torch.ge(numbers[:size], int(rate * (1 << 16)) - (1 << 15), out=mask)
    return masks.view(torch.uint8).view(-1, *shape)  # a CPU multiplies by bytes faster than by booleans
