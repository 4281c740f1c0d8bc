"""The log and the progress bar."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from pathlib import Path

from tqdm.auto import tqdm

from coopkit.utils.text import printable

log = logging.getLogger("coopkit")
OF_TRAINING = "of_training"  # marks a log record about training, which is irrelevant to a user who only predicts


def _encodable(record: logging.LogRecord) -> bool:
    """Escape file names that are not valid UTF-8, which would break the caller's own log handlers."""
    record.msg, record.args = record.getMessage().encode(errors="backslashreplace").decode(), None
    return True


log.addFilter(_encodable)


class Console(logging.Handler):
    """Prints above the progress bars; warnings go to standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
        try:
            tqdm.write(printable(self.format(record), keep="\n\t"), file=stream)
            stream.flush()
        except (OSError, UnicodeError):  # a closed pipe or an encoding error must not abort training
            pass


class LogFile(logging.Handler):
    """Appends to a file. If the disk is full, lines are dropped, and the run's next save reports the error."""

    def __init__(self, path: Path) -> None:
        super().__init__(logging.INFO)
        self.path = path

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError), self.path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            print(self.format(record), file=file)


@contextmanager
def logging_to(handler: logging.Handler) -> Iterator[None]:
    """Send records of level INFO and above to `handler`, without changing what the caller's own handlers receive."""
    with nullcontext() if log.getEffectiveLevel() <= logging.INFO else _lowered(isinstance(handler, Console)):
        log.addHandler(handler)
        try:
            yield
        finally:
            log.removeHandler(handler)
            handler.close()


class _Callers(logging.Handler):
    """Forwards a record to the caller's handlers if the logger would have done so before its level was lowered."""

    def __init__(self) -> None:
        super().__init__()
        self.logger = logging.Logger(log.name, log.level)
        self.logger.parent, self.logger.propagate, self.logger.handlers = log.parent, log.propagate, list(log.handlers)

    def emit(self, record: logging.LogRecord) -> None:
        has_own_level = record.name != log.name and logging.getLogger(record.name).level
        if has_own_level or record.levelno >= self.logger.getEffectiveLevel():
            self.logger.callHandlers(record)


@contextmanager
def _lowered(shows_warnings: bool) -> Iterator[None]:
    callers, handlers = _Callers(), log.handlers
    if shows_warnings:  # otherwise Python's last-resort handler would print them a second time
        callers.logger.addHandler(logging.NullHandler())
    log.handlers, log.propagate = [callers], False
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.setLevel(callers.logger.level)
        log.handlers, log.propagate = handlers, callers.logger.propagate


class _Bar(tqdm):
    monitor_interval = 0  # tqdm would leave a thread behind in the caller's process
    hidden = False


def hide_progress() -> None:
    """Hide all progress bars, for a process that shares its terminal with others."""
    _Bar.hidden = True


def _disable() -> bool | None:
    """Return tqdm's argument of that name, where None hides a bar outside a terminal."""
    return _Bar.hidden or (False if "ipykernel" in sys.modules else None)  # a notebook's streams are not terminals


@contextmanager
def transformers_bars(wanted: bool) -> Iterator[None]:
    """Hide the progress bars of transformers or, if they are `wanted`, show them only where ours are shown."""
    from transformers.utils.logging import set_tqdm_hook

    disable = _disable() if wanted else True
    before = set_tqdm_hook(lambda make, arguments, keys: make(*arguments, **keys | {"disable": disable}))
    try:
        yield
    finally:
        set_tqdm_hook(before)


def progress_bar(name: str, total: int, done: int = 0, unit: str = "image") -> tqdm:
    """Return a progress bar that is shown in a terminal or a notebook, and hidden if the output is redirected."""
    hide = _disable()
    return _Bar(None, name, total, initial=done, unit=unit, disable=hide, leave=False, dynamic_ncols=True, miniters=1)


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
