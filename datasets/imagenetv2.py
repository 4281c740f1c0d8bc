"""ImageNetV2 (Recht et al., 2019): a new test set for ImageNet, in its matched-frequency version."""

from coopkit.datasets.build import DATASET_REGISTRY
from coopkit.datasets.imagenet import CLASSNAMES, ImageNetFamily
from coopkit.datasets.sources import Archive


@DATASET_REGISTRY.register()
class ImageNetV2(ImageNetFamily):
    descriptions = "imagenet"
    folder, test_images = "imagenetv2", "imagenetv2-matched-frequency-format-val"
    class_count, sizes = 1000, (0, 0, 10_000)
    balanced = True
    sources = (
        Archive(
            "https://huggingface.co/datasets/vaishaal/ImageNetV2/resolve/main/imagenetv2-matched-frequency.tar.gz",
            ("imagenetv2-matched-frequency-format-val/",),
        ),
        CLASSNAMES,
    )

    def class_folders(self, names: dict[str, str]) -> dict[str, str]:
        return {str(line): name for line, name in enumerate(names.values())}
