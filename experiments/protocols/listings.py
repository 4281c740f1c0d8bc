"""Listing a dataset's files once for all the runs of a protocol."""

from copy import copy

from yacs.config import CfgNode

from coopkit.datasets import DatasetBase, build_dataset, dataset_class
from coopkit.datasets.published import PublishedDataset

_listed: dict[tuple[type, str], DatasetBase] = {}


def dataset_for(cfg: CfgNode) -> DatasetBase:
    """Build the dataset, reusing the file listing of a published one, which depends only on its folder.

    Any other dataset may read the whole config, so it is rebuilt each time.
    """
    kind = dataset_class(cfg.DATASET.NAME)
    if kind.__init__ is not PublishedDataset.__init__:
        return build_dataset(cfg)
    key = kind, cfg.DATASET.ROOT
    if key not in _listed:
        _listed[key] = build_dataset(cfg)
    dataset = copy(_listed[key])
    dataset.select(cfg.DATASET.NUM_SHOTS, cfg.SEED, cfg.DATASET.SUBSAMPLE_CLASSES)
    return dataset


def forget_listings() -> None:
    _listed.clear()
