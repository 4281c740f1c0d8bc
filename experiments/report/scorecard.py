"""The report on a single classifier, for `fit --report` and `evaluate --report`."""

import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path, PurePath
from typing import NamedTuple

from coopkit.predictions import Evaluation, HeldOut, Prediction
from coopkit.report.charts import Chart, Line, line_chart
from coopkit.report.confusion import confusion_of, distinct_names
from coopkit.report.frame import check_replaceable, write_page
from coopkit.report.thumbnails import Thumbnails
from coopkit.utils.errors import RunError
from coopkit.utils.files import writing_to

FEW_IMAGES, WEAK, SEVERAL_MISTAKES = 5, 90.0, 2  # thresholds for advising that a class needs more images
THRESHOLDS, POINTS = (0.5, 0.8, 0.9, 0.95), 100


class Outcome(NamedTuple):
    label: int
    predicted: int
    confidence: float
    unknown: bool


class Picture(NamedTuple):
    path: str
    label: str
    suggested: str | None
    badge: str
    other: str | None = None  # the path of the image that it is a copy of
    clear: bool = False  # whether the evidence against a label is strong


@dataclass(frozen=True)
class Training:
    """The facts about training, which only the report of `fit` has."""

    sizes: Counter[int]  # training images, by label
    held_out: HeldOut | None
    precision: float
    kept: float | None  # the share of images that `predict` expects to keep at that precision


@dataclass(frozen=True)
class ClassRow:
    name: str
    trained: int | None
    correct: int
    total: int
    taken_for: str | None  # the most frequent wrong prediction

    @property
    def accuracy(self) -> float:
        return 100 * self.correct / self.total if self.total else 0

    @property
    def need(self) -> str | None:
        """The reason why the class needs more images, or None."""
        if not self.total:
            return "not tested"
        if self.accuracy < WEAK and self.total - self.correct >= SEVERAL_MISTAKES:
            return "often missed"
        return "few images" if self.trained is not None and self.trained < FEW_IMAGES else None


def check_report(report: str | os.PathLike[str], others: Iterable[str | os.PathLike[str] | None] = ()) -> Path:
    """Return the path, or raise if no report can be written there. `others` are the command's other outputs."""
    path = Path(report).expanduser().absolute()
    if os.path.realpath(path) in (os.path.realpath(other) for other in others if other):
        raise RunError(f"{report} is the name of another output too. Give the report a name of its own.")
    check_replaceable(path)
    with writing_to(path), tempfile.TemporaryFile(dir=path.parent):
        return path


def write_evaluation_report(
    page: Path,
    evaluation: Evaluation,
    predictions: Sequence[Prediction],
    labels: Sequence[int],
    source: str,
    origins: Mapping[str, str],
) -> None:
    """Write the report of `evaluate`, whose suspects are the mistakes and the unknown images.

    `labels` are the indices of the true classes.
    """
    names, pairs = predictions[0].classes, list(zip(labels, predictions, strict=True))
    suspects = []
    for label, one in sorted(pairs, key=lambda pair: -pair[1].confidence):
        if one.index != label or one.unknown:
            badge = "unknown" if one.unknown else f"{one.confidence:.0%} sure"
            suspects.append(Picture(one.path or "", names[label], one.label if one.index != label else None, badge))
    outcomes = [Outcome(label, one.index, one.confidence, one.unknown) for label, one in pairs]
    write_scorecard(page, source, names, evaluation, outcomes, suspects, origins)


def write_scorecard(
    page: Path,
    source: str,
    classes: Sequence[str],
    evaluation: Evaluation | None,
    outcomes: Sequence[Outcome],
    suspects: Sequence[Picture],
    origins: Mapping[str, str],
    repeats: Sequence[Picture] = (),
    training: Training | None = None,
) -> None:
    """Write the page. `evaluation` summarises the `outcomes`, and `origins` maps temporary files to display names."""
    names = distinct_names(dict(enumerate(classes)))
    counts = Counter((one.label, one.predicted) for one in outcomes)
    known = sorted((one for one in outcomes if not one.unknown), key=lambda one: -one.confidence)
    write_page(
        "scorecard.html",
        page,
        title=PurePath(os.path.abspath(source)).name,  # noqa: PTH100 (a link keeps its name)
        evaluation=evaluation,
        training=training,
        classes=_class_rows(counts, names, training),
        confusion=confusion_of(counts, names),
        curve=_precision_curve(known, len(outcomes)) if known else None,
        thresholds=_thresholds(known, len(outcomes)),
        unknown=len(outcomes) - len(known),
        suspects=suspects,
        repeats=repeats,
        thumbnail=Thumbnails(),
        origins=origins,
    )


def _class_rows(counts: Counter[tuple[int, int]], names: Mapping[int, str], own: Training | None) -> list[ClassRow]:
    """Return a row per class: first those that need more images, then by rising accuracy."""
    totals, taken_for = Counter[int](), dict[int, str]()
    for (label, predicted), count in counts.most_common():
        totals[label] += count
        if predicted != label:
            taken_for.setdefault(label, names[predicted])
    rows = [
        ClassRow(name, own.sizes[label] if own else None, counts[label, label], totals[label], taken_for.get(label))
        for label, name in names.items()
    ]
    return sorted(rows, key=lambda row: (not (own or row.total), not row.need, row.accuracy))


def _precision_curve(known: Sequence[Outcome], total: int) -> Chart:
    """Plot precision against coverage. `known` is sorted by confidence, and ties are kept or dropped together."""
    hits = list(accumulate(one.label == one.predicted for one in known))
    ends = [n for n in range(len(known)) if n + 1 == len(known) or known[n + 1].confidence < known[n].confidence]
    points = [(100 * (n + 1) / total, 100 * hits[n] / (n + 1)) for n in ends[:: -(1 + len(ends) // POINTS)][::-1]]
    lines = [Line("95% right", 7, [(0, 95), (100, 95)], dashed=True), Line("precision", 0, points)]
    ticks = {float(share): f"{share}%" for share in range(0, 101, 25)}
    return line_chart("Labels that are right, %, by the share of images kept", lines, ticks, from_zero=False)


def _thresholds(known: Sequence[Outcome], total: int) -> list[tuple[float, float, float]]:
    """Return (threshold, percent kept, percent correct among those) for each threshold that keeps any image."""
    kept = {least: [one.label == one.predicted for one in known if one.confidence >= least] for least in THRESHOLDS}
    return [(least, 100 * len(hits) / total, 100 * sum(hits) / len(hits)) for least, hits in kept.items() if hits]
