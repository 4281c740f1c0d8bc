"""Stanford Cars (Krause et al., 2013): year, make and model."""

from coopkit.datasets.build import DATASET_REGISTRY
from coopkit.datasets.published import ZhouDataset, zhou_split
from coopkit.datasets.sources import Manual


@DATASET_REGISTRY.register()
class StanfordCars(ZhouDataset):
    config_name = "stanford_cars"
    folder, images = "stanford_cars", ""
    class_count, sizes = 196, (6_509, 1_635, 8_041)
    sources = (
        Manual(
            ("cars_train/", "cars_test/"),
            "Stanford no longer serves them. Unpack a copy of the original cars_train.tgz and cars_test.tgz there. "
            "It must keep the original file names, such as cars_train/00001.jpg.",
        ),
        zhou_split("StanfordCars", "1ObCFbaAgVu0I-k_Au-gIUcefirdAuizT"),
    )
