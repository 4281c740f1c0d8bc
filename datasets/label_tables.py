"""Tables of images and their labels, in CSV, JSON or JSON Lines."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from coopkit.datasets.cells import LABEL_HEADINGS, SAMPLE_ROWS, heading_key, rows_of, separator_of, table_text
from coopkit.datasets.examples import UNLABELLED, DataOptions, Example, split_of
from coopkit.datasets.image_search import ImageSearch
from coopkit.datasets.label_columns import LABEL_STUDIO, SPLIT_HEADINGS, LabelTable, NoLabelsError, find_column
from coopkit.utils.errors import DataError
from coopkit.utils.images import IMAGE_SUFFIXES
from coopkit.utils.text import name_key

if TYPE_CHECKING:
    from pandas import DataFrame, Series

PATH_HEADINGS = {f"{kind}{word}" for kind in ("", "file", "image", "img") for word in ("", "name", "path", "id")} - {""}
PATH_HEADINGS |= {"fname", "filenames", "filepaths", "images", "imagefile", "imageurl"}

Locate = Callable[[str], list[str]]


def read_labels(file: Path, options: DataOptions) -> list[Example]:
    return listed_examples(*open_table(file, options))


def open_table(file: Path, options: DataOptions) -> tuple[LabelTable, ImageSearch]:
    """Return the table, and an ImageSearch for its images."""
    text = table_text(file, "label file")
    search = ImageSearch(image_dir(options)) if options.image_dir else ImageSearch(file.absolute().parent, True)
    if file.suffix.lower() in (".json", ".jsonl") or re.match(r'\s*(\[\s*)?\{\s*"', text):
        frame, unit = _json_frame(text, file)
    else:
        frame, unit = _csv_frame(text, file, options, search), "Line"
    return LabelTable(frame, str(file), options, unit), search


def listed_examples(table: LabelTable, search: ImageSearch, split: str = "") -> list[Example]:
    """Return the examples of a table that has a column of paths."""
    column, locate = _path_column(table, search)
    copies = [other for other in table.frame if other == column or _has_suffixes(table.frame[other][:SAMPLE_ROWS])]
    cells, table.frame = table.frame[column], table.frame.drop(columns=copies)
    rows = table.read(split)
    rows = rows.assign(path=_files(rows.assign(cell=cells), table, locate, search.root))
    if rows["split"].eq("").all() and not table.options.split_column:
        rows = rows.assign(split=_splits_of_paths(rows, search.root))
    return distinct_examples(table, rows)


def image_dir(options: DataOptions) -> Path:
    if not (folder := Path(options.image_dir or ".").expanduser().absolute()).is_dir():
        raise DataError(f"{options.image_dir} is not a folder. Give --images the folder that holds the images.")
    return folder


def text_frame(columns: Iterable[tuple[Any, Iterable[Any]]], index: Iterable[int]) -> "DataFrame":
    """Build a frame of strings from (heading, values) pairs. Repeated headings get trailing spaces."""
    import pandas

    cells: dict[str, list[str]] = {}
    for given, values in columns:
        heading = str(given)
        while heading in cells:
            heading += " "
        cells[heading] = list(map(_cell_text, values))
    return pandas.DataFrame(cells, index=list(index), dtype=object)


def _cell_text(value: Any) -> str:
    """Convert a value from JSON or from memory to the text that a CSV file would hold."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple) and len(value) < 2:
        return _cell_text(value[0]) if value else ""
    return "" if value is None else str(value).strip()


def _csv_frame(text: str, file: Path, options: DataOptions, search: ImageSearch) -> "DataFrame":
    """Parse CSV text. The header may be missing, repeated or below a title. Without one, columns are named 1, 2, ..."""
    separator = separator_of(text, file)
    rows = list(rows_of(text, separator, file))
    known = PATH_HEADINGS | LABEL_HEADINGS | SPLIT_HEADINGS
    known |= {heading_key(name) for name in (options.path_column, options.label_column) if name and not name.isdigit()}

    wide = [n for n, row in enumerate(rows[:SAMPLE_ROWS]) if len(row.cells) > 1]

    def first_with(test: Callable[[str], object]) -> int:
        return next((n for n in wide if any(map(test, rows[n].cells))), len(rows))

    start = first_with(lambda cell: cell.lower().endswith(IMAGE_SUFFIXES))
    if headed := [n for n in wide if n < start and rows[n].columns(known)]:
        best = max(headed, key=lambda n: (len(rows[n].columns(known)), len(rows[n].cells)))
        header, rows = rows[best].cells, rows[best + 1 :]
    else:  # a row that shares a value with another row is data with a missing file, not a title
        seen = Counter(cell for row in rows for cell in enumerate(row.cells) if cell[1])
        shared = [n for n in wide if any(seen[cell] > 1 for cell in enumerate(rows[n].cells))]
        if start == len(rows):
            start = first_with(lambda cell: search.at(cell) or search.below(cell))
        start = min([*shared, start])
        above, rows = rows[start - 1].cells if start else [], rows[start:]
        width = max((len(row.cells) for row in rows), default=0)
        header = above if len(above) == width else [str(n + 1) for n in range(width)]
    rows = [row for row in rows if row.cells != header]
    if long := next((row for row in rows if len(row.cells) > len(header)), None):
        raise DataError(
            f"Line {long.line} of {file} has more cells than the header. Put text with {separator!r} in quotes."
        )
    columns = ((heading, [row.cell(n) for row in rows]) for n, heading in enumerate(header))
    return text_frame(columns, (row.line for row in rows))


def _json_frame(text: str, file: Path) -> tuple["DataFrame", str]:
    """Parse a list of objects, one object per line, or a single object that maps paths to labels."""

    def parse(part: str, line: int) -> Any:
        try:
            return json.loads(part)
        except (ValueError, RecursionError) as error:
            where = line + getattr(error, "lineno", 1) - 1
            raise DataError(f"Line {where} of {file} is not valid JSON. Check its brackets and quotes.") from error

    if lines := file.suffix.lower() in (".jsonl", ".ndjson") or bool(re.match(r"\s*\{.*\}\s*\n\s*\{", text)):
        records = {n: parse(line, n) for n, line in enumerate(text.split("\n"), 1) if line.strip()}
    elif isinstance(content := parse(text, 1), dict):
        records = dict(enumerate(({"path": path, "label": label} for path, label in content.items()), 1))
    else:
        records = dict(enumerate(content if isinstance(content, list) else [content], 1))
    try:
        rows = [_task(record) if "annotations" in record else record for record in records.values()]
        headings = dict.fromkeys(key for row in rows for key in row)
        frame = text_frame(((key, [row.get(key) for row in rows]) for key in headings), records)
    except (AttributeError, LookupError, TypeError) as error:
        raise NoLabelsError(f'{file} holds no objects such as {{"path": "1.jpg", "label": "cat"}}.') from error
    return frame, "Line" if lines else "Entry"


def _task(task: dict[str, Any]) -> dict[str, Any]:
    """Convert a task from Label Studio's full JSON export to the columns of its CSV export."""
    choices: dict[str, list[str]] = {}
    for annotation in task["annotations"]:
        for result in [] if annotation.get("was_cancelled") else annotation["result"]:
            choices.setdefault(result.get("from_name", ""), []).extend(result.get("value", {}).get("choices", []))
    answers = {name: sorted(set(chosen)) for name, chosen in choices.items()}
    return task["data"] | dict.fromkeys(sorted(LABEL_STUDIO)) | answers


def _has_suffixes(cells: "Series") -> bool:
    return bool(cells.str.lower().str.endswith(IMAGE_SUFFIXES).mean() >= 0.5)


def _path_column(table: LabelTable, search: ImageSearch) -> tuple[str, Locate]:
    """Return the column that matches the most files, and the function that finds them.

    Subfolders are searched only if the cells do not resolve as paths.
    """
    frame, source = table.frame, table.source
    given = find_column(table.options.path_column, frame.columns, source, "--path-column")
    sample = frame[[given] if given else frame.columns].iloc[:: len(frame) // SAMPLE_ROWS + 1]
    # Prefer columns with image suffixes, since row numbers or labels may also match 0.jpg and 1.jpg.
    suffixed = [column for column in sample if _has_suffixes(sample[column])]
    columns = suffixed or [column for column in sample if heading_key(column) not in LABEL_HEADINGS or given]
    for locate in (search.at, search.below):
        files = {column: frozenset(path for cell in sample[column] for path in locate(cell)[:1]) for column in columns}
        if most := max(map(len, files.values()), default=0):
            best = [column for column in columns if len(files[column]) == most]
            best = [column for column in best if heading_key(column) in PATH_HEADINGS] or best
            if len({tuple(sample[column].map(lambda cell, find=locate: str(find(cell)))) for column in best}) > 1:
                raise DataError(
                    f"Several columns of {source} hold paths of files. Name the image column with --path-column: "
                    f"{', '.join(map(repr, best))}."
                )
            if suffixed or given or 2 * most >= len(sample):
                return best[0], locate
    raise NoLabelsError(
        f"No row of {source} has both a label and the path of an image in or below {search.root}. Write rows "
        "like `cats/1.jpg,cat`, give the folder of the images with --images, or their column with --path-column."
    )


def _files(rows: "DataFrame", table: LabelTable, locate: Locate, folder: Path) -> list[str]:
    found = [locate(cell) for cell in rows["cell"]]
    repeated = any(len(paths) > 1 for paths in found)  # as when train/0.jpg and test/0.jpg both exist
    files = []
    for (row, cell, name, split), paths in zip(rows[["cell", "name", "split"]].itertuples(), found, strict=True):
        if repeated:
            wanted = split or split_of(Path(table.source).stem, True) or "train"
            paths = [p for p in paths if _split_above(p, folder) in ("", wanted)] or paths * (wanted != "train")
            paths = [path for path in paths if name_key(Path(path).parent.name) == name_key(name)] or paths
        if len(paths) != 1:
            problem = f"may be {paths[0]} or {paths[1]}" if paths else "is not a file"
            raise DataError(
                f"{table.where(row)} names {cell!r:.200}, which {problem}. Correct or remove that row, or give the "
                "folder of the images with --images."
            )
        files.append(paths[0])
    return files


def _split_above(path: str, folder: Path, loosely: bool = True) -> str:
    parts = re.split(r"[/\\]", path.removeprefix(str(folder)))[:-1] if path.startswith(str(folder)) else []
    split = next(filter(None, (split_of(part, loosely) for part in parts)), "")
    return "" if split == UNLABELLED else split


def _splits_of_paths(rows: "DataFrame", folder: Path) -> "Series | str":
    """Infer splits from the images' folders. Return "" if they give only one split, or are the class folders."""
    splits = rows["path"].map(lambda path: _split_above(path, folder))
    if not splits.eq("train").any():  # a name like seg_test counts as a split only if there is a training split too
        splits = rows["path"].map(lambda path: _split_above(path, folder, loosely=False))
    are_classes = (splits.ne("") & splits.eq(rows["name"].map(lambda name: split_of(name, True)))).any()
    return splits if splits.nunique() > 1 and not are_classes else ""


def distinct_examples(table: LabelTable, rows: "DataFrame") -> list[Example]:
    examples: dict[tuple[str, str], Example] = {}
    for row, path, name, split, group in rows[list(Example._fields)].itertuples():
        earlier = examples.setdefault((path, split), Example(path, name, split, group))
        if earlier.name != name and name_key(earlier.name) != name_key(name):
            raise DataError(
                f"{table.where(row)} labels {path} {name!r}, and an earlier one {earlier.name!r}. Keep one of them."
            )
    return list(examples.values())
