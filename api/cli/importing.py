"""The guard under which every command imports torch."""

from collections.abc import Iterator
from contextlib import contextmanager

from coopkit.utils.garbage import without_collecting
from coopkit.utils.signals import uninterrupted


@contextmanager
def importing() -> Iterator[None]:
    """Defer Ctrl-C, which can abort the process while torch is imported, and pause the garbage collector for speed."""
    with uninterrupted(), without_collecting():
        yield
