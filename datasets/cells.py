"""Parsing CSV text into rows of cells, with their line numbers."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from coopkit.utils.errors import DataError
from coopkit.utils.files import read_text

SEPARATORS = "\t;|,"  # the first wins a tie; the comma is last because it is the most common inside a cell
SAMPLE_ROWS = 200  # the number of rows used to detect the separator and the columns
DOCUMENTS = (".xlsx", ".xls", ".ods", ".numbers", ".docx", ".doc", ".odt", ".pages", ".rtf", ".pdf", ".parquet")
ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar")

# Normalised by `heading_key`
LABEL_HEADINGS = {"label", "labels", "class", "classes", "category", "categories"}
LABEL_HEADINGS |= {"classname", "classnames", "labelname", "labelnames", "categoryname"}


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    def columns(self, headings: set[str]) -> list[int]:
        return [column for column, cell in enumerate(self.cells) if heading_key(cell) in headings]


def heading_key(heading: object) -> str:
    """Normalise a heading, so that `Class Name`, `class_name` and `classname` are equal."""
    return re.sub(r"[\W_]", "", str(heading)).lower()


def table_text(file: Path, what: str) -> str:
    if file.suffix.lower() in ARCHIVES:
        raise DataError(f"{file} is an archive. Unpack it first.")
    if file.suffix.lower() in DOCUMENTS:
        raise DataError(f"The {what} {file} is a spreadsheet, document or binary table. Save it as CSV or plain text.")
    return read_text(file, what).replace("\ufeff", "")  # concatenated files contain one byte-order mark each


def separator_of(text: str, file: Path) -> str:
    """Return the separator that splits the most rows."""

    def rows_split(separator: str) -> int:
        return sum(len(row.cells) > 1 for row in islice(rows_of(text, separator, file, strict=False), SAMPLE_ROWS))

    return max(SEPARATORS, key=rows_split)


def rows_of(text: str, separator: str, file: Path, strict: bool = True) -> Iterator[Row]:
    """Yield the non-empty rows, with whitespace stripped from each cell and trailing empty cells removed."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise DataError(f"Line {line} of {file} cannot be read: {error}. Check its quotation marks.") from error
