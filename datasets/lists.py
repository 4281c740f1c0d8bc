"""Readers for the split files and lists that come with datasets."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from coopkit.datasets.base import SPLITS
from coopkit.datasets.datum import Datum
from coopkit.utils.errors import DataError
from coopkit.utils.files import read_json, read_text

T = TypeVar("T")


def read_split_file(file: Path, images: Path) -> dict[str, Any]:
    """Return the arguments of DatasetBase from a JSON file that lists [path, label, class name] for each split.

    The paths are relative to `images`.
    """
    content = read_json(file, "split file", unique=True)
    if not isinstance(content, dict) or not all(isinstance(content.get(name), list) for name in SPLITS):
        raise DataError(f"The split file {file} needs the lists train, val and test. Replace it.")

    prefix = f"{images}/"

    def datum(row: Any) -> Datum:
        match row:
            case [str(path), int(label), str(classname)]:
                return Datum(prefix + path.replace("\\", "/"), label, 0, classname)
        raise DataError(f"The split file {file} has {row!r:.100} in place of [path, label, class name]. Replace it.")

    train, val, test = ([datum(row) for row in content[name]] for name in SPLITS)
    tested = {item.impath for item in test}
    for name, items in (("train", train), ("val", [] if val == test else val)):  # DatasetBase drops a val equal to test
        if leaked := [item.impath for item in items if item.impath in tested]:
            raise DataError(
                f"The split file {file} has {len(leaked):,} test image(s) in {name} too, such as {leaked[0]}. "
                "Keep each in one list."
            )
    return {"train_x": train, "val": val, "test": test}


def read_lines(file: Path) -> list[str]:
    """Return the non-empty lines, stripped of whitespace."""
    lines = [line for line in map(str.strip, read_text(file, "list").splitlines()) if line]
    if not lines:
        raise DataError(f"The list {file} is empty. Replace it.")
    return lines


def read_pairs(file: Path) -> dict[str, str]:
    """Read lines of the form `<key> <value>`, in order. The value may contain spaces."""
    pairs: dict[str, str] = {}
    for line in read_lines(file):
        key, *value = line.split(maxsplit=1)
        if not value:
            raise DataError(f"The list {file} has the line {line!r:.100} in place of two fields. Replace it.")
        if key in pairs:
            raise DataError(f"The list {file} has two lines for {key!r:.100}. Replace it.")
        pairs[key] = value[0]
    return pairs


def look_up(table: Mapping[str, T], key: str, file: Path) -> T:
    """Return `table[key]`, or raise an error that names `file`, the list that `table` was read from."""
    if key not in table:
        raise DataError(f"The list {file} has no entry for {key!r:.100}. The dataset's lists disagree: replace them.")
    return table[key]
