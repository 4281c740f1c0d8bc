"""Normalising class names, and reading files that list them."""

import ast
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

import yaml

from coopkit.datasets.cells import LABEL_HEADINGS, SEPARATORS, Row, heading_key, rows_of, separator_of, table_text
from coopkit.utils import limits
from coopkit.utils.errors import DataError
from coopkit.utils.text import name_key

TITLE_ROWS = 3  # the most rows allowed above the heading of a class list
TITLE_WORDS = re.compile(r"\b(classes|labels|categories|class names|list of)\b", re.IGNORECASE)
BULLET = re.compile(r"(?:[-*•]|\d+[.):]) +")
NUMBER = r"n\d{8}|\d{1,9}"  # ImageNet's class ids look like n01440764
NUMBER_FIRST = re.compile(rf"(?P<number>{NUMBER})(?:\.(?!\d)|[{SEPARATORS}:= ])(?:[{SEPARATORS}:= ]|- )*(?P<name>.+)")
NUMBER_LAST = re.compile(rf"(?P<name>.*[^{SEPARATORS}:= ])[{SEPARATORS}:= ]+(?P<number>{NUMBER})")
# Syntax of JSON, Python or YAML that does not occur in class names
STRUCTURED = re.compile(
    r"""\A---\n|^\[[^\[\]]*\]\s*\Z|[\[{]\s*(?:['"]|$|\w+:)|(?:^|[=:] *)\(\s*['"]|^\w[\w ]*[:=] *[\[{]|^- ['"]"""
    r"""|^(?:names|classes|labels|class_?names|categories) *[:=] *(?:\S|\n\s*(?:- |\d+:|\[))""",
    re.MULTILINE,
)
NAME_HEADINGS = LABEL_HEADINGS | {"name", "names", "id2label", "label2id", "classtoidx"}  # normalised by `heading_key`


def clean_name(name: str) -> str:
    """Normalise whitespace and Unicode, and validate the name. macOS stores accents as separate characters."""
    name = unicodedata.normalize("NFC", " ".join(name.split()))
    limits.check_name_length(name)
    if re.search("[\ud800-\udfff]", name):
        raise DataError(f"The class name {name!r} is not valid text. Rename it.")
    return name


def spellings(names: Iterable[str]) -> dict[str, str]:
    """Map each class's `name_key` to its most frequent spelling, in order of first occurrence."""
    counts = Counter(names)
    best: dict[str, str] = {}
    for name, count in counts.items():
        if count > counts[best.setdefault(key := name_key(name), name)]:
            best[key] = name
    if not all(map(str.strip, counts)):
        raise DataError("A class's name is blank. Rename it.")
    limits.check_class_count(len(best))
    return {key: clean_name(name) for key, name in best.items()}


def read_class_list(file: Path) -> list[str]:
    """Read class names: one per line, all on one line, a table column under a heading, or JSON, Python or YAML."""
    text = table_text(file, "class list")
    lines = [line for line in text.split("\n") if line.strip(f"{SEPARATORS} ")]
    entries = max([len(lines), *(sum(map(line.count, SEPARATORS)) for line in lines if len(line) > limits.MAX_CLASSES)])
    if entries > 2 * limits.MAX_CLASSES:  # fail before the slow parsing; the factor of 2 allows for titles and repeats
        raise DataError(f"{file} has {entries:,} entries, and the limit is {limits.MAX_CLASSES:,} classes. Shorten it.")
    if file.suffix.lower() in (".yaml", ".yml", ".json", ".py") or (
        STRUCTURED.search(text) and heading_key(text.split(maxsplit=1)[0]) != "class"
    ):
        return _names_in(_parse(text.strip(), file), file)

    rows = list(rows_of(text, separator_of(text, file), file, strict=False))
    if not rows:
        raise DataError(f"The class list {file} is empty. Write one name per line.")
    if len(rows) == 1 and not rows[0].columns(NAME_HEADINGS):
        return _unquoted(list(filter(None, rows[0].cells)))
    headers = [n for n, row in enumerate(rows[: TITLE_ROWS + 1]) if len(row.cells) > 1 and row.columns(NAME_HEADINGS)]
    if not headers or (headers[0] and 2 * sum(len(row.cells) > 1 for row in rows) <= len(rows)):
        return _one_column(text, file, split={row.line for row in rows if len(row.cells) > 1})
    header, body = rows[headers[0]], [row for row in rows[headers[0] :] if row.cells != rows[headers[0]].cells]
    columns = [[row.cell(column) for row in body if row.cell(column)] for column in header.columns(NAME_HEADINGS)]
    columns = [cells for cells in columns if not all(map(str.isdigit, cells))] or columns  # as in `label,name`
    if len({tuple(rows[n].cells) for n in headers}) > 1 or len(columns) > 1:
        raise DataError(f"Several cells of {file} look like the heading of the class names. Write one name per line.")
    return columns[0]


def _parse(text: str, file: Path) -> Any:
    for parse in (json.loads, _python_lists):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text)
    try:
        return yaml.load(text, yaml.BaseLoader)  # BaseLoader keeps `no` and `007` as strings
    except (yaml.YAMLError, RecursionError) as error:
        raise DataError(
            f"The class list {file} begins like JSON, Python or YAML, and is not valid. Check its brackets and "
            "quotes. If it has one name per line, add a first line `class`."
        ) from error


def _python_lists(text: str) -> dict[str, Any]:
    """Return the list, tuple and dict literals in Python source, by variable name."""
    if re.search(r"""\w['"]\s+['"]\w""", text):
        raise SyntaxError("Python would join the names that have no comma between them")
    found = {}
    for node in ast.parse(text).body:
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.Expr) and isinstance(
            node.value, ast.List | ast.Tuple | ast.Dict
        ):
            found[ast.unparse(node).partition("=")[0].partition(":")[0]] = ast.literal_eval(node.value)
    if not found:
        raise ValueError("It may be YAML")
    return found


def _names_in(content: Any, file: Path) -> list[str]:
    """Extract the names from a list or a mapping between names and numbers, possibly under a key such as `names`."""
    if isinstance(content, dict):
        nested = {key: value for key, value in content.items() if isinstance(value, list | tuple | dict)}
        named = [value for key, value in nested.items() if len(nested) == 1 or heading_key(key) in NAME_HEADINGS]
        if all(re.fullmatch(NUMBER, str(key)) for key in content):  # Keras has [id, name] for each number
            content = [value[-1] if isinstance(value, list) and value else value for value in content.values()]
        elif named:
            return _names_in(named[0], file)
        elif not nested and all(str(value).isdigit() for value in content.values()):
            content = list(content)
    if isinstance(content, list | tuple):
        names = [item.get("name") if isinstance(item, dict) else item for item in content]
        if all(isinstance(name, str | int) for name in names):
            return list(map(str, names))
    raise DataError(f'The class list {file} has no list such as ["cat", "dog"]. Write one name per line.')


def _one_column(text: str, file: Path, split: set[int]) -> list[str]:
    """Read one name per line. Names may contain commas, and a spreadsheet may have added quotes and separators.

    `split` holds the numbers of the lines that have several cells when the text is parsed as a table.
    """
    lines = [line.strip(f"{SEPARATORS} ") for line in text.split("\n")]
    rows = [row for row in rows_of("\n".join(lines), "\t", file) if not re.match("# |sep=|.*:$", row.cells[0])]
    rows = [Row(row.line, ["\t".join(row.cells)]) for row in rows]
    heading = next((n for n, row in enumerate(rows) if row.columns(NAME_HEADINGS)), -1)
    if heading > TITLE_ROWS or (heading > 0 and rows[heading].line == rows[heading - 1].line + 1):
        raise _unclear(rows[heading], file, "a heading", "remove the lines above it")
    if heading < 0 and (title := _possible_title(rows)):
        raise _unclear(title, file, "a title", "remove it, or put a line `class` between it and the names")
    rows = rows[heading + 1 :]
    names = _unmarked(rows, file) if heading < 0 else [row.cells[0] for row in rows]
    # A comma inside a name is followed by a space. A comma between columns usually is not.
    tabular = (row.line in split and re.search(rf"[{SEPARATORS}]\S", n) for row, n in zip(rows, names, strict=True))
    numbered = (re.match(rf"\d+[{SEPARATORS}]", name) for name in names[1:])
    if (len(names) > 1 and (all(tabular) or all(numbered))) or any("\t" in name for name in names):
        raise DataError(f"The class list {file} has several columns. Put the heading `class` above the names' column.")
    return names


def _unmarked(rows: list[Row], file: Path) -> list[str]:
    """Strip bullets or numbering. `1 star` and `2 stars` keep their numbers, since nothing else tells them apart."""
    lines = [row.cells[0] for row in rows]
    if all(map(BULLET.match, lines)):
        return _unquoted([BULLET.sub("", line, count=1) for line in lines])
    for pattern in (NUMBER_FIRST, NUMBER_LAST):
        found = [match for line in lines if (match := pattern.fullmatch(line))]
        names, numbers = [match["name"] for match in found], {match["number"] for match in found}
        kinds = len({name.lower().removesuffix("s") for name in names})  # ImageNet has two cranes
        if len(numbers) == len(lines) > 1 and kinds > 0.9 * len(lines) and _count(numbers):
            return _unquoted(names)
        if pattern is NUMBER_FIRST and kinds > 1 and len(found) > len(lines) / 2 and _count(numbers):
            odd = next((row for row in rows if not pattern.fullmatch(row.cells[0])), rows[0])
            raise _unclear(odd, file, "a title above numbered names", "give each name a number of its own, or none")
    if len(plain := [row for row in rows if not BULLET.match(row.cells[0])]) < len(rows) / 2:
        raise _unclear(plain[0], file, "a title", "remove it")
    return _unquoted(lines)


def _count(numbers: set[str]) -> bool:
    """Return whether the numbers are ids, unlike those in `7 up` and `501 jeans`."""
    if min(numbers).startswith("n") or max(numbers).startswith("n"):
        return True
    values = sorted(map(int, numbers))
    return values[0] <= 1 or values[-1] - values[0] < len(values)


def _unquoted(names: list[str]) -> list[str]:
    return [name[1:-1] for name in names] if all(re.fullmatch(r"""(['"]).*\1""", name) for name in names) else names


def _possible_title(rows: list[Row]) -> Row | None:
    """Return a row that may be a title, in a list without a heading.

    That is a first line that mentions classes, a few lines set apart at the top, a horizontal rule or a code fence.
    """
    blocks = [len(list(block)) for _, block in groupby(row.line - n for n, row in enumerate(rows))]
    if len(rows) > 1 and TITLE_WORDS.search(rows[0].cells[0]):
        return rows[0]
    if blocks[:1] == [1] and max(blocks) > 1:
        return rows[0]
    if len(blocks) == 2 and blocks[0] <= TITLE_ROWS and blocks[1] > 2 * blocks[0]:
        return rows[0]
    return next((row for row in rows if re.match(r"```|[=-]{3,}$", row.cells[0])), None)


def _unclear(row: Row, file: Path, other: str, fix: str) -> DataError:
    return DataError(
        f"Line {row.line} of {file}, {row.cells[0]!r:.100}, may be a class or {other}. If it is a class, add a first "
        f"line `class`. If not, {fix}."
    )
