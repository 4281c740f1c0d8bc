"""Learned prompts and their initial values."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from coopkit.clip import CLIP, Encoder
from coopkit.utils.errors import ConfigError


def random_prompts(*shape: int) -> nn.Parameter:
    return nn.Parameter(0.02 * torch.randn(shape))


def check_depth(encoder: Encoder, depth: int) -> None:
    if depth > encoder.depth:
        raise ConfigError(f"A prompt depth of {depth} exceeds this encoder's {encoder.depth} layers. Lower the depth.")


def layer_prompts(encoder: Encoder, length: int, depth: int, first: int = 0) -> nn.Parameter:
    """Random prompts [depth - first, length, W] for the layers from `first` up to `depth`."""
    check_depth(encoder, depth)
    return random_prompts(depth - first, length, encoder.width)


def phrase_prompts(clip: CLIP, phrase: str, length: int) -> nn.Parameter:
    """A context [length, W] that ends with as much of `phrase` as fits, and is random before that."""
    words = clip.embed_words(phrase.replace("_", " "))[:length]
    return nn.Parameter(torch.cat([random_prompts(length - len(words), clip.text.width).detach(), words]))


def read_only_prompts(encoder: Encoder, count: int) -> nn.Parameter:
    """Copies of the encoder's special token, each moved by 0.1 in a random direction, [count, W]."""
    return nn.Parameter(encoder.special_embedding.cpu() + 0.1 * F.normalize(torch.randn(count, encoder.width), dim=-1))


def gaussian_weights(epochs: int, mean: float, std: float) -> Tensor:
    """Return Gaussian weights for epochs 1 to `epochs` that sum to 1. They are computed in log space for stability."""
    return (-((torch.arange(1, epochs + 1, dtype=torch.float64) - mean) ** 2) / (2 * std**2)).softmax(0)
