"""Naming runs by the settings in which they differ."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


def differing(settings: Sequence[Mapping[str, Any]], where_stated: bool = False) -> list[str]:
    """Return the keys on which the runs differ.

    With `where_stated`, a run that lacks a key does not count as differing.
    """
    keys = dict.fromkeys(key for each in settings for key in each)
    return [key for key in keys if len({each.get(key) for each in settings if key in each or not where_stated}) > 1]


def row_name(name: str, settings: Mapping[str, Any]) -> str:
    """Return a name like `GPE (K=3, OPTIM.LR=0.1)`. The trainer's own keys are shown without their prefix."""
    short = {key.split(".", 2)[-1] if key.startswith("TRAINER.") else key: value for key, value in settings.items()}
    words = [f"{key}={value}" for key, value in short.items() if value is not None]
    return f"{name} ({', '.join(words)})" if words else name


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> dict[Any, list[T]]:
    """Group the items by key, in order of first appearance."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups
