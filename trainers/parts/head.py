"""A linear classifier on blocks of features and on text scores, fitted in closed form. See docs/users/ridge.md."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress

import torch
import torch.nn.functional as F
from torch import Tensor

from coopkit.engine.trust.bursts import members
from coopkit.trainers.parts.evidence import Mixture, best_mixture
from coopkit.trainers.parts.least_squares import CHUNK, Regression, regress

SCALE = 12.0  # converts regression scores to logits
TEXT_SHARPNESS, TEXT_CENTRING = 25.0, 0.75
SAMPLE_CLASSES, SAMPLE_IMAGES = 30, 480  # the approximate size of the sample on which the mixture is chosen
# If the text slope is below WEAK_SLOPE, the first block's prior share is multiplied by WITHOUT_NAMES.
WEAK_SLOPE, WITHOUT_NAMES = 1.0, 4.0
# An additional backbone is dropped if it gets less than LEAST_SHARE of the mixture, or if the first backbone alone
# makes no leave-one-out error on at least CONVINCING images.
LEAST_SHARE, CONVINCING = 0.15, 40


@dataclass(frozen=True)
class Block:
    """A group of feature columns, which is normalised to unit length for each image."""

    columns: slice
    share: float  # its prior weight in the mixture
    backbone: int


@dataclass(frozen=True)
class Data:
    """N training images. The images of a burst together count as one, and each fold is held out as a whole."""

    features: Tensor  # [N, D]
    blocks: Sequence[Block]
    cosines: Tensor  # [N, C], between the images and the class names
    labels: Tensor
    bursts: Tensor
    folds: Tensor

    @cached_property
    def mean(self) -> Tensor:
        return torch.stack([part.float().sum(0) for part in self.features.split(CHUNK)]).sum(0) / len(self.labels)

    @cached_property
    def scale(self) -> Tensor:
        """The factors [D] that give each centred block a total variance of 1."""
        squares = torch.stack([(part - self.mean).square().sum(0) for part in self.features.split(CHUNK)]).sum(0)
        variances = [squares[block.columns].sum() / max(len(self.labels) - 1, 1) for block in self.blocks]
        return self.by_column(torch.stack(variances).clamp(min=1e-8).rsqrt())

    @cached_property
    def text_bias(self) -> Tensor:
        """Offsets [C] that remove most of the backbone's bias towards some class names in this domain."""
        return -TEXT_CENTRING * self.cosines.mean(0)

    def by_column(self, values: Tensor) -> Tensor:
        return values.repeat_interleave(torch.tensor([b.columns.stop - b.columns.start for b in self.blocks]))


def text_scores(cosines: Tensor, text_bias: Tensor) -> Tensor:
    """Zero-shot probabilities, softer than the backbone's own."""
    return (TEXT_SHARPNESS * (cosines + text_bias)).softmax(-1)


def choose_mixture(data: Data) -> Mixture:
    """Choose the mixture on a sample. An additional backbone that contributes too little gets zero weights."""
    rows = _sample(data.labels, data.bursts)
    present, numbers = data.labels[rows].unique(return_inverse=True)
    text = text_scores(data.cosines[rows], data.text_bias)[:, present]
    sample = ((data.features[rows] - data.mean) * data.scale, F.one_hot(numbers), text)
    backbones = torch.tensor([block.backbone for block in data.blocks])

    def mixture_of(used: Tensor) -> Mixture:
        mixture = _mixture(list(compress(data.blocks, used)), *sample)
        return replace(mixture, weights=torch.zeros(len(used)).masked_scatter(used, mixture.weights))

    alone = mixture_of(backbones == 0)
    if not backbones.any() or (alone.flawless and len(rows) >= CONVINCING):
        return alone
    together = mixture_of(backbones >= 0)
    used = (backbones == 0) | (backbones.bincount(together.weights)[backbones] >= LEAST_SHARE)
    return together if used.all() else mixture_of(used)


def fit_head(data: Data, mixture: Mixture) -> Regression:
    """Fit the head, scaled to logits. For a new image, add SCALE * mixture.slope * `text_scores` to its output."""
    count, classes = data.cosines.shape
    frames = data.bursts.bincount()[data.bursts].float()
    targets = text_scores(data.cosines, data.text_bias).mul_(-mixture.slope)
    targets[torch.arange(count), data.labels] += _balance(data.labels.bincount(1 / frames, classes))[data.labels]
    scale = data.scale * data.by_column(mixture.weights.sqrt())
    weight, bias, held_out = regress(data.features, data.mean, scale, targets, mixture.penalty * frames, data.folds)
    for logits, cosines in zip(held_out.split(CHUNK), data.cosines.split(CHUNK), strict=True):
        logits.add_(text_scores(cosines, data.text_bias), alpha=mixture.slope).mul_(SCALE)
    return Regression(SCALE * weight, SCALE * bias, held_out)


def _mixture(blocks: Sequence[Block], features: Tensor, targets: Tensor, text: Tensor) -> Mixture:
    parts = [features[:, block.columns].double() for block in blocks]
    kernels, shares = torch.stack([part @ part.T for part in parts]), torch.tensor([block.share for block in blocks])
    mixture = best_mixture(kernels, shares, targets, text)
    if mixture.slope >= WEAK_SLOPE and (text != text[0]).any():
        return mixture
    shares[0] *= WITHOUT_NAMES  # the names are uninformative, so this block must be learned from the images instead
    return best_mixture(kernels, shares, targets, text)


def _sample(labels: Tensor, bursts: Tensor) -> Tensor:
    """Select one image per burst, and subsample evenly if there are many images or classes.

    Classes with a single image are left out if enough other classes remain.
    """
    (firsts,) = torch.where(bursts == torch.arange(len(bursts)))
    classes = [firsts[rows] for rows in members(labels[firsts])]
    if len(classes) > SAMPLE_CLASSES:
        repeated = [rows for rows in classes if len(rows) > 1]
        classes = repeated if len(repeated) >= SAMPLE_CLASSES else classes
        classes = classes[:: len(classes) // SAMPLE_CLASSES][: 2 * SAMPLE_CLASSES]
    return torch.cat([rows[:: -(-len(rows) * len(classes) // SAMPLE_IMAGES)] for rows in classes])


def _balance(sizes: Tensor) -> Tensor:
    """Return each class's target value. It is larger for small classes, which would otherwise score too low."""
    logs = sizes.clamp(min=1).log()
    return ((logs.mean() - logs) / 2).exp().clamp(0.5, 4).float()
