"""Places365 (Zhou et al., 2017), in torchvision's layout. The publisher's validation images are the test set."""

from typing import Any, ClassVar

from coopkit.datasets.build import DATASET_REGISTRY
from coopkit.datasets.datum import Datum
from coopkit.datasets.lists import look_up, read_pairs
from coopkit.datasets.published import PublishedDataset
from coopkit.datasets.sources import Archive

SITE = "http://data.csail.mit.edu/places/places365"
LISTS = ("categories_places365.txt", "places365_val.txt")


@DATASET_REGISTRY.register()
class Places365(PublishedDataset):
    folder = "places365"
    class_count, sizes = 365, (0, 0, 36_500)
    sources = (
        Archive(f"{SITE}/val_256.tar", ("val_256/",), md5="e27b17d8d44f4af9a78502beb927f808"),
        Archive(f"{SITE}/filelist_places365-standard.tar", LISTS, md5="35a0585fee1fa656440f3ab298f8479c"),
    )
    alternatives: ClassVar = {"val_256/": "val_large/"}

    def read(self) -> dict[str, Any]:
        categories, image_list = (self.path / name for name in LISTS)
        paths = {number: path for path, number in read_pairs(categories).items()}  # /a/arena/hockey
        labels = {str(label): label for label in range(len(paths))}
        names = [look_up(paths, number, categories).split("/", 2)[-1] for number in labels]
        images = self.find(self.path, "val_256/")
        test = []
        for image, number in read_pairs(image_list).items():
            label = look_up(labels, number, categories)
            test.append(Datum(f"{images}/{image.lstrip('/')}", label, 0, names[label]))
        return {"test": test, "classnames": names}
