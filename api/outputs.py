"""Writing output files and tables, without silently overwriting a file and with users' text escaped."""

import csv
import glob
import io
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from coopkit.utils.errors import RunError
from coopkit.utils.files import atomic_write, remove_old, writing_to
from coopkit.utils.text import printable, spreadsheet_text

if TYPE_CHECKING:
    from coopkit.predictions import Prediction, Unreadable

Row = dict[str, Any]
WIDEST_COLUMN = 60
UNREADABLE = "(unreadable)"
ABANDONED_AFTER = 600  # a partial file not written to for this many seconds was left by a killed command


def check_output(output: str | os.PathLike[str], overwrite: bool, inputs: Iterable[Any] = ()) -> Path:
    """Return the absolute path, or raise if no file may be written there. `inputs` holds paths or None."""
    path = Path(output).expanduser().absolute()
    if os.path.realpath(path) in (os.path.realpath(name) for name in inputs if name):
        raise RunError(f"{output} is an input too, and would be overwritten. Choose another output name.")
    if os.path.exists(path) and not path.is_file():  # noqa: PTH110 (Path raises on a name that is too long)
        raise RunError(f"{output} already exists, and is not a file. Choose another output name.")
    if os.path.lexists(path) and not overwrite:
        raise RunError(f"{output} already exists. Choose another output name, or pass --overwrite (overwrite=True).")
    remove_old(path.parent, f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}.partial", ABANDONED_AFTER)
    return path


def write_lines(path: Path, lines: Iterable[str], overwrite: bool) -> None:
    """Write lines atomically. They may take hours to produce, so they are collected in an anonymous temporary file.

    That file disappears if the process is killed.
    """
    with writing_to(path), tempfile.TemporaryFile(dir=path.parent) as waiting:
        waiting.writelines(f"{line}\n".encode() for line in lines)
        waiting.seek(0)
        with atomic_write(check_output(path, overwrite)) as file:
            shutil.copyfileobj(waiting, file)


def columns(top_k: int, verified: bool) -> list[str]:
    ranks = ["", *(f"_{rank}" for rank in range(2, top_k + 1))]
    pairs = [f"{name}{rank}" for rank in ranks for name in ("prediction", "confidence")]
    return ["path", *pairs, *["route"] * verified, "error", "unknown"]


def row_of(result: "Prediction | Unreadable", names: list[str], threshold: float | None = None) -> Row:
    """Return a row with a value, or None, for each column in `names`.

    With a `threshold`, an image that is less confident or unknown gets no labels.
    """
    from coopkit.predictions import Unreadable

    row: Row = dict.fromkeys(names) | {"path": result.path}
    if isinstance(result, Unreadable):
        return row | {"error": str(result.error)}
    ranked = [name for name in names if name.startswith(("prediction", "confidence"))]
    kept = threshold is None or (result.confidence >= threshold and not result.unknown)
    values = [v for label, p in result.top(len(ranked) // 2) for v in (label if kept else None, round(p, 6))]
    row |= dict(zip(ranked, values, strict=True)) | {"unknown": result.unknown}
    return row | ({"route": result.route} if "route" in row else {})


def jsonl_lines(rows: Iterable[Row]) -> Iterator[str]:
    for row in rows:
        yield json.dumps({name: value for name, value in row.items() if value is not None or name != "error"})


def csv_lines(rows: Iterable[Row], names: list[str]) -> Iterator[str]:
    yield ",".join(names)
    for row in rows:
        if row["path"].startswith(tuple("=+-@")):  # unlike an apostrophe, ./ keeps the path valid
            row = row | {"path": f"./{row['path']}"}
        line = io.StringIO()
        csv.writer(line).writerow(spreadsheet_text(v) if isinstance(v, str) else _cell(v) for v in row.values())
        yield line.getvalue().removesuffix("\r\n")


def table_lines(rows: Iterable[Row], names: list[str], paths: Iterable[str], classes: Iterable[str]) -> Iterator[str]:
    """Yield an aligned table. The widths come from `paths` and `classes`, so each row can be printed as it arrives."""
    longest = {"path": max(map(len, paths), default=0), "prediction": max(map(len, [*classes, UNREADABLE]))}
    longest["route"] = len("generator")
    shown = [name for name in names if name != "error"]
    widths = [max(len(name), min(longest.get(name.partition("_")[0], 0), WIDEST_COLUMN)) for name in shown]

    def line(cells: Iterable[Any]) -> str:
        texts = (f"{cell:.3f}" if isinstance(cell, float) else printable(_cell(cell)) for cell in cells)
        return "  ".join(map(str.ljust, texts, widths)).rstrip()

    yield line(shown)
    for row in rows:
        cells = ["-" if row[name] is None else row[name] for name in shown]
        yield line([row["path"], UNREADABLE] if row["error"] else cells)


def _cell(value: Any) -> Any:
    """Spell True and False as JSON does."""
    return json.dumps(value) if isinstance(value, bool) else value
