"""Independent parts of a training step, as parallel branches of its CUDA graph.

A few images or short texts leave most of a large GPU idle, so the image and the text encoder can run side by side.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch
from torch import Tensor

_branching: ContextVar[bool] = ContextVar("branching", default=False)


@cache
def stream(device: torch.device, number: int) -> torch.cuda.Stream:
    """Return a cached stream. Graphs share these few streams, because cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


@contextmanager
def branching() -> Iterator[None]:
    """Make `in_parallel` use separate streams. Use this only while capturing a graph.

    Outside a graph, Python is the bottleneck, and more streams would only add overhead.
    """
    token = _branching.set(True)
    try:
        yield
    finally:
        _branching.reset(token)


def in_parallel(*jobs: Callable[[], Tensor]) -> list[Tensor]:
    """Run the jobs and return their results. They must be independent: no two may compute one cached property."""
    if not _branching.get():
        return [job() for job in jobs]
    main = torch.cuda.current_stream()
    branches = [stream(main.device, number) for number in range(1, 1 + len(jobs))]
    results = []
    for job, branch in zip(jobs, branches, strict=True):
        branch.wait_stream(main)
        with torch.cuda.stream(branch):  # autograd runs each operation's backward pass on the stream of its forward
            results.append(job())
    for result, branch in zip(results, branches, strict=True):
        main.wait_stream(branch)
        result.record_stream(main)  # so that the branch does not reuse this memory while the loss still reads it
    return results
