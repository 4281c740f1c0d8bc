"""`coopkit data`: list, download and check the datasets."""

import argparse
import os
import sys
from typing import TYPE_CHECKING

from coopkit.utils.errors import ConfigError, CoopkitError, DataError
from coopkit.utils.text import printable, show

if TYPE_CHECKING:
    from coopkit.datasets import DatasetBase, Datum
    from coopkit.datasets.published import PublishedDataset


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="coopkit data", description="List, download and check the datasets.")
    commands = parser.add_subparsers(dest="command", required=True)
    show = commands.add_parser("list", help="show every published dataset, and whether its files are present")
    fetch = commands.add_parser("download", help="download the missing files; run it again to resume")
    fetch.add_argument("names", nargs="+", metavar="DATASET")
    check = commands.add_parser("check", help="report missing files, and show the expected layout")
    check.add_argument("names", nargs="*", metavar="DATASET", help="default: all that have a folder under the root")
    check.add_argument("--decode", action="store_true", help="also open every image, to find damaged ones")
    for command in (show, fetch, check):
        command.add_argument("--root", default=os.environ.get("DATA", ""), help="the datasets' folder (default: $DATA)")
    args = parser.parse_args(argv)

    if args.command == "list":
        print(_table(args.root))
        return 0
    if args.command == "download":
        return _download(args.names, args.root)
    return _check_all(args.names, args.root, args.decode)


def _published() -> "list[type[PublishedDataset]]":
    from coopkit.datasets import DATASET_REGISTRY
    from coopkit.datasets.published import PublishedDataset

    return [cls for cls in map(DATASET_REGISTRY.get, DATASET_REGISTRY.names()) if issubclass(cls, PublishedDataset)]


def _chosen(names: list[str], root: str) -> "list[type[DatasetBase]]":
    from coopkit.datasets import dataset_class

    chosen = [dataset_class(name) for name in names]
    if not root and (not chosen or set(chosen) & set(_published())):
        raise ConfigError("No data folder was given. Give --root FOLDER, or set DATA.")
    chosen = chosen or [cls for cls in _published() if cls.location(root).is_dir()]
    if not chosen:
        raise DataError(f"{root} holds no dataset folder. `coopkit data list` shows their names.")
    return chosen


def _table(root: str) -> str:
    from tabulate import tabulate

    from coopkit.datasets.sources import Manual

    headers = ["dataset", "config", "folder", "classes", "train / val / test", "download"]
    rows = []
    for cls in _published():
        sizes = " / ".join(f"{size:,}" if size else "-" for size in cls.sizes)
        by_hand = any(isinstance(source, Manual) for source in cls.sources)
        row = [cls.__name__, cls.config_name, cls.folder, cls.class_count, sizes, "by hand" if by_hand else "automatic"]
        if root:
            there = [cls.find(cls.location(root), name).exists() for name in cls.layout()]
            row.append("yes" if all(there) else "partly" if any(there) else "no")
        rows.append(row)
    return tabulate(rows, [*headers, "present"] if root else headers) + "\n\nDigits needs no folder and no download."


def _download(names: list[str], root: str) -> int:
    from coopkit.datasets.download import download
    from coopkit.datasets.published import PublishedDataset

    failed = False
    for cls in _chosen(names, root):
        try:
            if issubclass(cls, PublishedDataset):
                download(cls, root)
        except CoopkitError as error:
            print(printable(f"{cls.__name__}: {error}", keep="\n"), file=sys.stderr)
            failed = True
        else:
            failed |= not _check(cls, root, decode=False)
    return int(failed)


def _check_all(names: list[str], root: str, decode: bool) -> int:
    passed = [_check(cls, root, decode) for cls in _chosen(names, root)]
    return int(not all(passed))


def _check(cls: "type[DatasetBase]", root: str, decode: bool) -> bool:
    from yacs.config import CfgNode

    from coopkit.datasets import build_dataset
    from coopkit.datasets.base import SPLITS
    from coopkit.datasets.published import PublishedDataset

    published = cls if issubclass(cls, PublishedDataset) else None
    keys = {"ROOT": root, "NAME": cls.__name__, "NUM_SHOTS": -1, "SUBSAMPLE_CLASSES": "all"}
    found, problems = [], []
    try:
        dataset = build_dataset(CfgNode({"SEED": 0, "DATASET": keys}))
    except CoopkitError as error:
        problems.append(str(error))
    else:
        found.append(_count(dataset.num_classes, "classes", published.class_count if published else None))
        sizes = published.sizes if published else (len(dataset.train_x), len(dataset.val), len(dataset.test))
        for split, size in zip(SPLITS, sizes, strict=True):
            if not size:
                continue
            try:
                items = dataset.split(split)
            except CoopkitError as error:
                problems.append(str(error))
            else:
                found.append(_count(len(items), split, size))
                problems += _damaged(items, f"{cls.__name__} {split}") if decode else []

    print(f"{cls.__name__}: {', '.join(['FAILED' if problems else 'ok', *found])}")
    for problem in problems:
        show(f"  {printable(problem)}")
    if problems and published:
        show(f"  Expected layout:\n    {published.location(root)}/")
        for name in published.layout():
            other = f" or {published.alternatives[name]}" if name in published.alternatives else ""
            state = "" if published.find(published.location(root), name).exists() else "  (missing)"
            print(f"      {name}{other}{state}")
    return not problems


def _count(found: int, what: str, published: int | None) -> str:
    return f"{found:,} {what}" + (f" (published: {published:,})" if published and published != found else "")


def _damaged(items: "list[Datum]", title: str) -> list[str]:
    from coopkit.utils.scan import image_faults

    return list(filter(None, image_faults([item.impath for item in items], title)))
