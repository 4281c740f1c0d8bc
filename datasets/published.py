"""Published datasets, each in its own folder under DATASET.ROOT."""

import logging
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from coopkit.datasets.base import SPLITS, DatasetBase
from coopkit.datasets.coop_shots import read_coop_shots
from coopkit.datasets.datum import Datum
from coopkit.datasets.lists import read_split_file
from coopkit.datasets.sources import File, Source, drive
from coopkit.utils.errors import DataError

if TYPE_CHECKING:
    from yacs.config import CfgNode

log = logging.getLogger("coopkit")


class PublishedDataset(DatasetBase):
    """A subclass declares its files and reads them in `read`. Loading never writes into the dataset's folder."""

    folder: ClassVar[str]
    sources: ClassVar[tuple[Source, ...]]  # their `names` define the folder's layout
    class_count: ClassVar[int]  # as published
    sizes: ClassVar[tuple[int, int, int]]  # images in train, val and test, as published
    alternatives: ClassVar[dict[str, str]] = {}  # maps a name in the layout to an accepted substitute

    def __init__(self, cfg: "CfgNode") -> None:
        self.path = self.location(cfg.DATASET.ROOT)
        if not self.path.is_dir():
            raise DataError(
                f"There is no folder {self.path}. Set --root to the folder that holds {self.folder}/, "
                f"or run `{self._download_command()}`."
            )
        # A missing image folder affects only the splits that use it, so it is reported by `split` instead.
        if not all(name.endswith("/") for name in self.missing()):
            raise DataError(f"{type(self).__name__} is incomplete. {self.repair_hint()}")
        super().__init__(**self.read())

    def read(self) -> dict[str, Any]:
        """Return the arguments of DatasetBase."""
        raise NotImplementedError

    @classmethod
    def location(cls, root: str | Path) -> Path:
        return Path(root).expanduser().absolute() / cls.folder

    @classmethod
    def layout(cls) -> list[str]:
        return [name for source in cls.sources for name in source.names]

    @classmethod
    def find(cls, folder: Path, name: str) -> Path:
        """Return the path of a name in the layout, or of its alternative if only the alternative exists."""
        path, other = folder / name, folder / cls.alternatives.get(name, name)
        return other if other.exists() and not path.exists() else path

    def missing(self) -> list[str]:
        return [name for name in self.layout() if not self.find(self.path, name).exists()]

    def repair_hint(self) -> str:
        if missing := self.missing():
            return f"{self.path} lacks {', '.join(missing)}. Run `{self._download_command()}`."
        return self.unpack_hint()

    def unpack_hint(self) -> str:
        return (
            "The dataset is only partly unpacked, or its lists belong to another copy. "
            f"Unpack it again, or move {self.path} away and run `{self._download_command()}`."
        )

    def split(self, name: str) -> list[Datum]:
        items = super().split(name)
        found, published = len(self._read(name)), self.sizes[SPLITS.index(name)]
        if name == "test" and found != published:
            log.warning(
                f"This copy of {type(self).__name__} has {found:,} test images, not {published:,}: "
                "its accuracy is not comparable with published figures."
            )
        return items

    def few_shot(self, train: list[Datum], val: list[Datum], shots: int, seed: int) -> tuple[list[Datum], list[Datum]]:
        file = self.path / "split_fewshot" / f"shot_{shots}-seed_{seed}.pkl"
        if not file.exists():
            return super().few_shot(train, val, shots, seed)
        log.info("Using the shots that CoOp saved in %s", file)
        return read_coop_shots(file, train, val, shots)

    def _download_command(self) -> str:
        return f"coopkit data download {self.config_name} --root {shlex.quote(str(self.path.parent))}"


class ZhouDataset(PublishedDataset):
    """A dataset whose splits, labels, names and order all come from the split file of Zhou et al. (CoOp)."""

    images: ClassVar[str]  # the folder that the split file's paths are relative to

    def read(self) -> dict[str, Any]:
        (split_file,) = (name for name in self.layout() if name.endswith(".json"))
        return read_split_file(self.path / split_file, self.path / self.images)


def zhou_split(name: str, drive_id: str) -> File:
    return File(drive(drive_id), f"split_zhou_{name}.json")
