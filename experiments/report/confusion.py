"""A view of the confusion matrix whose size does not depend on the number of classes."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

MATRIX_CLASSES, PAIRS = 16, 16


@dataclass(frozen=True)
class Row:
    name: str
    total: int
    counts: list[int]  # predictions of each class in the matrix
    others: int  # predictions of all other classes


@dataclass(frozen=True)
class Pair:
    label: str
    prediction: str
    count: int
    total: int  # images of the true class


@dataclass(frozen=True)
class Confusion:
    rows: list[Row]
    classes: int
    pairs: list[Pair]  # the most frequent mistakes
    mistakes: int


def distinct_names(names: Mapping[int, str]) -> dict[int, str]:
    """Append the class number to names that several classes share."""
    repeats = Counter(names.values())
    return {label: f"{name} (class {label})" if repeats[name] > 1 else name for label, name in names.items()}


def confusion_of(counts: Counter[tuple[int, int]], names: Mapping[int, str]) -> Confusion:
    """Build the view from the number of images for each (true class, predicted class) pair.

    With many classes, the matrix shows only those in the most frequent mistakes, with confused classes adjacent.
    """
    totals: Counter[int] = Counter()
    for (label, _), count in counts.items():
        totals[label] += count
    wrong = [(pair, count) for pair, count in counts.most_common() if pair[0] != pair[1]]
    confused = [label for pair, _ in wrong for label in pair]
    everything = sorted({*totals, *confused})
    shown = everything if len(everything) <= MATRIX_CLASSES else list(dict.fromkeys(confused))[:MATRIX_CLASSES]
    rows = []
    for label in shown:
        cells = [counts[label, prediction] for prediction in shown]
        rows.append(Row(names[label], totals[label], cells, totals[label] - sum(cells)))
    listed = min(PAIRS, 2 * len(shown))  # about as tall as the matrix
    pairs = [Pair(names[label], names[other], count, totals[label]) for (label, other), count in wrong[:listed]]
    return Confusion(rows, len(everything), pairs, sum(count for _, count in wrong))
