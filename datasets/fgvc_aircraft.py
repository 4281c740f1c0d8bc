"""FGVC-Aircraft (Maji et al., 2013): aircraft variants, with the publisher's split."""

from typing import Any

from coopkit.datasets.base import SPLITS
from coopkit.datasets.build import DATASET_REGISTRY
from coopkit.datasets.datum import Datum
from coopkit.datasets.lists import look_up, read_lines, read_pairs
from coopkit.datasets.published import PublishedDataset
from coopkit.datasets.sources import Archive


@DATASET_REGISTRY.register()
class FGVCAircraft(PublishedDataset):
    config_name = folder = "fgvc_aircraft"
    template = "a photo of a {}, a type of aircraft."
    class_count, sizes = 100, (3_334, 3_333, 3_333)
    sources = (
        Archive(
            "https://www.robots.ox.ac.uk/~vgg/data/fgvc-aircraft/archives/fgvc-aircraft-2013b.tar.gz",
            ("images/", "variants.txt", *(f"images_variant_{split}.txt" for split in SPLITS)),
            member="fgvc-aircraft-2013b/data/{}",
        ),
    )

    def read(self) -> dict[str, Any]:
        variants = self.path / "variants.txt"
        names = read_lines(variants)
        labels = {name: label for label, name in enumerate(names)}
        train, val, test = (
            [
                Datum(f"{self.path}/images/{image}.jpg", look_up(labels, name, variants), 0, name)
                for image, name in read_pairs(self.path / f"images_variant_{split}.txt").items()
            ]
            for split in SPLITS
        )
        return {"train_x": train, "val": val, "test": test, "classnames": names}
