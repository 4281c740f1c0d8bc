"""ProGrad, from its equations. Teacher and student share the frozen image pass, which its authors run twice."""

import torch
import torch.nn.functional as F

from reference.clip import encode_image, unit
from reference.coop import CoOp
from reference.zsclip import template_features


class ProGrad(CoOp):
    def prefix(self):
        words = self.classes.template.replace(" {}.", "").split() if self.options.ctx_init else []
        return " ".join(["X"] * (self.options.n_ctx - len(words)) + words)

    def prepare(self):
        super().prepare()
        self.anchors = unit(template_features(self, self.classes.template))

    def losses(self, pixels, labels):
        image, t = unit(encode_image(self.model, pixels)), self.options.t
        logits, teacher = (
            self.scale * image @ text.T for text in (unit(self.text_features(self.p["ctx"])), self.anchors)
        )
        distillation = -((teacher / t).softmax(-1) * (logits / t).log_softmax(-1)).sum(-1).mean() * t * t
        return {"xe_loss": F.cross_entropy(logits, labels), "kl_loss": distillation}

    def backward(self, terms):
        ctx = self.p["ctx"]
        g, h = (torch.autograd.grad(terms[name], ctx, retain_graph=True)[0] for name in ("xe_loss", "kl_loss"))
        self.conflict = bool((g * h).sum() < 0)
        ctx.grad = g - self.options.lambda_ * (g * h).sum() / h.square().sum() * h if self.conflict else g
