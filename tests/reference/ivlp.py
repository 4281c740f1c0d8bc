"""IVLP, from its equations."""

from reference.clip import encode_image, unit
from reference.coop import NameAtEnd


class IVLP(NameAtEnd):
    def prefix(self):
        n, phrase = len(self.p["ctx"]), self.options.ctx_init.replace("_", " ")
        return phrase if phrase and n <= 4 else " ".join("X" * n)

    def visual_prompts(self):
        return self.p["visual_prompts"]

    def forward(self, pixels):
        image = unit(encode_image(self.model, pixels, self.visual_prompts()))
        text = unit(self.text_features(self.p["ctx"], self.p["text_prompts"]))
        return self.scale * image @ text.T, image, text

    def logits(self, pixels):
        return self(pixels)[0]
