"""Laying out a results table for printing: its columns, the best values in bold, and explanatory notes."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from coopkit.tables.plot import plot_shots
from coopkit.tables.sheets import FORMATS, Number, Sheet, csv_text
from coopkit.tables.table import SOURCE, Cell, Place, Table
from coopkit.utils.files import write_text

# The columns that `View.show` can add, each with its heading and number format.
EXTRAS = {"ece": ("ECE", ".2f"), "parameters": ("parameters", ",.0f"), "time": ("training, s", ",.1f")}
CSV_HEADER = (
    *("dataset", "method", "column", "mean", "spread", "runs", "complete", "low", "high"),
    *("against", "diff", "diff_low", "diff_high", "p"),
)


def render(*tables: Table, form: str = "text") -> str:
    if form == "csv":
        return csv_text([CSV_HEADER, *(line for table in tables for line in _csv_lines(table))]).removesuffix("\n")
    return "\n\n\n".join(sheet_of(table).render(form) for table in tables)


def save(table: Table, stem: Path) -> list[Path]:
    """Save the table in every format, and as a plot if its columns are shot counts. Return the files."""
    files = [Path(f"{stem}{suffix}") for suffix in FORMATS.values()]
    for form, file in zip(FORMATS, files, strict=True):
        write_text(file, render(table, form=form) + "\n")
    if table.shots:
        files.append(Path(f"{stem}.png"))
        plot_shots(table, files[-1])
    return files


def sheet_of(table: Table) -> Sheet:
    """Lay out the table. A column of statistics is omitted if it is empty in every row."""
    more = [_statistics(table, row) | _extras(table, row) for row in table.rows]
    added = [name for name in (more[0] if more else ()) if _is_wanted(name, more)]
    rows = [
        [*row, *(_shown(table, Place(*row, column)) for column in table.columns), *(each[name] for name in added)]
        for row, each in zip(table.rows, more, strict=True)
    ]
    header = ["source" if SOURCE in table.columns else "dataset", "method", *table.columns, *added]
    return Sheet(header, rows, table.title, [*_explanations(table, added), *table.notes])


def _is_wanted(heading: str, rows: Sequence[dict[str, str | Number]]) -> bool:
    return any(heading == asked for asked, _ in EXTRAS.values()) or any(row[heading] for row in rows)


def _shown(table: Table, place: Place) -> str | Number:
    if not (cell := table.cells.get(place)):
        return table.blanks.get(place, "")
    spread = "" if cell.spread is None else f" +- {cell.spread:.2f}"
    return Number(f"{cell.mean:.2f}", spread + "*" * cell.incomplete, table.is_best(place))


def _statistics(table: Table, row: tuple[str, str]) -> dict[str, str | Number]:
    if not table.view.compares:
        return {}
    place = table.main_place(row)
    cell, difference = table.cells.get(place), table.difference(place)
    p = difference.p_value if difference else None
    return {
        "95% CI": _range(table.interval(cell.estimate) if cell else None, ".1f"),
        "diff": Number(f"{difference.mean:+.2f}") if difference else "",
        "diff 95% CI": _range(table.interval(difference, True) if difference else None, "+.1f"),
        "p": "" if p is None else Number("<0.001" if p < 0.001 else f"{p:.3f}"),
    }


def _extras(table: Table, row: tuple[str, str]) -> dict[str, str | Number]:
    cell = table.cells.get(table.main_place(row))
    return {
        EXTRAS[name][0]: "" if value is None else Number(format(value, EXTRAS[name][1]))
        for name, value in _asked_for(table, cell).items()
    }


def _asked_for(table: Table, cell: Cell | None) -> dict[str, float | None]:
    return {name: cell.average(name) if cell else None for name in table.view.show if name in EXTRAS}


def _range(interval: tuple[float, float] | None, form: str) -> str | Number:
    return Number(f"{interval[0]:{form}} to {interval[1]:{form}}") if interval else ""


def _explanations(table: Table, added: Sequence[str]) -> Iterator[str]:
    seeds = {entry.seed for entry in table.entries if entry.value is not None and isinstance(entry.seed, int)}
    if any(cell.spread is not None for cell in table.cells.values()):
        spread = "CoOp's 95% confidence interval" if table.view.ci95 else "the standard deviation"
        yield f"+- is {spread} over seeds {', '.join(map(str, sorted(seeds)))}".rstrip() + "."
    if added:
        yield f"The intervals and other statistics refer to the column {table.main_column}."
    if "time" in table.view.show:
        yield "A training time leaves out the encoding of images whose features were cached, unless TEST.CACHE_MB is 0."
    places = [table.main_place(row) for row in table.rows]
    if "95% CI" in added:
        images = {image for place in places if place in table.cells for image in table.cells[place].estimate.images}
        if "" in images:
            yield "Where a run has no per-image figures, intervals and tests cover only the variation over seeds."
        elif len(seeds) == 1:
            yield "With one seed, intervals and tests cover only the variation over images."
    if "diff" in added:
        differences = {place: difference for place in places if (difference := table.difference(place))}
        names = dict.fromkeys(other.method for place in differences if (other := table.reference(place)))
        test = ", and p is from a paired test over seeds and images" if "p" in added else ""
        yield f"diff is the difference from {' or '.join(names)}{test}."
        if any(difference.p_value is None for difference in differences.values()):
            yield "A difference has no p unless both methods have the same images and seeds, and some variation."


def _csv_lines(table: Table) -> Iterator[list[object]]:
    """Yield one line per cell, so that every value is a plain number."""
    for row in table.rows:
        lines: list[list[object]] = []
        for place in (Place(*row, column) for column in table.columns):
            if cell := table.cells.get(place):
                line = [*place, *_decimals(cell.mean, cell.spread), cell.runs, not cell.incomplete]
                lines.append(
                    [*line, *_decimals(*table.interval(cell.estimate) or (None, None)), *_csv_difference(table, place)]
                )
            elif place in table.blanks:
                lines.append([*place, "", "", 0, False])
        extras = _asked_for(table, table.cells.get(table.main_place(row)))
        lines += [[*row, EXTRAS[name][0], *_decimals(value)] for name, value in extras.items()]
        yield from ([*line, *[""] * (len(CSV_HEADER) - len(line))] for line in lines)


def _csv_difference(table: Table, place: Place) -> list[object]:
    difference, other = table.difference(place), table.reference(place)
    if not (difference and other):
        return []
    p = "" if difference.p_value is None else f"{difference.p_value:.3g}"
    return [other.method, *_decimals(difference.mean, *table.interval(difference, True) or (None, None)), p]


def _decimals(*values: float | None) -> list[str]:
    return ["" if value is None else f"{value:.4f}" for value in values]
