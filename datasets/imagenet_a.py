"""ImageNet-A (Hendrycks et al., 2021): photos that classifiers get wrong, a 200-way problem."""

from coopkit.datasets.build import DATASET_REGISTRY
from coopkit.datasets.imagenet import CLASSNAMES, ImageNetSubset
from coopkit.datasets.sources import Archive


@DATASET_REGISTRY.register()
class ImageNetA(ImageNetSubset):
    config_name = "imagenet_a"
    descriptions = "imagenet"
    folder, test_images = "imagenet-adversarial", "imagenet-a"
    class_count, sizes = 200, (0, 0, 7_500)
    sources = (
        Archive(
            "https://people.eecs.berkeley.edu/~hendrycks/imagenet-a.tar",
            ("imagenet-a/",),
            md5="c3e55429088dc681f30d81f4726b6595",
        ),
        CLASSNAMES,
    )
