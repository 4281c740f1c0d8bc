"""Image transforms. torch is imported lazily, because listing the datasets imports this module."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from coopkit.datasets import augmentations
from coopkit.utils.errors import ConfigError, unknown_name

if TYPE_CHECKING:
    from torch import Tensor
    from yacs.config import CfgNode

TENSOR_STEPS = ("cutout", "normalize", "gaussian_noise", "instance_norm")
TEST_STEPS = ("normalize", "instance_norm")
INTERPOLATIONS = ("bilinear", "bicubic", "nearest")
RESIZES = ("crop", "squash")  # CoOp's centre crop, or the whole image stretched to the input size
MAX_ASPECT = 64  # above this aspect ratio, only the region that the centre crop keeps is resized


@dataclass(frozen=True)
class Transform:
    """PIL image -> float tensor [3, H, W]."""

    steps: tuple[Callable[[Any], Any], ...]

    def __call__(self, image: Image.Image) -> Tensor:
        value: Any = image
        for step in self.steps:
            value = step(value)
        return value


def build_transform(cfg: CfgNode, train: bool) -> Transform:
    """Build the transform that the INPUT node describes. Steps run in Dassl's order, not in the order listed."""
    known = (*augmentations.IMAGE_STEPS, *TENSOR_STEPS, "center_crop")
    for name in cfg.TRANSFORMS:
        if name not in known:
            raise unknown_name("transform", name, known)
    if cfg.INTERPOLATION not in INTERPOLATIONS:
        raise unknown_name("INPUT.INTERPOLATION", cfg.INTERPOLATION, INTERPOLATIONS)
    if cfg.RESIZE not in ("", *RESIZES):
        raise unknown_name("INPUT.RESIZE", cfg.RESIZE, RESIZES)
    if len(cfg.SIZE) != 2 or min(cfg.SIZE) < 1:
        raise ConfigError(f"INPUT.SIZE is {cfg.SIZE}. Give a height and a width, such as (224, 224).")
    if len(cfg.PIXEL_MEAN) != 3 or len(cfg.PIXEL_STD) != 3 or min(cfg.PIXEL_STD) <= 0:
        raise ConfigError(
            "INPUT.PIXEL_MEAN and INPUT.PIXEL_STD need three numbers each, and PIXEL_STD must be above 0."
        )

    if train and not cfg.NO_TRANSFORM:
        names = list(cfg.TRANSFORMS)
        image_steps = augmentations.image_steps(cfg)
    else:
        names = [name for name in cfg.TRANSFORMS if name in TEST_STEPS]
        resample = Image.Resampling[cfg.INTERPOLATION.upper()]
        resize = squash if cfg.RESIZE == "squash" else resize_and_crop
        image_steps = [partial(resize, size=tuple(cfg.SIZE), resample=resample)]
    tensor_steps: dict[str, Callable[[Tensor], Tensor]] = {
        "cutout": augmentations.cutout,
        "normalize": partial(normalize, mean=tuple(cfg.PIXEL_MEAN), std=tuple(cfg.PIXEL_STD)),
        "gaussian_noise": augmentations.gaussian_noise,
        "instance_norm": instance_norm,
    }
    return Transform((*image_steps, to_tensor, *(tensor_steps[name] for name in TENSOR_STEPS if name in names)))


def squash(image: Image.Image, size: tuple[int, ...], resample: Image.Resampling) -> Image.Image:
    height, width = size
    return image.resize((width, height), resample)


def resize_and_crop(image: Image.Image, size: tuple[int, ...], resample: Image.Resampling) -> Image.Image:
    """Apply torchvision's Resize(max(size)) and CenterCrop(size), without its slow import."""
    height, width = size
    short = max(size)
    long = int(short * max(image.size) / min(image.size))
    full_width, full_height = (short, long) if image.width <= image.height else (long, short)
    left, top = round((full_width - width) / 2), round((full_height - height) / 2)
    if long <= MAX_ASPECT * short:
        return image.resize((full_width, full_height), resample).crop((left, top, left + width, top + height))
    x, y = image.width / full_width, image.height / full_height
    return image.resize((width, height), resample, box=(left * x, top * y, (left + width) * x, (top + height) * y))


def to_tensor(image: Image.Image) -> Tensor:
    """Convert to a float tensor. Like `normalize`, this uses NumPy: torch would start threads in each loader thread."""
    import torch

    return torch.from_numpy(np.asarray(image).transpose(2, 0, 1).astype(np.float32, order="C") / np.float32(255))


def normalize(image: Tensor, mean: tuple[float, ...], std: tuple[float, ...]) -> Tensor:
    import torch

    means, stds = np.array([mean, std], dtype=np.float32)[..., None, None]
    return torch.from_numpy((image.numpy() - means) / stds)


def instance_norm(image: Tensor) -> Tensor:
    return (image - image.mean((1, 2), keepdim=True)) / (image.std((1, 2), keepdim=True) + 1e-8)
