"""Loading batches of transformed images. torch is imported lazily, because listing the datasets imports this."""

from __future__ import annotations

import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import islice, repeat
from typing import TYPE_CHECKING, Any

from coopkit.datasets.datum import Datum
from coopkit.utils.errors import DataError, RunError
from coopkit.utils.images import open_image
from coopkit.utils.signals import follow_parent

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

Job = tuple[Sequence[int], int | None]  # the indices of a batch, and its seed


def load_batches(
    items: Sequence[Datum],
    batches: Iterable[Sequence[int]],
    transform: Callable[[Image], Tensor],
    *,
    seed: int | Iterable[int | None] | None = None,
    workers: int = 0,
    pin_memory: bool = False,
) -> Iterator[dict[str, Any]]:
    """Yield a dict of `img`, `label`, `domain`, `impath` and `index` for each list of indices in `batches`.

    `seed` is one seed, or one per batch. With it, an image's augmentation depends only on the seed and the image's
    index, so it does not change with the number of workers or after resuming, and the global generator is not used.
    """
    for batch in batches_or_errors(items, batches, transform, seed, workers, pin_memory):
        if isinstance(batch, DataError):
            raise batch
        yield batch


def batches_or_errors(
    items: Sequence[Datum],
    batches: Iterable[Sequence[int]],
    transform: Callable[[Image], Tensor],
    seed: int | Iterable[int | None] | None,
    workers: int,
    pin_memory: bool,
) -> Iterator[dict[str, Any] | DataError]:
    """Like `load_batches`, but yield the error in place of a batch with an unreadable image, and continue."""
    jobs = zip(batches, seed if isinstance(seed, Iterable) else repeat(seed), strict=False)
    workers = min(workers, len(batches)) if isinstance(batches, Sized) else workers
    load = _in_threads if workers and not _can_fork() else _in_processes
    with explaining_dead_workers():
        yield from load(_BatchReader(items, transform), jobs, workers, pin_memory)


def _can_fork() -> bool:
    """Return whether workers can be forked. Other start methods rerun a script that has no `__main__` guard."""
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return method == "fork" and not multiprocessing.current_process().daemon  # a pool's worker cannot have children


def _in_processes(reader: Any, jobs: Iterator[Job], workers: int, pin_memory: bool) -> Iterable[Any]:
    import torch
    from torch.utils.data import DataLoader

    generator = torch.Generator()  # DataLoader would otherwise draw its workers' seeds from the global one
    generator.seed()
    return DataLoader(
        reader,
        sampler=jobs,
        batch_size=None,
        num_workers=workers,
        pin_memory=pin_memory,
        generator=generator,
        worker_init_fn=_start_worker,
    )


def _in_threads(reader: Any, jobs: Iterator[Job], workers: int, pin_memory: bool) -> Iterable[Any]:
    """Load the batches in threads. Pillow and NumPy release the GIL while they decode and resize."""
    with ThreadPoolExecutor(workers) as pool:
        submitted = (pool.submit(reader.__getitem__, job) for job in jobs)
        ahead = deque(islice(submitted, workers))
        while ahead:
            batch = ahead.popleft().result()
            ahead.extend(islice(submitted, 1))
            yield batch | {"img": batch["img"].pin_memory()} if pin_memory and isinstance(batch, dict) else batch


@contextmanager
def explaining_dead_workers() -> Iterator[None]:
    """Turn the death of a DataLoader worker into a RunError.

    torch raises that error from a signal handler, so it can appear anywhere in the code that uses the batches.
    """
    try:
        yield
    except RuntimeError as error:
        if "DataLoader worker (pid" not in str(error):
            raise
        raise RunError(
            "A process that loads images died, most likely for lack of memory or of space in /dev/shm. "
            "Lower DATALOADER.NUM_WORKERS, or set it to 0."
        ) from error


def _start_worker(_number: int) -> None:
    follow_parent()
    # A scheduler sends SIGTERM to every process of a job. A non-zero exit status would abort the parent's last step.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))


@dataclass(frozen=True)
class _BatchReader:
    items: Sequence[Datum]
    transform: Callable[[Image], Tensor]

    def __getitem__(self, job: Job) -> dict[str, Any] | DataError:
        import torch

        indices, seed = job
        try:
            images = [self._read(index, seed) for index in indices]
        except DataError as error:
            return error  # if raised in a worker, its message would be buried in a traceback
        items = [self.items[index] for index in indices]
        return {
            "img": torch.stack(images),
            "label": torch.tensor([item.label for item in items]),
            "domain": torch.tensor([item.domain for item in items]),
            "impath": [item.impath for item in items],
            "index": torch.tensor(list(indices)),
        }

    def _read(self, index: int, seed: int | None) -> Tensor:
        from coopkit.utils.seeding import SeededDraws

        image = open_image(self.items[index].impath)
        with nullcontext() if seed is None else SeededDraws(seed, index):
            return self.transform(image)
