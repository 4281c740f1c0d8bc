"""Code that the image and text encoders share: the output projection, chunking, and read-only prompts."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from coopkit.clip.kernels import additive_mask, frozen
from coopkit.clip.shards import gather, own_part
from coopkit.clip.transformer import LayerNorm, Transformer

CHUNK_TOKENS = {"cpu": 1024}  # small enough for a chunk to fit in the CPU cache
GPU_CHUNK_TOKENS = 16384
SHARES_AUXILIARY = ("cpu",)  # devices that compute auxiliary prompts once, as arithmetic outweighs kernel launches
ACTIVATION_BYTES = 2 << 30  # the activations that one call keeps for the backward pass; further chunks are recomputed


@dataclass(frozen=True)
class Memory:
    """The cached keys and values of a frozen pass over N inputs. Read-only prompts attend to them."""

    features: Tensor  # [N, D], unit length
    keys_values: list[Tensor]  # per layer, [tokens, 2W]
    tokens: Tensor  # [N, S]: each input's rows of `keys_values`; -1 is padding

    def reader(self, inputs: slice) -> tuple[Callable[[int], Tensor], Tensor]:
        """Return a function from a layer to these inputs' keys and values [n, S, 2W], and a mask [n, 1, S].

        The mask is false for padding.
        """
        tokens = self.tokens[inputs]
        rows = tokens.clamp(min=0)
        return lambda layer: F.embedding(rows, self.keys_values[layer]), (tokens >= 0)[:, None]


@dataclass(frozen=True)
class Auxiliary:
    """Extra prompts, A in number, that the K main prompts may attend to. They produce no features themselves."""

    prompts: Tensor  # [A, W]
    seen_by_main: Tensor  # [K, A], boolean
    seen_by_auxiliary: Tensor  # [A, A], boolean
    reads_input: bool

    def visible_in_one_pass(self, real: Tensor) -> Tensor:
        """Return the mask [N, K + A, S + K + A] of all prompts, given the input's padding mask [N, 1, S]."""
        unread = (len(self.seen_by_main), 0)  # nothing attends to the main prompts
        main = _beside(real, F.pad(self.seen_by_main, unread))
        return torch.cat([main, _beside(real & self.reads_input, F.pad(self.seen_by_auxiliary, unread))], dim=1)


class Chunked:
    """Mixin for a transformer that processes its inputs in chunks."""

    least_chunk = 1  # a batch of up to this many inputs is never split
    width: int
    depth: int
    dtype: torch.dtype

    @property
    def device(self) -> torch.device:
        raise NotImplementedError

    def chunks(self, inputs: slice, tokens_each: int) -> list[slice]:
        """Split the inputs into equal chunks, of the size that suits the device."""
        count = inputs.stop - inputs.start
        most = max(self.least_chunk, CHUNK_TOKENS.get(self.device.type, GPU_CHUNK_TOKENS) // tokens_each)
        size = -(-count // -(-count // most))
        return [slice(start, min(start + size, inputs.stop)) for start in range(inputs.start, inputs.stop, size)]

    def in_chunks(self, encode: Callable[[slice], Tensor], count: int, tokens_each: int) -> Tensor:
        """Run `encode` on `count` inputs in chunks. In a multi-process run, each process encodes its own shard.

        Chunks beyond ACTIVATION_BYTES use gradient checkpointing, which bounds memory and gives the same gradients.
        """
        own = own_part(count)
        bytes_each = tokens_each * self.width * self.depth * (8 + 9 * self.dtype.itemsize)
        parts = []
        for inputs in self.chunks(own, tokens_each):
            if torch.is_grad_enabled() and (inputs.stop - own.start) * bytes_each > ACTIVATION_BYTES:
                parts.append(checkpoint(encode, inputs, use_reentrant=False, preserve_rng_state=False))
            else:
                parts.append(encode(inputs))
        return gather(torch.cat(parts), count)


class Encoder(Chunked, nn.Module):
    def __init__(self, transformer: Transformer, norm: LayerNorm, projection: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.transformer = transformer
        self.norm = norm
        self.projection = frozen(projection)
        self.dtype = dtype
        self.width, self.feature_size = projection.shape
        self.depth = len(transformer.blocks)

    @property
    def device(self) -> torch.device:
        return self.projection.device

    @property
    def special_embedding(self) -> Tensor:
        """The embedding of the token that CLIP reads its feature from, [W]."""
        raise NotImplementedError

    def enter(self, x: Tensor) -> Tensor:
        """Apply whatever precedes the first layer to the embeddings."""
        return x

    def project(self, x: Tensor) -> Tensor:
        """Project final states [..., W] to unnormalised features [..., D]."""
        return self.norm(x) @ self.projection

    def trainable_top(self, layer: int) -> "Encoder":
        """Return a trainable copy of the layers from `layer` on, with the final norm and the projection."""
        layers = Transformer(list(self.transformer.blocks)[layer:])
        return deepcopy(Encoder(layers, self.norm, self.projection.detach(), self.dtype)).requires_grad_()

    def read(
        self,
        memory: Memory,
        prompts: Tensor,
        auxiliary: Auxiliary | None = None,
        then: Callable[[Tensor], Tensor] = lambda features: features,
    ) -> Tensor:
        """Return the unnormalised features [N, K, D] of K prompts [K, W] that attend to each input without changing it.

        `then` is applied to each chunk's features. If it reduces them, the full [N, K, D] tensor is never held in
        memory.
        """
        count, shared = len(prompts), None
        if auxiliary and not auxiliary.reads_input and self.device.type in SHARES_AUXILIARY:
            shared = self._keys_values(auxiliary)
        elif auxiliary:  # one pass for both kinds of prompt does more arithmetic, but launches fewer kernels
            prompts = torch.cat([prompts, auxiliary.prompts])

        def encode(inputs: slice) -> Tensor:
            of_input, real = memory.reader(inputs)
            keys_values, visible = of_input, real
            if auxiliary and shared:
                visible = _beside(real, auxiliary.seen_by_main)

                def keys_values(layer: int) -> Tensor:
                    return torch.cat([of_input(layer), shared[layer].expand(len(real), -1, -1)], dim=1)
            elif auxiliary:
                visible = auxiliary.visible_in_one_pass(real)

            x, mask = self.enter(prompts).expand(len(real), -1, -1), additive_mask(visible, self.dtype)
            states = self.transformer(x, mask, memory=keys_values, read_only=len(prompts) == count)
            return then(self.project(states[:, :count]))

        return self.in_chunks(encode, len(memory.tokens), len(prompts))

    def _keys_values(self, auxiliary: Auxiliary) -> list[Tensor]:
        """Return each layer's keys and values of auxiliary prompts that ignore the input, so all inputs share them."""
        record: list[Tensor] = []
        mask = additive_mask(auxiliary.seen_by_auxiliary[None], self.dtype)
        self.transformer(self.enter(auxiliary.prompts)[None], mask, record=record)
        return record


def _beside(real: Tensor, seen: Tensor) -> Tensor:
    """Concatenate the input's mask [N, 1, S] and the auxiliary prompts' mask [K, A] into one mask [N, K, S + A]."""
    return torch.cat([real.expand(-1, len(seen), -1), seen.expand(len(real), -1, -1)], dim=-1)
