"""Deep prompts: learned tokens that are replaced with new ones at the input of each of an encoder's first layers."""

import torch.nn.functional as F
from torch import Tensor, nn

from coopkit.clip import Images
from coopkit.clip.streams import in_parallel
from coopkit.engine import Method
from coopkit.trainers.parts.context import ContextMethod
from coopkit.trainers.parts.prompts import layer_prompts, random_prompts

LONGEST_PHRASE = 4  # a context longer than this is initialised at random


class DeepContextMethod(ContextMethod):
    """Learns `ctx` for the text encoder's first layer, and `text_prompts` for the next ones."""

    def learn_text_prompts(self, length: int, depth: int, phrase: str) -> None:
        self.learn_context(length, phrase if length <= LONGEST_PHRASE else "", covered=length)
        self.text_prompts = layer_prompts(self.clip.text, length, depth, first=1)

    def class_features(self) -> Tensor:
        return F.normalize(self.encode_classes(self.ctx, self.text_prompts.unbind()), dim=-1)


def visual_prompts(method: Method, length: int, depth: int) -> nn.Parameter:
    """Return random prompts [depth, length, W]. If there are none, any backbone is accepted."""
    return layer_prompts(method.vit, length, depth) if length and depth else random_prompts(0)


def prompted_features(method: Method, images: Images, prompts: Tensor) -> Tensor:
    """Return the normalised image features [B, D] with visual prompts [depth, length, W]."""
    return F.normalize(method.vit(images.tokens, prompts.unbind()), dim=-1) if len(prompts) else images.features


def guided_features(method: Method, images: Images) -> list[Tensor]:
    """Return the method's image features, its class features, and frozen CLIP's image features."""
    _ = images.tokens  # computed before branching, because both image passes need them
    return in_parallel(lambda: method.image_features(images), method.class_features, lambda: images.features)


def by_layer(encoder: str, first: str, prompts: list[Tensor]) -> dict[str, Tensor]:
    """Name each layer's prompts as the original checkpoints of VPT, IVLP and PromptSRC do."""
    return {f"{encoder}.transformer.resblocks.{n}.VPT_shallow" if n else first: p for n, p in enumerate(prompts)}
