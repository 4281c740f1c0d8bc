"""Reading a user's folder: class folders or label tables, optionally inside split folders or a wrapper folder."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from coopkit.datasets.examples import NO_COLUMN, SPLIT_WORDS, UNLABELLED, DataOptions, Example, split_of, words_of
from coopkit.datasets.image_search import TABLE_FOLDERS, is_visible
from coopkit.datasets.label_columns import NoLabelsError, UnclearLabelsError
from coopkit.datasets.label_tables import listed_examples, open_table
from coopkit.utils.errors import DataError
from coopkit.utils.images import list_images
from coopkit.utils.logs import log
from coopkit.utils.text import name_key

LAYOUT = "Put each class's images into a subfolder with its name, or give a CSV file of paths and labels."
BY_FOLDERS = "If the subfolders are the classes, pass --label-column none."
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".json")
TABLE_WORDS = re.compile("label|classes|annotation|metadata")  # words in the file name of a label table
MOST_TABLES = 20  # with more tables than this, most are assumed to describe single images
CONTAINERS = {"images", "imgs", "img", "dataset"}  # never the name of a class
PART = re.compile(r"(part|batch|fold|shard)[\W_]?\d+$", re.IGNORECASE)
DATE = re.compile(r"[\d_. -]{4,}")
PILES = ("_unsure", "_unknown")  # created by `predict --sort-into`
# People put unlabelled images into folders such as test/unknown, because many loaders require class folders.
PLACEHOLDERS = {"unknown", "unsorted", "all", "none", "no", "new", "dummy", "class", "classes", "label", "labels"}


@dataclass(eq=False)
class _Folder:
    """A folder with images in it or in its subfolders."""

    path: Path
    images: list[str] = field(default_factory=list)
    subfolders: dict[str, "_Folder"] = field(default_factory=dict)

    def all_images(self) -> Iterator[str]:
        yield from self.images
        for sub in self.subfolders.values():
            yield from sub.all_images()


def read_folder(root: Path, options: DataOptions, classes: Collection[str] = ()) -> list[Example]:
    """Read the labelled images in a folder. A subfolder named after one of `classes` is always read as that class."""
    tree, reader = _tree(root), _Reader(options, classes)
    examples = reader.read(tree, "")
    unused_options = reader.wants_table and not reader.used_table
    if reader.no_labels and (unused_options or not reader.may_be_classes(examples)):
        raise reader.no_labels
    if unused_options:
        raise DataError(
            f"--images and the column options are for a table of labels, and {root} holds none. Give the table in "
            "place of the folder, or leave them out."
        )
    used = {example.path for example in examples}
    if left_out := Counter(path.rpartition(os.sep)[0] for path in tree.all_images() if path not in used):
        places = ", ".join(list(left_out)[:5]) + " and others" * (len(left_out) > 5)
        log.warning("Left out %d image(s) that are in no class folder or table, in %s", left_out.total(), places)
    return examples


def _tree(root: Path) -> _Folder:
    tree = _Folder(root)
    for image in list_images(root):
        folder = tree
        for name in filter(None, image.removeprefix(str(root)).split(os.sep)[:-1]):  # noqa: PTH206 (Path is slower)
            folder = folder.subfolders.get(name) or folder.subfolders.setdefault(name, _Folder(folder.path / name))
        folder.images.append(image)
    return tree


class _Reader:
    def __init__(self, options: DataOptions, classes: Collection[str]) -> None:
        self.options = options
        self.classes = set(map(name_key, classes))  # the training split's classes are added once they are read
        self.by_folders = options.label_column == NO_COLUMN
        self.wants_table = not self.by_folders and replace(options, skip_unlabelled=False) != DataOptions()
        self.used_table = False
        self.label_columns: list[str] | None = None  # the label columns of the first table
        self.no_labels: DataError | None = None  # the error from the first table that had no labels

    def read(self, folder: _Folder, split: str) -> list[Example]:
        """Read a folder's subfolders and tables. If the subfolders are not classes, use only the tables."""
        try:
            filed = self._by_subfolders(folder, split)
        except DataError as error:
            if listed := self._by_tables(folder, split, beside_classes=False):
                return listed
            raise (self.no_labels if any(map(_is_for_labels, self._tables(folder))) else None) or error from None
        beside_classes = not self.wants_table and self.may_be_classes(filed)
        listed = self._by_tables(folder, split, beside_classes)
        return _reconciled(filed, listed, folder.path) if listed and beside_classes else listed or filed

    def may_be_classes(self, examples: list[Example]) -> bool:
        names = {name_key(example.name) for example in examples}
        several = len(names) > 1 and not names & CONTAINERS and not all(map(PART.search, names))
        return several or bool(names & self.classes)

    def _tables(self, folder: _Folder) -> list[Path]:
        """Return the folder's tables, sorted by `_rank` and then with training tables first."""
        if self.by_folders:
            return []
        parents = [folder.path, *(sub for sub in _entries(folder.path) if sub.name.lower() in TABLE_FOLDERS)]
        tables = [file for parent in parents for file in _entries(parent) if file.suffix.lower() in TABLE_SUFFIXES]
        tables = [table for table in tables if "submission" not in table.name.lower()]  # Kaggle's have dummy labels
        tables = tables if len(tables) <= MOST_TABLES else list(filter(_is_for_labels, tables))
        return sorted(tables, key=lambda table: (_rank(table), split_of(table.stem, True) != "train"))

    def _by_tables(self, folder: _Folder, split: str, beside_classes: bool) -> list[Example]:
        """Read the folder's single table, or one table per split. Tables with a worse `_rank` are skipped."""
        read: dict[str, tuple[Path, list[Example]]] = {}
        for file in self._tables(folder):
            own = split or split_of(file.stem, True)
            better = read.get(own) or read.get("train")
            if own == UNLABELLED or (better and _rank(better[0]) < _rank(file)):
                continue
            if not (listed := self._by_table(file, own, beside_classes)):
                continue
            if own in read or (read and not own):
                files = ", ".join(str(other) for other, _ in read.values())
                raise DataError(f"Several tables label these images: {files}, {file}. Give one in place of the folder.")
            read[own] = file, listed
        return [example for _, listed in read.values() for example in listed]

    def _by_table(self, file: Path, split: str, beside_classes: bool) -> list[Example]:
        """Return a table's examples, or [] if it has no labels.

        Next to class folders, a table whose file name does not suggest labels may only contain notes, so errors in it
        are not fatal.
        """
        is_notes = beside_classes and not _is_for_labels(file)
        held_out = split in ("val", "test")
        try:
            table, search = open_table(file, self.options)
            table.expected = [] if is_notes else self.label_columns if held_out else None
            listed = listed_examples(table, search, split)
        except DataError as error:
            unclear = isinstance(error, UnclearLabelsError) and file.stem.lower() != "metadata"
            if not is_notes and (unclear or not isinstance(error, NoLabelsError)):
                raise DataError(f"{error} {BY_FOLDERS}" if beside_classes else str(error)) from error
            if held_out or not isinstance(error, NoLabelsError):
                log.warning("Left out a table: %s", error)
            self.no_labels = self.no_labels or error
            return []
        self.used_table, self.label_columns = True, self.label_columns or table.labels
        return listed

    def _by_subfolders(self, folder: _Folder, split: str) -> list[Example]:
        subs = [sub for name, sub in folder.subfolders.items() if split_of(name) != UNLABELLED and name not in PILES]
        known = [sub for sub in subs if name_key(sub.path.name) in self.classes]
        if any(not (split_of(sub.path.name) and sub.subfolders) for sub in known):
            return self._by_classes(folder, subs, split)
        if len(subs) == 1 and (len(subs[0].subfolders) > bool(subs[0].images) or self._tables(subs[0])):  # a wrapper
            return self.read(subs[0], split_of(subs[0].path.name) or split)
        if len(subs) == 1 and split and _is_placeholder(subs[0].path.name):
            return []
        if splits := self._splits(folder, subs):
            return self._by_splits(splits)
        if dataset := self._dataset_among(subs):
            return self.read(dataset, split)
        if all(PART.search(sub.path.name) and (sub.subfolders or self._tables(sub)) for sub in subs):
            return [example for sub in subs for example in self.read(sub, split)]
        if not split and not self.by_folders:
            self._check_not_splits(subs)
        return self._by_classes(folder, subs, split)

    def _splits(self, folder: _Folder, subs: list[_Folder]) -> dict[_Folder, str]:
        """Return the subfolders that are splits. `train` next to `bus` is a class, and so is `steam_train`."""
        loose = {sub: split for sub in subs if (split := split_of(sub.path.name, True))}
        stems = {sub: [word for word in words_of(sub.path.name) if word not in SPLIT_WORDS] for sub in loose}

        def has_partner(sub: _Folder) -> bool:  # for example, seg_train and seg_test
            among_splits = len(loose) == len(subs) and bool(sub.subfolders)
            return any(among_splits or stems[other] == stems[sub] for other in loose if loose[other] != loose[sub])

        splits = {sub: split for sub, split in loose.items() if not stems[sub] or has_partner(sub)}
        names = [sub.path.name for sub in splits]
        may_be_class = [name.lower() for name in names] in ([], ["train"], ["valid"])
        others = [sub.path.name for sub in subs if sub not in splits]
        if any(sub.subfolders or self._tables(sub) for sub in splits):
            beside_images = "train" in splits.values() and not any(sub.subfolders for sub in subs if sub not in splits)
            if len(splits) > 1 or all(map(_is_placeholder, others)) or (beside_images and not may_be_class):
                return splits
        elif len(subs) == 1 or may_be_class:
            return {}
        if self.by_folders:
            return {}
        if len(splits) > 1:
            raise DataError(
                f"{folder.path} has the splits {', '.join(names)}, but no class folders or table of labels in them. "
                f"{LAYOUT} {BY_FOLDERS}"
            )
        raise DataError(
            f"{folder.path / names[0]} may be a split, or a class like {others[0]!r} beside it. If it is a split, give "
            f"the folder that holds the class folders, and call a folder without labels `unlabelled`. {BY_FOLDERS}"
        )

    def _dataset_among(self, subs: list[_Folder]) -> _Folder | None:
        """Return the subfolder that holds the dataset, if the others hold samples, masks or similar extras."""
        found = [
            sub
            for sub in subs
            if any(split_of(name) and inner.subfolders for name, inner in sub.subfolders.items())
            or (sub.path.name.lower() in CONTAINERS and len(sub.subfolders) > 1)
        ]
        if not found or self.by_folders:
            return None
        if len(found) == 1 and (found[0].path.name.lower() in CONTAINERS or all(map(split_of, found[0].subfolders))):
            return found[0]
        raise DataError(f"{found[0].path} may be a dataset or a class. If it is a dataset, give it. {BY_FOLDERS}")

    def _check_not_splits(self, subs: list[_Folder]) -> None:
        """Raise if the subfolders might be splits with unusual names rather than classes.

        learn/cat and exam/cat have the same structure as cat/indoor and dog/indoor, so the user has to say which is
        meant. Inner folders that are named after dates are ignored.
        """
        advice = f"If these folders are splits, call them train, val and test, or give one of them. {BY_FOLDERS}"
        owners: dict[str, _Folder] = {}
        for sub in subs:
            for name in (name for name in sub.subfolders if not split_of(name) and not DATE.fullmatch(name)):
                other = owners.setdefault(name_key(name), sub)
                if other is not sub and max(len(other.subfolders), len(sub.subfolders)) > 1:
                    raise DataError(
                        f"{other.path} and {sub.path} both hold a folder {name!r}, so they may be splits and not "
                        f"classes. {advice}"
                    )
            if any(map(_is_for_labels, self._tables(sub))) and self.may_be_classes(self._by_tables(sub, "", True)):
                raise DataError(f"{sub.path} has its own table of labels, so it may be a split. {advice}")

    def _by_splits(self, splits: dict[_Folder, str]) -> list[Example]:
        examples: list[Example] = []
        for sub, split in sorted(splits.items(), key=lambda pair: pair[1] != "train"):
            found = self.read(sub, split) if split != UNLABELLED else []
            names = {name_key(example.name) for example in found}
            if split == "train":
                self.classes |= names
            elif examples and len(names) == 1 and not names & self.classes:
                raise DataError(
                    f"There is no training image of 1 class(es), such as {found[0].name!r}, and {sub.path} has no "
                    "other. Correct that name, or call the folder `unlabelled` if its images have no labels."
                )
            examples += found
        return examples

    def _by_classes(self, folder: _Folder, subs: list[_Folder], split: str) -> list[Example]:
        examples: list[Example] = []
        seen: dict[str, str] = {}
        for sub in subs:
            if (other := seen.setdefault(name_key(name := sub.path.name), name)) != name:
                raise DataError(
                    f"CLIP cannot tell the folder names {other!r} and {name!r} in {folder.path} apart. Merge them, or "
                    "rename one."
                )
            splits = [split_of(inner) for inner in sub.subfolders]
            divided = not split and (all(splits) or "train" in splits)  # as in cat/train and cat/test
            examples += [Example(path, name, split) for path in sub.images]
            for inner, own in zip(sub.subfolders.values(), splits, strict=True):
                if own != UNLABELLED:
                    examples += [Example(path, name, own if divided else split) for path in inner.all_images()]
        for path in _entries(folder.path) if len(subs) > 1 else []:
            if path.name not in folder.subfolders and path.is_dir():
                log.warning("Left out the folder %s, which holds no images", path)
        return examples


def _entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if is_visible(path.name))


def _is_placeholder(name: str) -> bool:
    return bool(split_of(name, True)) or set(words_of(name)) <= PLACEHOLDERS


def _rank(table: Path) -> int:
    """Return 0 for names like train.csv and test.csv, 1 for names like labels.csv, and 2 for any other name."""
    return 0 if split_of(table.stem, True) else 1 if TABLE_WORDS.search(table.stem.lower()) else 2


def _is_for_labels(table: Path) -> bool:
    return _rank(table) < 2


def _reconciled(filed: list[Example], listed: list[Example], folder: Path) -> list[Example]:
    """Merge the labels from class folders and from a table, which must agree. The table may add splits."""
    rows = {example.path: example for example in listed}
    pairs = {(example.name, rows[example.path].name) for example in filed if example.path in rows}
    keys = {(name_key(name), name_key(label)) for name, label in pairs}
    folders, labels = {name for name, _ in keys}, {label for _, label in keys}
    if not len(folders) == len(labels) == len(keys) or any(name != label in folders for name, label in keys):
        raise DataError(
            f"The subfolders of {folder} and the table in it give its images different classes. To use the table, "
            f"name its column with --label-column. {BY_FOLDERS}"
        )
    numbered = all(map(str.isdigit, folders))  # the table then has the better names
    names = dict(pairs) if numbered else {label: name for name, label in pairs}
    merged = rows | {e.path: e._replace(split=rows.get(e.path, e).split or e.split) for e in filed}
    return [example._replace(name=names.get(example.name, example.name)) for example in merged.values()]
