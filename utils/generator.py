"""torch's random generator on the CPU, which all threads share."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

GENERATOR_LOCK = threading.RLock()  # without it, one thread could save and later restore another thread's seeded state


@contextmanager
def borrowed_generator() -> Iterator[torch.Generator]:
    """Yield the global generator, and restore its state afterwards. Only one thread at a time can be inside."""
    with GENERATOR_LOCK, torch.random.fork_rng(devices=[]):
        yield torch.default_generator
