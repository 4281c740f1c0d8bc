"""Shards the encoders' work across processes.

Every process runs the same code on the full batch and on all classes. The inputs are split only inside an encoder, and
the outputs are gathered immediately, so a method sees the same tensors as it would in a single process.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_sharing = False  # not thread-local, because CUDA runs the backward pass in a separate thread


@contextmanager
def sharing(on: bool) -> Iterator[None]:
    """While sharing is on, all processes of torch's default group must make the same calls to the encoders."""
    global _sharing
    before, _sharing = _sharing, on
    try:
        yield
    finally:
        _sharing = before


def process_count() -> int:
    return dist.get_world_size() if _sharing else 1


def process_rank() -> int:
    return dist.get_rank() if _sharing else 0


def own_part(count: int) -> slice:
    """Return this process's shard of `count` inputs."""
    return _parts(count)[process_rank()]


def _parts(count: int) -> list[slice]:
    """Split the inputs into equal, non-empty shards, so that all processes build the same autograd graph.

    The last shards may overlap.
    """
    size = -(-count // process_count())
    stops = [min((rank + 1) * size, count) for rank in range(process_count())]
    return [slice(stop - size, stop) for stop in stops]


def gather(part: Tensor, count: int) -> Tensor:
    """Gather the outputs of each process's `own_part` into the outputs [count, ...] of all inputs."""
    if process_count() == 1:
        return part
    parts = zip(_Gather.apply(part), _parts(count), strict=True)
    return torch.cat([outputs[rank * len(part) - inputs.start :] for rank, (outputs, inputs) in enumerate(parts)])


def average_gradients(parameters: Iterable[Tensor]) -> None:
    """Register hooks that average each gradient across processes, in both `backward` and `autograd.grad`."""

    def average(gradient: Tensor) -> Tensor:
        return _summed(gradient).div_(process_count()) if process_count() > 1 else gradient

    for parameter in parameters:
        if parameter.requires_grad and process_count() > 1:
            parameter.register_hook(average)


class _Gather(torch.autograd.Function):
    """A differentiable all-gather. Its gradient is that of the sum of the processes' losses, which are all equal."""

    @staticmethod
    def forward(ctx: Any, part: Tensor) -> Tensor:
        parts = part.new_empty(process_count(), *part.shape)
        dist.all_gather(list(parts), part.contiguous())
        return parts

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _summed(gradient)[dist.get_rank()]


def _summed(tensor: Tensor) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total
