"""Methods that add a classifier, fitted on frozen image features, to the zero-shot logits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from coopkit.backbones import Images
from coopkit.engine import Examples
from coopkit.engine.options import option
from coopkit.trainers.parts.anchored import AnchoredMethod
from coopkit.trainers.parts.matching import trained_rows
from coopkit.utils.errors import DataError
from coopkit.utils.logs import log

Features = tuple[Tensor, Tensor]  # unit features [N, D] and their labels [N]

FOLDS = 4
SCORED_AT_ONCE = 256  # the batch size for scoring validation images


class FittedMethod(AnchoredMethod):
    """Its hyperparameters, `settings`, are chosen by grid search on the validation images or by cross-validation."""

    @dataclass(frozen=True)
    class Config:
        views: int = option(10, minimum=0)  # augmented views of each training image; 0 means no augmentation
        alpha: float | None = option(None, minimum=0)  # the weight of the fitted logits; by default it is searched for

    needs = ("text",)
    has_epochs = False
    setting_names: ClassVar[tuple[str, ...]] = ("alpha",)
    settings: Tensor  # alpha comes first

    def build_model(self) -> None:
        self.register_buffer("settings", torch.zeros(len(self.setting_names)))

    def model_inference(self, images: Images, class_features: Tensor) -> Tensor:
        return super().model_inference(images, class_features) + self.settings[0] * self.fitted_logits(images.features)

    def zero_shot(self, features: Tensor) -> Tensor:
        return self.backbone.logit_scale * features @ self.anchors.T

    # What a subclass defines

    def learn(self, views: Tensor, labels: Tensor, val: Features | None = None) -> None:
        """Set the buffers from features [V, N, D] that are not normalised."""
        raise NotImplementedError

    def fitted_logits(self, features: Tensor) -> Tensor:
        """Return the logits [B, C] that are multiplied by alpha and added to the zero-shot logits."""
        raise NotImplementedError

    def grid(self) -> Tensor:
        """Return the candidate settings, one in each row. If several are best, the first is chosen."""
        raise NotImplementedError

    def predictions(self, features: Tensor) -> Tensor:
        """Return the predicted labels [candidates, B] for each row of the grid."""
        raise NotImplementedError

    def untuned(self, views: Tensor) -> Tensor:
        """Return the settings to use when no image can be held out."""
        raise NotImplementedError

    # Fitting

    @torch.no_grad()
    def fit(self, train: Examples, val: Examples) -> None:
        if missing := sorted(set(range(len(self.classes))) - set(train.labels.tolist())):
            raise DataError(
                f"{type(self).__name__} needs a training image of each class, and {self.classes.names[missing[0]]!r} "
                "has none. Add one, or leave the class out."
            )
        device, grid = self.backbone.device, self.grid()
        views = train.features(self.options.views, normalize=False).view(-1, len(train), self.backbone.feature_size)
        labels, held_out = train.labels.to(device), (val.features(), val.labels.to(device)) if val else None
        scores = self.cross_validate(train, views) if len(grid) > 1 and not val else None
        self.learn(views, labels, held_out)
        if len(grid) == 1:
            settings, how = grid[0], "as given"
        elif held_out:
            settings, how = grid[self.score(*held_out).argmax()], f"chosen on {len(val)} validation images"
        elif scores is not None:
            settings, how = grid[scores.argmax()], "chosen by cross-validation on the training images"
        else:
            settings, how = self.untuned(views), "not tuned, because no image can be held out"
        self.settings.copy_(settings)
        named = zip(self.setting_names, self.settings.tolist(), strict=True)
        log.info("%s: %s", ", ".join(f"{name} {value:.4g}" for name, value in named), how)

    def score(self, features: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        """Return each candidate's number of correct predictions, weighted so that all classes count equally."""
        correct = torch.cat([self.predictions(part) for part in features.split(SCORED_AT_ONCE)], dim=1) == labels
        return (correct * (balancing_weights(labels) if weights is None else weights)).sum(1).cpu()

    def cross_validate(self, train: Examples, views: Tensor) -> Tensor | None:
        """Return each candidate's score, or None if every class has one image. An image's views share its fold."""
        folds = fold_numbers(train.labels)
        if folds.max() < 0:
            return None
        features, labels, scores = train.features(), train.labels.to(views.device), []
        weights = balancing_weights(labels)
        for fold in range(int(folds.max()) + 1):
            out = (folds == fold).to(views.device)
            self.learn(views[:, ~out], labels[~out])
            scores.append(self.score(features[out], labels[out], weights[out]))
        return torch.stack(scores).sum(0)

    def rows_among(self, trained: Sequence[str]) -> Tensor | None:
        """Return each class's index among the trained classes, or None if any class is unseen."""
        rows = trained_rows(self.classes.names, trained)
        return rows if (rows >= 0).all() else None

    def as_zero_shot(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Turn off the fitted logits. With unseen classes present, they could only favour the trained classes."""
        log.warning("%s was not trained on all of these classes, so it scores them zero-shot.", type(self).__name__)
        return state | {"settings": torch.zeros_like(state["settings"])}


def balancing_weights(labels: Tensor) -> Tensor:
    """Return image weights [N] that give every class the same total. They are all 1 if the classes are balanced."""
    _, classes, counts = labels.unique(return_inverse=True, return_counts=True)
    return (len(labels) / (len(counts) * counts))[classes]


def fold_numbers(labels: Tensor) -> Tensor:
    """Spread each class's images evenly over the folds, at random. A class's only image gets -1 (never held out)."""
    folds = torch.full_like(labels, -1)
    for members in labels.argsort(stable=True).split(labels.bincount().tolist()):
        if len(members) > 1:
            folds[members] = torch.randperm(len(members)) % FOLDS
    return folds
