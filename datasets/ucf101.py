"""UCF101 (Soomro, Zamir and Shah, 2012): the middle frame of each action video."""

from coopkit.datasets.build import DATASET_REGISTRY
from coopkit.datasets.published import ZhouDataset, zhou_split
from coopkit.datasets.sources import Archive, drive


@DATASET_REGISTRY.register()
class UCF101(ZhouDataset):
    template = "a photo of a person doing {}."
    folder, images = "ucf101", "UCF-101-midframes"
    class_count, sizes = 101, (7_639, 1_898, 3_783)
    sources = (
        Archive(drive("10Jqome3vtUA2keJkNanAiFpgbyC9Hc2O"), ("UCF-101-midframes/",)),
        zhou_split("UCF101", "1I0S0q91hJfsV9Gf4xDIjgDq4AqBNJb1y"),
    )
