"""Applies a model's chat template, to format a question, tokenise an answer and find where it ends."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from coopkit.vlm.prompts import ANSWER_MARK, THINK_CLOSE, THINK_OPEN

Inputs = dict[str, Tensor]
PER_TOKEN = ("input_ids", "attention_mask", "mm_token_type_ids", "token_type_ids")


def pad(rows: Sequence[Sequence[int]], value: int = 0) -> Tensor:
    length = max(map(len, rows))
    return torch.tensor([[*row] + [value] * (length - len(row)) for row in rows], dtype=torch.long)


class Chat:
    def __init__(self, processor: Any, thinking: bool, max_image_size: int) -> None:
        self.processor, self.tokenizer = processor, getattr(processor, "tokenizer", processor)
        self.tokenizer.padding_side = "left"
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self._switches = {"enable_thinking": thinking} if "enable_thinking" in str(processor.chat_template) else {}
        _limit_tiles(getattr(processor, "image_processor", None), max_image_size)

        question = self._turn("user", "?")
        self._opening = self._render([question], add_generation_prompt=True)
        self._opens_thought = self._opening.rstrip().endswith(THINK_OPEN)
        after_answer = self._render([question, self._turn("assistant", "§")]).rpartition("§")[2]
        special = {index for index, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        # LLaVA-1.5's template puts nothing after the answer.
        self.end: int = next((i for i in self._encode(after_answer) if i in special), self.tokenizer.eos_token_id)

    def inputs(self, prompts: Sequence[str], images: Sequence[Image.Image] | None = None) -> Inputs:
        """Return a left-padded batch of prompts that end where the assistant's answer starts."""
        chats = [[self._turn("user", prompt, images[i] if images else None)] for i, prompt in enumerate(prompts)]
        padding: dict[str, Any] = {"padding": True}
        return dict(
            self.processor.apply_chat_template(
                chats,
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
                **(padding if self.processor is self.tokenizer else {"processor_kwargs": padding}),
                **self._switches,
            )
        )

    def preamble(self, thought: str | None = None) -> str:
        """Return the text that precedes the answer: the generated `thought`, if there is one, properly closed."""
        inner, close, outer = (thought or "").rpartition(THINK_CLOSE)
        if not close and (self._opens_thought or THINK_OPEN in outer):
            inner, close, outer = f"{outer.rstrip()}\n", THINK_CLOSE, ""
        closed = f"{inner}{close}\n\n" if close else ""
        if thought is None:
            return closed
        reasoning = outer.partition(ANSWER_MARK)[0].rstrip()
        return closed + f"{reasoning}\n{ANSWER_MARK}".lstrip("\n")

    def with_preambles(self, inputs: Inputs, preambles: Sequence[str]) -> Inputs:
        """Append a text to each prompt, and keep all the padding on the left."""
        if not any(preambles):
            return inputs
        tails = [self._encode(text) for text in preambles]
        longer = self.extend(inputs, tails)
        shifts = [max(map(len, tails)) - len(tail) for tail in tails]
        for key in longer.keys() & PER_TOKEN:
            longer[key] = torch.stack([row.roll(shift) for row, shift in zip(longer[key], shifts, strict=True)])
        return longer

    def extend(self, inputs: Inputs, tails: Sequence[Sequence[int]]) -> Inputs:
        """Append text tokens to each prompt, and pad them on the right."""
        ids = pad(tails, self.end).to(inputs["input_ids"])
        mask = torch.arange(ids.shape[1]) < torch.tensor([len(tail) for tail in tails])[:, None]
        added = {"input_ids": ids, "attention_mask": mask}
        return inputs | {
            key: torch.cat([inputs[key], added.get(key, torch.zeros_like(ids)).to(inputs[key])], dim=1)
            for key in inputs.keys() & PER_TOKEN
        }

    def spell(self, labels: Sequence[str], preamble: str) -> list[list[int]]:
        """Tokenise each label as in an answer: with a leading space after "Assistant:", but not after a newline."""
        anchor = "\n" if (self._opening + preamble)[-1].isspace() else ":"
        texts = [f"{anchor}{'' if anchor.isspace() else ' '}{label}" for label in labels]
        rows = self.tokenizer(texts, add_special_tokens=False)["input_ids"]
        start = len(self._encode(anchor))
        return [row[start:] for row in rows]

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(list(tokens), skip_special_tokens=True)

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def _turn(self, role: str, text: str, image: Image.Image | None = None) -> dict[str, Any]:
        if self.processor is self.tokenizer:
            return {"role": role, "content": text}
        picture = [] if image is None else [{"type": "image", "image": image}]
        return {"role": role, "content": [*picture, {"type": "text", "text": text}]}

    def _render(self, turns: list[dict[str, Any]], **options: bool) -> str:
        return self.processor.apply_chat_template(turns, tokenize=False, **options, **self._switches)


def _limit_tiles(image_processor: Any, max_size: int) -> None:
    """SmolVLM's processor enlarges every picture to 2048 pixels and cuts it into 17 tiles, which would undo the cap."""
    if tile := getattr(image_processor, "max_image_size", None):
        longest = min(max(max_size, tile["longest_edge"]), image_processor.size["longest_edge"])
        image_processor.size = {"longest_edge": longest}
