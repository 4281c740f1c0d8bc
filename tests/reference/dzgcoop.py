"""DZGCoOp, from its equations."""

import torch
import torch.nn.functional as F

from reference.clip import encode_image, encode_text, unit, with_context
from reference.method import Textbook


class DZGCoOp(Textbook):
    def prepare(self):
        self.tokens = self.tokenize([f"{'x ' * self.options.n_ctx_text}{name}." for name in self.names])
        anchors = []
        for name, descriptions in zip(self.names, self.classes.descriptions, strict=True):
            tokens = self.tokenize([f"a photo of {name}, {description}" for description in descriptions])
            anchors.append(unit(encode_text(self.model, tokens)).mean(0))
        self.anchors = unit(torch.stack(anchors))

    def forward(self, pixels):
        frozen = unit(encode_image(self.model, pixels))
        zero_shot = (self.scale * frozen @ self.anchors.T).softmax(-1)
        image = unit(encode_image(self.model, pixels, self.p["visual_prompts"]))
        text = {}
        for branch in ("strong", "weak"):
            if self.options.branches in (branch, "both"):
                embeddings = with_context(self.model, self.tokens, self.p[f"ctx.{branch}"])
                text[branch] = unit(encode_text(self.model, self.tokens, embeddings, self.p["text_prompts"]))
        logits = {branch: self.scale * image @ features.T for branch, features in text.items()}
        if self.options.branches == "both":
            alpha = zero_shot.max(-1, keepdim=True).values if self.options.fusion == "confidence" else 0.5
            fused = alpha * logits["strong"] + (1 - alpha) * logits["weak"]
        else:
            fused = logits[self.options.branches]
        return fused, image, text, frozen, zero_shot

    def logits(self, pixels):
        return self(pixels)[0]

    def losses(self, pixels, labels):
        fused, image, text, frozen, zero_shot = self(pixels)
        options = self.options

        def l1(a, b):
            distances = (a - b).abs().sum(-1)
            return distances.mean() / (a.shape[-1] if options.l1 == "mean" else 1)

        kl = torch.xlogy(zero_shot, zero_shot) - zero_shot * fused.log_softmax(-1)
        weights = {"strong": options.strong_weight, "weak": options.weak_weight}
        return {
            "ce": F.cross_entropy(fused, labels),
            "visual": options.visual_weight * l1(image, frozen),
            **{branch: weights[branch] * l1(features, self.anchors) for branch, features in text.items()},
            "kl": options.kl_weight * kl.sum() / (len(pixels) * len(self.names)),
        }
