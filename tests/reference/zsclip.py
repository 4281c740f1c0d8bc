"""Zero-shot CLIP, with one template and with several."""

import torch

from reference.clip import encode_image, encode_text, unit
from reference.method import Textbook

SEVEN = [
    "itap of a {}.",
    "a bad photo of the {}.",
    "a origami {}.",
    "a photo of the large {}.",
    "a {} in a video game.",
    "art of the {}.",
    "a photo of the small {}.",
]


def template_features(textbook, template):
    """[C, D], not normalised."""
    return encode_text(textbook.model, textbook.tokenize([template.format(name) for name in textbook.names]))


class ZeroshotCLIP(Textbook):
    def templates(self):
        return [self.classes.template]

    def prepare(self):
        self.text = unit(torch.stack([unit(template_features(self, t)) for t in self.templates()]).mean(0))

    def logits(self, pixels):
        return self.scale * unit(encode_image(self.model, pixels)) @ self.text.T


class ZeroshotCLIP2(ZeroshotCLIP):
    def templates(self):
        return SEVEN if self.classes.dataset == "imagenet" else [*SEVEN, self.classes.template]
