"""A plugin that offers the eight development sets, and a part of EuroSAT's validation split, to the protocols.

    coopkit protocol base2new pets cars aerial trash eurosat_val --plugin benchmarks/development_sets.py \
        --root DATA --trainer DZGCoOp

DATA holds eurosat/, and fewshot/NAME/train/CLASS and fewshot/NAME/test/CLASS. The descriptions of aerial,
cars and trash are in development_sets.json. They are model-written, without a look at the images.
"""

from pathlib import Path

from yacs.config import CfgNode

from coopkit.datasets import DATASET_REGISTRY, DatasetBase
from coopkit.datasets.eurosat import EuroSAT
from coopkit.datasets.image_folder import read_images
from coopkit.engine.examples import evenly_spaced

VALIDATION_IMAGES = 480


class DevelopmentSet(DatasetBase):
    def __init__(self, cfg: CfgNode) -> None:
        images = read_images(Path(cfg.DATASET.ROOT, "fewshot", self.config_name))
        super().__init__(images.train, test=images.test, classnames=images.names)


for name in ("aerial", "blood", "cars", "pets", "seedlings", "signs", "steel", "trash"):
    descriptions = "oxford_pets" if name == "pets" else str(Path(__file__).with_suffix(""))
    DATASET_REGISTRY.register()(type(name.title(), (DevelopmentSet,), {"descriptions": descriptions}))


@DATASET_REGISTRY.register()
class EuroSATValidation(DatasetBase):
    """EuroSAT with some validation images in place of its test split, so that settings can be chosen on it."""

    config_name, descriptions, template = "eurosat_val", "eurosat", EuroSAT.template

    def __init__(self, cfg: CfgNode) -> None:
        whole = EuroSAT(cfg)
        super().__init__(whole.train_x, test=evenly_spaced(whole.val, VALIDATION_IMAGES), classnames=whole.classnames)
