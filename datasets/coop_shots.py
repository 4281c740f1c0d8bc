"""Reads the shots that CoOp saved in split_fewshot/. On ImageNet, only these files reproduce a CoOp run's sample."""

from collections import Counter
from pathlib import Path
from typing import Any

from coopkit.datasets.datum import Datum
from coopkit.utils.errors import DataError
from coopkit.utils.pickles import Record, read_pickle

DASSL_DATUM = "dassl.data.datasets.base_dataset.Datum"


def read_coop_shots(file: Path, train: list[Datum], val: list[Datum], shots: int) -> tuple[list[Datum], list[Datum]]:
    """Return the items of `train` and `val` that the file lists, in the file's order."""
    content = read_pickle(file, [DASSL_DATUM], "few-shot file")
    picked = _find(file, content, "train", train)
    counts = Counter(item.label for item in picked)
    for label, size in Counter(item.label for item in train).items():
        if counts[label] != min(size, shots):
            raise _unusable(file, f"has {counts[label]} training images of label {label}, not {min(size, shots)}")
    return picked, _find(file, content, "val", val) if val else []


def _find(file: Path, content: Any, split: str, items: list[Datum]) -> list[Datum]:
    """Look up the file's records in `items`, so that a stale file cannot introduce test images or wrong labels."""
    records = content.get(split) if isinstance(content, dict) else None
    if not isinstance(records, list):
        raise _unusable(file, f"has no {split} list")
    keys = []
    for record in records:
        match record:
            case Record(state={"_impath": str(path), "_label": int(label)}):
                keys.append(_key(path, label))
            case _:
                raise _unusable(file, "holds something other than labelled images")
    wanted = set(keys)
    found = {key: item for item in items if (key := _key(item.impath, item.label)) in wanted}
    for path, label in keys:
        if (path, label) not in found:
            raise _unusable(file, f"names {path} with label {label}, which is not in the {split} split")
    return [found[key] for key in keys]


def _key(path: str, label: int) -> tuple[str, int]:
    """Identify an image by its parent folder, file name and label, which do not depend on the machine."""
    return "/".join(path.replace("\\", "/").rsplit("/", 2)[-2:]), label


def _unusable(file: Path, fault: str) -> DataError:
    return DataError(f"The few-shot file {file} {fault}. Remove it to sample the shots from the seed.")
