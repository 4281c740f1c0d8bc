"""Gaussian discriminant analysis on frozen features, added to the zero-shot logits (arXiv 2402.04087)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from yacs.config import CfgNode

from coopkit.engine import TRAINER_REGISTRY
from coopkit.trainers.parts.fitted import Features, FittedMethod

ALPHAS = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0, 100.0)
NEIGHBOURS = 64  # the number of training features used to estimate an unseen class
TEXT_SHARE = 0.2  # the text feature's weight in an unseen class's mean: 16 copies added to the 64 neighbours
LEAST_VARIANCE = 1e-6  # floor on the total variance, for when all samples of each class are identical


@TRAINER_REGISTRY.register()
class GDA(FittedMethod):
    """Each class is a Gaussian, and all share one covariance. That gives a linear classifier in closed form."""

    @dataclass(frozen=True)
    class Config(FittedMethod.Config):
        variant: Literal["auto", "fewshot", "base2new"] = "auto"  # auto is base2new when it trains on the base classes

    checkpoint_name = "gda"
    weight: Tensor  # [C, D]
    bias: Tensor  # [C]
    samples: Tensor  # [M, D]; only the base-to-new variant keeps any

    @classmethod
    def options_from(cls, cfg: CfgNode) -> Any:
        options = super().options_from(cfg)
        on_base_classes = options.variant == "auto" and cfg.DATASET.SUBSAMPLE_CLASSES == "base"
        return replace(options, variant="base2new") if on_base_classes else options

    def build_model(self) -> None:
        super().build_model()
        self.register_buffer("weight", torch.zeros(len(self.classes), self.backbone.feature_size))
        self.register_buffer("bias", torch.zeros(len(self.classes)))
        self.register_buffer("samples", torch.zeros(0, self.backbone.feature_size))

    def fitted_logits(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)

    def learn(self, views: Tensor, labels: Tensor, val: Features | None = None) -> None:
        samples = F.normalize(views, dim=-1)  # [V, N, D]
        counts = len(views) * labels.bincount()[:, None]
        means = torch.zeros_like(self.weight).index_add_(0, labels, samples.sum(0)) / counts
        deviations = samples - means[labels]
        if self.options.variant == "base2new":  # the mean of the classes' covariances, without shrinkage
            self.samples = samples.flatten(0, 1)
            deviations = (deviations * (len(means) * (counts - 1).clamp(min=1))[labels].rsqrt()).flatten(0, 1)
            precision = torch.linalg.pinv(deviations.T @ deviations, hermitian=True)
        else:
            precision = shrunk_precision(deviations.flatten(0, 1))
        self.weight, self.bias = discriminant(means, precision)

    def grid(self) -> Tensor:
        return torch.tensor(ALPHAS if self.options.alpha is None else [float(self.options.alpha)])[:, None]

    def predictions(self, features: Tensor) -> Tensor:
        alphas = self.grid().to(features.device)[..., None]
        return (self.zero_shot(features) + alphas * self.fitted_logits(features)).argmax(-1)

    def untuned(self, views: Tensor) -> Tensor:
        """Choose alpha so that the fitted and the zero-shot logits have the same spread on the training images."""
        features = F.normalize(views[0], dim=-1)
        zero_shot, fitted = (
            logits(features).std(1, correction=0).mean() for logits in (self.zero_shot, self.fitted_logits)
        )
        return torch.where(fitted > 0, zero_shot / fitted, 0)

    def carried_over(self, state: dict[str, Tensor], names: Sequence[str]) -> dict[str, Tensor]:
        if (rows := self.rows_among(names)) is not None:
            return state | {"weight": state["weight"][rows], "bias": state["bias"][rows]}
        samples, anchors = state["samples"], self.anchors.cpu()
        if not len(samples):
            return self.as_zero_shot(state) | {"weight": torch.zeros_like(anchors), "bias": torch.zeros(len(anchors))}
        means, precision = [], samples.new_zeros(samples.shape[1], samples.shape[1])
        for anchor in anchors:
            nearest = samples[(samples @ anchor).topk(min(NEIGHBOURS, len(samples))).indices]
            means.append(nearest.mean(0).lerp(anchor, TEXT_SHARE))
            precision += shrunk_precision(nearest - anchor) / len(anchors)
        weight, bias = discriminant(torch.stack(means), precision)
        return state | {"weight": weight, "bias": bias}


def shrunk_precision(deviations: Tensor) -> Tensor:
    """D [(N - 1) S + trace(S) I]^-1, where S is the covariance of samples with these deviations [N, D]."""
    scatter = deviations.T @ deviations
    scatter.diagonal().add_((scatter.diagonal().sum() / max(1, len(deviations) - 1)).clamp(min=LEAST_VARIANCE))
    return len(scatter) * torch.linalg.inv(scatter)


def discriminant(means: Tensor, precision: Tensor) -> tuple[Tensor, Tensor]:
    """The weights [C, D] and biases [C] for Gaussians with equal priors."""
    weight = means @ precision
    return weight, -math.log(len(means)) - (weight * means).sum(1) / 2
