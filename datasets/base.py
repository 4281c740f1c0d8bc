"""The base class of datasets: class names, three splits, and the selection of a run's shots and classes."""

import os
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, ClassVar

from coopkit.datasets.datum import Datum
from coopkit.datasets.sampling import class_range, keep_classes, sample_few_shot
from coopkit.utils.errors import DataError, unknown_name
from coopkit.utils.limits import check_class_count, check_name_length

SPLITS = ("train", "val", "test")

Items = Sequence[Datum] | Callable[[], Sequence[Datum]] | None


class DatasetBase:
    """A subclass takes `cfg` and passes its full splits to `__init__`. `build_dataset` selects shots and classes.

    A split that is slow to list can be passed as a function, which is called on first use. Pass `classnames` too in
    that case, because otherwise the names are read from the items.
    """

    config_name: ClassVar[str]  # by default the class name in lower case
    descriptions: ClassVar[str]  # the stem of its file in configs/descriptions; by default `config_name`
    template: ClassVar[str] = "a photo of a {}."

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.config_name = vars(cls).get("config_name", cls.__name__.lower())
        cls.descriptions = vars(cls).get("descriptions", cls.config_name)

    def __init__(
        self,
        train_x: Items = None,
        *,
        train_u: Items = None,  # Dassl's unlabelled split, which no method here reads
        val: Items = None,
        test: Items = None,
        classnames: Sequence[str] | None = None,
    ) -> None:
        if val == test:  # datasets written for CoOp often pass their test set twice
            val = None
        self._whole = {"train": train_x, "val": val, "test": test}
        if classnames is None:
            classnames = self._names_of(chain.from_iterable(map(self._read, SPLITS)))
        self._all_classnames = list(classnames)
        check_class_count(len(self._all_classnames))
        check_name_length(max(self._all_classnames, key=len, default=""))
        self.select()

    def select(self, shots: int = -1, seed: int = 0, classes: str = "all") -> None:
        """Keep `shots` images per class (all if `shots` is below 1), and the `all`, `base` or `new` classes."""
        self._shots, self._seed = shots, seed
        self._labels = class_range(len(self._all_classnames), classes)
        if not self._labels:
            raise DataError(f"{type(self).__name__} has too few classes for the subset {classes!r}. Add classes.")
        for name in ("_sampled", "train_x", "val", "test"):
            vars(self).pop(name, None)

    @property
    def classnames(self) -> list[str]:
        return [self._all_classnames[label] for label in self._labels]

    @property
    def num_classes(self) -> int:
        return len(self._labels)

    @property
    def lab2cname(self) -> dict[int, str]:
        return dict(enumerate(self.classnames))

    @cached_property
    def train_x(self) -> list[Datum]:
        return keep_classes(self._sampled[0], self._labels)

    @cached_property
    def val(self) -> list[Datum]:
        return keep_classes(self._sampled[1], self._labels) if self._read("val") else []

    @cached_property
    def test(self) -> list[Datum]:
        return keep_classes(self._read("test"), self._labels)

    def split(self, name: str) -> list[Datum]:
        """Return the items of `train`, `val` or `test`. Raise if the split is empty or any of its files is missing."""
        if name not in SPLITS:
            raise unknown_name("split", name, SPLITS)
        items: list[Datum] = getattr(self, "train_x" if name == "train" else name)
        if not items:
            raise DataError(f"{type(self).__name__} has no {name} images. {_WITHOUT[name]}")
        missing = [item.impath for item in items if not os.path.isfile(item.impath)]  # noqa: PTH113 (Path is slower)
        if missing:
            raise DataError(
                f"{len(missing):,} of the {len(items):,} {name} images of {type(self).__name__} are missing, "
                f"such as {missing[0]}. {self.repair_hint()}"
            )
        return items

    def test_unseen(self, trained: Collection[str] | None, digests: Callable[[Sequence[str]], Sequence[str]]) -> None:
        """Prepare the test split for an evaluation-only run. The default leaves the split unchanged.

        `trained` holds the digests of the model's training images, or is None if they are unknown. `digests` computes
        the digests of a list of paths.
        """

    def repair_hint(self) -> str:
        """Return advice on what to do about missing files."""
        return "Restore them, or check --root."

    def few_shot(self, train: list[Datum], val: list[Datum], shots: int, seed: int) -> tuple[list[Datum], list[Datum]]:
        """Sample the training and validation images of a few-shot run, over all classes."""
        return sample_few_shot(train, val, shots, seed)

    @cached_property
    def _sampled(self) -> tuple[list[Datum], list[Datum]]:
        train, val = self._read("train"), self._read("val")
        if self._shots < 1 or not (train or val):
            return train, val
        return self.few_shot(train, val, self._shots, self._seed)

    def _read(self, name: str) -> list[Datum]:
        items = self._whole[name]
        if not isinstance(items, list):
            items = self._whole[name] = list(items() if callable(items) else items or ())
        return items

    def _names_of(self, items: Iterable[Datum]) -> list[str]:
        names: dict[int, str] = {}
        for item in items:
            if not item.classname:
                raise DataError(f"{type(self).__name__} gives {item.impath} no class name. Set Datum's classname.")
            if names.setdefault(item.label, item.classname) != item.classname:
                raise DataError(
                    f"{type(self).__name__} calls label {item.label} both {names[item.label]!r} and "
                    f"{item.classname!r} (at {item.impath}). Give each label one name."
                )
        if not names:
            raise DataError(f"{type(self).__name__} has no images. {self.repair_hint()}")
        unused = [label for label in range(len(names)) if label not in names]
        if unused:
            raise DataError(
                f"{type(self).__name__} has no image with label {unused[0]}. Number the classes from 0, without gaps."
            )
        return [names[label] for label in range(len(names))]


_WITHOUT = {
    "train": "Train on another dataset, and use this one with --eval-only.",
    "val": "Test images are never used instead: use TEST.SPLIT test and TEST.FINAL_MODEL last_step.",
    "test": "Add some, or use TEST.SPLIT val or TEST.NO_TEST True.",
}
