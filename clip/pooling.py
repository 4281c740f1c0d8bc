"""Pools the patch tokens of a middle layer into a few features."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

CENTRE = 0.12  # the standard deviation of the Gaussian window at the image's centre, as a fraction of the image's side


def pool(patches: Tensor) -> Tensor:
    """Pool patch tokens [B, P, W] to [B, 2, W]: their centre-weighted mean, and their standard deviation.

    The mean describes a central subject without its background. The standard deviation describes textures and parts
    anywhere in the image.
    """
    count, width = patches.shape[1:]
    side = math.isqrt(count)
    cell = torch.arange(count, device=patches.device)
    offsets = (torch.stack([cell // side, cell % side]) + 0.5) / side - 0.5
    window = (offsets.square().sum(0) / (-2 * CENTRE**2)).softmax(0)
    patches = F.layer_norm(patches, (width,))  # a few tokens have much larger norms than the rest
    variance = (patches - patches.mean(1, keepdim=True)).square().mean(1)
    return torch.stack([window @ patches, (variance + 1e-12).sqrt()], dim=1)
