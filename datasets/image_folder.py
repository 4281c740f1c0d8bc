"""A user's own images: a folder for each class, or a table of paths and labels."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING

from coopkit.datasets.base import SPLITS, DatasetBase
from coopkit.datasets.build import DATASET_REGISTRY
from coopkit.datasets.class_lists import clean_name, spellings
from coopkit.datasets.datum import Datum
from coopkit.datasets.examples import DataOptions, Example
from coopkit.datasets.folder_layouts import LAYOUT, read_folder
from coopkit.datasets.label_tables import read_labels
from coopkit.datasets.sampling import by_class
from coopkit.utils.errors import ConfigError, DataError
from coopkit.utils.images import IMAGE_SUFFIXES, OwnPath
from coopkit.utils.logs import log
from coopkit.utils.text import name_key, printable

if TYPE_CHECKING:
    from yacs.config import CfgNode

HOLD_OUT_ONE_IN = 5
MOST_CLASSES_SHOWN = 30
OPTION_KEYS = {option.name: option.name.upper() for option in fields(DataOptions)} | {"image_dir": "IMAGES"}


@DATASET_REGISTRY.register()
class ImageFolder(DatasetBase):
    config_name = "image_folder"

    def __init__(self, cfg: "CfgNode") -> None:
        if not cfg.DATASET.ROOT:
            raise ConfigError("ImageFolder needs your images. Give their folder, or their CSV file, as --root.")
        options = DataOptions(**{name: cfg.DATASET[key] for name, key in OPTION_KEYS.items() if cfg.DATASET.get(key)})
        self._source, self._found = cfg.DATASET.ROOT, read_images(cfg.DATASET.ROOT, options)
        self._found.check_two_classes(self._source)
        images = self._found.with_test_set()
        super().__init__(images.train, val=images.val, test=images.test, classnames=images.names)

    def test_unseen(self, trained: Collection[str] | None, digests: Callable[[Sequence[str]], Sequence[str]]) -> None:
        """Test on the images that the model was not trained on.

        For data without splits, that means all such images, unless the model was trained on this very folder. In that
        case the test set of the training run is used again.
        """
        has_splits, held_out = bool(self._found.test or self._found.val), self._read("test")
        items = held_out if has_splits else self._found.train
        if trained is None:
            log.warning(
                "The model does not record its training images, so the test may include some of them. "
                "Testing on %d of the %d images of %s%s",
                *(len(held_out), len(self._found.items), self._source),
                ""
                if has_splits
                else ", the fifth that training holds out. To test all, move them into a folder `test`",
            )
            return
        paths = [item.impath for item in items]
        digest = dict(zip(paths, digests(paths), strict=True)) if trained else {}
        unseen = [item for item in items if digest.get(item.impath) not in trained]
        if trained and held_out and set(trained) <= set(digest.values()) and set(held_out) <= set(unseen):
            log.warning(
                "The model was trained on %s. Testing on the %d of its %d images that were held out",
                *(self._source, len(held_out), len(items)),
            )
            return
        if items and not unseen:
            raise DataError(f"The model was trained on all the test images in {self._source}. Give other images.")
        if len(unseen) < len(items):
            log.warning("Testing on %d of %d images, since the model was trained on the rest", len(unseen), len(items))
        self._whole["test"] = unseen
        vars(self).pop("test", None)


@dataclass(frozen=True)
class LabelledImages:
    names: list[str]
    train: list[Datum]
    val: list[Datum]
    test: list[Datum]
    _: KW_ONLY
    groups: Mapping[str, str] = field(default_factory=dict)  # by path; an image without a group forms its own
    origins: Mapping[str, str] = field(default_factory=dict)  # maps temporary paths to display names, such as "row 7"

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "LabelledImages":
        """Build from examples, with the classes in alphabetical order and each class's images sorted by path."""
        spelled = spellings(example.name for example in examples)
        names = sorted(spelled.values(), key=lambda name: clean_name(name.replace("_", " ")).lower())
        numbers = {name_key(name): label for label, name in enumerate(names)}
        labels = {name: numbers[name_key(name)] for name in {example.name for example in examples}}
        if len(labels) > len(names):
            log.warning("Labels that differ only in letter case, spacing or the like count as one class")
        splits: dict[str, list[Datum]] = {split: [] for split in SPLITS}
        for label, file, split in sorted((labels[name], file, split) for file, name, split, _ in examples):
            splits[split or "train"].append(Datum(OwnPath(file), label, 0, names[label]))
        groups = {example.path: example.group for example in examples if example.group}
        return cls(names, splits["train"], splits["val"], splits["test"], groups=groups)

    @property
    def items(self) -> list[Datum]:
        return [*self.train, *self.val, *self.test]

    def summary(self) -> str:
        """Return a table of image counts by class and split. With many classes, show only the largest and smallest."""
        counts = {split: Counter(item.label for item in items) for split in SPLITS if (items := getattr(self, split))}
        totals, labels = sum(counts.values(), Counter()), list(range(len(self.names)))
        rows = [[printable(self.names[n]), *(f"{count[n]:,}" for count in counts.values())] for n in labels]
        if (hidden := len(rows) - MOST_CLASSES_SHOWN) > 1:
            rows, half = [rows[n] for n in sorted(labels, key=lambda n: -totals[n])], MOST_CLASSES_SHOWN // 2
            rows[half:-half] = [[f"... {hidden:,} more classes", *[""] * len(counts)]]
        rows.insert(0, ["class", *(["images"] if list(counts) == ["train"] else counts)])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(["", row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows
        ]
        parts = ", ".join(f"{count.total():,} {split}" for split, count in counts.items())
        title = f"{len(labels):,} classes, {totals.total():,} images" + f" ({parts})" * (len(counts) > 1)
        return "\n".join([title + f" in {len(set(self.groups.values())):,} groups" * bool(self.groups), *lines])

    def check_two_classes(self, source: str | os.PathLike[str]) -> None:
        """Require at least two classes, because any model scores 100% on one."""
        if len(self.names) < 2:
            raise DataError(f"{source} has only one class, {self.names[0]!r}, but two or more are needed. {LAYOUT}")

    def with_test_set(self) -> "LabelledImages":
        """Return a copy with a test set: the test split, else the validation split, else a fifth of each class.

        The fifth does not depend on the seed and consists of whole groups. Copies of training images are removed from
        the validation and test sets.
        """
        train, val, test = (self.train, self.val, self.test) if self.test else (self.train, [], self.val)
        original = _originals([item.impath for item in (*train, *val, *test)] if train else [])
        if not test:
            distinct = {(original.get(item.impath, item.impath), item.label): item for item in train}
            if repeated := len(train) - len(distinct):
                log.warning("%d image(s) are copies of another one of their class, and count once", repeated)
            train = list(distinct.values())
            train, test = hold_out_groups(train, self.groups) if self.groups else _hold_out(train)
        seen = {original.get(item.impath, item.impath) for item in train}
        copies = {item.impath for item in (*val, *test) if original.get(item.impath, item.impath) in seen}
        if copies:
            log.warning("Not testing on %d copies of training images, such as %s", len(copies), min(copies))
        val, test = ([item for item in items if item.impath not in copies] for items in (val, test))
        return replace(self, train=train, val=val, test=test)


def read_images(
    source: str | os.PathLike[str], options: DataOptions | None = None, classes: Collection[str] = ()
) -> LabelledImages:
    """Read a folder or a label table, keeping its splits. If it has none, all images are training images.

    `classes` are the model's classes, if there is a model. They distinguish a single class folder from a wrapper
    folder.
    """
    path, options = Path(source).expanduser().absolute(), options or DataOptions()
    if not path.exists():
        raise DataError(f"{source} does not exist. Give a folder of images, or a CSV file of paths and labels.")
    if path.is_file() and path.name.lower().endswith(IMAGE_SUFFIXES):
        raise DataError(f"{source} is a single image. {LAYOUT}")
    examples = read_folder(path, options, classes) if path.is_dir() else read_labels(path, options)
    if not examples:
        raise DataError(f"{source} holds no images in class folders. {LAYOUT}")
    return LabelledImages.of(examples)


def _hold_out(items: Iterable[Datum]) -> tuple[list[Datum], list[Datum]]:
    """Hold out a fifth of each class, by a hash of the file names.

    The choice stays the same when the data is moved, and mostly the same when images are added.
    """
    train, test = [], []
    for group in by_class(items):
        group.sort(key=lambda item: sha256(os.fsencode(os.path.basename(item.impath))).digest())  # noqa: PTH119
        count = len(group) // HOLD_OUT_ONE_IN
        test += group[:count]
        train += group[count:]
    return train, test


def hold_out_groups(items: Sequence[Datum], groups: Mapping[str, str]) -> tuple[list[Datum], list[Datum]]:
    """Hold out whole groups, by a hash of their names, up to a fifth of each class and never more than half."""
    members: dict[str, list[Datum]] = {}
    for item in items:
        members.setdefault(groups.get(item.impath) or Path(item.impath).name, []).append(item)
    sizes, held = Counter(item.label for item in items), Counter[int]()
    train: list[Datum] = []
    test: list[Datum] = []
    for name in sorted(members, key=lambda name: sha256(os.fsencode(name)).digest()):
        own = Counter(item.label for item in members[name])
        wanted = any(held[label] < sizes[label] // HOLD_OUT_ONE_IN for label in own)
        if wanted and all(2 * (held[label] + count) <= sizes[label] for label, count in own.items()):
            held += own
            test += members[name]
        else:
            train += members[name]
    return train, test


def _originals(paths: Sequence[str]) -> dict[str, str]:
    """Map each file that has a byte-identical copy to the first such file. Only likely copies are read in full."""

    def size(path: str) -> int:
        return Path(path).stat().st_size

    def ending(path: str) -> bytes:
        with Path(path).open("rb") as file:
            file.seek(max(size(path) - 1024, 0))
            return sha256(file.read()).digest()

    def content(path: str) -> bytes:
        digest = sha256()
        with Path(path).open("rb") as file:
            while block := file.read(2**20):
                digest.update(block)
        return digest.digest()

    def apply(test: Callable[[str], Hashable], path: str) -> Hashable:
        try:
            return test(path) if test is size or os.path.isfile(path) else path  # noqa: PTH113 (a pipe would block)
        except OSError:  # the error is reported later, when the file is opened as an image
            return path

    keys: dict[str, Hashable] = dict.fromkeys(paths)
    for test in (size, ending, content):
        keys = {path: (key, apply(test, path)) for path, key in keys.items()}
        counts = Counter(keys.values())
        keys = {path: key for path, key in keys.items() if counts[key] > 1}
    first: dict[Hashable, str] = {}
    return {path: first.setdefault(key, path) for path, key in keys.items()}
