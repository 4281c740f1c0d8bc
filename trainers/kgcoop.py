"""KgCoOp: knowledge-guided context optimisation (arXiv 2303.13283)."""

from dataclasses import dataclass
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor

from coopkit.clip import Images
from coopkit.engine import TRAINER_REGISTRY
from coopkit.engine.options import option
from coopkit.trainers.parts.context import GuidedContextMethod


@TRAINER_REGISTRY.register()
class KgCoOp(GuidedContextMethod):
    """CoOp with a regulariser that keeps the learned class features close to those of the fixed template."""

    @dataclass(frozen=True)
    class Config(GuidedContextMethod.Config):
        w: float = option(1.0, minimum=0)

    capturable = True
    section = "COOP"
    templates: ClassVar = {"dtd": "a photo of a {}, a type of texture."}
    unused_tensors = ("bias_vectors", "meta_net.linear1.weight", "meta_net.linear1.bias")

    def build_model(self) -> None:
        options = self.options
        self.learn_words("a photo of a" if options.ctx_init else "", options.n_ctx, per_class=options.csc)

    def guidance(self, text: Tensor) -> Tensor:
        return self.options.w * (1 - F.cosine_similarity(text, self.anchors).mean())

    def losses(self, images: Images, labels: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        text = self.class_features()
        logits = self.model_inference(images, text)
        return logits, {"ce": F.cross_entropy(logits, labels), "guidance": self.guidance(text)}
