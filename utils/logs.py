"""The log and the progress bar."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from tqdm.auto import tqdm

log = logging.getLogger("coopkit")


class Console(logging.Handler):
    """Prints above the progress bars; warnings go to standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
        try:
            tqdm.write(self.format(record), file=stream)
            stream.flush()
        except (OSError, UnicodeError):  # a closed pipe or a narrow terminal must not end a night's training
            pass


@contextmanager
def logging_to(handler: logging.Handler) -> Iterator[None]:
    level = log.level
    log.setLevel(min(log.getEffectiveLevel(), logging.INFO))
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        handler.close()


def progress_bar(name: str, total: int, done: int = 0, unit: str = "image") -> tqdm:
    """Shown in a terminal or a notebook, and left out where the output goes to a file."""
    return tqdm(desc=name, total=total, initial=done, unit=unit, disable=None, leave=False, dynamic_ncols=True)


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
