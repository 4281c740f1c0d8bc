"""VPT, from its equations."""

import torch.nn.functional as F

from reference.clip import encode_image, unit
from reference.zsclip import ZeroshotCLIP


class VPT(ZeroshotCLIP):
    def logits(self, pixels):
        return self.scale * unit(encode_image(self.model, pixels, self.p["visual_prompts"])) @ self.text.T

    def losses(self, pixels, labels):
        return {"ce": F.cross_entropy(self.logits(pixels), labels)}
