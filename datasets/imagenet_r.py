"""ImageNet-R (Hendrycks et al., 2021): art, toys and other renditions, a 200-way problem."""

from coopkit.datasets.build import DATASET_REGISTRY
from coopkit.datasets.imagenet import CLASSNAMES, ImageNetSubset
from coopkit.datasets.sources import Archive


@DATASET_REGISTRY.register()
class ImageNetR(ImageNetSubset):
    config_name = "imagenet_r"
    descriptions = "imagenet"
    folder, test_images = "imagenet-rendition", "imagenet-r"
    class_count, sizes = 200, (0, 0, 30_000)
    sources = (
        Archive(
            "https://people.eecs.berkeley.edu/~hendrycks/imagenet-r.tar",
            ("imagenet-r/",),
            md5="a61312130a589d0ca1a8fca1f2bd3337",
        ),
        CLASSNAMES,
    )
