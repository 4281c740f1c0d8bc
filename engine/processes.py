"""One run in several processes, as torchrun starts them. `clip/shards.py` divides the encoders' work among them."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from coopkit.clip.shards import process_count, process_rank, sharing
from coopkit.utils.errors import CoopkitError, RunError
from coopkit.utils.logs import hide_progress, log

T = TypeVar("T")
R = TypeVar("R")

PATIENCE = timedelta(hours=2)  # timeout for an unresponsive process; one that has exited is detected at once
ERROR = "error"


@contextmanager
def joined() -> Iterator[None]:
    """Within this context, torchrun's processes cooperate on each run. An error in one process ends all of them."""
    store, rank, count = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"coopkit/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    nccl = torch.cuda.is_available() and dist.is_nccl_available()
    backend = "cpu:gloo,cuda:nccl" if nccl else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=count, timeout=PATIENCE)
    if rank:
        log.disabled = True
        hide_progress()
    try:
        with sharing(True):
            yield
            from_each(None)  # a barrier, so that no process reports success before the results are written
    except CoopkitError as error:
        with suppress(RuntimeError):
            store.set(ERROR, json.dumps(str(error)))  # a file's name need not be valid UTF-8
        raise
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo" not in str(error).lower():
            raise
        raise RunError(_why_another_ended(store, error)) from error
    dist.destroy_process_group()  # skipped after an error, when NCCL could hang; exiting closes the connections too


def _why_another_ended(store: dist.Store, error: RuntimeError) -> str:
    with suppress(RuntimeError):  # the store may have been hosted by the process that exited
        if store.check([ERROR]):
            return json.loads(store.get(ERROR))
    return (
        "Another process of this run has ended, or cannot be reached. Its own output may say why. "
        f"The same command continues from what was saved.\ntorch says: {str(error).splitlines()[0]}"
    )


def leads() -> bool:
    """Return whether this is process 0, the leader, which logs, and reads and writes the run's files."""
    return process_rank() == 0


def from_leader(job: Callable[[], T]) -> T:
    """Run `job` in the leader only, and broadcast its result or its `CoopkitError` to every process."""
    if process_count() == 1:
        return job()
    box: list[Any]
    try:
        box = [job() if leads() else None]
    except CoopkitError as error:
        box = [error]
    dist.broadcast_object_list(box)
    if isinstance(box[0], CoopkitError):
        raise box[0]
    return box[0]


def from_each(value: T) -> list[T]:
    """Gather `value` from every process, ordered by rank."""
    values = [value] * process_count()
    if process_count() > 1:
        dist.all_gather_object(values, value)
    return values


def divided(job: Callable[[Sequence[T]], Sequence[R]], inputs: Sequence[T]) -> list[R]:
    """Compute `job(inputs)` by splitting the inputs among the processes, and return all results in order.

    `job` must return one result per input. While it runs, the processes do not share the encoders' work.
    """
    count, mine = process_count(), inputs[process_rank() :: process_count()]
    with sharing(False):
        results = job(mine) if mine else []
    parts = from_each(results)
    return [parts[n % count][n // count] for n in range(len(inputs))]


def check_agreement(facts: Mapping[str, Any]) -> None:
    """Raise an error if the processes differ in their settings or inputs, since that would mix two different runs."""
    first, *others = from_each(facts)
    for rank, own in enumerate(others, start=1):
        if different := [name for name in {**first, **own} if first.get(name) != own.get(name)]:
            raise RunError(
                f"Processes 0 and {rank} differ in {', '.join(different)}. "
                "Give every machine the same command, data, weights and kind of device."
            )
