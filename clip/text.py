"""CLIP's text encoder, on packed text."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from coopkit.clip.encoder import Encoder, Memory
from coopkit.clip.kernels import additive_mask, frozen
from coopkit.clip.packing import PackedText
from coopkit.clip.transformer import LayerNorm, Transformer
from coopkit.clip.weights import Weights


class TextEncoder(Encoder):
    def __init__(self, weights: Weights, end_token: int, dtype: torch.dtype) -> None:
        tensors = weights.tensors
        layers = Transformer.from_tensors(tensors.under("transformer"), weights.text_heads, weights.quick_gelu, dtype)
        super().__init__(layers, LayerNorm(tensors.under("ln_final")), tensors["text_projection"], dtype)
        self.token_embedding = frozen(tensors["token_embedding.weight"])
        self.positions = frozen(tensors["positional_embedding"])
        self.end_token = end_token
        self.context_length = len(self.positions)

    @property
    def special_embedding(self) -> Tensor:
        return self.token_embedding[self.end_token]

    def forward(self, text: PackedText, context: Tensor | None = None, deep: Sequence[Tensor] = ()) -> Tensor:
        """Return the unnormalised features [..., C, D].

        context: the learned vectors [..., M, W] that the text refers to. All texts are encoded once per leading index.
        deep: prompts [K, W] that overwrite the K tokens after the start token, in the second, third, ... layer.
        """
        if any(len(prompts) >= text.shared for prompts in deep):
            raise ValueError("Deep prompts can only overwrite tokens that all texts share.")
        contexts = None if context is None else context.reshape(-1, *context.shape[-2:])
        copies = 1 if contexts is None else len(contexts)
        row_count, length = text.tokens.shape

        def embed(part: slice) -> Tensor:
            index = _numbers(text, part)
            return self.embed(text, index % row_count, contexts, index // row_count)

        if contexts is not None and contexts.requires_grad and contexts.shape[1] > length:
            # With class-specific contexts, embed all rows at once. Otherwise each chunk would allocate a gradient for
            # the contexts of all classes.
            rows = embed(slice(0, copies * row_count)).unbind()
            features = _encode(self, text, lambda part: torch.stack(rows[part]), copies, deep)
        else:
            features = _encode(self, text, embed, copies, deep)
        return features[0] if context is None else features.view(*context.shape[:-2], len(text), -1)

    @torch.no_grad()
    def states_below(self, top: Encoder, text: PackedText) -> Tensor:
        """Return the frozen activations [R, L, W] that enter a `trainable_top`."""
        layers = self.transformer.below(self.depth - top.depth)
        return self.in_chunks(
            lambda rows: layers(self.embed(text, rows), additive_mask(text.visible(rows), self.dtype)),
            *text.tokens.shape,
        )

    def through(self, top: Encoder, text: PackedText, states: Tensor) -> Tensor:
        """Return the unnormalised features [C, D] that `top` computes from the result of `states_below`."""
        return _encode(top, text, lambda rows: states[rows])[0]

    def embed(
        self, text: PackedText, rows: Tensor | slice, contexts: Tensor | None = None, which: Tensor | None = None
    ) -> Tensor:
        """The first layer's input, [rows, L, W]. Row i takes its learned vectors from contexts[which[i]]."""
        tokens = text.tokens[rows]
        x = F.embedding(tokens.clamp(min=0), self.token_embedding)
        if contexts is not None and which is not None:
            slots = which[:, None] * contexts.shape[1] + (~tokens).clamp(min=0)
            x = torch.where(tokens[..., None] < 0, F.embedding(slots, contexts.flatten(0, 1)), x)
        return x + F.embedding(text.positions[rows], self.positions)

    @torch.no_grad()
    def remember(self, text: PackedText) -> Memory:
        """Cache the activations of a frozen pass for read-only prompts. Every process computes them for all texts."""
        kept = [
            self.projection.new_empty(*text.tokens.shape, 2 * self.width, dtype=self.dtype) for _ in range(self.depth)
        ]

        def encode(rows: slice) -> Tensor:
            record: list[Tensor] = []
            mask = additive_mask(text.visible(rows), self.dtype)
            states = self.transformer(self.embed(text, rows), mask, record=record, rows=text.end_tokens[rows])
            for whole, part in zip(kept, record, strict=True):
                whole[rows] = part
            return states

        chunks = self.chunks(slice(0, len(text.tokens)), text.tokens.shape[1])
        states = torch.cat([encode(rows) for rows in chunks]).flatten(0, 1)[text.order]
        return Memory(F.normalize(self.project(states), dim=-1), [layer.flatten(0, 1) for layer in kept], text.paths)


def _numbers(text: PackedText, part: slice) -> Tensor:
    return torch.arange(part.start, part.stop, device=text.tokens.device)


def _encode(
    encoder: Encoder,
    text: PackedText,
    inputs: Callable[[slice], Tensor],
    copies: int = 1,
    deep: Sequence[Tensor] = (),
) -> Tensor:
    """Return the features [copies, C, D]. `inputs` gives the first layer's input for a slice of all copies' rows."""
    row_count, length = text.tokens.shape

    def encode(part: slice) -> Tensor:
        rows = _numbers(text, part) % row_count
        x, mask = inputs(part), additive_mask(text.visible(rows), encoder.dtype)
        return encoder.transformer(x, mask, deep=deep, deep_at=1, rows=text.end_tokens[rows])

    states = encoder.in_chunks(encode, copies * row_count, length).view(copies, -1, encoder.width)
    return encoder.project(states.index_select(1, text.order))
