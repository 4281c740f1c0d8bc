"""Oxford 102 Flowers (Nilsback and Zisserman, 2008)."""

from coopkit.datasets.build import DATASET_REGISTRY
from coopkit.datasets.published import ZhouDataset, zhou_split
from coopkit.datasets.sources import Archive


@DATASET_REGISTRY.register()
class OxfordFlowers(ZhouDataset):
    config_name = "oxford_flowers"
    template = "a photo of a {}, a type of flower."
    folder, images = "oxford_flowers", "jpg"
    class_count, sizes = 102, (4_093, 1_633, 2_463)
    sources = (
        Archive(
            "https://www.robots.ox.ac.uk/~vgg/data/flowers/102/102flowers.tgz",
            ("jpg/",),
            md5="52808999861908f626f3c1f4e79d11fa",
        ),
        zhou_split("OxfordFlowers", "1Pp0sRXzZFZq15zVOzKjKBu4A9i01nozT"),
    )
