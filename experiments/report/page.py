"""Building the report page from run folders."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from pathlib import Path

from coopkit.report import plots
from coopkit.report.frame import check_replaceable, public, write_page
from coopkit.report.predictions import read_predictions
from coopkit.report.runs import ListedRun, read_run
from coopkit.report.sections import Section, colour, sections_of
from coopkit.report.thumbnails import Thumbnails
from coopkit.tables import View
from coopkit.tables.gather import gather, main_split
from coopkit.tables.layout import sheet_of
from coopkit.tables.records import find_runs
from coopkit.utils.errors import DataError
from coopkit.utils.logs import log, progress_bar

MAX_RUNS = 2000
GALLERY, IMAGES = 16, 480  # the most images in one gallery, and in all galleries of one kind
CLASS_CELLS = 24_000  # the most cells in all per-class tables together


@dataclass(frozen=True)
class Report:
    path: Path
    runs: int  # shown on the page
    problems: list[str]  # why the other runs were left out


def write_report(
    folders: Sequence[str | Path] | str | Path, output: str | Path = "report.html", root: str | Path | None = None
) -> Report:
    """Write a report on the runs in and below `folders`. `root` is their data folder, if it has moved."""
    output, root = Path(output).expanduser(), Path(root).expanduser() if root else None
    check_replaceable(output)
    if root and not root.is_dir():
        raise DataError(f"The data folder {root} does not exist. Check --root.")
    runs, problems = _read(_find([folders] if isinstance(folders, str | Path) else folders))
    records = [run.record for run in runs]
    split = main_split(records)
    tables = gather(records, View(), split=split)
    validation = gather(records, View(compares=False), split="val") if split == "test" else []
    sections = sections_of(runs, [*tables, *validation])
    colours = colour(sections, [*tables, *validation])
    detailed = _with_details(sections, split, problems)
    for problem in problems.values():
        log.warning("Left out: %s", problem)

    thumbnails = Thumbnails()
    write_page(
        "page.html",
        output,
        tables=[(sheet_of(table), table.methods, plots.against_shots(table, colours)) for table in tables],
        validation=list(map(sheet_of, validation)),
        sections=sections,
        detailed=detailed,
        colours=colours,
        count=len(runs),
        left_out=list(problems),
        class_limit=CLASS_CELLS // max(1, sum(len(section.tested) for section in detailed)),
        plots=plots,
        hide=_without_paths(runs),
        thumbnail=lambda run, path: thumbnails(_moved(Path(path), run, root)),
    )
    if missing := thumbnails.missing:
        log.warning(
            "Cannot show %d image(s), such as %s. If the data has moved, pass --root.", len(missing), missing[0]
        )
    return Report(output, len(runs), list(problems.values()))


def _read(places: dict[Path, str]) -> tuple[list[ListedRun], dict[str, str]]:
    """Return the runs, and the error for each place that cannot be read."""
    runs, problems = [], {}
    with progress_bar("reading", len(places), unit="run") as bar:
        for folder, place in places.items():
            try:
                runs.append(read_run(folder, place))
            except DataError as error:
                problems[place] = str(error)
            bar.update()
    if not runs:
        raise DataError(next(iter(problems.values())))
    return runs, problems


def _with_details(sections: Sequence[Section], split: str, problems: dict[str, str]) -> list[Section]:
    """Return the sections of this split, after loading the predictions of one seed for each detailed row."""
    chosen = [section for section in sections if section.split == split]
    rows = [row for section in chosen for row in section.tested if row.tested[0].images]
    for row in rows:
        run = row.tested[0]
        names = {label: result.name for label, result in run.classes.items()}
        try:
            row.predictions = read_predictions(run.record, names, max(2, min(GALLERY, IMAGES // len(rows))))
        except DataError as error:
            problems[run.place] = str(error)
    return chosen


def _moved(file: Path, run: ListedRun, root: Path | None) -> Path:
    old = run.setting("DATASET.ROOT")
    return root / file.relative_to(old) if root and old and file.is_relative_to(old) else file


def _without_paths(runs: Sequence[ListedRun]) -> Callable[[str], str]:
    """Return a function that removes local paths and URLs from row names and notes."""
    records = [record for run in runs for record in (run.record, run.record.model) if record]
    texts = {
        text for record in records for text in (str(record.folder), str(record.folder.parent), *record.config.values())
    }
    shown = {text: public(text) for text in texts if public(text) != text and len(text) > 1}
    shown |= {str(run.record.folder): run.place for run in runs}
    pattern = re.compile("|".join(map(re.escape, sorted(shown, key=len, reverse=True))))
    return partial(pattern.sub, lambda match: shown[match[0]])


def _find(folders: Sequence[str | Path]) -> dict[Path, str]:
    """Map each distinct run folder to its path relative to the runs' common parent."""
    found: dict[Path, Path] = {}
    for given in folders:
        folder = Path(os.path.abspath(Path(given).expanduser()))  # noqa: PTH100  (links keep their names)
        if not folder.is_dir():
            raise DataError(f"{given} is not a folder. Give a run's output folder, or a folder above it.")
        run = None
        for run in find_runs(folder):
            found.setdefault(run.resolve(), run)
            if len(found) > MAX_RUNS:
                raise DataError(f"A report takes at most {MAX_RUNS} runs. Give fewer folders, or use coopkit results.")
        if run is None:
            raise DataError(f"There is no run in or below {given}. Give the folder that you passed as --output-dir.")
    if not found:
        raise DataError("A report needs at least one run. Give a run's output folder.")
    levels = zip(*(run.parent.parts for run in found.values()), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    return {run: "/".join(run.parts[shared:]) for run in found.values()}
