"""The common form of a model from any library, and the code that their loaders share."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from coopkit.backbones.sources import Source
from coopkit.clip.architecture import Preprocessing
from coopkit.utils.errors import CoopkitError, ModelError
from coopkit.utils.garbage import without_collecting
from coopkit.utils.generator import borrowed_generator

# Texts to the text encoder's inputs, each [C, L], and whether each text had to be cut.
Tokenize = Callable[[Sequence[str]], tuple[list[Tensor], list[bool]]]


@dataclass(frozen=True)
class TextSide:
    load_tokenizer: Callable[[], Tokenize]
    encode: Callable[..., Tensor]  # the tokenizer's tensors to features [C, D]
    logit_scale: float
    logit_bias: float


@dataclass(frozen=True)
class Pretrained:
    model: nn.Module
    vision: list[nn.Module]  # the parts of it that images pass through
    encode: Callable[[Tensor], Tensor]  # pixels to features [B, D]
    image_size: int
    preprocessing: Preprocessing
    text: TextSide | None = None

    def move_text_parts(self, device: torch.device) -> None:
        """Move all that images do not pass through. open_clip keeps some text parameters on the model itself."""
        self.model._apply(lambda tensor: tensor.to(device), recurse=False)
        for part in self.model.children():
            if part not in self.vision:
                part.to(device)


def side_of(size: int | Sequence[int]) -> int:
    height, width = (size, size) if isinstance(size, int) else size
    if height != width:
        raise ValueError(f"it takes images of {height} x {width}, and coopkit prepares only square ones")
    return height


@contextmanager
def loading(source: Source) -> Iterator[None]:
    """Silence calls into a library, protect torch's random generator, and turn failures into a ModelError."""
    silenced = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with without_collecting(), torch.inference_mode(False), torch.no_grad(), borrowed_generator():
            yield
    except CoopkitError:
        raise
    except Exception as error:  # the libraries raise errors of every kind
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:400]
        raise ModelError(f"Cannot use the backbone in {source.folder} with {source.library}. {cause}") from error
    finally:
        logging.disable(silenced)
