"""Miniatures of the published datasets' folders. The layouts are spelled out here, not taken from the loaders."""

import json
import random
from collections.abc import Iterable, Sequence
from pathlib import Path

from PIL import Image
from yacs.config import CfgNode

CLASSNAMES = ("tiger", "sea_lion", "apple", "old_barn")  # not sorted, so that label order shows

# config name: folder, split file's name, image base, an image's path
ZHOU = {
    "caltech101": ("caltech-101", "Caltech101", "101_ObjectCategories", "{name}/image_{n:04d}.jpg"),
    "oxford_pets": ("oxford_pets", "OxfordPets", "images", "{name}_{n}.jpg"),
    "stanford_cars": ("stanford_cars", "StanfordCars", "", "cars_{part}/{n:05d}.jpg"),
    "oxford_flowers": ("oxford_flowers", "OxfordFlowers", "jpg", "image_{n:05d}.jpg"),
    "food101": ("food-101", "Food101", "images", "{name}/{n}.jpg"),
    "sun397": ("sun397", "SUN397", "SUN397", "{name[0]}/{name}/sun_{n}.jpg"),
    "dtd": ("dtd", "DescribableTextures", "images", "{name}/{name}_{n:04d}.jpg"),
    "eurosat": ("eurosat", "EuroSAT", "2750", "{name}/{name}_{n}.jpg"),
    "ucf101": ("ucf101", "UCF101", "UCF-101-midframes", "{name}/v_{name}_g{n:02d}_c01.jpg"),
}
# config name: folder, the folder of each split
IMAGENET = {
    "imagenet": ("imagenet", {"train": "images/train", "test": "images/val"}),
    "imagenetv2": ("imagenetv2", {"test": "imagenetv2-matched-frequency-format-val"}),
    "imagenet_sketch": ("imagenet-sketch", {"test": "images"}),
    "imagenet_a": ("imagenet-adversarial", {"test": "imagenet-a"}),
    "imagenet_r": ("imagenet-rendition", {"test": "imagenet-r"}),
}
CONFIG_NAMES = (*ZHOU, *IMAGENET, "fgvc_aircraft", "cub200", "places365")

Rows = list[tuple[int, str, int, str]]  # image number, split, label, class name


def make_dataset(
    root: Path, config_name: str, classnames: Sequence[str] = CLASSNAMES, train: int = 4, val: int = 2, test: int = 2
) -> Path:
    """Write a dataset under `root` and return its folder.

    The counts are images a class; splits that the real dataset lacks are left out. Each class has its own colour.
    """
    counts = {"train": train, "val": val, "test": test}
    cells = [(s, label, name) for s in counts for label, name in enumerate(classnames) for _ in range(counts[s])]
    rows = [(n, *cell) for n, cell in enumerate(cells, 1)]
    if config_name in ZHOU:
        return _zhou(root, rows, *ZHOU[config_name])
    if config_name in IMAGENET:
        return _imagenet(root, rows, classnames, config_name)
    return {"fgvc_aircraft": _aircraft, "cub200": _cub, "places365": _places}[config_name](root, rows, classnames)


def dataset_cfg(root: Path | str, name: str, shots: int = -1, seed: int = 1, classes: str = "all") -> CfgNode:
    """The keys that `build_dataset` reads."""
    keys = {"ROOT": str(root), "NAME": name, "NUM_SHOTS": shots, "SUBSAMPLE_CLASSES": classes}
    cfg = CfgNode({"SEED": seed, "DATASET": keys})
    cfg.freeze()
    return cfg


def class_colour(label: int) -> tuple[int, ...]:
    return tuple(random.Random(label).randbytes(3))


def _image(path: Path, n: int, label: int) -> None:
    noise = Image.frombytes("RGB", (20, 16), random.Random(-n).randbytes(20 * 16 * 3))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.blend(Image.new("RGB", noise.size, class_colour(label)), noise, 0.1).save(path, "JPEG")


def _lines(path: Path, lines: Iterable[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def _zhou(root: Path, rows: Rows, folder: str, split_name: str, base: str, pattern: str) -> Path:
    splits = {"train": [], "val": [], "test": []}
    for n, split, label, name in rows:
        path = pattern.format(name=name, n=n, part="test" if split == "test" else "train")
        _image(root / folder / base / path, n, label)
        splits[split].append([path, label, name])
    _lines(root / folder / f"split_zhou_{split_name}.json", [json.dumps(splits, indent=4)])
    return root / folder


def _imagenet(root: Path, rows: Rows, names: Sequence[str], config_name: str) -> Path:
    folder, splits = root / IMAGENET[config_name][0], IMAGENET[config_name][1]
    _lines(folder / "classnames.txt", (f"n{label:08d} {name}" for label, name in enumerate(names)))
    for n, split, label, _ in rows:
        if split in splits:
            class_folder = str(label) if config_name == "imagenetv2" else f"n{label:08d}"
            _image(folder / splits[split] / class_folder / f"{n:08d}.JPEG", n, label)
    if config_name in ("imagenet_a", "imagenet_r"):
        _lines(folder / splits["test"] / "README.txt", ["The classes of this dataset"])
    return folder


def _aircraft(root: Path, rows: Rows, names: Sequence[str]) -> Path:
    folder = root / "fgvc_aircraft"
    _lines(folder / "variants.txt", names)
    for split in ("train", "val", "test"):
        _lines(folder / f"images_variant_{split}.txt", (f"{n:07d} {name}" for n, s, _, name in rows if s == split))
    for n, _, label, _ in rows:
        _image(folder / "images" / f"{n:07d}.jpg", n, label)
    return folder


def _cub(root: Path, rows: Rows, names: Sequence[str]) -> Path:
    folder = root / "CUB_200_2011"
    rows = [row for row in rows if row[1] != "val"]
    paths = {n: f"{label + 1:03d}.{name}/{name}_{n:04d}.jpg".replace(" ", "_") for n, _, label, name in rows}
    _lines(folder / "classes.txt", (f"{number} {number:03d}.{name}" for number, name in enumerate(names, 1)))
    _lines(folder / "images.txt", (f"{n} {path}" for n, path in paths.items()))
    _lines(folder / "image_class_labels.txt", (f"{n} {label + 1}" for n, _, label, _ in rows))
    _lines(folder / "train_test_split.txt", (f"{n} {int(split == 'train')}" for n, split, _, _ in rows))
    for n, _, label, _ in rows:
        _image(folder / "images" / paths[n], n, label)
    return folder


def _places(root: Path, rows: Rows, names: Sequence[str]) -> Path:
    folder = root / "places365"
    images = {f"Places365_val_{n:08d}.jpg": (n, label) for n, split, label, _ in rows if split == "test"}
    categories = (f"/{name[0]}/{name.replace(' ', '_')} {label}" for label, name in enumerate(names))
    _lines(folder / "categories_places365.txt", categories)
    _lines(folder / "places365_val.txt", (f"{file} {label}" for file, (_, label) in images.items()))
    for file, (n, label) in images.items():
        _image(folder / "val_256" / file, n, label)
    return folder
