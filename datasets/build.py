"""The dataset registry, and building a dataset from a config."""

from typing import TYPE_CHECKING, Any

from coopkit.datasets.base import DatasetBase
from coopkit.utils.errors import DataError, unknown_name
from coopkit.utils.registry import Registry

if TYPE_CHECKING:
    from yacs.config import CfgNode

DATASET_REGISTRY: Registry[DatasetBase] = Registry("dataset", "coopkit.datasets")


def dataset_class(name: str) -> type[DatasetBase]:
    """Look up a dataset by its registry name or config name, in any letter case."""
    classes = {known: DATASET_REGISTRY.get(known) for known in DATASET_REGISTRY.names()}
    spellings = {cls.config_name: cls for cls in classes.values()} | classes
    found = spellings.get(name) or {known.lower(): cls for known, cls in spellings.items()}.get(name.lower())
    if found is None:
        raise unknown_name("dataset", name, spellings)
    return found


def build_dataset(cfg: "CfgNode") -> DatasetBase:
    """Build the dataset of `cfg`, and select its shots and its base or new classes."""
    # Construct it with all shots and classes. A dataset written for CoOp would otherwise be subsampled twice.
    whole = cfg.clone()
    whole.defrost()
    whole.DATASET.NUM_SHOTS, whole.DATASET.SUBSAMPLE_CLASSES = -1, "all"
    whole.freeze()
    constructor: Any = dataset_class(cfg.DATASET.NAME)
    try:
        dataset: DatasetBase = constructor(whole)
    except OSError as error:
        raise DataError(f"Cannot read {constructor.__name__}: {error}. Check the path and its permissions.") from error
    dataset.select(cfg.DATASET.NUM_SHOTS, cfg.SEED, cfg.DATASET.SUBSAMPLE_CLASSES)
    return dataset
