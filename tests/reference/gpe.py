"""GPE, from its equations: the prompts are tokens of the sequence, and one full mask says who sees whom."""

import torch
import torch.nn.functional as F

from reference.clip import block, causal, embed_image, unit
from reference.method import Textbook


class GPE(Textbook):
    def prepare(self):
        options = self.options
        self.main = options.groups * options.k
        self.tokens = self.tokenize([f"a photo of a {name}." for name in self.names])
        self.ends = self.tokens.argmax(-1)
        self.text_mask = causal(self.tokens).repeat(len(self.tokens), 1, 1)
        if "main.text" in self.p:
            for mask, end in zip(self.text_mask, self.ends.tolist(), strict=True):
                self.hide_prompts(mask, end + 1)
        length = len(self.model.visual.positional_embedding)
        size = length + (len(self.prompts("image")) if "main.image" in self.p else 0)
        self.image_mask = torch.ones(size, size, dtype=torch.bool, device=self.tokens.device)
        if "main.image" in self.p:
            self.hide_prompts(self.image_mask, length)

    def prompts(self, side):
        return torch.cat([self.p[name] for name in (f"main.{side}", f"aux.{side}") if name in self.p])

    def hide_prompts(self, mask, length):
        """Tokens: `length` of input, the main groups, the auxiliary groups, padding."""
        options = self.options
        mask[:, length:] = False
        for group in range(1, options.groups):
            main = slice(length + group * options.k, length + (group + 1) * options.k)
            start = length + self.main + (group - 1) * options.k_aux
            auxiliary = slice(start, start + options.k_aux)
            mask[main, auxiliary] = True
            mask[auxiliary, auxiliary] = True
            mask[auxiliary, :length] = options.aux_reads_input

    def image_features(self, pixels):
        """Of the special token [B, 1, D] and of the main prompts [B, main, D]."""
        visual = self.model.visual
        x = embed_image(self.model, pixels)
        length, prompted = x.shape[1], "main.image" in self.p
        if prompted:
            x = torch.cat([x, self.prompts("image").expand(len(x), -1, -1)], dim=1)
        x = visual.ln_pre(x)
        for layer in visual.transformer.resblocks:
            x = block(layer, x, self.image_mask)
        special = x[:, :1]
        main = x[:, length : length + self.main] if prompted else special.expand(-1, self.main, -1)
        return [visual.ln_post(states) @ visual.proj for states in (special, main)]

    def text_features(self):
        model, prompted = self.model, "main.text" in self.p
        x = model.token_embedding(self.tokens) + model.positional_embedding
        rows, ends = torch.arange(len(x), device=x.device)[:, None], self.ends[:, None]
        if prompted:
            prompts = self.prompts("text")
            x = x.index_put((rows, ends + 1 + torch.arange(len(prompts), device=x.device)), prompts)
        for layer in model.transformer.resblocks:
            x = block(layer, x, self.text_mask)
        special = x[rows, ends]
        main = (
            x[rows, ends + 1 + torch.arange(self.main, device=x.device)]
            if prompted
            else special.expand(-1, self.main, -1)
        )
        return [model.ln_final(states) @ model.text_projection for states in (special, main)]

    def pair_logits(self, image, text):
        return self.scale * torch.einsum("bid,cjd->bcij", unit(image), unit(text))

    def logits(self, pixels):
        first = 0 if self.options.special_token else 1
        image, text = (torch.cat(parts[first:], dim=1) for parts in (self.image_features(pixels), self.text_features()))
        pairs = self.pair_logits(image, text)
        votes = torch.ones(pairs.shape[-1], device=pairs.device)
        votes[: 1 - first] = self.options.special_weight
        weights = torch.outer(votes, votes) / votes.sum() ** 2
        if self.options.ensemble == "logits":
            return (weights * pairs).sum((2, 3))
        return (weights * pairs.softmax(1)).sum((2, 3)).log()

    def losses(self, pixels, labels):
        options = self.options
        features = {"image": self.image_features(pixels)[1], "text": self.text_features()[1]}
        terms = {}
        for group in range(options.groups):
            members = slice(group * options.k, (group + 1) * options.k)
            pairs = self.pair_logits(features["image"][:, members], features["text"][:, members])
            logits = pairs.mean((2, 3)) if options.pairing == "group" else pairs.diagonal(dim1=2, dim2=3).mean(-1)
            terms[f"ce_group{group + 1}"] = F.cross_entropy(logits, labels)
        for side, z in features.items():
            if f"main.{side}" in self.p:
                z = z if options.covariance == "raw_prompts" else unit(z)
                z = z.mT if options.covariance == "dimensions" else z  # [N, variables, observations]
                z = z - z.mean(-1, keepdim=True)
                covariance = z @ z.mT / (z.shape[2] - 1)
                off_diagonal = covariance * (1 - torch.eye(z.shape[1], device=z.device))
                weight = options.cov_weight * (100 if options.covariance == "scaled_prompts" else 1)
                terms[f"cov_{side}"] = weight * off_diagonal.square().sum((1, 2)).mean() / z.shape[1]
        return terms
