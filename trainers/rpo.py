"""RPO: read-only prompt optimisation (arXiv 2308.14960)."""

from dataclasses import dataclass
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor

from coopkit.clip import Images
from coopkit.engine import TRAINER_REGISTRY, Method
from coopkit.engine.classes import PHOTO, fill
from coopkit.engine.options import option
from coopkit.trainers.parts.prompts import read_only_prompts


@TRAINER_REGISTRY.register()
class RPO(Method):
    """K pairs of read-only prompts attend to a text and an image. The logit is the pairs' mean cosine similarity."""

    @dataclass(frozen=True)
    class Config:
        k: int = option(1, minimum=1)
        ctx_init: str = ""  # never read

    capturable = True
    unused_keys = ("CTX_INIT",)
    templates: ClassVar = {"*": PHOTO}

    def build_model(self) -> None:
        clip = self.clip
        self.text_prompt = read_only_prompts(clip.text, self.options.k)
        self.img_prompt = read_only_prompts(self.vit, self.options.k)
        texts = [fill(self.classes.template, name) for name in self.classes.names]  # RPO keeps underscores in names
        self.text_memory = clip.text.remember(clip.pack(texts))

    def class_features(self) -> Tensor:
        return self.clip.text.read(self.text_memory, self.text_prompt, then=side_by_side)

    def image_features(self, images: Images) -> Tensor:
        return self.vit.read(self.vit.remember(images.tokens), self.img_prompt, then=side_by_side) / self.options.k


def side_by_side(features: Tensor) -> Tensor:
    """Normalise the features [N, K, D] and concatenate them into [N, K x D]."""
    return F.normalize(features, dim=-1).flatten(1)
