"""The local back end: a transformers model in this process."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from transformers import GenerationConfig

from coopkit.utils.errors import ModelError
from coopkit.vlm.chat import Chat, Inputs
from coopkit.vlm.generator import Question, Reply, load_picture
from coopkit.vlm.matching import match
from coopkit.vlm.prompts import CAPTION, THINK_FIRST, after_thinking
from coopkit.vlm.reading import Reading
from coopkit.vlm.settings import SCORING, GeneratorSettings
from coopkit.vlm.trie import Trie

BATCH_CHARACTERS = 8000  # prompts that list hundreds of classes go in smaller batches
SPARE_SCORES = 100  # with more labels than this, scores are stored only if the decoding needs them


class LocalGenerator:
    def __init__(self, model: Any, processor: Any, settings: GeneratorSettings) -> None:
        self.model, self.settings = model, settings
        self.chat = Chat(processor, settings.thinking, settings.max_image_size)
        own_stops = model.generation_config.eos_token_id or []
        self.stops = {self.chat.end, *([own_stops] if isinstance(own_stops, int) else own_stops)}
        # Decode greedily, and ignore the sampling settings and penalties in the model's own config.
        model.generation_config = GenerationConfig(eos_token_id=sorted(self.stops), pad_token_id=self.chat.end)

    def answer(self, questions: Sequence[Question], decoding: str) -> Iterator[dict[int, Reply]]:
        for batch in self._batches([question.prompt for question in questions]):
            try:
                replies = self._answer([questions[index] for index in batch], decoding)
            except torch.OutOfMemoryError as error:
                raise ModelError("The generator ran out of memory. Lower BATCH_SIZE or MAX_IMAGE_SIZE.") from error
            yield dict(zip(batch, replies, strict=True))

    def write(self, prompts: Sequence[str], max_tokens: int) -> Iterator[dict[int, str]]:
        for batch in self._batches(prompts):
            inputs = self.chat.inputs([prompts[index] for index in batch])
            inputs = self.chat.with_preambles(inputs, [self.chat.preamble()] * len(batch))
            texts = self._generate(self._on_device(inputs), max_tokens)
            yield dict(zip(batch, map(after_thinking, texts), strict=True))

    def _batches(self, prompts: Sequence[str]) -> Iterator[range]:
        start = 0
        while start < len(prompts):
            longest = max(map(len, prompts[start : start + self.settings.batch_size]))
            size = max(1, min(self.settings.batch_size, BATCH_CHARACTERS // (longest + 1)))
            yield range(start, min(start + size, len(prompts)))
            start += size

    @torch.inference_mode()
    def _answer(self, questions: Sequence[Question], decoding: str) -> list[Reply]:
        settings, chat = self.settings, self.chat
        prompts = [question.prompt + THINK_FIRST * settings.thinking for question in questions]
        pictures = [load_picture(question.image, settings.max_image_size) for question in questions]
        inputs = self._on_device(chat.inputs(prompts, pictures))
        self._check_length(inputs)
        nothing: list[Any] = [None] * len(questions)
        thoughts = self._generate(inputs, settings.thinking_tokens) if settings.thinking else nothing
        preambles = [chat.preamble(thought) for thought in thoughts]
        answers = [list(map(CAPTION.format, q.labels)) if decoding == "caption" else q.labels for q in questions]
        tries = [Trie(chat.spell(own, text), chat.end) for own, text in zip(answers, preambles, strict=True)]

        reading = Reading(self.model, chat, chat.with_preambles(inputs, preambles), tries)
        texts = reading.generate(self.stops, settings.max_new_tokens) if decoding == "cascade" else nothing
        replies = []
        for row, (question, trie, text) in enumerate(zip(questions, tries, texts, strict=True)):
            if decoding in SCORING:
                reading.read(row)
            search = None
            if trie.complete or text is None or match(text, question.labels) is None:
                search = trie.beam_search(settings.beams, partial(reading.read, row))
            scored = decoding in SCORING or (trie.complete and len(question.labels) <= SPARE_SCORES)
            replies.append(Reply(text, search, trie.likelihoods(with_end=decoding != "caption") if scored else None))
        return replies

    def _generate(self, inputs: Inputs, max_tokens: int) -> list[str]:
        rows = self.model.generate(**inputs, max_new_tokens=max_tokens)[:, inputs["input_ids"].shape[1] :]
        return [self.chat.decode(row) for row in rows.tolist()]

    def _on_device(self, inputs: Inputs) -> Inputs:
        return {
            key: value.to(self.model.device, self.model.dtype if value.is_floating_point() else None)
            for key, value in inputs.items()
        }

    def _check_length(self, inputs: Inputs) -> None:
        length = inputs["input_ids"].shape[1]
        limit = getattr(self.model.config.get_text_config(), "max_position_embeddings", length)
        if length > limit:
            raise ModelError(
                f"A question takes {length} tokens, and {self.settings.model} reads at most {limit}. "
                "Give it fewer classes: the generator route lists them all, the verifier only a few."
            )
