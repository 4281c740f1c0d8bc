"""Food-101 (Bossard, Guillaumin and Van Gool, 2014), with CoOp's split rather than the publisher's."""

from coopkit.datasets.build import DATASET_REGISTRY
from coopkit.datasets.published import ZhouDataset, zhou_split
from coopkit.datasets.sources import Archive


@DATASET_REGISTRY.register()
class Food101(ZhouDataset):
    template = "a photo of {}, a type of food."
    folder, images = "food-101", "images"
    class_count, sizes = 101, (50_500, 20_200, 30_300)
    sources = (
        Archive(
            "http://data.vision.ee.ethz.ch/cvl/food-101.tar.gz",
            ("images/",),
            md5="85eeb15f3717b99a5da872d97d918f87",
            member="food-101/{}",
        ),
        zhou_split("Food101", "1QK0tGi096I0Ba6kggatX1ee6dJFIcEJl"),
    )
