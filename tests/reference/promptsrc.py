"""PromptSRC, from its equations."""

import torch.nn.functional as F

from coopkit.trainers.parts.templates import SIXTY_TEMPLATES
from reference.clip import encode_image, unit
from reference.ivlp import IVLP
from reference.zsclip import template_features


class PromptSRC(IVLP):
    def prepare(self):
        super().prepare()
        self.anchors = unit(sum(template_features(self, template) for template in SIXTY_TEMPLATES) / 60)

    def losses(self, pixels, labels):
        logits, image, text = self(pixels)
        frozen = unit(encode_image(self.model, pixels))
        teacher = (self.scale * frozen @ self.anchors.T).log_softmax(-1)
        return {
            "ce": F.cross_entropy(logits, labels),
            "text": self.options.text_loss_weight * (text - self.anchors).abs().mean(),
            "image": self.options.image_loss_weight * (image - frozen).abs().mean(),
            "kl": (teacher.exp() * (teacher - logits.log_softmax(-1))).sum() / logits.numel(),
        }
