"""ProGrad: prompt-aligned gradient (arXiv 2205.14865)."""

from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from yacs.config import CfgNode

from coopkit.clip import Images
from coopkit.engine import TRAINER_REGISTRY
from coopkit.engine.options import from_section
from coopkit.trainers.parts.context import GuidedContextMethod, LossKeys
from coopkit.trainers.parts.guidance import teacher_logits


@TRAINER_REGISTRY.register()
class ProGrad(GuidedContextMethod):
    """CoOp with the gradient projected so that it does not move the predictions away from zero-shot CLIP's."""

    @dataclass(frozen=True)
    class Config(GuidedContextMethod.Config):
        t: float = 1.0  # these two are the keys LOSS.T and LOSS.LAMBDA
        lambda_: float = 1.0

    capturable = True
    section = "COOP"
    templates: ClassVar = {
        "oxford_pets": "a type of pet, a photo of a {}.",
        "oxford_flowers": "a type of flower, a photo of a {}.",
        "fgvc_aircraft": "a type of aircraft, a photo of a {}.",
        "food101": "a type of food, a photo of {}.",
        "dtd": "a texture of {}.",
    }

    @classmethod
    def options_from(cls, cfg: CfgNode) -> Any:
        loss = from_section(LossKeys, cfg.LOSS, "LOSS")
        shared = from_section(GuidedContextMethod.Config, cfg.TRAINER.COOP, "TRAINER.COOP")
        return cls.Config(**asdict(shared), t=loss.t, lambda_=loss.lambda_)

    @classmethod
    def extend_cfg(cls, cfg: CfgNode) -> None:
        super().extend_cfg(cfg)
        del cfg.TRAINER.COOP["T"], cfg.TRAINER.COOP["LAMBDA"]

    def build_model(self) -> None:
        options = self.options
        phrase = self.classes.template.partition("{}")[0].replace("_", " ") if options.ctx_init else ""
        words = len(phrase.split())
        self.learn_context(options.n_ctx, phrase, words, per_class=options.csc, position=options.class_token_position)

    def losses(self, images: Images, labels: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        logits, t = self.model_inference(images, self.class_features()), self.options.t
        distillation = t**2 * F.cross_entropy(logits / t, (teacher_logits(images, self.anchors) / t).softmax(-1))
        return logits, {"xe_loss": F.cross_entropy(logits, labels), "kl_loss": distillation}

    def total_loss(self, terms: dict[str, Tensor]) -> Tensor:
        return terms["xe_loss"]  # the KL term only gives the direction for the projection

    def backward(self, terms: dict[str, Tensor]) -> None:
        (general,) = torch.autograd.grad(terms["kl_loss"], self.ctx, retain_graph=True)
        (task,) = torch.autograd.grad(terms["xe_loss"], self.ctx)
        direction = F.normalize(general.flatten(), dim=0).view_as(general)
        conflict = (task * direction).sum().clamp(max=0)
        self.ctx.grad = task - self.options.lambda_ * conflict * direction
