"""G2D as the paper writes it: one image at a time, `generate` freely, then `generate` with beams in the trie."""

import math
import re
import string
from difflib import SequenceMatcher

import torch


def shortlist(probabilities, k_min=3, k_max=10, low=0.5, high=2.0):
    """Equations 2 and 3."""
    entropy = -sum(p * math.log(p) for p in probabilities if p > 0)
    if entropy <= low:
        k = k_min
    elif entropy >= high:
        k = k_max
    else:
        k = int(k_min + (k_max - k_min) * (entropy - low) / (high - low) + 0.5)
    return sorted(range(len(probabilities)), key=lambda c: -probabilities[c])[:k]


def normalize(text):
    text = text.lower().replace("_", " ").replace("-", " ")
    return " ".join("".join(c for c in text if c in "/&'" or c not in string.punctuation).split())


def project(answer, labels):
    """The exact and the fuzzy stage."""
    answer = normalize(re.sub(r"(\(?[\d.]+ ?%|\(\d+\.\d\))\W*$", "", answer))
    names = [normalize(label) for label in labels]
    if answer in names:
        return names.index(answer)
    ratios = [SequenceMatcher(None, answer, name).ratio() for name in names]
    if max(ratios) >= 0.85 and ratios.count(max(ratios)) == 1:
        return ratios.index(max(ratios))
    return None


class TextbookG2D:
    """`end` is the token that ends the assistant's turn, and `lead` what stands before its first word."""

    def __init__(self, model, processor, template, end, lead, beams=5, max_new_tokens=32):
        self.model, self.processor, self.tokenizer = model, processor, processor.tokenizer
        self.template, self.lead, self.beams, self.max_new_tokens = template, lead, beams, max_new_tokens
        self.end = self.tokenizer.convert_tokens_to_ids(end)

    def classify(self, image, probabilities, names, decoding="cascade", theta_high=0.7, prior_weight=1.0):
        """Algorithm 1. Returns the class."""
        candidates = shortlist(probabilities)
        if probabilities[candidates[0]] >= theta_high:
            return candidates[0]
        labels = [names[c].replace("_", " ") for c in candidates]
        listed = ", ".join(f"{label} ({probabilities[c]:.1%})" for c, label in zip(candidates, labels, strict=True))
        inputs = self.inputs(image, self.template.replace("{candidates}", listed))
        if decoding == "score":
            scores = self.likelihoods(inputs, labels)
            total = [s + prior_weight * math.log(probabilities[c]) for s, c in zip(scores, candidates, strict=True)]
            return candidates[total.index(max(total))]
        index = project(self.free_answer(inputs), labels) if decoding == "cascade" else None
        return candidates[self.beam_search(inputs, labels) if index is None else index]

    def inputs(self, image, prompt):
        chat = [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": prompt}]}]
        switch = {"enable_thinking": False} if "enable_thinking" in self.processor.chat_template else {}
        inputs = self.processor.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt", **switch
        )
        return inputs.to(self.model.device, self.model.dtype)

    def spell(self, label):
        return [*self.tokenizer.encode(self.lead + label, add_special_tokens=False), self.end]

    @torch.inference_mode()
    def generate(self, inputs, **options):
        output = self.model.generate(**inputs, do_sample=False, eos_token_id=self.end, pad_token_id=self.end, **options)
        return output[0, inputs["input_ids"].shape[1] :].tolist()

    def free_answer(self, inputs):
        tokens = self.generate(inputs, max_new_tokens=self.max_new_tokens)
        return self.tokenizer.decode(tokens, skip_special_tokens=True).strip()

    def beam_search(self, inputs, labels):
        """Algorithm 2, with the end token as one more choice, so that a label does not hide the longer ones."""
        spelled, start = [self.spell(label) for label in labels], inputs["input_ids"].shape[1]

        def allowed(_, tokens):
            prefix = tokens[start:].tolist()
            following = {s[len(prefix)] for s in spelled if len(s) > len(prefix) and s[: len(prefix)] == prefix}
            return sorted(following) or [self.end]

        options = {"num_beams": self.beams, "length_penalty": 0.0} if self.beams > 1 else {}
        tokens = self.generate(
            inputs, max_new_tokens=max(map(len, spelled)), prefix_allowed_tokens_fn=allowed, **options
        )
        return spelled.index(tokens[: tokens.index(self.end) + 1])

    @torch.inference_mode()
    def likelihoods(self, inputs, labels):
        """A whole forward pass for each label."""
        scores = []
        for label in labels:
            tokens = torch.tensor([self.spell(label)], device=self.model.device)
            tails = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "mm_token_type_ids": 0 * tokens}
            whole = {key: torch.cat([value, tails[key]], 1) if key in tails else value for key, value in inputs.items()}
            logits = self.model(**whole, logits_to_keep=tokens.shape[1] + 1).logits[0, :-1]
            scores.append(logits.float().log_softmax(-1).gather(1, tokens.T).sum().item())
        return scores
