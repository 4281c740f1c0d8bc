"""Class descriptions from a language model."""

import re
from collections.abc import Iterator, Sequence

from coopkit.vlm.generator import Generator
from coopkit.vlm.prompts import spoken

ASPECTS = (
    "its overall look",
    "its colours",
    "its shape and parts",
    "its texture or pattern",
    "what tells it from the things that look most like it",
)
MAX_TOKENS = 48
MAX_WORDS = 25  # with the class name, this fits into CLIP's 77 tokens


def request(name: str, aspect: str, context: str = "") -> str:
    setting = f" The pictures are {context}." if context else ""
    return (
        f'How does one recognise "{name}" in a picture?{setting} Describe {aspect} in one phrase of at most 20 words '
        f'that continues "a photo of {name}, ...". Reply with the phrase alone.'
    )


def tidy(reply: str, name: str) -> str:
    """Return the reply's first sentence, without the opening that a model may repeat. The result may be empty."""
    text = " ".join(reply.strip().partition("\n")[0].split()).lstrip("\"'“*-.… ")
    text = re.sub(
        rf"^(an? )?(photo|picture) of (an? |the )?{re.escape(name)}(?!\w)[ ,:.…]*", "", text, flags=re.IGNORECASE
    )
    sentence = re.split(r"[.!?][\"”]?\s+(?=[A-Z])", text)[0]
    text = " ".join(sentence.split()[:MAX_WORDS]).rstrip('"”*.,; ')
    return text[0].lower() + text[1:] if text.split(" ")[0].istitle() else text


def describe(generator: Generator, names: Sequence[str], context: str = "") -> Iterator[tuple[str, list[str]]]:
    """Yield each class with its descriptions once they are complete. `context` could be "satellite images"."""
    prompts = [request(spoken(name), aspect, context) for name in names for aspect in ASPECTS]
    partial: dict[int, dict[int, str]] = {}
    for batch in generator.write(prompts, MAX_TOKENS):
        for index, reply in batch.items():
            number = index // len(ASPECTS)
            texts = partial.setdefault(number, {})
            texts[index] = tidy(reply, spoken(names[number]))
            if len(texts) == len(ASPECTS):
                del partial[number]
                yield names[number], list(dict.fromkeys(text for _, text in sorted(texts.items()) if text))
