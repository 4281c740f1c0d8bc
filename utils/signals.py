"""Handling Ctrl-C and SIGTERM as requests to stop, which can be deferred while work is being saved."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# Signals within this many seconds are one request, because launchers forward a signal that the whole job has received.
ECHO = 1.0

_request: tuple[int, float] | None = None  # the signal, and when it came
_put_off = False


class Stopped(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    """Raise `Stopped` on SIGINT or SIGTERM inside this context. A signal that is already ignored stays ignored."""
    global _request
    numbers = [number for number in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(number) != signal.SIG_IGN]
    try:
        with handling(numbers, _stop):
            yield
    except Exception as error:
        if _request:  # libraries turn an interruption into errors of their own
            raise Stopped(_request[0]) from error
        raise
    finally:
        _request = None


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Defer a request to stop until the end of this context, unless the request is repeated.

    An earlier request whose exception a library swallowed is also raised at the end.
    """
    global _put_off
    before, _put_off = _put_off, True
    try:
        yield
    finally:
        _put_off = before
    if _request and not before:
        raise Stopped(_request[0])


@contextmanager
def handling(numbers: list[signal.Signals], handler: Any) -> Iterator[None]:
    """Install a signal handler inside this context. Only the main thread can, so in other threads this does nothing."""
    in_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in numbers if in_main}
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, signal.SIG_DFL if old is None else old)


def follow_parent() -> None:
    """Make a worker process ignore Ctrl-C, which its parent handles, and exit when its parent dies.

    An orphaned worker would hold on to its memory, its GPU and the lock on a run folder.
    """

    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()


def _stop(number: int, _frame: object) -> None:
    global _request
    if _request is None:
        _request = (number, time.monotonic())
        if not _put_off:
            raise Stopped(number)
    elif time.monotonic() - _request[1] > ECHO:
        raise Stopped(number)
