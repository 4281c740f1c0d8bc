"""Grouping runs for the report: a section per set of test images, and a row per setting with all its seeds."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean

from coopkit.report.confusion import distinct_names
from coopkit.report.curves import Curve
from coopkit.report.frame import COLOURS, public
from coopkit.report.predictions import Predictions
from coopkit.report.runs import ClassResult, ListedRun
from coopkit.tables import Place, Table
from coopkit.tables.naming import differing, grouped
from coopkit.tables.records import CLASSES, differing_inputs


@dataclass
class Row:
    title: str
    method: str  # its name in a table
    runs: list[ListedRun]
    colour: int = 0
    predictions: Predictions | None = None  # of its first tested run

    @property
    def tested(self) -> list[ListedRun]:
        return [run for run in self.runs if run.classes]

    @property
    def accuracy(self) -> float:
        return fmean([run.accuracy for run in self.runs if run.accuracy is not None] or [0])

    @cached_property
    def curves(self) -> dict[str, Curve]:
        """The mean over seeds, at each epoch that any of them has reached."""
        points = [(tag, *point) for run in self.runs for tag, curve in run.curves().items() for point in curve]
        curves: dict[str, Curve] = {}
        for (tag, epoch), same in sorted(grouped(points, lambda point: point[:2]).items()):
            curves.setdefault(tag, []).append((epoch, fmean(value for *_, value in same)))
        return curves


@dataclass(frozen=True)
class ClassRow:
    name: str
    total: int
    accuracies: list[float]


@dataclass
class Section:
    dataset: str
    subset: str
    split: str
    rows: list[Row]

    @cached_property
    def detailed(self) -> list[Row]:
        """The rows shown in detail, one per colour: each trainer's best, then each one's second best, and so on."""
        by_trainer = grouped(sorted(self.rows, key=lambda row: -row.accuracy), lambda row: row.runs[0].record.trainer)
        ranked = sorted(((n, row) for own in by_trainer.values() for n, row in enumerate(own)), key=lambda at: at[0])
        chosen = {id(row) for _, row in ranked[:COLOURS]}
        return [row for row in self.rows if id(row) in chosen]

    @property
    def tested(self) -> list[Row]:
        return [row for row in self.detailed if row.tested]

    @property
    def classes(self) -> dict[int, ClassResult]:
        return next((run.classes for row in self.rows for run in row.tested), {})

    def class_rows(self, limit: int) -> list[ClassRow]:
        """Return up to `limit` per-class rows, hardest first."""
        tested = [row.tested for row in self.tested]
        names = distinct_names({label: result.name for label, result in self.classes.items()})
        rows = [
            ClassRow(names[label], result.total, [fmean(run.classes[label].accuracy for run in own) for own in tested])
            for label, result in self.classes.items()
        ]
        return sorted(rows, key=lambda row: (fmean(row.accuracies), -row.total))[:limit]

    def differences(self) -> dict[str, list[str]]:
        """Return the settings that differ among the rows that have them, without local paths and URLs."""
        settings = [row.runs[0].record.settings for row in self.detailed]
        keys = sorted(set(differing(settings, where_stated=True)) - {"TRAINER.NAME"})
        return {key: [public(own.get(key, "–")) for own in settings] for key in keys}


def sections_of(runs: Sequence[ListedRun], tables: Sequence[Table]) -> list[Section]:
    """Group the runs into sections. Rows have the same names and order as in the tables."""
    places: dict[Path, tuple[int, Place]] = {}
    for number, table in enumerate(tables):
        for entry in sorted(table.entries, key=lambda entry: table.rows.index(entry.place[:2])):
            if entry.record:
                places.setdefault(entry.record.folder, (number, entry.place))
    order = {folder: n for n, folder in enumerate(places)}
    runs = sorted(runs, key=lambda run: order.get(run.record.folder, len(order)))
    tasks = grouped(runs, lambda run: (run.record.dataset, run.setting(CLASSES), run.record.split))
    sections = []
    for task in sorted(tasks):
        for same in _on_same_images(tasks[task]):
            seeds = grouped(same, lambda run: places.get(run.record.folder, run.place))
            rows = [_row(own, places.get(own[0].record.folder), tables) for own in seeds.values()]
            titles = Counter(row.title for row in rows)
            for row in rows:
                row.title += f" in {row.runs[0].place}" if titles[row.title] > 1 else ""
            sections.append(Section(task[0], task[1], task[2], rows))
    return sections


def colour(sections: Sequence[Section], tables: Sequence[Table]) -> dict[str, int]:
    """Assign and return each method's colour. A row takes its method's colour unless its section already uses it."""
    methods = dict.fromkeys(method for table in tables for method in table.methods)
    colours = {method: n % COLOURS for n, method in enumerate(methods)}
    for section in sections:
        for row in section.rows:
            row.colour = colours.get(row.method, 0)
        free = list(range(COLOURS))
        by_method = grouped(sorted(section.detailed, key=lambda row: -row.accuracy), lambda row: row.method).values()
        for row in [*(own[0] for own in by_method), *(row for own in by_method for row in own[1:])]:
            row.colour = row.colour if row.colour in free else free[0]
            free.remove(row.colour)
    return colours


def _on_same_images(runs: Sequence[ListedRun]) -> Iterator[list[ListedRun]]:
    """Group the runs by their test images. A run without results joins the first group."""
    digests = {
        run.place: {name: digest for name, digest in run.record.digests.items() if name.startswith("test images")}
        for run in runs
        if run.accuracy is not None
    }
    keys = differing_inputs(list(digests.values()))

    def images(run: ListedRun) -> Hashable:
        counts = tuple((label, result.total) for label, result in run.classes.items())
        return counts, *map(digests[run.place].get, keys)

    first = next((images(run) for run in runs if run.place in digests), None)
    yield from grouped(runs, lambda run: images(run) if run.place in digests else first).values()


def _row(runs: list[ListedRun], at: tuple[int, Place] | None, tables: Sequence[Table]) -> Row:
    record = runs[0].record
    if not at:
        return Row(record.trainer, record.trainer, runs)
    table, place = tables[at[0]], at[1]
    words = [place.method]
    if record.trained and place.column in table.shots.values() and len(table.shots.keys() - {0}) > 1:
        words.append(place.column)
    if record.trained and place.group != record.dataset:
        words.append(f"trained on {place.group}")
    return Row(", ".join(words), place.method, runs)
