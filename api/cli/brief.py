"""Brief console output for the commands that train on a user's own images."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from coopkit.utils.logs import log


@contextmanager
def brief(wanted: bool) -> Iterator[None]:
    """If `wanted`, hide the detailed training log from the console, but keep warnings and download messages."""

    def is_for_everyone(record: logging.LogRecord) -> bool:
        return record.name == "coopkit.fit" or record.module == "hub" or record.levelno >= logging.WARNING

    consoles = list(log.handlers) if wanted else []
    for console in consoles:
        console.addFilter(is_for_everyone)
    try:
        yield
    finally:
        for console in consoles:
            console.removeFilter(is_for_everyone)
