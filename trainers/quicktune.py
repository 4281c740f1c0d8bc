"""QuickTune, coopkit's own recipe. docs/researchers/quicktune.md describes it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from coopkit.backbones import Images
from coopkit.engine import TRAINER_REGISTRY, Method
from coopkit.engine.method import Labelled
from coopkit.engine.options import option
from coopkit.trainers.parts.guidance import semantic_anchors
from coopkit.trainers.parts.layers import start_layer
from coopkit.trainers.parts.low_rank import TunedEncoder
from coopkit.trainers.parts.matching import trained_rows
from coopkit.utils.errors import ModelError

FULL_RATE_STEPS = 10  # the learning rate is lowered if an epoch has more steps than this


@TRAINER_REGISTRY.register()
class QuickTune(Method):
    """Low-rank updates of the image encoder's upper layers, trained against fixed text features."""

    @dataclass(frozen=True)
    class Config:
        start_layer: int | None = option(None, minimum=0)  # by default the middle
        rank: int = option(8, minimum=1)
        views: int = option(4, minimum=0)  # augmentations of each image; 0 for a new one in every epoch
        descriptions: float = option(0.5, minimum=0)  # their share in a class's text feature, beside the template
        # These two gain nothing on the development sets. The saved models of version 0.1.0 use them.
        centre: float = option(0.0, minimum=0)  # the share of the training images' mean feature that is subtracted
        class_rate: float = option(0.0, minimum=0)  # the factor on each class's own learned vector

    needs = ("text", "layers")
    checkpoint_name = "quick_tune"
    uses_descriptions = True
    capturable = True
    mean: Tensor

    def build_model(self) -> None:
        backbone, options = self.backbone, self.options
        self.updates = TunedEncoder(backbone, start_layer(self, backbone), options.rank)
        self.class_vectors = nn.Parameter(torch.zeros(len(self.classes), backbone.feature_size))
        self.register_buffer("mean", torch.zeros(backbone.feature_size))
        self.views = options.views

    @cached_property
    def anchors(self) -> Tensor:
        prompted = self.backbone.encode_text(self.classes.prompts())
        described = semantic_anchors(self.backbone, self.classes)
        return F.normalize(prompted.lerp(described, self.options.descriptions), dim=-1)

    def class_features(self) -> Tensor:
        return self.anchors + self.options.class_rate * self.class_vectors

    def image_features(self, images: Images) -> Tensor:
        features = self.updates(images, keep=self.training and self.views > 0).features
        return F.normalize(features, dim=-1) - self.options.centre * self.mean

    def start(self, sample: Labelled) -> None:
        if self.options.centre:
            self.mean.copy_(torch.cat([images.features for images, _ in sample]).mean(0))

    def rate_factor(self, steps: int) -> float:
        """Adam's step size does not depend on the gradient's, so noise grows with the square root of the steps."""
        return min(1.0, (FULL_RATE_STEPS / steps) ** 0.5)

    def carried_over(self, state: dict[str, Tensor], names: Sequence[str]) -> dict[str, Tensor]:
        if len(state.get("class_vectors", ())) != len(names):
            raise ModelError("The model's tensor class_vectors is missing or damaged. Restore it, or train again.")
        rows = trained_rows(self.classes.names, names)
        return state | {"class_vectors": state["class_vectors"][rows] * (rows >= 0)[:, None]}
