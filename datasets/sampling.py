"""CoOp's few-shot sampler and its base/new split."""

import random
from collections.abc import Iterable
from dataclasses import replace

from coopkit.datasets.datum import Datum
from coopkit.utils.errors import unknown_name

MAX_VAL_SHOTS = 4


def by_class(items: Iterable[Datum]) -> list[list[Datum]]:
    """Group the items by label, in order of first appearance, which is needed to reproduce CoOp's sample."""
    groups: dict[int, list[Datum]] = {}
    for item in items:
        groups.setdefault(item.label, []).append(item)
    return list(groups.values())


def sample_shots(items: Iterable[Datum], shots: int, rng: random.Random) -> list[Datum]:
    """Sample `shots` items per class. A class with fewer items is kept whole, without drawing from `rng`."""
    return [item for group in by_class(items) for item in (group if len(group) < shots else rng.sample(group, shots))]


def sample_few_shot(train: list[Datum], val: list[Datum], shots: int, seed: int) -> tuple[list[Datum], list[Datum]]:
    """Return the training and validation images that CoOp picks with this seed."""
    rng = random.Random(seed)
    return sample_shots(train, shots, rng), sample_shots(val, min(shots, MAX_VAL_SHOTS), rng)


def class_range(num_classes: int, subset: str) -> range:
    """Return the labels of `all`, `base` or `new`. With an odd number of classes, base gets the extra one."""
    middle = (num_classes + 1) // 2
    ranges = {"all": range(num_classes), "base": range(middle), "new": range(middle, num_classes)}
    if subset not in ranges:
        raise unknown_name("DATASET.SUBSAMPLE_CLASSES", subset, ranges)
    return ranges[subset]


def keep_classes(items: Iterable[Datum], labels: range) -> list[Datum]:
    """Keep the items whose label is in `labels`, in order, and renumber the labels from 0."""
    kept = [item for item in items if item.label in labels]
    return [replace(item, label=item.label - labels.start) for item in kept] if labels.start else kept
