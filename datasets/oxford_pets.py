"""Oxford-IIIT Pet (Parkhi et al., 2012): breeds of cats and dogs."""

from coopkit.datasets.build import DATASET_REGISTRY
from coopkit.datasets.published import ZhouDataset, zhou_split
from coopkit.datasets.sources import Archive


@DATASET_REGISTRY.register()
class OxfordPets(ZhouDataset):
    config_name = "oxford_pets"
    template = "a photo of a {}, a type of pet."
    folder, images = "oxford_pets", "images"
    class_count, sizes = 37, (2_944, 736, 3_669)
    sources = (
        Archive(
            "https://www.robots.ox.ac.uk/~vgg/data/pets/data/images.tar.gz",
            ("images/",),
            md5="5c4f3ee8e5d25df40f4fd59a7f44e54c",
        ),
        zhou_split("OxfordPets", "1501r8Ber4nNKvmlFVQZ8SeUHTcdTTEqs"),
    )
