"""A frozen CLIP, as methods see it."""

import copy
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from coopkit.clip import int8
from coopkit.clip.packing import PackedText, Tokens, pack
from coopkit.clip.resnet import ResNet
from coopkit.clip.sources import DEFAULT_BACKBONE, Files, find_files, stamp_of, standard_tokenizer
from coopkit.clip.text import TextEncoder
from coopkit.clip.tokenizer import Tokenizer
from coopkit.clip.vision import VisionTransformer
from coopkit.clip.weights import read_weights
from coopkit.utils.errors import DataError

TEXTS_AT_ONCE = 4096
KEPT_LOADED = 3  # the number of backbones kept in memory for later runs in the same process


class CLIP:
    """A frozen CLIP. It implements `Backbone`, and its encoders also accept learned prompts."""

    name = ""
    truncates = False
    cache: Any = None
    logit_bias = 0.0

    def __init__(self, files: Files, stamp: str, device: torch.device, dtype: torch.dtype) -> None:
        self._weights = weights = read_weights(files)
        self._tokenizer_file = files.tokenizer or standard_tokenizer()
        self._text_side: dict[str, Any] = {}  # lazily built tokenizer and text encoder, shared with copies
        self.device, self.dtype = device, dtype
        self.stamp = stamp
        self.fingerprint = weights.fingerprint
        self.mean, self.std = weights.preprocessing.mean, weights.preprocessing.std
        self.interpolation, self.resize = weights.preprocessing.interpolation, weights.preprocessing.resize
        visual = ResNet(weights, dtype) if weights.is_resnet else VisionTransformer(weights, dtype)
        self.visual: VisionTransformer | ResNet = visual.to(device)
        self.image_size, self.feature_size = visual.image_size, visual.feature_size
        self.depth, self.width = (0, 0) if isinstance(visual, ResNet) else (visual.depth, visual.width)
        self.offers = frozenset({"text", "clip", "layers"} if self.depth else {"text", "clip"})
        self.logit_scale = weights.tensors["logit_scale"].float().exp().item()

    @property
    def tokenizer(self) -> Tokenizer:
        if "tokenizer" not in self._text_side:
            tokenizer = Tokenizer(self._tokenizer_file)
            tokenizer.check(len(self._weights.tensors["token_embedding.weight"]), self._weights.end_token)
            self._text_side["tokenizer"] = tokenizer
        return self._text_side["tokenizer"]

    @property
    def text(self) -> TextEncoder:
        if "encoder" not in self._text_side:
            with torch.inference_mode(False):
                encoder = TextEncoder(self._weights, self._weights.end_token, self.dtype)
                self._text_side["encoder"] = encoder.to(self.device)
        return self._text_side["encoder"]

    def free_text(self) -> None:
        self._text_side.clear()

    def check_int8(self) -> None:
        int8.check(self.device, "layers" in self.offers)

    def tokenize(self, text: str, learned: int = 0, truncate: bool = False) -> list[int]:
        """Return the token ids: the start token, `learned` context placeholders, the text, and the end token."""
        tokens = [self.tokenizer.start, *(~m for m in range(learned)), *self.tokenizer(text)]
        limit = self.text.context_length
        room_for_text = learned < limit - 2
        if len(tokens) >= limit and not ((truncate or self.truncates) and room_for_text):
            shown = text if len(text) <= 120 else f"{text[:120]}..."
            raise DataError(
                f"The prompt {shown!r} takes {len(tokens) + 1} tokens, {learned} of them learned, but CLIP reads at "
                f"most {limit}. Shorten the class name or description, learn fewer tokens, or cut such prompts with "
                "INPUT.TRUNCATE_PROMPTS True."
            )
        return [*tokens[: limit - 1], self.tokenizer.end]

    def pack(self, texts: Sequence[str | Tokens], learned: int = 0) -> PackedText:
        """Pack texts or token lists for `self.text`. Each string is prefixed with `learned` context placeholders."""
        return pack([self.tokenize(text, learned) if isinstance(text, str) else text for text in texts], self.device)

    def embed_words(self, text: str) -> Tensor:
        """Return the token embeddings [tokens, W] of a phrase, for initialising a context."""
        return self.text.token_embedding[self.tokenizer(text)].cpu()

    @torch.no_grad()
    def encode_text(self, texts: Sequence[str | Tokens], normalize: bool = True, truncate: bool = False) -> Tensor:
        """Frozen features, [C, D]."""
        tokens = [self.tokenize(text, truncate=truncate) if isinstance(text, str) else text for text in texts]
        parts = [self.text(self.pack(tokens[n : n + TEXTS_AT_ONCE])) for n in range(0, len(tokens), TEXTS_AT_ONCE)]
        return F.normalize(torch.cat(parts), dim=-1) if normalize else torch.cat(parts)

    def encode_ensembles(
        self, ensembles: Sequence[Sequence[str | Tokens]], normalize: bool = True, truncate: bool = False
    ) -> Tensor:
        """Return the mean frozen feature [C, D] of each list of texts. `normalize` applies before the mean only."""
        return mean_features(lambda texts: self.encode_text(texts, normalize, truncate), ensembles)


def mean_features(encode: Callable[[list[Any]], Tensor], ensembles: Sequence[Sequence[Any]]) -> Tensor:
    """The mean of `encode` over each list of texts, in bounded memory."""
    step = max(1, TEXTS_AT_ONCE // max(map(len, ensembles)))
    means = []
    for start in range(0, len(ensembles), step):
        part = ensembles[start : start + step]
        features = encode([text for texts in part for text in texts])
        means += [group.mean(0) for group in features.split([len(texts) for texts in part])]
    return torch.stack(means)


def load_clip(
    name: str = DEFAULT_BACKBONE,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    truncate: bool = False,
) -> CLIP:
    """Load a CLIP by name, path or repository id. Successive runs in one process share its weights."""
    files = find_files(name)
    with torch.inference_mode(False):  # a later caller may want to train
        clip = copy.copy(_load(files, stamp_of(filter(None, vars(files).values())), torch.device(device), dtype))
    clip.name, clip.truncates = name, truncate
    return clip


_load = lru_cache(maxsize=KEPT_LOADED)(CLIP)
