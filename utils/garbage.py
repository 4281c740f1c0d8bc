"""Keeping Python's garbage collector from slowing down start-up."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collecting() -> Iterator[None]:
    """Pause garbage collection inside this context.

    Importing torch or transformers creates a million long-lived objects, which the collector would scan many times.
    """
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            if not gc.get_freeze_count():
                gc.freeze()
                gc.unfreeze()  # freezing and unfreezing moves the new objects to the oldest generation without a scan
            gc.enable()
