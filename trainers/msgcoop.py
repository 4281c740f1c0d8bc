"""MSGCoOp: multiple semantic-guided contexts (arXiv 2507.21786)."""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from coopkit.clip import Images
from coopkit.engine import TRAINER_REGISTRY
from coopkit.engine.options import option
from coopkit.trainers.kgcoop import KgCoOp
from coopkit.trainers.parts.guidance import semantic_anchors
from coopkit.trainers.parts.prompts import random_prompts


@TRAINER_REGISTRY.register()
class MSGCoOp(KgCoOp):
    """KgCoOp with N contexts and a diversity loss. It is regularised towards the features of class descriptions."""

    @dataclass(frozen=True)
    class Config(KgCoOp.Config):
        n_prompts: int = option(3, minimum=1)
        div_weight: float = option(0.1, minimum=0)

    capturable = True
    section = "COOP"
    uses_descriptions = True

    def build_model(self) -> None:
        super().build_model()
        copies = torch.stack([self.ctx.detach()] * self.options.n_prompts)
        self.ctx = nn.Parameter(copies) if self.options.ctx_init else random_prompts(*copies.shape)

    @cached_property
    def anchors(self) -> Tensor:
        return semantic_anchors(self.clip, self.classes)

    def class_features(self) -> Tensor:
        return super().class_features().mean(0)  # equivalent to averaging the logits

    def losses(self, images: Images, labels: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        features = self.encode_classes(self.ctx)  # [N, C, D]
        text, count = F.normalize(features, dim=-1), len(features)
        logits = self.model_inference(images, text.mean(0))
        pairs = torch.einsum("icd,jcd->cij", text, text).triu(1)  # [C, N, N]
        similarity = pairs.square().sum((1, 2)).mean() / max(count * (count - 1) // 2, 1)
        terms = {"ce": F.cross_entropy(logits, labels), "guidance": self.guidance(features.mean(0))}
        return logits, terms | {"diversity": self.options.div_weight * similarity}
