"""MSGCoOp, from its equations."""

from itertools import combinations

import torch
import torch.nn.functional as F

from reference.clip import encode_image, encode_text, unit
from reference.kgcoop import KgCoOp


class MSGCoOp(KgCoOp):
    def prepare(self):
        super().prepare()
        anchors = []
        for name, descriptions in zip(self.names, self.classes.descriptions, strict=True):
            tokens = self.tokenize([f"a photo of {name}, {description}" for description in descriptions])
            anchors.append(unit(encode_text(self.model, tokens)).mean(0))
        self.anchors = unit(torch.stack(anchors))

    def forward(self, pixels):
        image, texts = unit(encode_image(self.model, pixels)), [self.text_features(ctx) for ctx in self.p["ctx"]]
        return sum(self.scale * image @ unit(text).T for text in texts) / len(texts), texts

    def logits(self, pixels):
        return self(pixels)[0]

    def losses(self, pixels, labels):
        logits, texts = self(pixels)
        distance = 1 - (unit(sum(texts) / len(texts)) * self.anchors).sum(-1).mean()
        pairs = [(unit(a) * unit(b)).sum(-1).square().mean() for a, b in combinations(texts, 2)]
        return {
            "ce": F.cross_entropy(logits, labels),
            "guidance": self.options.w * distance,
            "diversity": self.options.div_weight * (sum(pairs) / len(pairs) if pairs else logits.new_zeros(())),
        }
