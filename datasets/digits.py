"""The 1,797 handwritten digits that scikit-learn ships (Alpaydin and Kaynak, 1998). They need no download."""

from pathlib import Path
from typing import TYPE_CHECKING

from coopkit.datasets.base import SPLITS, DatasetBase
from coopkit.datasets.build import DATASET_REGISTRY
from coopkit.datasets.lists import read_split_file
from coopkit.utils.errors import RunError
from coopkit.utils.files import cache_dir, write_json

if TYPE_CHECKING:
    from yacs.config import CfgNode

NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


@DATASET_REGISTRY.register()
class Digits(DatasetBase):
    template = "a photo of the handwritten digit {}."

    def __init__(self, cfg: "CfgNode") -> None:
        self.path = cache_dir().absolute() / "digits"
        split_file = self.path / "split.json"
        if not split_file.is_file():
            _write_once(split_file)
        super().__init__(**read_split_file(split_file, self.path))

    def repair_hint(self) -> str:
        return f"Delete {self.path}, and the next run writes it again."


def _write_once(split_file: Path) -> None:
    """Write the images, and then the split file, whose presence shows that the folder is complete."""
    from filelock import FileLock

    folder = split_file.parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            if not split_file.is_file():
                write_json(split_file, _write_images(folder))
    except OSError as error:
        raise RunError(
            f"Cannot write the digits into {folder}: {error.strerror}. Set COOPKIT_CACHE to a folder with free space."
        ) from error


def _write_images(folder: Path) -> dict[str, list[tuple[str, int, str]]]:
    """Write the images, and split each class 50/20/30 into train, val and test, in scikit-learn's order."""
    import numpy as np
    from PIL import Image
    from sklearn.datasets import load_digits

    digits = load_digits()
    splits: dict[str, list[tuple[str, int, str]]] = {name: [] for name in SPLITS}
    for label, name in enumerate(NAMES):
        (folder / name).mkdir(exist_ok=True)
        indices = np.flatnonzero(digits.target == label)
        parts = np.split(indices, [round(0.5 * len(indices)), round(0.7 * len(indices))])
        for split, part in zip(SPLITS, parts, strict=True):
            for index in part:
                ink = np.pad(digits.images[index], 2) / 16  # 8 x 8 values from 0 to 16, with a margin
                image = Image.fromarray((255 * (1 - ink)).round().astype(np.uint8))
                path = f"{name}/{index:04d}.png"
                image.resize((96, 96), Image.Resampling.BICUBIC).save(folder / path, compress_level=1)
                splits[split].append((path, label, name))
    return splits
