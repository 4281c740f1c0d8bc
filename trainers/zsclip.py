"""Zero-shot CLIP (arXiv 2103.00020)."""

from torch import Tensor

from coopkit.engine import TRAINER_REGISTRY, Method


@TRAINER_REGISTRY.register()
class ZeroshotCLIP(Method):
    """Each class is the dataset's template, filled with its name."""

    trainable = False

    def class_features(self) -> Tensor:
        return self.clip.encode_text(self.classes.prompts())
