"""The result types of the Python API."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coopkit.utils.errors import ConfigError, DataError


@dataclass(frozen=True)
class Prediction:
    label: str
    confidence: float  # the probability that the label is right
    path: str | None  # None for an image that was given in memory
    index: int = field(repr=False)  # the label's position in `classes`, whose names may repeat
    classes: Sequence[str] = field(repr=False)
    probabilities: NDArray[np.float32] = field(repr=False, compare=False)  # one for each of `classes`
    route: str | None = None  # with a verifier, what decided: clip, verifier, generator or fallback
    unknown: bool = False  # whether the image looks like none of the classes; `label` is still the nearest one

    @property
    def scores(self) -> dict[str, float]:
        """Each class's probability before any verifier, highest first. A repeated name gets its highest value."""
        scores: dict[str, float] = {}
        for index in self._ranking():
            scores.setdefault(self.classes[index], float(self.probabilities[index]))
        return scores

    def top(self, k: int) -> list[tuple[str, float]]:
        """Return up to `k` labels with their confidences: the prediction, and then the next most probable classes."""
        if k < 1:
            raise ConfigError(f"Cannot give the top {k} classes. Ask for 1 or more.")
        others = [index for index in self._ranking()[:k] if index != self.index][: k - 1]
        verified = self.route and not self.unknown
        known = 1.0 if verified else min(1.0, self.confidence / float(self.probabilities.max()))
        ranked = ((self.classes[n], known * float(self.probabilities[n])) for n in others)
        return [(self.label, self.confidence), *ranked]

    def _ranking(self) -> NDArray[np.intp]:
        return np.argsort(-self.probabilities, kind="stable")


@dataclass(frozen=True)
class Unreadable:
    """What `Classifier.stream` yields in the place of an image that it cannot read."""

    path: str | None
    error: DataError


@dataclass(frozen=True)
class Evaluation:
    """Accuracies and F1 are in percent."""

    accuracy: float
    macro_f1: float
    correct: int
    total: int
    per_class: dict[str, float] = field(repr=False)  # the accuracy of each class that has images
    interval: tuple[float, float] = (0.0, 100.0)  # the 95% interval of the accuracy
    unknown: int = 0  # images that were marked unknown; their labels count like any other
    trained_on: int | None = 0  # the number of images that the model was trained on, or None if it does not record them
    # The results per split, if there are several.
    splits: dict[str, "Evaluation"] = field(default_factory=dict, repr=False)
    # The results on the images not trained on, if the model was trained on only some.
    unseen: "Evaluation | None" = field(default=None, repr=False)

    @classmethod
    def of(
        cls, labels: Sequence[int], predicted: Sequence[int], names: Sequence[str], folds: Sequence[Hashable] = ()
    ) -> "Evaluation":
        """Compute the metrics. Images in one fold, such as a burst, are not independent, which widens the interval."""
        from coopkit.engine.model.metrics import classification_metrics

        figures = classification_metrics(labels, predicted, names)
        per_class = {row["name"]: row["accuracy"] for row in figures["per_class"]}
        interval = _interval([a == b for a, b in zip(labels, predicted, strict=True)], folds or range(len(labels)))
        return cls(figures["accuracy"], figures["macro_f1"], figures["correct"], figures["total"], per_class, interval)

    def __str__(self) -> str:
        low, high = self.interval
        return f"{self.accuracy:.1f}% ({self.correct:,} of {self.total:,}; 95% interval {low:.1f} to {high:.1f})"


def _interval(right: Sequence[bool], folds: Sequence[Hashable]) -> tuple[float, float]:
    """Return the Wilson interval in percent, using the effective sample size implied by the variance among folds."""
    sizes, hits = Counter(folds), Counter(fold for fold, hit in zip(folds, right, strict=True) if hit)
    total, share, z = len(right), sum(right) / len(right), 1.959964
    count = total**2 / sum(size**2 for size in sizes.values())  # if the images of a fold are all right or all wrong
    if variance := sum((hits[fold] - share * size) ** 2 for fold, size in sizes.items()) / total**2:
        count = min(total, max(count, share * (1 - share) / variance * (1 - 2 / len(sizes))))
    centre = (share + z**2 / (2 * count)) / (1 + z**2 / count)
    half = z * (share * (1 - share) / count + z**2 / (4 * count**2)) ** 0.5 / (1 + z**2 / count)
    return 100 * max(0.0, min(share, centre - half)), 100 * min(1.0, max(share, centre + half))


@dataclass(frozen=True)
class VerifierEffect:
    """The accuracy with a verifier, in percent, and the numbers of labels that it corrected and made wrong."""

    accuracy: float
    rescued: int
    broken: int

    def __str__(self) -> str:
        return f"{self.accuracy:.1f}% ({self.rescued:,} rescued, {self.broken:,} broken)"


@dataclass(frozen=True)
class VerifierCheck:
    """What `Classifier.check_verifier` found."""

    without: Evaluation
    present: VerifierEffect  # with the settings that the verifier was given
    best: VerifierEffect  # with the threshold and weight that did best, which is optimistic
    expected: VerifierEffect  # each image judged with a threshold and weight that were chosen on other images
    helps: bool  # whether the expected gain is larger than its standard error
    best_settings: dict[str, Any]

    @property
    def settings(self) -> dict[str, Any]:
        """Arguments for `with_verifier`: the best ones if the verifier helps, or else a threshold that turns it off."""
        return self.best_settings if self.helps else {"theta_high": 0.0}


@dataclass(frozen=True)
class HeldOut:
    """The accuracy of a fitted model and of its zero-shot backbone, on the same held-out images."""

    trained: Evaluation
    zero_shot: Evaluation | None  # None if the backbone has no text encoder
    source: str = "a held-out fifth"  # or "cross-validation" or "the test split"
    untested: tuple[str, ...] = ()  # the classes that no held-out image belongs to

    @classmethod
    def from_plain(cls, stored: dict[str, Any]) -> "HeldOut":
        """Rebuild an instance from its `dataclasses.asdict`."""
        plain = Evaluation(**stored["zero_shot"]) if stored["zero_shot"] else None
        return cls(Evaluation(**stored["trained"]), plain, stored["source"], stored["untested"])

    def __str__(self) -> str:
        plain = f", zero-shot {self.zero_shot.accuracy:.1f}%" if self.zero_shot else ""
        shown = ", ".join(self.untested[:10]) + f" and {len(self.untested) - 10:,} more" * (len(self.untested) > 10)
        untested = f"\nNot tested, for lack of a separate image: {shown}" if self.untested else ""
        return f"Accuracy on held-out images: trained {self.trained}{plain}, by {self.source}{untested}"
