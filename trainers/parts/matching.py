"""Matches the classes that a model is asked to score with those that it was trained on."""

from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from coopkit.utils.text import name_key


def trained_rows(names: Sequence[str], trained: Sequence[str]) -> Tensor:
    """Return the index [C] of each of `names` in `trained`, or -1 for an unseen class."""
    rows = {key: row for row, key in enumerate(_keys(trained))}
    return torch.tensor([rows.get(key, -1) for key in _keys(names)])


def _keys(names: Sequence[str]) -> Iterator[tuple[str, int]]:
    """Classes that share a name are told apart by their order."""
    seen: Counter[str] = Counter()
    for key in map(name_key, names):
        seen[key] += 1
        yield key, seen[key]
