"""Skip Tuning, from its description. The trained layers have fp32 parameters, and multiply in the model's precision."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F

from reference.clip import block, causal, embed_image, encode_text, unit
from reference.method import Textbook


class SkipTuning(Textbook):
    def __init__(self, model, method):
        super().__init__(model, method)
        self.kept_ranks = method.kept_ranks.tolist()  # a random draw, like the parameters

    def prepare(self):
        self.tokens = self.tokenize([self.classes.template.format(name) for name in self.names])
        self.frozen_text = unit(encode_text(self.model, self.tokens))
        x = self.model.token_embedding(self.tokens) + self.model.positional_embedding
        self.text_states = self.lower(self.model.transformer.resblocks, x, causal(self.tokens))

    def start(self, layers):
        return len(layers) // 2 if self.options.start_layer is None else self.options.start_layer

    def lower(self, layers, x, mask=None):
        for layer in layers[: self.start(layers)]:
            x = block(layer, x, mask)
        return x

    def norm(self, name):
        return lambda x: F.layer_norm(x, x.shape[-1:], self.p[f"{name}.weight"], self.p[f"{name}.bias"])

    def trained(self, name, frozen):
        """A layer like `frozen`, with the parameters under `name`."""

        def p(*parts):
            dtype = frozen.attn.in_proj_weight.dtype
            return [
                torch.cat([self.p[f"{name}.{part}.{kind}"] for part in parts]).to(dtype) for kind in ("weight", "bias")
            ]

        weight, bias = p("query", "key_value")
        attn = SimpleNamespace(in_proj_weight=weight, in_proj_bias=bias, num_heads=frozen.attn.num_heads)
        attn.out_proj = lambda x: F.linear(x, *p("out"))
        return SimpleNamespace(
            attn=attn,
            ln_1=self.norm(f"{name}.ln_1"),
            ln_2=self.norm(f"{name}.ln_2"),
            mlp=lambda x: F.linear(frozen.mlp.gelu(F.linear(x, *p("expand"))), *p("contract")),
        )

    def upper(self, top, layers, x, read_at, mask=None):
        for n, layer in enumerate(layers[self.start(layers) :]):
            x = block(self.trained(f"{top}.transformer.blocks.{n}", layer), x, mask)
        return unit(self.norm(f"{top}.norm")(x[torch.arange(len(x)), read_at]) @ self.p[f"{top}.projection"])

    def image_features(self, pixels):
        visual = self.model.visual
        layers = visual.transformer.resblocks
        return self.upper("image_top", layers, self.lower(layers, visual.ln_pre(embed_image(self.model, pixels))), 0)

    def text_features(self, kept):
        ends, layers = self.tokens[kept].argmax(-1), self.model.transformer.resblocks
        return self.upper("text_top", layers, self.text_states[kept], ends, causal(self.tokens))

    def logits(self, pixels):
        return self.scale * self.image_features(pixels) @ self.text_features(slice(None)).T

    def losses(self, pixels, labels):
        image, true = self.image_features(pixels), labels.tolist()
        nearness = (image @ self.frozen_text.T).max(0).values.tolist()
        ranked = sorted(range(len(self.names)), key=lambda c: -torch.inf if c in true else -nearness[c])
        kept = [c for c, keep in zip(ranked, self.kept_ranks, strict=True) if keep or c in true]
        logits = self.scale * image @ self.text_features(kept).T
        return {"ce": F.cross_entropy(logits, labels.new_tensor([kept.index(label) for label in true]))}
