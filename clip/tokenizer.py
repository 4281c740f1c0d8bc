"""CLIP's byte-pair tokenizer."""

import html
from pathlib import Path

import tokenizers

from coopkit.utils.errors import ModelError


class Tokenizer:
    def __init__(self, file: Path) -> None:
        self.file = file
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(file))
        except Exception as error:  # the library raises nothing more specific
            raise ModelError(f"Cannot read the tokenizer {file}: {error}. Download it again.") from error
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = True  # "<|endoftext|>" in a class name is text like any other
        frame = self._tokenizer.encode("").ids
        if len(frame) != 2:
            raise ModelError(f"The tokenizer {file} does not add a start and an end token. Use the model's own.")
        self.start, self.end = frame

    def check(self, embeddings: int, end: int) -> None:
        """Raise an error if the weights were made for a different tokenizer."""
        size = self._tokenizer.get_vocab_size()
        if size > embeddings or self.end != end:
            raise ModelError(
                f"The tokenizer {self.file} has {size} tokens and ends a text with number {self.end}, but the weights "
                f"have {embeddings} and expect {end}. Put the model's own tokenizer.json beside them."
            )

    def __call__(self, text: str) -> list[int]:
        """Token ids, without the start and end tokens."""
        return self._tokenizer.encode(_clean(text), add_special_tokens=False).ids


def _clean(text: str) -> str:
    """Clean the text in the same way as CLIP's training text was cleaned."""
    if not (text.isascii() and text.isprintable()) or "&" in text:  # ftfy is slow, and leaves other text unchanged
        import ftfy

        text = html.unescape(html.unescape(ftfy.fix_text(text)))
    return " ".join(text.split()).lower()
