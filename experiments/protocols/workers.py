"""Workers that execute a protocol's runs: this process, or one long-lived process per device."""

import logging
import multiprocessing
import os
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from coopkit.utils.allocator import reusing_freed_memory
from coopkit.utils.errors import ConfigError, CoopkitError, RunError
from coopkit.utils.logs import Console, hide_progress, logging_to
from coopkit.utils.registry import load_plugin
from coopkit.utils.signals import Stopped, follow_parent, handling, stopping_on_signals

Job = Callable[[], Any]

TIME_TO_SAVE = 30  # seconds that a stopped worker has to finish its step


class Here:
    """A worker that runs its jobs in the current process."""

    place = ""

    def start(self, job: Job) -> None:
        self.job = job

    def result(self) -> Any:
        return self.job()


class Worker:
    """A process that keeps its device and backbone between jobs.

    It starts with its first job, and restarts if it died.
    """

    def __init__(self, device: str, threads: int, plugins: Sequence[str]) -> None:
        self.place = " on the CPU" if device == "cpu" else f" on GPU {device}"
        self.settings = (device, threads, plugins)
        self.process: Any = None

    def start(self, job: Job) -> None:
        if not (self.process and self.process.is_alive()):
            context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
            self.pipe, theirs = context.Pipe()
            self.process = context.Process(target=_serve, args=(theirs, *self.settings))
            with handling([signal.SIGINT], signal.SIG_IGN):  # inherited, so the child ignores Ctrl-C during its imports
                self.process.start()
            theirs.close()
        with suppress(OSError):  # `result` reports a dead process
            self.pipe.send(job)

    def result(self) -> Any:
        try:
            result = self.pipe.recv()
        except (EOFError, OSError):
            self.process.join()
            code = self.process.exitcode
            how = f"was ended by signal {-code}, perhaps for lack of memory" if code < 0 else "failed, as shown above"
            raise RunError(f"The process{self.place} {how}. The same command continues from what was saved.") from None
        if isinstance(result, CoopkitError):
            raise result
        return result


def stop(workers: Sequence[Here | Worker]) -> None:
    """Stop all workers at once, so that they save their runs in parallel."""
    processes = [worker.process for worker in workers if isinstance(worker, Worker) and worker.process]
    try:
        for process in processes:
            process.terminate()
        for process in processes:
            process.join(TIME_TO_SAVE)
    finally:
        for process in processes:
            process.kill()
            process.join()


def workers_for(devices: Sequence[str | int], plugins: Sequence[str]) -> list[Here | Worker]:
    """Return a worker for each device: a GPU's number, `all` for every GPU, or `cpu`. A device may be repeated."""
    if not devices:
        return [Here()]
    gpus = [str(number) for number in range(torch.cuda.device_count())]
    names = [each for name in devices for each in (gpus if name == "all" and gpus else [str(name)])]
    if unknown := [name for name in names if name not in (*gpus, "cpu")]:
        known = f"Choose from: {', '.join(gpus)}, all, cpu" if gpus else "No GPU is visible, so the only one is cpu"
        raise ConfigError(f"There is no device {unknown[0]!r}. {known}.")
    return [Worker(name, max(1, torch.get_num_threads() // len(names)), plugins) for name in names]


def first_done(busy: Sequence[Any]) -> Here | Worker:
    if len(busy) == 1:
        return busy[0]
    ready = wait([worker.pipe for worker in busy])
    return next(worker for worker in busy if worker.pipe in ready)


def _serve(pipe: Connection, device: str, threads: int, plugins: Sequence[str]) -> None:
    follow_parent()
    multiprocessing.set_start_method(None, force=True)  # image loaders start as they would in the parent
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    else:
        torch.cuda.set_device(int(device))
    torch.set_num_threads(threads)
    hide_progress()
    for plugin in plugins:
        load_plugin(plugin)
    quiet = logging_to(Console(logging.WARNING))  # each run has its log.txt
    try:
        with stopping_on_signals(), reusing_freed_memory(), quiet, suppress(EOFError, BrokenPipeError):
            while job := pipe.recv():
                try:
                    result = job()
                except CoopkitError as error:
                    result = error
                pipe.send(result)
    except Stopped as stopped:
        signal.raise_signal(stopped.number)  # the run is saved, so exit with the signal
