"""Skip Tuning (arXiv 2412.11509)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from coopkit.clip import Encoder, Images
from coopkit.clip.transformer import LayerNorm
from coopkit.engine import TRAINER_REGISTRY, Method
from coopkit.engine.classes import PHOTO
from coopkit.engine.options import option
from coopkit.trainers.parts.layers import start_layer

ONE_CLASS_BATCHES_FROM = 4  # with at least this many shots, each batch holds images of a single class


@TRAINER_REGISTRY.register()
class SkipTuning(Method):
    """Trains CLIP's upper layers instead of prompts. Each step uses only the classes that are nearest to the batch."""

    @dataclass(frozen=True)
    class Config:
        start_layer: int | None = option(None, minimum=0)  # by default the middle of each encoder
        top_ratio: float = option(0.5, minimum=0)
        max_top: int = option(50, minimum=1)
        lambda_: float = option(0.3, minimum=1e-3)
        half_weights: bool = False  # round to fp16 after each step, as the authors' code stores its weights in fp16

    section = "SKIP"
    checkpoint_name = "skip_tuning"
    templates: ClassVar = {
        **dict.fromkeys(("imagenet", "imagenetv2", "sun397"), PHOTO),
        **dict.fromkeys(("caltech101", "dtd"), "itap of a {}."),
        "oxford_flowers": "a close-up photo of a {}.",
        "oxford_pets": "a bad photo of a {}, a type of pet.",
        "stanford_cars": "a photo of the {}, a type of car.",
        "fgvc_aircraft": "a bright photo of a {}, a type of aircraft.",
        "food101": "a photo of the nice {}.",
        "ucf101": "a photo of a {}, a type of sport.",
        "imagenet_sketch": "a sketch of a {}.",
        "imagenet_a": "a bad photo of a {}.",
        "imagenet_r": "a rendition of a {}.",
    }

    def build_model(self) -> None:
        clip = self.clip
        self.image_top, self.text_top = self.top_of(self.vit), self.top_of(clip.text)
        self.tokens = [clip.tokenize(text) for text in self.classes.prompts()]
        self.text = clip.pack(self.tokens)
        self.text_states = clip.text.states_below(self.text_top, self.text)
        with torch.no_grad():
            self.frozen_text = self.class_features()
        self.kept_ranks = torch.rand(len(self.tokens)) < self.chances()

    def top_of(self, encoder: Encoder) -> Encoder:
        return encoder.trainable_top(start_layer(self, encoder))

    def chances(self) -> Tensor:
        """Return the probability [C] of keeping the class at each rank: 1 for the top ranks, then decaying to 0."""
        options, count = self.options, len(self.classes)
        top = min(math.ceil(options.top_ratio * count), options.max_top, count)
        decay, floor = (-torch.linspace(0, 5, count - top) / options.lambda_).exp(), math.exp(-5 / options.lambda_)
        return torch.cat([torch.ones(top), (decay - floor) / (1 - floor)])

    def class_features(self) -> Tensor:
        return F.normalize(self.clip.text.through(self.text_top, self.text, self.text_states), dim=-1)

    def image_features(self, images: Images) -> Tensor:
        return F.normalize(self.vit.through(self.image_top, images.tokens), dim=-1)

    def sample_classes(self, image: Tensor, labels: Tensor) -> Tensor:
        """Return the classes to use in this step, on the CPU, where their texts are packed.

        This is the only place where a step synchronises with the device.
        """
        nearness = (image @ self.frozen_text.T).amax(0).index_fill(0, labels, torch.inf)
        both = torch.cat([nearness.argsort(descending=True, stable=True), labels]).cpu()
        return both[F.pad(self.kept_ranks, (0, len(labels)), value=True)].unique()

    def losses(self, images: Images, labels: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        image = self.image_features(images)
        kept = self.sample_classes(image.detach(), labels)
        text = self.clip.pack([self.tokens[label] for label in kept.tolist()])
        kept = kept.to(labels.device)
        states = self.text_states.flatten(0, 1)[text.places_in(self.text, kept)]
        features = F.normalize(self.clip.text.through(self.text_top, text, states), dim=-1)
        logits = image.new_full((len(image), len(self.classes)), -torch.inf)
        logits[:, kept] = self.clip.logit_scale * image @ features.T
        return logits, {"ce": F.cross_entropy(logits, labels)}

    @torch.no_grad()
    def after_step(self) -> None:
        """Round the weights to fp16, if HALF_WEIGHTS is set.

        At the recipe's learning rate this erases most updates, and the published results depend on that.
        """
        if not self.options.half_weights:
            return
        for module in self.modules():
            if not isinstance(module, LayerNorm):  # OpenAI's code keeps those in fp32
                for parameter in module.parameters(recurse=False):
                    parameter.copy_(parameter.half())

    def batches(self, labels: Sequence[int], batch_size: int) -> list[list[int]]:
        members: dict[int, list[int]] = {}
        for index, label in enumerate(labels):
            members.setdefault(label, []).append(index)
        shuffled = super().batches
        if min(map(len, members.values())) < ONE_CLASS_BATCHES_FROM:
            return shuffled(labels, batch_size)
        batches = [[group[n] for n in batch] for group in members.values() for batch in shuffled(group, batch_size)]
        return [batches[n] for n in torch.randperm(len(batches)).tolist()]
