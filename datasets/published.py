"""Published datasets, each in its own folder under DATASET.ROOT."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from coopkit.datasets.base import SPLITS, DatasetBase
from coopkit.datasets.datum import Datum
from coopkit.utils.errors import DataError
from coopkit.utils.files import read_json

if TYPE_CHECKING:
    from yacs.config import CfgNode


class PublishedDataset(DatasetBase):
    """A subclass declares where its files lie, and reads them in `read`. Nothing is written there."""

    folder: ClassVar[str]

    def __init__(self, cfg: "CfgNode") -> None:
        self.path = Path(cfg.DATASET.ROOT).expanduser().absolute() / self.folder
        if not self.path.is_dir():
            raise DataError(f"There is no folder {self.path}. Set --root to the folder that holds {self.folder}/.")
        super().__init__(**self.read())

    def read(self) -> dict[str, Any]:
        """The arguments of DatasetBase."""
        raise NotImplementedError


class ZhouDataset(PublishedDataset):
    """A dataset whose labels, names and order come from CoOp's split_zhou_<class name>.json."""

    images: ClassVar[str]  # the folder that the split file's paths start from

    def read(self) -> dict[str, Any]:
        return read_split_file(self.path / f"split_zhou_{type(self).__name__}.json", self.path / self.images)


def read_split_file(file: Path, images: Path) -> dict[str, Any]:
    content = read_json(file, "split file")
    splits = {name: [Datum(f"{images}/{p}", label, 0, c) for p, label, c in content[name]] for name in SPLITS}
    return {"train_x": splits["train"], "val": splits["val"], "test": splits["test"]}
