"""Calibrates confidences, and flags unknown images, which belong to none of the classes. See docs/users/trust.md."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from coopkit.engine.device import own_precision
from coopkit.engine.steps import Decision, Scores, Step
from coopkit.engine.trust.bursts import members
from coopkit.engine.trust.other_things import RejectOtherThings

REFERENCES = 4096  # the maximum number of references, the training images whose features a model stores
FITTED_ON = 8192  # the maximum number of held-out images used for calibration
# An image is unknown if it lies outside the radius of every reference. The radius is the QUANTILE of the training
# images' nearest-neighbour distances, plus a margin that is wider when there are few images. It is at least OF_CLASS
# times the median nearest-neighbour distance within the reference's class.
QUANTILE, MARGIN, FEW_IMAGES, OF_CLASS = 0.95, 1.3, 3.0, 1.3
SMALLEST_RADIUS, LARGEST_RADIUS, WIDEST_MARGIN = 1e-4, 0.6, 0.06  # unrelated photos are not much farther apart
USUAL, LEAST_STRANGENESS = 0.5, 0.2  # the strangeness of a typical image, and the lower bound when scaling logits
STEEPNESS, LEAST_KNOWN = 40, 0.01
# A small sample cannot show that errors are very rare, so a softer softmax is mixed in with the weight TAIL.
TAIL, TAIL_TEMPERATURE = 0.03, 4.0
PRIOR_DEVIATION = 0.5  # the standard deviation of the Gaussian prior on the log of the logit scale


@dataclass(frozen=True)
class OutOfFold:
    """Out-of-fold predictions for N labelled images.

    Where `tested` is true, the logits come from a model that was fitted without the image's fold.
    """

    features: Tensor  # [N, D], of unit length
    labels: Tensor  # [N]
    folds: Tensor  # [N]
    logits: Tensor  # [N, C]
    tested: Tensor  # [N], boolean


@dataclass(frozen=True)
class Calibration:
    """A fitted calibration. It holds only tensors and numbers, so that its `vars` can be stored in a model file."""

    references: Tensor  # [R, D]
    radii: Tensor  # [R]
    labels: Tensor  # [R]: each reference's class index in the model
    factor: float  # the inverse temperature for an image of typical strangeness
    confidences: Tensor  # of the held-out images that are not unknown, highest first
    right: Tensor  # whether each of those images was classified correctly
    tested: int  # the number of held-out images, including unknown ones

    def strangeness(self, features: Tensor) -> Tensor:
        """Return the smallest distance to a reference, in units of its radius. Above 1, the image is unknown."""
        return ((1 - F.normalize(features, dim=-1) @ self.references.float().T) / self.radii).amin(1)

    def __call__(self, logits: Tensor, strangeness: Tensor) -> tuple[Tensor, Tensor]:
        """Return the probabilities [N, C], which get flatter as strangeness grows, and the confidences [N]."""
        logits = logits * (self.factor * USUAL / strangeness.clamp(LEAST_STRANGENESS, 2))[:, None]
        among = (1 - TAIL) * logits.softmax(-1) + TAIL * (logits / TAIL_TEMPERATURE).softmax(-1)
        known = (1 / (1 + strangeness.clamp(0, 2) ** STEEPNESS)).clamp(min=LEAST_KNOWN)
        return known[:, None] * among + (1 - known[:, None]) / logits.shape[1], known * among.amax(1)

    def for_classes(self, rows: Sequence[int]) -> "Calibration | None":
        """Adapt the calibration to a new list of classes. `rows` holds each one's old index, or -1 if it is new.

        The held-out statistics are kept only if the set of classes is unchanged. Return None if no reference is left.
        """
        match = self.labels[:, None] == torch.tensor(rows)
        if not (kept := match.any(1)).any():
            return None
        other = replace(self, references=self.references[kept], radii=self.radii[kept])
        other = replace(other, labels=match[kept].int().argmax(1))
        same = kept.all() and min(rows) >= 0
        return other if same else replace(other, confidences=self.confidences[:0], right=self.right[:0], tested=0)

    def threshold(self, precision: float) -> tuple[float, float | None]:
        """Return the lowest confidence threshold that reaches `precision`, and the fraction of images that pass it.

        Both the accuracy and the mean confidence of the held-out images that pass must reach the precision. Without
        held-out images, the threshold is the precision itself and the fraction is None.
        """
        if not self.tested:
            return precision, None
        counts = torch.arange(1, len(self.right) + 1)
        reached = torch.minimum(self.right.cumsum(0), self.confidences.cumsum(0)) >= precision * counts
        if not reached.any():
            return max(precision, float(self.confidences[:1].sum()) + 1e-6), 0.0
        kept = int(counts[reached][-1])
        return float(self.confidences[kept - 1]), kept / self.tested


def calibrate(images: OutOfFold, trained: Tensor) -> tuple[Calibration, Tensor]:
    """Fit a calibration, and return it with each image's strangeness relative to the references of other folds.

    `trained` [N] marks the images that may be used as references.
    """
    everything = torch.arange(len(images.labels))
    rows = _spread_over_classes(everything[trained], images.labels)
    references, labels = images.features[rows].half(), images.labels[rows]
    columns = references.float().T

    def distances(part: Tensor) -> Tensor:
        """Return the cosine distances to all references. Those in the image's own fold are infinite."""
        between = 1 - F.normalize(images.features[part].float(), dim=-1) @ columns
        return between.masked_fill_(images.folds[part, None] == images.folds[rows], torch.inf)

    tested = _evenly(everything[images.tested], FITTED_ON)
    between = distances(rows)
    radius = _radius(between.amin(1))
    # Training may have pulled the training images closer together than new images will be.
    if len(tested) and not images.tested[rows].any():
        radius = max(radius, _radius(distances(tested).amin(1)))
    within = between.masked_fill_(labels[:, None] != labels, torch.inf).amin(1)
    radii = torch.full([len(rows)], radius)
    for own in members(labels):
        if within[own].isfinite().all():
            radii[own] = max(radius, OF_CLASS * float(within[own].median()))
    radii = radii.clamp(SMALLEST_RADIUS, LARGEST_RADIUS)
    strangeness = torch.cat([(distances(part) / radii).amin(1) for part in everything.split(1024)])

    plain = Calibration(references, radii, labels, 1.0, torch.zeros(0), torch.zeros(0, dtype=torch.bool), 0)
    if not len(known := tested[strangeness[tested] <= 1]):
        return plain, strangeness
    logits = images.logits[known]
    right = logits.argmax(1) == images.labels[known]
    fitted = replace(plain, factor=_best_factor(plain, logits, strangeness[known], right))
    confidences, order = fitted(logits, strangeness[known])[1].sort(descending=True)
    return replace(fitted, confidences=confidences, right=right[order], tested=len(tested)), strangeness


def _best_factor(plain: Calibration, logits: Tensor, strangeness: Tensor, right: Tensor) -> float:
    """Return the MAP estimate of the logit scale, given which held-out predictions were correct."""

    def loss(logarithm: float) -> float:
        confidence = replace(plain, factor=torch.e**logarithm)(logits, strangeness)[1].clamp(1e-3, 1 - 1e-3)
        prior = (logarithm / PRIOR_DEVIATION) ** 2 / 2
        return float(F.binary_cross_entropy(confidence, right.float(), reduction="sum")) + prior

    coarse = min((n / 3 for n in range(-9, 10)), key=loss)
    return torch.e ** min((coarse + n / 24 for n in range(-6, 7)), key=loss)


def _radius(distances: Tensor) -> float:
    if not len(finite := distances[distances.isfinite()]):
        return LARGEST_RADIUS
    usual = float(finite.quantile(QUANTILE))
    return min(MARGIN * usual, usual + WIDEST_MARGIN) + usual * FEW_IMAGES / len(finite) ** 2


def _evenly(rows: Tensor, most: int) -> Tensor:
    return rows if len(rows) <= most else rows[torch.linspace(0, len(rows) - 1, most).long()]


def _spread_over_classes(rows: Tensor, labels: Tensor) -> Tensor:
    """Select about REFERENCES rows, balanced over classes, with at least one of each and all of a small class."""
    classes = [rows[own] for own in members(labels[rows])]
    left, kept = REFERENCES, []
    for done, own in enumerate(sorted(classes, key=len)):
        kept.append(_evenly(own, max(1, left // (len(classes) - done))))
        left -= len(kept[-1])
    return torch.cat(kept).sort().values


class Calibrate(Step):
    """Calibrates the probabilities and flags unknown images. It never changes a label.

    If the predicted class has no training images, the image's strangeness is used only if `by_text` also rejects it.
    """

    needs_features = True

    def __init__(self, calibration: Calibration, classes: int, by_text: RejectOtherThings | None = None) -> None:
        self.by_text = by_text
        self.calibration = replace(calibration, references=calibration.references.float())
        self.has_images = torch.zeros(classes, dtype=torch.bool).index_fill(0, calibration.labels, True)

    def judge(self, features: Tensor, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the probabilities [N, C], the confidences [N], and whether each image is unknown [N]."""
        judged = self.has_images[logits.argmax(1)]
        if self.by_text:
            judged = judged | (self.by_text.margin(features) < 0)
        strangeness = torch.where(judged, self.calibration.strangeness(features), USUAL)
        return *self.calibration(logits, strangeness), strangeness > 1

    @own_precision()
    def __call__(self, scores: Scores) -> Scores:
        assert scores.features is not None
        probabilities, confidences, unknown = self.judge(scores.features, scores.logits)
        judged = zip(scores.decisions, confidences.tolist(), unknown.tolist(), strict=True)
        decisions = [Decision(old.label, confidence, {"unknown": flag}) for old, confidence, flag in judged]
        return replace(scores.with_decisions(decisions), probabilities=probabilities)
