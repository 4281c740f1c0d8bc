"""CoOp, from its equations."""

import torch
import torch.nn.functional as F

from reference.clip import encode_image, encode_text, unit, with_context
from reference.method import Textbook


class CoOp(Textbook):
    def prefix(self):
        return self.options.ctx_init.replace("_", " ") or " ".join("X" * self.options.n_ctx)

    def position(self):
        return self.options.class_token_position

    def prepare(self):
        self.tokens = self.tokenize([f"{self.prefix()} {name}." for name in self.names])
        self.name_lengths = [len(self.tokenizer(name)) for name in self.names]

    def text_features(self, ctx, deep=()):
        """[C, D], not normalised."""
        x, n = with_context(self.model, self.tokens, ctx), ctx.shape[-2]
        if self.position() != "end":
            cut = 1 + (n // 2 if self.position() == "middle" else 0)
            rows = [
                torch.cat([row[:cut], row[1 + n : 1 + n + length], row[cut : 1 + n], row[1 + n + length :]])
                for row, length in zip(x, self.name_lengths, strict=True)
            ]
            x = torch.stack(rows)
        return encode_text(self.model, self.tokens, x, deep)

    def logits(self, pixels):
        return self.scale * unit(encode_image(self.model, pixels)) @ unit(self.text_features(self.p["ctx"])).T

    def losses(self, pixels, labels):
        return {"ce": F.cross_entropy(self.logits(pixels), labels)}


class NameAtEnd(CoOp):
    def position(self):
        return "end"
