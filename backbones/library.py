"""A backbone whose architecture comes from transformers, open_clip or timm."""

import json
from collections import ChainMap
from collections.abc import Callable, Sequence
from hashlib import sha256
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from coopkit.backbones import from_open_clip, from_timm, from_transformers
from coopkit.backbones.acceleration import Kernels
from coopkit.backbones.cache import FeatureCache
from coopkit.backbones.encoder import LibraryEncoder
from coopkit.backbones.pretrained import Pretrained, Tokenize, loading
from coopkit.backbones.recording import record, replayed
from coopkit.backbones.sources import Source
from coopkit.clip import int8
from coopkit.clip.layouts import read_state
from coopkit.clip.model import mean_features
from coopkit.clip.weights import sample_digest
from coopkit.utils.errors import ConfigError, DataError
from coopkit.utils.generator import GENERATOR_LOCK

LOADERS = {"transformers": from_transformers.load, "open_clip": from_open_clip.load, "timm": from_timm.load}
TEXTS_AT_ONCE = {"cpu": 32}
GPU_TEXTS_AT_ONCE = 256
SUMMARIES_MEGABYTES = 16  # the attributes and the recording of one backbone take about 40 kB


class Loaded:
    """The costly parts of a backbone, each loaded when first needed. Backbones of the same weights share them.

    Loading borrows torch's generator, so its lock guards these parts too: a second lock could deadlock with it.
    """

    def __init__(self, source: Source, device: torch.device, dtype: torch.dtype) -> None:
        self.source, self.device, self.dtype = source, device, dtype
        self._model: Pretrained | None = None
        self._encoder: LibraryEncoder | None = None
        self._text_side: tuple[Tokenize, Kernels] | None = None
        self.facts: dict[str, Any] = {}  # the backbone's attributes
        cache, key = FeatureCache(SUMMARIES_MEGABYTES, "backbones"), source.stamp.encode()
        if stored := cache.read([key]):
            self.facts, self._recording = json.loads(stored[key])
        else:
            self._inspect()
            cache.write({key: json.dumps([self.facts, self._recording]).encode()})

    def _inspect(self) -> None:
        """Find the attributes and record the image encoder. After that, only texts need the library."""
        states = [read_state(file) for file in self.source.weights]  # which explains a damaged file
        samples = sorted(sample_digest(t) for state in states for t in state.values() if t.is_floating_point())
        model = self.model()
        with loading(self.source):
            self._recording = record(model, ChainMap(*states))
        self.facts = vars(model.preprocessing) | {
            "fingerprint": sha256(b"".join(samples)).hexdigest()[:16],
            "image_size": model.image_size,
            "logit_scale": model.text.logit_scale if model.text else 1.0,
            "logit_bias": model.text.logit_bias if model.text else 0.0,
        }
        encoder = self.encoder()
        self.facts |= {name: getattr(encoder, name) for name in ("feature_size", "depth", "width")}
        self.facts["offers"] = ["text"] * bool(model.text) + ["layers"] * bool(encoder.depth)
        if self._recording and not model.text:
            self._model = None

    def model(self) -> Pretrained:
        """The library's own model. transformers and open_clip map its weights, which are then read only if used."""
        with GENERATOR_LOCK:
            if self._model is None:
                with loading(self.source):
                    self._model = LOADERS[self.source.library](self.source)
                    self._model.model.eval().requires_grad_(False)
            return self._model

    def encoder(self) -> LibraryEncoder:
        """A recording is used whenever there is one, so that results do not depend on what the cache held."""
        with GENERATOR_LOCK:
            if self._encoder is None:
                with loading(self.source):
                    run: Callable[[Tensor], Tensor]
                    if self._recording:
                        run = module = replayed(self._recording, ChainMap(*map(read_state, self.source.weights)))
                        parts = [module]
                    else:
                        run, parts = self.model().encode, self.model().vision
                    self._encoder = LibraryEncoder(run, parts, self.facts["image_size"], self.device, self.dtype)
            return self._encoder

    @torch.no_grad()
    def encode_text(self, texts: Sequence[str], truncate: bool) -> Tensor:
        pretrained = self.model()
        assert pretrained.text
        with GENERATOR_LOCK:
            if self._text_side is None:
                with loading(self.source):
                    self._text_side = pretrained.text.load_tokenizer(), Kernels(self.device, self.dtype)
                    pretrained.move_text_parts(self.device)
            tokenize, kernels = self._text_side
        parts, step = [], TEXTS_AT_ONCE.get(self.device.type, GPU_TEXTS_AT_ONCE)
        for start in range(0, len(texts), step):
            inputs, cut = tokenize(texts[start : start + step])
            if any(cut) and not truncate:
                text = texts[start + cut.index(True)]
                raise DataError(
                    f"The prompt {text if len(text) <= 120 else text[:120] + '...'!r} is longer than the "
                    f"{inputs[0].shape[1]} tokens that the backbone reads. Shorten the class name or description, or "
                    "cut such prompts with INPUT.TRUNCATE_PROMPTS True."
                )
            with kernels.running({}):
                parts.append(pretrained.text.encode(*(tensor.to(self.device) for tensor in inputs)).float())
        return torch.cat(parts)

    def free_text(self) -> None:
        with GENERATOR_LOCK:
            if self._model and self._text_side:
                self._text_side = None
                self._model.move_text_parts(torch.device("cpu"))


class LibraryBackbone:
    """The `Backbone` interface for a model from a library."""

    def __init__(self, name: str, loaded: Loaded, truncate: bool, cache: FeatureCache | None) -> None:
        self.name, self.truncates = name, truncate
        self.device, self.dtype, self.stamp = loaded.device, loaded.dtype, loaded.source.stamp
        self._loaded, self.cache = loaded, cache
        facts = loaded.facts
        self.fingerprint, self.offers = facts["fingerprint"], frozenset(facts["offers"])
        self.image_size, self.interpolation, self.resize = facts["image_size"], facts["interpolation"], facts["resize"]
        self.mean, self.std = tuple(facts["mean"]), tuple(facts["std"])
        self.feature_size, self.depth, self.width = facts["feature_size"], facts["depth"], facts["width"]
        self.logit_scale, self.logit_bias = facts["logit_scale"], facts["logit_bias"]

    @property
    def visual(self) -> LibraryEncoder:
        return self._loaded.encoder()

    def encode_text(self, texts: Sequence[str], normalize: bool = True, truncate: bool = False) -> Tensor:
        if "text" not in self.offers:
            raise ConfigError(f"The backbone {self.name} has no text encoder. Choose an image-text model.")
        truncate = truncate or self.truncates

        def encode(rows: Sequence[int]) -> Tensor:
            return self._loaded.encode_text([texts[row] for row in rows], truncate)

        if self.cache:
            features = self.cache.rows(self, ("text", truncate), [ascii(text).encode() for text in texts], encode)
        else:
            features = encode(range(len(texts)))
        return F.normalize(features, dim=-1) if normalize else features

    def encode_ensembles(
        self, ensembles: Sequence[Sequence[str]], normalize: bool = True, truncate: bool = False
    ) -> Tensor:
        return mean_features(lambda texts: self.encode_text(texts, normalize, truncate), ensembles)

    def free_text(self) -> None:
        self._loaded.free_text()

    def check_int8(self) -> None:
        int8.check(self.device, "layers" in self.offers)
