"""Zero-shot CLIP with richer text: DCLIP, WaffleCLIP, CuPL and Comparative-CLIP. Each can also be G2D's prior."""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import Any, ClassVar, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from yacs.config import CfgNode

from coopkit.backbones import Images
from coopkit.engine import TRAINER_REGISTRY, Method
from coopkit.engine.classes import PHOTO, read_descriptions
from coopkit.engine.options import from_section, option
from coopkit.trainers.parts.descriptors import clause, descriptors_of, read_words
from coopkit.utils.errors import ConfigError


@dataclass(frozen=True)
class PriorOptions:
    descriptions: str = ""  # filled from DATASET.DESCRIPTIONS
    aggregate: Literal["auto", "mean", "merged", "max"] = "auto"  # auto uses the original authors' choice


@dataclass(frozen=True)
class WaffleOptions(PriorOptions):
    word_list: str = ""  # the authors' word_list.pkl, or a text file of words
    waffle_count: int = option(15, minimum=1)  # the number of pairs of random words and random characters
    waffle_seed: int = option(0, minimum=0)  # the authors average the accuracy over 0 to 6
    waffle_concept: str = ""  # such as "land use"
    waffle_mixed: bool = False  # mix in the class's own descriptors


class Prior(Method):
    """Scores each class by several texts. This base class uses only the template."""

    Config: ClassVar[Any] = PriorOptions
    needs = ("text",)
    trainable = False
    uses_descriptions = True
    aggregate: ClassVar[str] = "mean"
    reads: ClassVar[str] = ""  # the name of the published description file that it needs

    @classmethod
    def extend_cfg(cls, cfg: CfgNode) -> None:
        super().extend_cfg(cfg)
        del cfg.TRAINER[cls.section]["DESCRIPTIONS"]
        cfg.DATASET.PROMPT = PHOTO  # for every dataset

    @classmethod
    def options_from(cls, cfg: CfgNode) -> Any:
        section = {**cfg.TRAINER[cls.section], "DESCRIPTIONS": cfg.DATASET.DESCRIPTIONS}
        options = from_section(cls.Config, section, f"TRAINER.{cls.section}")
        cls.check(options)
        return options

    @classmethod
    def check(cls, options: Any) -> None:
        if cls.reads and not options.descriptions:
            raise ConfigError(f"{cls.__name__} needs its authors' {cls.reads}. Give it as DATASET.DESCRIPTIONS.")

    def texts(self) -> list[list[str]]:
        return [[prompt] for prompt in self.classes.prompts()]

    def described(self, empty: list[str] | None) -> list[tuple[str, list[str]]]:
        """Return each class's name and descriptors. An empty list becomes `empty`, or is an error if that is None."""
        found = descriptors_of(self.classes.names, self.options.descriptions, allow_empty=empty is not None)
        return [(words, texts or empty or []) for words, texts in zip(self.classes.words, found, strict=True)]

    def class_features(self) -> Tensor:
        """Return the features [C, D], or [C, J, D] if a class is scored by the best of its J texts."""
        how = self.aggregate if self.options.aggregate == "auto" else self.options.aggregate
        texts, truncate = self.texts(), bool(self.reads)
        if how == "max":
            rows = torch.arange(max(map(len, texts)))
            return torch.stack([self.backbone.encode_text(own, truncate=truncate)[rows % len(own)] for own in texts])
        means = self.backbone.encode_ensembles(texts, truncate=truncate)
        return F.normalize(means, dim=-1) if how == "merged" else means

    def model_inference(self, images: Images, class_features: Tensor) -> Tensor:
        logits = super().model_inference(images, class_features.flatten(0, -2))
        return logits.unflatten(1, (len(class_features), -1)).amax(-1)


@TRAINER_REGISTRY.register()
class DCLIP(Prior):
    """arXiv 2210.07183: a language model's list of visual features."""

    reads = "descriptors_<dataset>.json"

    def texts(self) -> list[list[str]]:
        stop = "." if self.classes.dataset.startswith("imagenet") else ""
        return [[f"{name}, {clause(text)}{stop}" for text in texts] for name, texts in self.described(empty=[""])]


@TRAINER_REGISTRY.register()
class ComparativeCLIP(Prior):
    """arXiv 2411.05357: features that tell a class from its nearest neighbours."""

    reads = "comparative_descriptors/descriptors_<dataset>.json"

    def texts(self) -> list[list[str]]:
        return [
            [f"A photo of a {name}, {clause(text)}." for text in texts] or [f"A photo of a {name}."]
            for name, texts in self.described(empty=[])
        ]


@TRAINER_REGISTRY.register()
class CuPL(Prior):
    """arXiv 2209.03320: whole sentences about the class."""

    aggregate = "merged"
    reads = "<dataset>_prompts_full.json"

    def texts(self) -> list[list[str]]:
        return [texts for _, texts in self.described(empty=None)]


@TRAINER_REGISTRY.register()
class WaffleCLIP(Prior):
    """arXiv 2306.07282: random words and characters in place of descriptors, the same for every class."""

    Config = WaffleOptions
    reads = "descriptors_<dataset>.json, which supplies its alphabet"

    @classmethod
    def check(cls, options: Any) -> None:
        super().check(options)
        if not options.word_list:
            raise ConfigError("WaffleCLIP needs its authors' word_list.pkl, or a text file of words. Set WORD_LIST.")

    def texts(self) -> list[list[str]]:
        options, random = self.options, np.random.default_rng(self.options.waffle_seed)
        count = options.waffle_count
        noise = self._noise(max(1, 2 * count // 3) if options.waffle_mixed else count, random)
        lists = [(name, noise) for name in self.classes.words]
        if options.waffle_mixed:
            pools = [(name, [*noise, *random.choice(own, len(noise))]) for name, own in self.described(empty=[""])]
            lists = [(name, random.permutation(pool)[: 2 * count].tolist()) for name, pool in pools]
        concept = f"{options.waffle_concept}: a " if options.waffle_concept else ""
        return [[f"A photo of a {concept}{name}, {clause(text)}." for text in texts] for name, texts in lists]

    def _noise(self, pairs: int, random: np.random.Generator) -> list[str]:
        """Make random words and characters that are about as long as a class name."""
        lengths = [[len(word) for word in name.split()] or [1] for name in self.classes.words]
        count, cut = max(1, round(fmean(map(len, lengths)))), round(fmean(map(fmean, lengths)))
        raw = [name.split(" ") for name in self.classes.names]
        groups = round(fmean(len(words) - 1 for words in raw)) + 1
        width = math.ceil(fmean(max(map(len, words)) for words in raw)) // groups + 1

        words = read_words(self.options.word_list)
        descriptors = read_descriptions(self.options.descriptions).values()
        alphabet = sorted({char for texts in descriptors for text in texts for char in text} - set(" ,."))
        items = []
        for _ in range(pairs):
            items.append(" ".join(words[index][:cut] for index in random.integers(len(words), size=count)))
            items.append(", ".join("".join(group) for group in random.choice(alphabet, (groups, width))))
        return items


PRIORS: dict[str, type[Prior]] = {
    "clip": Prior,
    "dclip": DCLIP,
    "waffleclip": WaffleCLIP,
    "cupl": CuPL,
    "comparative": ComparativeCLIP,
}
