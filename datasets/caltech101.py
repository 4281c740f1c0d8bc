"""Caltech101 (Fei-Fei, Fergus and Perona, 2004), without the background class and Faces_easy."""

from coopkit.datasets.build import DATASET_REGISTRY
from coopkit.datasets.published import ZhouDataset


@DATASET_REGISTRY.register()
class Caltech101(ZhouDataset):
    folder, images = "caltech-101", "101_ObjectCategories"
