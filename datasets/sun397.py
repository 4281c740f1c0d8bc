"""SUN397 (Xiao et al., 2010): scenes."""

from coopkit.datasets.build import DATASET_REGISTRY
from coopkit.datasets.published import ZhouDataset, zhou_split
from coopkit.datasets.sources import Manual


@DATASET_REGISTRY.register()
class SUN397(ZhouDataset):
    folder, images = "sun397", "SUN397"
    class_count, sizes = 397, (15_880, 3_970, 19_850)
    sources = (
        Manual(
            ("SUN397/",),
            "Princeton no longer serves it (https://vision.princeton.edu/projects/2010/SUN/). "
            "Unpack a copy of the original SUN397.tar.gz (MD5 8ca2778205c41d23104230ba66911c7a) there. "
            "It must keep the original folders, such as SUN397/a/abbey/.",
        ),
        zhou_split("SUN397", "1y2RD81BYuiyvebdN-JymPfyWYcd8_MUq"),
    )
