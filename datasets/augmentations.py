"""Training augmentations with Dassl's names and default strengths. All use torch's random generator."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from coopkit.utils.errors import ConfigError

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor
    from yacs.config import CfgNode

IMAGE_STEPS = (
    "random_translation",
    "random_crop",
    "random_resized_crop",
    "random_flip",
    "imagenet_policy",
    "cifar10_policy",
    "svhn_policy",
    "randaugment",
    "randaugment_fixmatch",
    "randaugment2",
    "colorjitter",
    "randomgrayscale",
    "gaussian_blur",
)


def image_steps(cfg: CfgNode) -> list[Callable[[Any], Any]]:
    """Return the PIL augmentations that the INPUT node lists."""
    from torchvision import transforms as T

    if len(cfg.RRCROP_SCALE) != 2 or not 0 < cfg.RRCROP_SCALE[0] <= cfg.RRCROP_SCALE[1]:
        raise ConfigError(f"INPUT.RRCROP_SCALE is {cfg.RRCROP_SCALE}. Give a range above 0, such as (0.08, 1.0).")
    size, mode = tuple(cfg.SIZE), T.InterpolationMode(cfg.INTERPOLATION)
    resize = T.Resize(size, mode)
    shift = T.Compose([T.Resize([round(1.125 * side) for side in size]), T.RandomCrop(size)])
    steps = {
        "random_translation": T.Compose([T.RandomApply([shift], p=0.5), resize]),
        "random_crop": T.RandomCrop(size, padding=cfg.CROP_PADDING, pad_if_needed=True),
        "random_resized_crop": T.RandomResizedCrop(size, scale=tuple(cfg.RRCROP_SCALE), interpolation=mode),
        "random_flip": T.RandomHorizontalFlip(),
        "imagenet_policy": T.AutoAugment(T.AutoAugmentPolicy.IMAGENET, fill=128),
        "cifar10_policy": T.AutoAugment(T.AutoAugmentPolicy.CIFAR10, fill=128),
        "svhn_policy": T.AutoAugment(T.AutoAugmentPolicy.SVHN, fill=128),
        "randaugment": T.RandAugment(num_ops=2, magnitude=10),
        "randaugment_fixmatch": T.Compose([random_operation] * 2),
        "randaugment2": T.Compose([T.RandomApply([random_operation], p=0.6)] * 2),
        "colorjitter": T.ColorJitter(brightness=0.4, contrast=0.4, saturation=0.4, hue=0.1),
        "randomgrayscale": T.RandomGrayscale(p=0.2),
        "gaussian_blur": T.RandomApply([T.GaussianBlur(21)], p=0.5),
    }
    crops = {"random_crop", "random_resized_crop"} & set(cfg.TRANSFORMS)
    if cfg.RESIZE == "squash":
        steps["random_resized_crop"] = partial(random_trim, crop=steps["random_resized_crop"])
        crops -= {"random_crop"}  # on an image at its original size, random_crop would keep only a small window
    return ([] if crops else [resize]) + [steps[name] for name in IMAGE_STEPS if name in cfg.TRANSFORMS]


def random_trim(image: Image, crop: Any) -> Image:
    """Trim as many pixels from each edge as the RandomResizedCrop `crop` would from a square of the short side.

    `crop` alone takes nearly square regions, which would drop a large part of a wide image.
    """
    from torchvision.transforms.functional import resized_crop

    side = min(image.size)
    top, left, height, width = crop.get_params(image.crop((0, 0, side, side)), crop.scale, crop.ratio)
    height, width = height + image.height - side, width + image.width - side
    return resized_crop(image, top, left, height, width, crop.size, crop.interpolation)


def random_operation(image: Any) -> Any:
    """Apply one of RandAugment's operations at a random strength."""
    import torch
    from torchvision.transforms import RandAugment

    return RandAugment(num_ops=1, magnitude=int(torch.randint(31, ())))(image)


def cutout(image: Tensor, length: int = 16) -> Tensor:
    import torch

    y, x = (int(torch.randint(side, ())) for side in image.shape[1:])
    half = length // 2
    image[:, max(y - half, 0) : y + half, max(x - half, 0) : x + half] = 0
    return image


def gaussian_noise(image: Tensor, std: float = 0.15, p: float = 0.5) -> Tensor:
    import torch

    return image + std * torch.randn(image.shape) if torch.rand(()) < p else image
