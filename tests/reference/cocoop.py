"""CoCoOp, from its equations: all classes are encoded for each image."""

import torch

from reference.clip import encode_image, unit
from reference.coop import NameAtEnd


class CoCoOp(NameAtEnd):
    def logits(self, pixels):
        p, image = self.p, unit(encode_image(self.model, pixels))
        hidden = (image @ p["meta_net.linear1.weight"].T + p["meta_net.linear1.bias"]).relu()
        shifts = hidden @ p["meta_net.linear2.weight"].T + p["meta_net.linear2.bias"]
        rows = [unit(self.text_features(p["ctx"] + shift)) @ f for f, shift in zip(image, shifts, strict=True)]
        return self.scale * torch.stack(rows)
