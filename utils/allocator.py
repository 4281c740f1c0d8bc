"""Tuning glibc's memory allocator for training."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

TRIM_THRESHOLD, MMAP_THRESHOLD = -1, -3
LARGEST_BLOCK = 32 << 20  # the largest mmap threshold that glibc picks by itself; its trim threshold is twice that
_users = 0


@contextmanager
def reusing_freed_memory() -> Iterator[None]:
    """Make glibc keep freed memory for reuse inside this context.

    By default glibc returns each step's activations to the system, and the resulting page faults take a sixth of a
    training step. The settings apply to the whole process and permanently turn off glibc's automatic tuning, so only
    the command line uses this. Library calls leave the allocator alone.
    """
    global _users
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(MMAP_THRESHOLD, LARGEST_BLOCK)
    libc.mallopt(TRIM_THRESHOLD, 1 << 30)
    _users += 1
    try:
        yield
    finally:
        _users -= 1
        if not _users:
            libc.mallopt(TRIM_THRESHOLD, 2 * LARGEST_BLOCK)
