"""Caltech-UCSD Birds-200-2011 (Wah et al., 2011), with the publisher's split, which has no validation images."""

from typing import Any

from coopkit.datasets.build import DATASET_REGISTRY
from coopkit.datasets.datum import Datum
from coopkit.datasets.lists import look_up, read_pairs
from coopkit.datasets.published import PublishedDataset
from coopkit.datasets.sources import Archive
from coopkit.utils.errors import DataError

LISTS = ("images.txt", "classes.txt", "image_class_labels.txt", "train_test_split.txt")


@DATASET_REGISTRY.register()
class CUB200(PublishedDataset):
    folder = "CUB_200_2011"
    class_count, sizes = 200, (5_994, 0, 5_794)
    sources = (
        Archive(
            "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz",
            ("images/", *LISTS),
            md5="97eceeb196236b17998738112f37df78",
            member="CUB_200_2011/{}",
        ),
    )

    def read(self) -> dict[str, Any]:
        files = [self.path / name for name in LISTS]
        images, classes, image_classes, in_train = map(read_pairs, files)
        names = [folder.split(".", 1)[-1] for folder in classes.values()]  # 001.Black_footed_Albatross
        labels = {class_id: label for label, class_id in enumerate(classes)}
        splits: dict[str, list[Datum]] = {"1": [], "0": []}
        for image in images | image_classes | in_train:
            label = look_up(labels, look_up(image_classes, image, files[2]), files[1])
            flag = look_up(in_train, image, files[3])
            if flag not in splits:
                raise DataError(f"The list {files[3]} has {flag!r:.100} in place of 0 or 1. Replace it.")
            splits[flag].append(Datum(f"{self.path}/images/{look_up(images, image, files[0])}", label, 0, names[label]))
        return {"train_x": splits["1"], "test": splits["0"], "classnames": names}
