"""Tip-Adapter and Tip-Adapter-F: a cache of the training images' features (arXiv 2207.09519)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from coopkit.engine import TRAINER_REGISTRY
from coopkit.engine.options import option
from coopkit.trainers.parts.fitted import SCORED_AT_ONCE, Features, FittedMethod, balancing_weights

RANGES = {  # the authors' upper bounds for the searches of beta and alpha, and their alpha during training
    "imagenet": (7, 3, 1.17),
    "caltech101": (12, 5, 3),
    "oxford_pets": (7, 3, 1.17),
    "stanford_cars": (20, 10, 3),
    "oxford_flowers": (50, 50, 10),
    "food101": (10, 10, 1.17),
    "fgvc_aircraft": (30, 30, 5),
    "sun397": (12, 10, 1.17),
    "dtd": (13, 13, 2),
    "eurosat": (12, 10, 2),
    "ucf101": (7, 3, 3),
}
OTHER_RANGES = (12, 10, 2)  # the medians of RANGES
START_BETA = 1.0


@TRAINER_REGISTRY.register()
class TipAdapter(FittedMethod):
    """Each training image is a key, which adds alpha * exp(-beta * (1 - cosine)) to the logit of its class."""

    @dataclass(frozen=True)
    class Config(FittedMethod.Config):
        beta: float | None = option(None, minimum=0)  # by default it is searched for

    checkpoint_name = "tip_adapter"
    setting_names = ("alpha", "beta")
    keys: Tensor  # [N, D]
    key_labels: Tensor  # [N]
    key_weights: Tensor  # [N], so that a class does not gain from having more images

    def build_model(self) -> None:
        super().build_model()
        self.register_buffer("keys", torch.zeros(0, self.backbone.feature_size))
        self.register_buffer("key_labels", torch.zeros(0, dtype=torch.long))
        self.register_buffer("key_weights", torch.zeros(0))
        options = self.options
        most_beta, most_alpha, self.start_alpha = RANGES.get(self.classes.dataset, OTHER_RANGES)
        self.alphas, self.betas = _steps(options.alpha, most_alpha, 20), _steps(options.beta, most_beta, 200)

    def votes(self, cosines: Tensor, beta: Tensor | float) -> Tensor:
        """Sum the affinities of each class's keys. Maps the cosines with the keys [B, N] to votes [B, C]."""
        affinities = self.key_weights * (beta * (cosines - 1)).exp()
        sums = affinities.new_zeros(cosines.shape[0], len(self.classes))
        return sums.scatter_add(1, self.key_labels.expand_as(affinities), affinities)

    def fitted_logits(self, features: Tensor) -> Tensor:
        return self.votes(features @ self.keys.T, self.settings[1])

    def learn(self, views: Tensor, labels: Tensor, val: Features | None = None) -> None:
        self.keys = F.normalize(views.mean(0), dim=-1)
        self.key_labels, self.key_weights = labels, balancing_weights(labels)

    def grid(self) -> Tensor:
        return torch.cartesian_prod(self.betas, self.alphas).flip(1)

    def predictions(self, features: Tensor) -> Tensor:
        zero_shot, cosines = self.zero_shot(features), features @ self.keys.T
        alphas = self.alphas.to(features.device)[:, None, None]
        return torch.cat([(zero_shot + alphas * self.votes(cosines, beta)).argmax(-1) for beta in self.betas.tolist()])

    def untuned(self, views: Tensor) -> Tensor:
        alpha, beta = self.options.alpha, self.options.beta
        return torch.tensor([self.start_alpha if alpha is None else alpha, START_BETA if beta is None else beta])

    def carried_over(self, state: dict[str, Tensor], names: Sequence[str]) -> dict[str, Tensor]:
        rows, labels = self.rows_among(names), torch.full([len(names)], -1)
        if rows is None:
            state = self.as_zero_shot(state)
        else:
            labels[rows] = torch.arange(len(rows))
        labels = labels[state["key_labels"]]  # -1 where a key's class is left out
        return state | {"key_labels": labels.clamp(min=0), "key_weights": state["key_weights"] * (labels >= 0)}


@TRAINER_REGISTRY.register()
class TipAdapterF(TipAdapter):
    """Tip-Adapter with trained keys. The epochs cycle through the cached views, so no image is encoded again."""

    @dataclass(frozen=True)
    class Config(TipAdapter.Config):
        epochs: int = option(20, minimum=1)
        lr: float = option(0.001, minimum=0)
        batch_size: int = option(256, minimum=1)

    def learn(self, views: Tensor, labels: Tensor, val: Features | None = None) -> None:
        super().learn(views, labels)
        options, keys, best = self.options, self.keys.clone().requires_grad_(), -math.inf
        alpha, beta = self.untuned(views).tolist()
        optimizer = torch.optim.AdamW([keys], options.lr, eps=1e-4)
        steps = options.epochs * math.ceil(len(labels) / options.batch_size)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

        def logits(features: Tensor) -> Tensor:
            return self.zero_shot(features) + alpha * self.votes(features @ keys.T, beta)

        def accuracy(features: Tensor, truth: Tensor) -> float:
            parts = [logits(part).argmax(-1) for part in features.split(SCORED_AT_ONCE)]
            return float(((torch.cat(parts) == truth) * balancing_weights(truth)).sum())

        for epoch in range(options.epochs):
            features = F.normalize(views[epoch % len(views)], dim=-1)
            for batch in torch.randperm(len(labels)).to(labels.device).split(options.batch_size):
                with torch.enable_grad():
                    losses = F.cross_entropy(logits(features[batch]), labels[batch], reduction="none")
                    (self.key_weights[batch] * losses).mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
            score = accuracy(*val) if val else epoch  # without validation images, the last epoch is kept
            if score > best:
                best, self.keys = score, keys.detach().clone()


def _steps(given: float | None, end: float, count: int) -> Tensor:
    """Return the search grid: only `given` if it is set, or else `count` evenly spaced values in [0.1, end)."""
    return torch.tensor([0.1 + n * (end - 0.1) / count for n in range(count)] if given is None else [float(given)])
