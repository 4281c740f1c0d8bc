"""ImageNet-Sketch (Wang et al., 2019): drawings of ImageNet's classes."""

from coopkit.datasets.build import DATASET_REGISTRY
from coopkit.datasets.imagenet import CLASSNAMES, ImageNetFamily
from coopkit.datasets.sources import Archive, drive


@DATASET_REGISTRY.register()
class ImageNetSketch(ImageNetFamily):
    config_name = "imagenet_sketch"
    descriptions = "imagenet"
    folder, test_images = "imagenet-sketch", "images"
    class_count, sizes = 1000, (0, 0, 50_889)
    sources = (
        Archive(drive("1Mj0i5HBthqH1p_yeXzsg22gZduvgoNeA"), ("images/",), member="sketch"),
        CLASSNAMES,
    )
