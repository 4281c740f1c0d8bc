"""Summarising predictions.jsonl for a report, in one streaming pass."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from coopkit.report.confusion import Confusion, confusion_of, distinct_names
from coopkit.tables.records import RunRecord, damaged
from coopkit.utils.run_files import PREDICTIONS


@dataclass(frozen=True)
class Example:
    path: str
    label: int
    prediction: int
    confidence: float
    before: int | None = None  # G2D only: the classifier's own prediction, which `confidence` refers to


class MostConfident:
    """Keeps the `size` most confident examples. Earlier examples win ties."""

    def __init__(self, size: int) -> None:
        self.size, self.count = size, 0
        self._heap: list[tuple[float, int, Example]] = []

    def add(self, example: Example) -> None:
        self.count += 1
        push = heapq.heappush if len(self._heap) < self.size else heapq.heappushpop
        push(self._heap, (example.confidence, -self.count, example))

    @property
    def examples(self) -> list[Example]:
        return [example for *_, example in sorted(self._heap, reverse=True)]


@dataclass
class Route:
    """The images that took one of G2D's routes."""

    images: int = 0
    right_before: int = 0
    rescued: int = 0
    broken: int = 0

    @property
    def right_after(self) -> int:
        return self.right_before + self.rescued - self.broken


@dataclass
class Predictions:
    mistakes: MostConfident
    rescued: MostConfident
    broken: MostConfident
    names: dict[int, str]  # of the classes, by number
    counts: Counter[tuple[int, int]] = field(default_factory=Counter)  # by (true class, predicted class)
    routes: dict[str, Route] = field(default_factory=lambda: defaultdict(Route))

    @property
    def confusion(self) -> Confusion:
        return confusion_of(self.counts, self.names)

    @property
    def all_routes(self) -> Route:
        return Route(*map(sum, zip(*(vars(route).values() for route in self.routes.values()), strict=True)))

    def add(self, line: dict[str, Any]) -> None:
        """Count one prediction. Classes are identified by number, as in results.json, because names may repeat."""
        path, label, prediction = str(line["path"]), int(line["class"]), int(line["predicted_class"])
        self.names.setdefault(label, str(line["label"]))
        self.names.setdefault(prediction, str(line["prediction"]))
        self.counts[label, prediction] += 1
        if label != prediction:
            self.mistakes.add(Example(path, label, prediction, float(line["confidence"])))
        if "prior" in line and "route" in line:
            prior, name = line["prior"], str(line["route"])
            first = int(prior["classes"][0])
            self.names.setdefault(first, str(line["candidates"][0]))
            before, after = first == label, prediction == label
            route = self.routes[name]
            route.images += 1
            route.right_before += before
            route.rescued += after > before
            route.broken += after < before
            if before != after:
                example = Example(path, label, prediction, float(prior["probabilities"][0]), first)
                (self.rescued if after else self.broken).add(example)


def read_predictions(record: RunRecord, names: Mapping[int, str], examples: int) -> Predictions:
    """Read the predictions, keeping up to `examples` of each kind. `names` covers the classes that have images."""
    predictions = Predictions(MostConfident(examples), MostConfident(examples), MostConfident(examples), dict(names))
    try:
        for line in record.predictions():
            predictions.add(line)
    except (ValueError, LookupError, TypeError) as error:
        raise damaged(record.folder / PREDICTIONS) from error
    predictions.names = distinct_names(predictions.names)
    return predictions
