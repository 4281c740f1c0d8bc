"""The tables that people write themselves: images with their labels, and lists of class names."""

import csv
import io
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from coopkit.utils.errors import DataError
from coopkit.utils.files import read_text
from coopkit.utils.images import IMAGE_SUFFIXES

MAX_BYTES = 256 * 2**20
MAX_CLASSES = 25_000
MAX_NAME_LENGTH = 255
SEPARATORS = ",;\t|"
SAMPLE_ROWS = 200  # looked at to find the separator and the columns
TITLE_ROWS = 3  # above the heading of a class list

# Headings, as `_heading` spells them
LABEL_HEADINGS = {"label", "labels", "class", "classes", "classname", "classnames", "category", "categories"}
NAME_HEADINGS = LABEL_HEADINGS | {"name", "names"}
SPLIT_HEADINGS = {"split", "set", "subset"}
SPLIT_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ("val", "valid", "validation"), "val"
)


class Example(NamedTuple):
    path: str
    name: str
    split: str = "train"


class _Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    def columns(self, headings: set[str]) -> list[int]:
        return [column for column, cell in enumerate(self.cells) if _heading(cell) in headings]


def clean_name(name: str) -> str:
    """One spelling for what looks the same: macOS stores accents apart from their letters."""
    name = unicodedata.normalize("NFC", " ".join(name.split()))
    if len(name) > MAX_NAME_LENGTH:
        raise DataError(f"The class name {name[:40]!r}... has more than {MAX_NAME_LENGTH} characters. Shorten it.")
    if re.search("[\ud800-\udfff]", name):
        raise DataError(f"The class name {name!r} is not valid text. Rename it.")
    return name


def name_key(name: str) -> str:
    """Equal for names that CLIP cannot tell apart."""
    return clean_name(name.replace("_", " ")).lower()


def spellings(names: Iterable[str]) -> dict[str, str]:
    """For each class's `name_key`, its most frequent spelling, in the order in which the classes first occur."""
    counts = Counter(names)
    best: dict[str, str] = {}
    for name, count in counts.items():
        if count > counts[best.setdefault(key := name_key(name), name)]:
            best[key] = name
    if not all(map(str.strip, counts)):
        raise DataError("A class's name is blank. Rename it.")
    if len(best) > MAX_CLASSES:
        raise DataError(f"There are {len(best):,} classes, and the limit is {MAX_CLASSES:,}. Check the labels.")
    return {key: clean_name(name) for key, name in best.items()}


def read_labels(file: Path) -> list[Example]:
    """The rows of a table of image paths, relative to its own folder, with a label and maybe a split for each."""
    text, folder = _text(file, "label file"), file.absolute().parent

    def locate(cell: str) -> str | None:
        plain = cell.replace("\\", "/")  # a table may come from another system than its images
        names = dict.fromkeys((cell, plain, *(unicodedata.normalize(form, plain) for form in ("NFC", "NFD"))))
        return next(filter(os.path.isfile, (os.path.join(folder, name) for name in names)), None)  # noqa: PTH118

    # The right separator, and the right column, are those that give the names of files.
    places = Counter(
        (separator, column)
        for separator in SEPARATORS
        for row in islice(_rows(text, separator, file, strict=False), SAMPLE_ROWS)
        for column, cell in enumerate(row.cells)
        if len(row.cells) > 1 and locate(cell)
    )
    if not places:
        raise DataError(
            f"No row of {file} has both a label and the path of a file that exists. Write rows like "
            f"`cats/1.jpg,cat`, with paths that are absolute or start from {folder}."
        )
    [((separator, paths), count)] = places.most_common(1)
    if sum(other == separator and found == count for (other, _), found in places.items()) > 1:
        raise DataError(f"Several columns of {file} hold paths of files. Keep only that of the images.")

    rows = list(_rows(text, separator, file))
    start = next(
        n for n, row in enumerate(rows) if row.cell(paths).lower().endswith(IMAGE_SUFFIXES) or locate(row.cell(paths))
    )
    start = next((n + 1 for n in reversed(range(start)) if _is_header(rows[n])), start)
    header, rows = rows[start - 1] if start and _is_header(rows[start - 1]) else None, rows[start:]
    labels = _label_column(header, rows, paths, file)
    splits = header.columns(SPLIT_HEADINGS) if header else []

    examples: dict[tuple[str, str], Example] = {}
    for row in rows:
        where, name = f"Line {row.line} of {file}", row.cell(labels)
        if header and row.cells == header.cells:  # two tables, one pasted under the other
            continue
        if header and len(row.cells) > len(header.cells):
            raise DataError(f"{where} has more cells than the header. Put quotes around text with {separator!r} in it.")
        if not (path := locate(row.cell(paths))):
            raise DataError(f"{where} names {row.cell(paths)!r:.200}, which is no file. Correct or remove that line.")
        if not name:
            raise DataError(f"{where} has no label. Add one, or remove that line.")
        if not (split := SPLIT_NAMES.get(row.cell(splits[0]).lower()) if splits else "train"):
            raise DataError(f"{where} has the split {row.cell(splits[0])!r:.100}. Write train, val or test.")
        earlier = examples.setdefault((path, split), Example(path, name, split))
        if earlier.name != name and name_key(earlier.name) != name_key(name):
            raise DataError(f"{where} labels {path} {name!r}, and an earlier one {earlier.name!r}. Keep one of them.")
    return list(examples.values())


def read_class_list(file: Path) -> list[str]:
    """Names, one a line or all in one line, or a table's column under a heading such as `class`."""
    text = _text(file, "class list")
    tables = {separator: list(_rows(text, separator, file, strict=False)) for separator in SEPARATORS}
    rows = max(tables.values(), key=lambda rows: sum(len(row.cells) > 1 for row in rows))
    if not rows:
        raise DataError(f"The class list {file} is empty. Write one name a line.")
    if len(rows) == 1 and not rows[0].columns(NAME_HEADINGS):
        return list(filter(None, rows[0].cells))
    headers = [n for n, row in enumerate(rows[: TITLE_ROWS + 1]) if len(row.cells) > 1 and row.columns(NAME_HEADINGS)]
    if not headers or (headers[0] and 2 * sum(len(row.cells) > 1 for row in rows) <= len(rows)):
        return _one_column(text, file)
    if len(headers) > 1 or len(columns := rows[headers[0]].columns(NAME_HEADINGS)) > 1:
        raise DataError(f"Several cells of {file} look like the heading of the class names. Write one name a line.")
    return list(filter(None, (row.cell(columns[0]) for row in rows[headers[0] + 1 :])))


def _one_column(text: str, file: Path) -> list[str]:
    """A name may hold commas, and a spreadsheet may have put quotes around it and separators beside it."""
    lines = [line.strip(f"{SEPARATORS} ") for line in text.split("\n")]
    rows = [row for row in _rows("\n".join(lines), "\t", file) if not re.match("# |sep=|.*:$", row.cells[0])]
    numbered = [bool(re.match(rf"\d+[{SEPARATORS}]", row.cells[0])) for row in rows[1:]]
    if (numbered and all(numbered)) or any(len(row.cells) > 1 for row in rows):
        raise DataError(f"The class list {file} has several columns. Put the heading `class` above that of the names.")
    heading = next((n for n, row in enumerate(rows) if row.columns(NAME_HEADINGS)), -1)
    if heading > TITLE_ROWS or (heading > 0 and rows[heading].line == rows[heading - 1].line + 1):
        raise DataError(
            f"Line {rows[heading].line} of {file}, {rows[heading].cells[0]!r}, may be a class or a heading. "
            "If it is a heading, remove the lines above it. If it is a class, add a first line `class`."
        )
    return [row.cells[0] for row in rows[heading + 1 :]]


def _text(file: Path, what: str) -> str:
    if file.is_file() and file.stat().st_size > MAX_BYTES:
        raise DataError(f"The {what} {file} is larger than {MAX_BYTES // 2**20} MiB. Check the path, or shorten it.")
    if file.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise DataError(f"The {what} {file} is a spreadsheet. Save it as CSV.")
    text = read_text(file, what)
    if "\0" in text:
        raise DataError(f"The {what} {file} is not UTF-8 text. Save it as UTF-8.")
    return text


def _rows(text: str, separator: str, file: Path, strict: bool = True) -> Iterator[_Row]:
    """The rows that hold anything, without blanks around their cells or empty cells at their end."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield _Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise DataError(f"Line {line} of {file} cannot be read: {error}. Check its quotation marks.") from error


def _heading(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell).lower()


def _is_header(row: _Row) -> bool:
    return len(row.cells) > 1 and bool(row.columns(LABEL_HEADINGS | SPLIT_HEADINGS))


def _label_column(header: _Row | None, rows: list[_Row], paths: int, file: Path) -> int:
    """The one that its heading names, or else the only one beside the paths."""
    named = header.columns(LABEL_HEADINGS) if header else []
    used = {column for row in rows for column, cell in enumerate(row.cells) if cell}
    columns = named or list(used - {paths, *(header.columns(SPLIT_HEADINGS) if header else ())})
    if len(columns) != 1:
        raise DataError(
            f"It is not clear which column of {file} holds the labels. Give that one, and no other, the heading "
            "`label` or `class`."
        )
    return columns[0]
