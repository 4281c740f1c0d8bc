"""RPO, from its equations: the prompts are tokens of the sequence, and a full mask hides them from every token."""

import torch
import torch.nn.functional as F

from reference.clip import block, causal, embed_image, unit
from reference.method import Textbook


class RPO(Textbook):
    def prepare(self):
        self.tokens = self.tokenize([self.classes.template.format(name) for name in self.classes.names])
        lengths = self.tokens.argmax(-1, keepdim=True) + 1
        index = torch.arange(self.tokens.shape[1], device=lengths.device)
        self.text_mask = causal(self.tokens) & (index < lengths)[:, None]
        self.places = (torch.arange(len(lengths), device=lengths.device)[:, None], lengths + index[: self.options.k])

    def text_features(self):
        model = self.model
        x = (model.token_embedding(self.tokens) + model.positional_embedding).index_put(
            self.places, self.p["text_prompt"]
        )
        for layer in model.transformer.resblocks:
            x = block(layer, x, self.text_mask)
        return unit(model.ln_final(x[self.places]) @ model.text_projection)

    def image_features(self, pixels):
        visual, k = self.model.visual, self.options.k
        x = visual.ln_pre(
            torch.cat([embed_image(self.model, pixels), self.p["img_prompt"].expand(len(pixels), -1, -1)], 1)
        )
        mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device)
        mask[:, -k:] = False
        for layer in visual.transformer.resblocks:
            x = block(layer, x, mask)
        return unit(visual.ln_post(x[:, -k:]) @ visual.proj)

    def logits(self, pixels):
        image, text = self.image_features(pixels), self.text_features()
        return sum(self.scale * image[:, k] @ text[:, k].T for k in range(self.options.k)) / self.options.k

    def losses(self, pixels, labels):
        return {"ce": F.cross_entropy(self.logits(pixels), labels)}
