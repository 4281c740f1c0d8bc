"""What a report needs of predictions.jsonl, from one pass that keeps no line."""

import heapq
import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from coopkit.utils.errors import DataError


@dataclass(frozen=True)
class Example:
    path: str
    label: str
    prediction: str
    confidence: float
    before: str = ""  # G2D: the classifier's own answer, which `confidence` then belongs to


class MostConfident:
    """The `size` examples of highest confidence, and among equals the first ones."""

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
    routes: dict[str, Route] = field(default_factory=lambda: defaultdict(Route))

    @property
    def all_routes(self) -> Route:
        return Route(*map(sum, zip(*(vars(route).values() for route in self.routes.values()), strict=True)))

    def add(self, line: dict[str, Any]) -> tuple[str, str]:
        """Returns the true and the predicted name."""
        path, label, prediction = (str(line[key]) for key in ("path", "label", "prediction"))
        if label != prediction:
            self.mistakes.add(Example(path, label, prediction, float(line["confidence"])))
        if "prior" in line and "route" in line:
            # By class number, as in results.json: names may repeat.
            prior, name = line["prior"], str(line["route"])
            before = prior["classes"][0] == line["class"]
            after = line[name]["class"] == line["class"] if name in ("verifier", "generator") else before
            route = self.routes[name]
            route.images += 1
            route.right_before += before
            route.rescued += after > before
            route.broken += after < before
            if before != after:
                example = Example(path, label, prediction, float(prior["probabilities"][0]), str(line["candidates"][0]))
                (self.rescued if after else self.broken).add(example)
        return label, prediction


def read_predictions(file: Path, examples: int) -> tuple[Predictions, Counter[tuple[str, str]]]:
    """Up to `examples` of each kind, and how often each true name got each predicted one."""
    predictions = Predictions(MostConfident(examples), MostConfident(examples), MostConfident(examples))
    try:
        with file.open(encoding="utf-8-sig") as lines:
            return predictions, Counter(predictions.add(json.loads(line)) for line in lines if line.strip())
    except OSError as error:
        raise DataError(f"Cannot read {file}: {error.strerror}. Check its permissions.") from error
    except (ValueError, LookupError, TypeError) as error:
        raise DataError(f"{file} is damaged. Restore it, or evaluate the run again in another folder.") from error
