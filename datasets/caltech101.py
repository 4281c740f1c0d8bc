"""Caltech101 (Fei-Fei, Fergus and Perona, 2004), without the background class and Faces_easy."""

from coopkit.datasets.build import DATASET_REGISTRY
from coopkit.datasets.published import ZhouDataset, zhou_split
from coopkit.datasets.sources import Archive


@DATASET_REGISTRY.register()
class Caltech101(ZhouDataset):
    folder, images = "caltech-101", "101_ObjectCategories"
    class_count, sizes = 100, (4_128, 1_649, 2_465)
    sources = (
        Archive(
            "https://data.caltech.edu/records/mzrjq-6wc02/files/caltech-101.zip",
            ("101_ObjectCategories/",),
            md5="3138e1922a9193bfa496528edbbc45d0",
            inner="caltech-101/101_ObjectCategories.tar.gz",
        ),
        zhou_split("Caltech101", "1hyarUivQE36mY6jSomru6Fjd-JzwcCzN"),
    )
