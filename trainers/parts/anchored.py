"""Methods that build on the zero-shot class features."""

from functools import cached_property

from torch import Tensor

from coopkit.engine import Method


class AnchoredMethod(Method):
    """A method that uses the frozen zero-shot class features, unless a subclass learns its own."""

    @cached_property
    def anchors(self) -> Tensor:
        """The frozen features [C, D] of the class prompts. They are computed on first use."""
        return self.backbone.encode_text(self.classes.prompts())

    def class_features(self) -> Tensor:
        return self.anchors
