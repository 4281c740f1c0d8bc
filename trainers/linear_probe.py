"""A linear probe: logistic regression on frozen image features, as CoOp's paper runs it (arXiv 2109.01134)."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from coopkit.backbones import Images
from coopkit.datasets.sampling import MAX_VAL_SHOTS
from coopkit.engine import TRAINER_REGISTRY, Method
from coopkit.engine.method import Labelled
from coopkit.engine.options import option
from coopkit.utils.errors import DataError
from coopkit.utils.logs import log

Examples = tuple[Tensor, Tensor]  # features [N, D] and labels [N]

UNTUNED_C = 1.0  # used when there are no validation images to choose C on


@TRAINER_REGISTRY.register()
class LinearProbe(Method):
    """A weight vector and a bias for each class. It does not use class names, so it cannot score unseen classes."""

    @dataclass(frozen=True)
    class Config:
        c: float | None = option(None, minimum=1e-12)  # inverse L2 strength; by default chosen on validation images
        halvings: int = option(8, minimum=1)

    needs = ()
    checkpoint_name = "linear_probe"
    has_epochs = False
    class_specific = True

    def build_model(self) -> None:
        self.weight = nn.Parameter(torch.zeros(len(self.classes), self.backbone.feature_size))
        self.bias = nn.Parameter(torch.zeros(len(self.classes)))

    def class_features(self) -> Tensor:
        return self.weight

    def model_inference(self, images: Images, class_features: Tensor) -> Tensor:
        return F.linear(images.raw_features, class_features, self.bias)

    @torch.no_grad()
    def fit(self, train: Labelled, val: Labelled) -> None:
        examples = encode(train)
        if len(self.classes) < 2 or len(examples[1].unique()) < len(self.classes):
            raise DataError("A linear probe needs two or more classes, and a training image of each. Add images.")
        c = self.options.c or self.choose_c(*((examples, encode(val)) if val else hold_out(examples)))
        log.info("Logistic regression with C = %.4g", c)
        regression = regress(examples, c)
        first = len(self.classes) - len(regression.coef_)  # with two classes, only the second has weights
        self.weight.zero_()[first:] = torch.from_numpy(regression.coef_)
        self.bias.zero_()[first:] = torch.from_numpy(regression.intercept_)

    def choose_c(self, train: Examples, val: Examples) -> float:
        if not len(val[1]):
            return UNTUNED_C
        return 10 ** search(lambda power: regress(train, 10**power).score(*val), self.options.halvings)


def search(accuracy: Callable[[float], float], halvings: int) -> float:
    """Search for log10(C): take the best of 6, 4, ..., -6, and refine it by bisecting towards the better end."""
    accuracy = cache(accuracy)
    best: float = max(range(6, -7, -2), key=accuracy)
    low, high = best - 1, best + 1
    for _ in range(halvings):
        best = max(low, high, key=accuracy)
        low, high = sorted((best, (low + high) / 2))
    return best


def regress(examples: Examples, c: float) -> Any:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # the limit on iterations is part of the method
        # With one shot, scikit-learn warns that the labels look like a regression target.
        warnings.filterwarnings("ignore", "The number of unique classes")
        return LogisticRegression(C=c, max_iter=1000).fit(*(tensor.numpy() for tensor in examples))


def encode(batches: Labelled) -> Examples:
    features, labels = zip(*((images.raw_features.cpu(), labels) for images, labels in batches), strict=True)
    return torch.cat(features), torch.cat(labels)


def hold_out(examples: Examples) -> tuple[Examples, Examples]:
    """Without validation images, hold out up to half of each class instead. Test images are never used."""
    features, labels = examples
    held = torch.zeros(len(labels), dtype=torch.bool)
    for label in labels.unique():
        (members,) = torch.where(labels == label)
        held[members[torch.randperm(len(members))[: min(len(members) // 2, MAX_VAL_SHOTS)]]] = True
    return (features[~held], labels[~held]), (features[held], labels[held])
