"""Tracing a model from one resized image to its outputs, with torch's ONNX exporter."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from coopkit.backbones import Images, plain
from coopkit.datasets.transforms import instance_norm
from coopkit.engine import Model, Step
from coopkit.utils.errors import ConfigError, ModelError

OPSET = 21
OUTPUTS = ("probabilities", "unknown")


class Pipeline(nn.Module):
    """The model as a module for a single image, so that a method need not be traceable for every batch size."""

    def __init__(self, model: Model, steps: Sequence[Step]) -> None:
        super().__init__()
        self.model, self.steps, self.name = model, steps, model.method_class.__name__
        if model.method_class.overrides("adapt"):
            raise ConfigError(
                f"{self.name} cannot be exported, because its label for an image depends on all the other images. "
                "Export a model from `coopkit fit`, or a zero-shot one."
            )
        if others := [type(step).__name__ for step in steps if not hasattr(step, "judge")]:
            raise ConfigError(
                f"This model's step {others[0]} cannot be exported, because it is not a per-image tensor operation. "
                "Export the model without it, for example before adding a verifier."
            )
        self.judges = [step.judge for step in steps if hasattr(step, "judge")]
        self.scorer = model.scorer(steps, exact=True)
        self.preprocessing = model.loader.preprocessing

    def forward(self, picture: Tensor) -> tuple[Tensor, Tensor]:
        """Map a uint8 image [size, size, 3] to the probabilities [C] and the unknown flag."""
        keys, method, class_features = self.preprocessing, self.scorer.method, self.scorer.class_features
        pixels = picture.permute(2, 0, 1).float() / 255
        if "normalize" in keys.TRANSFORMS:
            mean, std = torch.tensor([keys.PIXEL_MEAN, keys.PIXEL_STD])[..., None, None]
            pixels = (pixels - mean) / std
        if "instance_norm" in keys.TRANSFORMS:
            pixels = instance_norm(pixels)
        images = Images(method.backbone, pixels[None])
        if not self.judges:
            return method.model_inference(images, class_features)[0].softmax(-1), torch.tensor(False)
        features, logits = method.features_and_logits(images, class_features)
        probabilities, _, unknown = self.judges[-1](features.flatten(1), logits)  # the last step decides
        return probabilities[0], unknown[0]

    def traced(self) -> torch.export.ExportedProgram:
        picture = torch.zeros(*self.preprocessing.SIZE, 3, dtype=torch.uint8)
        with plain():
            self(picture)  # merges the low-rank updates, and computes what the method caches
            with self._without_text_encoder():
                self(picture)
            with self._exporting():
                return torch.export.export(self.eval(), (picture,), strict=False)

    def in_onnx(self) -> torch.onnx.ONNXProgram:
        program = self.traced()
        _float_bounds(program.graph)
        with self._exporting():
            converted = torch.onnx.export(program, opset_version=OPSET, dynamo=True, optimize=False, verbose=False)
        assert converted
        return converted

    @contextmanager
    def _exporting(self) -> Iterator[None]:
        """Silence the exporter's internal warnings, and explain its failures. The file is checked afterwards."""
        logger = logging.getLogger("torch.onnx")
        level = logger.level
        logger.setLevel(logging.ERROR)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                yield
        except Exception as error:  # plugin or library code can raise any exception
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise ModelError(
                f"PyTorch cannot export {self.name} on {self.model.backbone.name}: {cause}\n"
                "The scores must come from tensor operations that ONNX has, with no branch on a tensor's value."
            ) from error
        finally:
            logger.setLevel(level)

    @contextmanager
    def _without_text_encoder(self) -> Iterator[None]:
        def refuse(*_: Any) -> None:
            raise ConfigError(
                f"{self.name} cannot be exported, because it runs the text encoder for every image. "
                "Choose a method whose class features are fixed, such as CoOp or the default of `coopkit fit`."
            )

        if "clip" not in self.model.method_class.needs:
            yield
            return
        with self.scorer.method.clip.text.norm.register_forward_pre_hook(refuse):
            yield


def _float_bounds(graph: torch.fx.Graph) -> None:
    """Convert the bounds of float clamps to floats. The exporter fails on mixed types, as in `x.clamp(0.2, 2)`."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.clamp.default):
        if node.meta["val"].is_floating_point():
            node.args = tuple(float(value) if isinstance(value, int) else value for value in node.args)
