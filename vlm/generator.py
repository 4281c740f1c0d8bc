"""What the local and the server back end have in common."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from os import PathLike, fspath
from typing import Protocol

from PIL import Image

from coopkit.utils.images import open_image, to_rgb

ImageSource = str | PathLike[str] | Image.Image
MAX_ASPECT = 20  # the largest aspect ratio, because Qwen's processors refuse very thin pictures


@dataclass(frozen=True)
class Question:
    image: ImageSource
    prompt: str
    labels: Sequence[str]  # no label occurs twice


@dataclass(frozen=True)
class Reply:
    """A generator's reply. Each part is None unless the decoding needed it or it came at no extra cost."""

    text: str | None = None  # the free answer
    search: int | None = None  # the index of the label that constrained search chose
    scores: list[float] | None = None  # each label's log-likelihood

    @property
    def is_empty(self) -> bool:
        return not self.text and self.search is None and self.scores is None


class Generator(Protocol):
    """Results are yielded as they are ready, by their index in the request, so that none is lost to a later failure."""

    def answer(self, questions: Sequence[Question], decoding: str) -> Iterator[dict[int, Reply]]: ...

    def write(self, prompts: Sequence[str], max_tokens: int) -> Iterator[dict[int, str]]:
        """Yield greedy replies to prompts that have no image."""


def load_picture(source: ImageSource, max_size: int) -> Image.Image:
    """Return the image as a generator gets it: upright, in RGB, and no larger than `max_size` pixels a side."""
    image = to_rgb(source) if isinstance(source, Image.Image) else open_image(fspath(source))
    longest = min(max(image.size), max_size)
    width, height = (max(round(side * longest / max(image.size)), -(-longest // MAX_ASPECT)) for side in image.size)
    return image.resize((width, height), Image.Resampling.BICUBIC)
