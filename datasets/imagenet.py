"""ImageNet (Russakovsky et al., 2015), and the folder layout and class names that its variants share."""

from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from coopkit.datasets.build import DATASET_REGISTRY
from coopkit.datasets.datum import Datum
from coopkit.datasets.lists import look_up, read_pairs
from coopkit.datasets.published import PublishedDataset
from coopkit.datasets.sources import File, Manual, drive
from coopkit.utils.errors import DataError
from coopkit.utils.images import scan_folder

CLASSNAMES = File(drive("1-61f_ol79pViBFDG_IDlUQSwoLcn2XXF"), "classnames.txt")


class ImageNetFamily(PublishedDataset):
    """A split is listed on first use, in sorted order, and is not cached on disk. There is no validation split."""

    test_images: ClassVar[str]
    train_images: ClassVar[str] = ""
    balanced: ClassVar[bool] = False  # whether all classes have equally many test images

    def read(self) -> dict[str, Any]:
        classes = self.class_folders(read_pairs(self.path / CLASSNAMES.name))
        return {
            "train_x": partial(self._list, self.path / self.train_images, classes) if self.train_images else None,
            "test": partial(self._list, self.path / self.test_images, classes, self.balanced),
            "classnames": list(classes.values()),
        }

    def class_folders(self, names: dict[str, str]) -> dict[str, str]:
        """Map folders to class names in label order. `names` maps WordNet ids to names, as in classnames.txt."""
        return dict(sorted(names.items()))

    def subfolders(self, images: Path) -> list[str]:
        if not images.is_dir():
            raise DataError(f"There is no folder {images}. {self.repair_hint()}")
        folders, loose = scan_folder(images)
        if loose:
            raise DataError(
                f"{images} holds {len(loose):,} images outside class folders, such as {loose[0]}, so their labels are "
                "unknown. Move each into the subfolder of its class. ImageNet's validation archive unpacks flat: "
                "torchvision.datasets.imagenet.parse_val_archive sorts it."
            )
        return folders

    def _list(self, images: Path, classes: dict[str, str], balanced: bool = False) -> list[Datum]:
        folders = set(self.subfolders(images))
        if unknown := sorted(folders - classes.keys()):
            raise DataError(
                f"{images / unknown[0]} is not a class of {self.path / CLASSNAMES.name}. "
                f"Only class folders, such as {next(iter(classes))}/, may be directly in {images}."
            )
        files = {folder: scan_folder(images / folder)[1] if folder in folders else [] for folder in classes}
        if empty := [folder for folder in classes if not files[folder]]:
            raise DataError(
                f"{images} has no images for {len(empty):,} of the {len(classes):,} classes in {CLASSNAMES.name}, "
                f"such as {empty[0]}. {self.unpack_hint()}"
            )
        most = max(map(len, files.values()))
        if balanced and (short := [folder for folder in classes if len(files[folder]) < most]):
            raise DataError(
                f"{images / short[0]} has {len(files[short[0]])} images, but another class has {most}, "
                f"and all should have the same number. {self.unpack_hint()}"
            )
        items: list[Datum] = []
        for label, (folder, classname) in enumerate(classes.items()):
            prefix = f"{images / folder}/"
            items += (Datum(prefix + file, label, 0, classname) for file in files.pop(folder))
        return items


class ImageNetSubset(ImageNetFamily):
    """A variant with a subset of ImageNet's classes, given by the names of its folders."""

    def class_folders(self, names: dict[str, str]) -> dict[str, str]:
        images = self.path / self.test_images
        folders = self.subfolders(images)
        classes = {folder: look_up(names, folder, self.path / CLASSNAMES.name) for folder in folders}
        expected = min(self.class_count, len(names))
        if len(classes) != expected:
            raise DataError(f"{images} has {len(classes)} class folders, not {expected}. {self.unpack_hint()}")
        return classes


@DATASET_REGISTRY.register()
class ImageNet(ImageNetFamily):
    """The publisher's validation images are the test set."""

    folder, train_images, test_images = "imagenet", "images/train", "images/val"
    class_count, sizes = 1000, (1_281_167, 0, 50_000)
    balanced = True
    sources = (
        Manual(
            ("images/train/", "images/val/"),
            "They need a login: get ILSVRC2012_img_train.tar, ILSVRC2012_img_val.tar and ILSVRC2012_devkit_t12.tar.gz "
            "from https://image-net.org, put them into images/, and call torchvision.datasets.ImageNet on that folder "
            "with split='train' and with split='val'. That unpacks them into one subfolder per class.",
        ),
        CLASSNAMES,
    )
