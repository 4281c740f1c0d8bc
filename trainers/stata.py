"""StatA: zero-shot predictions, adapted to the unlabelled test images (arXiv 2501.03729)."""

from dataclasses import dataclass

from torch import Tensor

from coopkit.engine import TRAINER_REGISTRY
from coopkit.engine.options import option
from coopkit.trainers.parts.anchored import AnchoredMethod
from coopkit.trainers.parts.transduction import stata


@TRAINER_REGISTRY.register()
class StatA(AnchoredMethod):
    """Transductive inference without labels. An image's prediction depends on the images that are scored with it."""

    @dataclass(frozen=True)
    class Config:
        # With this many images, a class's mean moves halfway from its text feature to the mean of the images.
        alpha: float = option(1.0, minimum=1e-6)

    needs = ("text",)
    trainable = False

    def adapt(self, features: Tensor, logits: Tensor) -> Tensor:
        features, logits = features.to(self.backbone.device), logits.to(self.backbone.device)
        return stata(features, self.anchors, logits.log_softmax(1), self.options.alpha)
