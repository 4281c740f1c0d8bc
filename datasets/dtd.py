"""The Describable Textures Dataset (Cimpoi et al., 2014)."""

from coopkit.datasets.build import DATASET_REGISTRY
from coopkit.datasets.published import ZhouDataset, zhou_split
from coopkit.datasets.sources import Archive


@DATASET_REGISTRY.register()
class DescribableTextures(ZhouDataset):
    config_name = "dtd"
    template = "{} texture."
    folder, images = "dtd", "images"
    class_count, sizes = 47, (2_820, 1_128, 1_692)
    sources = (
        Archive(
            "https://www.robots.ox.ac.uk/~vgg/data/dtd/download/dtd-r1.0.1.tar.gz",
            ("images/",),
            md5="fff73e5086ae6bdbea199a49dfb8a4c1",
            member="dtd/{}",
        ),
        zhou_split("DescribableTextures", "1u3_QfB467jqHgNXC00UIzbLZRQCg2S7x"),
    )
