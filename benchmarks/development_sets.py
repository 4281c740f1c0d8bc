"""A plugin that makes datasets of the development sets whose class names mean something.

    coopkit protocol base2new pets cars aerial trash eurosat_val --plugin benchmarks/development_sets.py \
        --root DATA --trainer DZGCoOp

DATA holds eurosat/, and fewshot/NAME/train/CLASS and fewshot/NAME/test/CLASS. The descriptions in
development_sets.json are model-written, without a look at the images.
"""

from pathlib import Path

from yacs.config import CfgNode

from coopkit.datasets import DATASET_REGISTRY, DatasetBase
from coopkit.datasets.eurosat import EuroSAT
from coopkit.datasets.image_folder import read_images
from coopkit.engine.examples import evenly_spaced

VALIDATION_IMAGES = 480


class DevelopmentSet(DatasetBase):
    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.descriptions = vars(cls).get("described_in", str(Path(__file__).with_suffix("")))

    def __init__(self, cfg: CfgNode) -> None:
        images = read_images(Path(cfg.DATASET.ROOT, "fewshot", self.config_name))
        super().__init__(images.train, test=images.test, classnames=images.names)


@DATASET_REGISTRY.register()
class Pets(DevelopmentSet):
    described_in = "oxford_pets"


@DATASET_REGISTRY.register()
class Cars(DevelopmentSet):
    pass


@DATASET_REGISTRY.register()
class Aerial(DevelopmentSet):
    pass


@DATASET_REGISTRY.register()
class Trash(DevelopmentSet):
    pass


@DATASET_REGISTRY.register()
class EuroSATValidation(DatasetBase):
    """EuroSAT with some validation images in place of its test split, so that settings can be chosen on it."""

    config_name, descriptions, template = "eurosat_val", "eurosat", EuroSAT.template

    def __init__(self, cfg: CfgNode) -> None:
        whole = EuroSAT(cfg)
        super().__init__(whole.train_x, test=evenly_spaced(whole.val, VALIDATION_IMAGES), classnames=whole.classnames)
