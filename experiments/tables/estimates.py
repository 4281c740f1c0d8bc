"""Confidence intervals and paired tests for mean accuracies, over both seeds and test images."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import sqrt
from statistics import fmean, harmonic_mean
from typing import Any

import numpy as np

CALIBRATION_BINS = 15
LEAST_POWER = -12  # p values are clipped at 10 ** LEAST_POWER


@dataclass(frozen=True, eq=False)
class Sample:
    """The results of one setting on one set of images."""

    by_seed: Mapping[object, float]  # a method without training has the single seed None
    images: str = ""  # identifies the images and their order; empty if the predictions are unknown
    by_image: np.ndarray | None = None  # each image's accuracy in percent, averaged over the seeds


@dataclass(frozen=True)
class Estimate:
    """A statistic that is, to first order, a weighted sum of samples.

    Its variance has one term for the seeds and one for each set of images. Samples are summed per seed and per image
    before the variances are computed, so the test of a difference is a paired test.
    """

    mean: float
    terms: Sequence[tuple[float, Sample]]

    @classmethod
    def of(cls, sample: Sample) -> "Estimate":
        return cls(fmean(sample.by_seed.values()), [(1.0, sample)])

    def __sub__(self, other: "Estimate") -> "Estimate":
        return _weighted(self.mean - other.mean, [self, other], [1.0, -1.0])

    @property
    def images(self) -> set[str]:
        return {sample.images for _, sample in self.terms}

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% confidence interval."""
        if not self._variances:
            return None
        margin = self._margin(0.05)
        return self.mean - margin, self.mean + margin

    @property
    def p_value(self) -> float | None:
        """The two-sided p value for a true value of zero: the level at which the interval just reaches zero."""
        from scipy.optimize import brentq

        if not self._variances:
            return None
        if self._margin(10.0**LEAST_POWER) <= abs(self.mean):
            return 10.0**LEAST_POWER
        if self._margin(1.0) >= abs(self.mean):
            return 1.0
        return 10 ** brentq(lambda power: self._margin(10**power) - abs(self.mean), LEAST_POWER, 0)

    def _margin(self, level: float) -> float:
        """Return the interval's half-width, with a separate Student's t for each variance (Banerjee, 1961).

        With three seeds, Welch's single t gives only 92% coverage.
        """
        from scipy.special import stdtrit

        return sqrt(sum(variance * stdtrit(freedom, level / 2) ** 2 for variance, freedom in self._variances))

    @cached_property
    def _variances(self) -> list[tuple[float, int]]:
        """The variance terms with their degrees of freedom. Empty if the samples' seeds differ or nothing varies."""
        trained = [(weight, sample.by_seed) for weight, sample in self.terms if None not in sample.by_seed]
        if len({frozenset(values) for _, values in trained}) > 1:
            return []
        parts = self._image_variances()
        if trained and len(seeds := list(trained[0][1])) > 1:
            sums = [sum(weight * values[seed] for weight, values in trained) for seed in seeds]
            parts.append((float(np.var(sums, ddof=1)) / len(seeds), len(seeds) - 1))
        return [(variance, freedom) for variance, freedom in parts if variance > 1e-18]

    def _image_variances(self) -> list[tuple[float, int]]:
        """Return the variance term and its degrees of freedom for each set of images."""
        sets: dict[str, list[tuple[float, np.ndarray]]] = defaultdict(list)
        for weight, sample in self.terms:
            if sample.by_image is not None:
                sets[sample.images].append((weight, sample.by_image))
        parts = []
        for terms in sets.values():
            values = np.sum([weight * by_image for weight, by_image in terms], axis=0)
            freedom = max(1, len(values) - 1)
            # Add one pseudo-image with the opposite outcome, so that 12 right out of 12 still has an interval.
            squares = len(values) * float(values.var()) + (100 * max(abs(weight) for weight, _ in terms)) ** 2
            parts.append((squares / freedom / len(values), freedom))
        return parts


def mean_of(parts: Sequence[Estimate]) -> Estimate:
    return _weighted(fmean(part.mean for part in parts), parts, [1 / len(parts)] * len(parts))


def harmonic_mean_of(parts: Sequence[Estimate]) -> Estimate:
    """Return the harmonic mean of two figures, with its partial derivatives as the weights."""
    first, second = (part.mean for part in parts)
    weights = [2 * (other / (first + second)) ** 2 if first + second else 0.5 for other in (second, first)]
    return _weighted(harmonic_mean([first, second]), parts, weights)


def _weighted(mean: float, parts: Sequence[Estimate], weights: Sequence[float]) -> Estimate:
    pairs = zip(parts, weights, strict=True)
    return Estimate(mean, [(outer * inner, sample) for part, outer in pairs for inner, sample in part.terms])


def calibration_error(confidences: Any, correct: Any) -> float:
    """The expected calibration error in percent, over bins of equal width (Guo et al., 2017)."""
    confidences = np.asarray(confidences, dtype=float)
    bins = np.clip(np.ceil(confidences * CALIBRATION_BINS).astype(int) - 1, 0, CALIBRATION_BINS - 1)
    return 100 * float(np.abs(np.bincount(bins, np.asarray(correct) - confidences)).sum()) / len(confidences)
