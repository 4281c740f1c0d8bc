"""EuroSAT (Helber et al., 2019): land use in Sentinel-2 satellite images."""

from coopkit.datasets.build import DATASET_REGISTRY
from coopkit.datasets.published import ZhouDataset


@DATASET_REGISTRY.register()
class EuroSAT(ZhouDataset):
    template = "a centered satellite photo of {}."
    folder, images = "eurosat", "2750"
