"""PromptSRC: self-regulating prompts (arXiv 2307.06948)."""

from dataclasses import dataclass
from functools import cached_property

import torch.nn.functional as F
from torch import Tensor

from coopkit.clip import Images
from coopkit.engine import TRAINER_REGISTRY
from coopkit.engine.options import option
from coopkit.trainers.ivlp import IVLP
from coopkit.trainers.parts.deep import guided_features
from coopkit.trainers.parts.guidance import mean_kl, teacher_logits, template_anchors
from coopkit.trainers.parts.prompts import gaussian_weights
from coopkit.trainers.parts.templates import SIXTY_TEMPLATES


@TRAINER_REGISTRY.register()
class PromptSRC(IVLP):
    """IVLP, regularised towards frozen CLIP's features and logits, with its parameters averaged over the epochs."""

    @dataclass(frozen=True)
    class Config(IVLP.Config):
        n_ctx_vision: int = option(4, minimum=0)
        n_ctx_text: int = option(4, minimum=1)
        text_loss_weight: float = option(25.0, minimum=0)
        image_loss_weight: float = option(10.0, minimum=0)
        gpa_mean: float = 15.0
        gpa_std: float = option(1.0, minimum=1e-3)

    capturable = True

    @cached_property
    def anchors(self) -> Tensor:
        return template_anchors(self.clip, self.classes, SIXTY_TEMPLATES, normalize=False)

    def losses(self, images: Images, labels: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        image, text, frozen = guided_features(self, images)
        logits = self.clip.logit_scale * image @ text.T
        return logits, {
            "ce": F.cross_entropy(logits, labels),
            "text": self.options.text_loss_weight * F.l1_loss(text, self.anchors),
            "image": self.options.image_loss_weight * F.l1_loss(image, frozen),
            "kl": mean_kl(logits, teacher_logits(images, self.anchors)),
        }

    def epoch_weights(self, epochs: int) -> Tensor:
        return gaussian_weights(epochs, self.options.gpa_mean, self.options.gpa_std)
