"""Datasets, one per file, with shared code for splits, few-shot sampling and loading."""

from coopkit.datasets.base import DatasetBase
from coopkit.datasets.build import DATASET_REGISTRY, build_dataset, dataset_class
from coopkit.datasets.datum import Datum

__all__ = ["DATASET_REGISTRY", "DatasetBase", "Datum", "build_dataset", "dataset_class"]
