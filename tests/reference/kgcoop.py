"""KgCoOp, from its equations."""

import torch.nn.functional as F

from reference.clip import encode_image, unit
from reference.coop import NameAtEnd
from reference.zsclip import template_features


class KgCoOp(NameAtEnd):
    def prefix(self):
        return "a photo of a" if self.options.ctx_init else " ".join("X" * self.options.n_ctx)

    def prepare(self):
        super().prepare()
        self.anchors = unit(template_features(self, self.classes.template))

    def losses(self, pixels, labels):
        text = unit(self.text_features(self.p["ctx"]))
        logits = self.scale * unit(encode_image(self.model, pixels)) @ text.T
        distance = 1 - (text * self.anchors).sum(-1).mean()
        return {"ce": F.cross_entropy(logits, labels), "guidance": self.options.w * distance}
