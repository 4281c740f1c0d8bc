"""EuroSAT (Helber et al., 2019): land use in Sentinel-2 satellite images."""

from coopkit.datasets.build import DATASET_REGISTRY
from coopkit.datasets.published import ZhouDataset, zhou_split
from coopkit.datasets.sources import Archive


@DATASET_REGISTRY.register()
class EuroSAT(ZhouDataset):
    template = "a centered satellite photo of {}."
    folder, images = "eurosat", "2750"
    class_count, sizes = 10, (13_500, 5_400, 8_100)
    sources = (
        Archive(
            "https://huggingface.co/datasets/torchgeo/eurosat/resolve/"
            "c877bcd43f099cd0196738f714544e355477f3fd/EuroSAT.zip",
            ("2750/",),
            md5="c8fa014336c82ac7804f0398fcb19387",
        ),
        zhou_split("EuroSAT", "1Ip7yaCWFi0eaOFUGga0lUdVi_DDQth1o"),
    )
