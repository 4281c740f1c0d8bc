"""A library's image encoder, with access to its blocks if it is a vision transformer."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from coopkit.backbones.acceleration import Kernels
from coopkit.clip.encoder import Chunked
from coopkit.clip.kernels import Linear, is_plain
from coopkit.clip.pooling import pool
from coopkit.clip.weights import sample_digest


@dataclass
class _Pass:
    """What one forward pass needs from the blocks. A position is the number of blocks that have already run."""

    wanted: Sequence[int] = ()
    start: int = 0
    entering: Tensor | None = None  # the states at `start`
    stop: int | None = None
    states: dict[int, Tensor] = field(default_factory=dict)

    def reached(self, number: int, states: Tensor) -> None:
        if number in self.wanted:
            self.states[number] = states
        if number == self.stop:
            raise _Stopped


class _Stopped(Exception):
    pass


_PASS: ContextVar[_Pass | None] = ContextVar("pass", default=None)


class LibraryEncoder(Chunked):
    """A `LayeredEncoder` if `depth` is above 0, and otherwise an `ImageEncoder`."""

    least_chunk = 8

    def __init__(
        self,
        run: Callable[[Tensor], Tensor],
        parts: Sequence[nn.Module],
        image_size: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        """`run` computes features [B, D] from pixels, by means of the modules `parts`."""
        self.run, self.dtype = run, dtype
        self.kernels = Kernels(device, dtype)
        self.substitutes: Mapping[Linear, nn.Module] = {}
        blocks = largest_stack([part.to(device) for part in parts])
        pixels = torch.zeros(1, 3, image_size, image_size, device=device)
        with _watching(blocks) as calls:
            last_block: set[Tensor] = set(blocks[-1].parameters()) if blocks else set()
            features = self.kernels.survey(lambda: self.run(pixels), last_block)
        if features.ndim != 2:
            raise ValueError(f"it gives an image features of shape {list(features.shape[1:])}, not one vector.")
        self.feature_size = features.shape[1]
        # A vision transformer passes tokens [B, L, W] of one shape through each of its blocks.
        shapes = {shape for call in calls for shape in call[:2]}
        is_vit = len(calls) == len(blocks) and len(shapes) == 1 and len(min(shapes)) == 3 and min(shapes)[0] == 1
        self.blocks = blocks if is_vit else []
        self.depth = len(self.blocks)
        self.length: int = min(shapes)[1] if is_vit else 256  # without tokens, it only sizes the chunks
        self.width = min(shapes)[2] if is_vit else 0
        for number, block in enumerate(self.blocks):
            block.forward = partial(_through, block.forward, number, calls[number][2])

    @property
    def device(self) -> torch.device:
        return self.kernels.device

    def encode(self, pixels: Tensor, layers: Sequence[int] = (), below: tuple[int, Tensor] | None = None) -> Tensor:
        def encode(images: slice) -> Tensor:
            asked = _Pass(layers, below[0], below[1][images].float()) if below else _Pass(layers)
            features = self._run(pixels[images], asked).float()
            return torch.cat([features, *(self._pool(asked.states[layer].float()) for layer in layers)], dim=1)

        return encode(slice(None)) if is_plain() else self.in_chunks(encode, len(pixels), self.length)

    def states(self, pixels: Tensor, blocks: int) -> Tensor:
        asked = _Pass([blocks], stop=blocks)
        with suppress(_Stopped):
            self._run(pixels, asked)
        return asked.states[blocks]

    def linears(self, block: int) -> dict[str, Linear]:
        """The layers are named after their weights' values, because libraries rename their modules between releases."""
        named: dict[str, Linear] = {}
        for weight in self.blocks[block].parameters():
            if weight in self.kernels.linears:
                name = "linear_" + sample_digest(weight).hex()[:8]
                named[name + "_" * sum(other.startswith(name) for other in named)] = self.kernels.linears[weight]
        return dict(sorted(named.items()))

    def substituted(self, substitutes: Mapping[Linear, nn.Module]) -> "LibraryEncoder":
        other = copy.copy(self)
        other.substitutes = substitutes
        return other

    def _run(self, pixels: Tensor, asked: _Pass) -> Tensor:
        token = _PASS.set(asked)
        try:
            with self.kernels.running(self.substitutes, all_tokens=not self.depth or self.depth in asked.wanted):
                return self.run(pixels)
        finally:
            _PASS.reset(token)

    def _pool(self, states: Tensor) -> Tensor:
        others = self.length - math.isqrt(self.length) ** 2  # the class token and registers precede the patches' square
        return pool(states[:, others:]).flatten(1)


def _through(forward: Callable[..., Any], number: int, extras: int | None, x: Tensor, *args: Any, **keys: Any) -> Any:
    """A block's forward pass, as the present `_Pass` wants it. Some blocks return `extras` beside their states."""
    asked = _PASS.get() or _Pass()
    if number < asked.start:
        return x if extras is None else (x, *[None] * extras)
    if number == asked.start:
        x = x if asked.entering is None else asked.entering
        asked.reached(number, x)
    output = forward(x, *args, **keys)
    asked.reached(number + 1, output if extras is None else output[0])
    return output


def largest_stack(parts: Sequence[nn.Module]) -> list[nn.Module]:
    """Find the list of modules of one type that has the most parameters."""
    lists = [inner for part in parts for inner in part.modules() if isinstance(inner, nn.ModuleList | nn.Sequential)]
    stacks = [stack for stack in lists if len(set(map(type, stack))) == 1]
    return list(max(stacks, key=lambda stack: sum(map(torch.numel, stack.parameters())), default=nn.ModuleList()))


@contextmanager
def _watching(blocks: Sequence[nn.Module]) -> Iterator[list[tuple[Any, Any, int | None]]]:
    """For each call of a block: the shapes of its input and output, and its number of further outputs."""
    calls: list[tuple[Any, Any, int | None]] = []

    def note(block: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        first, extras = (output[0], len(output) - 1) if isinstance(output, tuple) else (output, None)
        calls.append((getattr(inputs[0], "shape", ()) if inputs else (), getattr(first, "shape", ()), extras))

    hooks = [block.register_forward_hook(note) for block in blocks]
    yield calls
    for hook in hooks:
        hook.remove()
