"""Aggregating runs into table cells over seeds, with harmonic means, averages and differences."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf, sqrt
from statistics import fmean, pstdev
from typing import NamedTuple

import numpy as np

from coopkit.tables.estimates import Estimate, Sample, harmonic_mean_of, mean_of
from coopkit.tables.records import RunRecord
from coopkit.utils.errors import DataError

BASE, NEW, HARMONIC, JOINT = "base", "new", "HM", "base+new"
SOURCE, TARGETS, AVERAGE = "on source", "targets' mean", "average"
SHOTS = "-shot"
BASELINE = "ZeroshotCLIP"
LOWER_IS_BETTER = ("error", "ece", "parameters", "time")


class Place(NamedTuple):
    """The position of a cell. A row is a method within a group, and a group is a training dataset."""

    group: str
    method: str
    column: str


@dataclass(frozen=True)
class Entry:
    place: Place
    seed: object  # None for a method without training
    value: float | None  # None: the run is missing or unfinished
    impossible: str = ""  # the reason, if the method cannot do this run
    record: RunRecord | None = None


@dataclass(frozen=True)
class View:
    """What a table shows."""

    keyword: str = "accuracy"
    against: str = ""  # the reference method; by default that of the first row
    show: Sequence[str] = ()  # extra columns: ece, parameters, time
    ci95: bool = False  # show CoOp's interval instead of the standard deviation
    compares: bool = True  # whether it has intervals, differences and tests

    @property
    def in_percent(self) -> bool:
        return self.keyword not in ("parameters", "time")


@dataclass(frozen=True)
class Cell:
    estimate: Estimate
    records: Sequence[RunRecord]
    spread: float | None = None  # None for a single run, or a value derived from other cells
    runs: int | None = None
    incomplete: bool = False

    @property
    def mean(self) -> float:
        return self.estimate.mean

    def average(self, keyword: str) -> float | None:
        """Return the mean of another metric over the cell's runs, or None unless they all have it."""
        values = [value for record in self.records if (value := record.figure(keyword)) is not None]
        return fmean(values) if values and len(values) == len(self.records) else None


def shots_column(shots: int) -> str:
    return f"{shots}{SHOTS}"


def spread_of(values: Sequence[float], ci95: bool) -> float:
    """As in CoOp: the population standard deviation, or 1.96 times the standard error computed from it."""
    return 1.96 * pstdev(values) / sqrt(len(values)) if ci95 else pstdev(values)


class Table:
    """Rows and columns come in the order of the entries. The entries of one place are the seeds of one setting."""

    def __init__(
        self,
        entries: Sequence[Entry],
        title: str = "",
        view: View | None = None,
        columns: Sequence[str] = (),  # these come first, in this order
        notes: Sequence[str] = (),
    ) -> None:
        self.entries, self.title, self.view = entries, title, view or View()
        self.notes = list(dict.fromkeys([*notes, *(f"n/a: {e.impossible}" for e in entries if e.impossible)]))
        self.cells: dict[Place, Cell] = {}
        self.blanks: dict[Place, str] = {}
        self.rows = list(dict.fromkeys(entry.place[:2] for entry in entries))
        self.columns = list(dict.fromkeys([*columns, *(entry.place.column for entry in entries)]))
        places: dict[Place, list[Entry]] = defaultdict(list)
        for entry in entries:
            places[entry.place].append(entry)
        for place, seeds in places.items():
            self._pool(place, seeds)
        if SOURCE in self.columns:
            self._average_targets()
        self._average_groups()
        if BASE in self.columns and NEW in self.columns:
            self._add_harmonic_means()

    @property
    def groups(self) -> list[str]:
        return list(dict.fromkeys(group for group, _ in self.rows))

    @property
    def methods(self) -> list[str]:
        return list(dict.fromkeys(method for _, method in self.rows))

    @property
    def shots(self) -> dict[int, str]:
        """The columns that are numbers of shots, in order."""
        counts = {column.removesuffix(SHOTS): column for column in self.columns if column.endswith(SHOTS)}
        return dict(sorted((int(count), column) for count, column in counts.items() if count.isdecimal()))

    def by_shots(self, group: str, method: str) -> dict[int, Cell]:
        places = {shots: Place(group, method, column) for shots, column in self.shots.items()}
        return {shots: self.cells[place] for shots, place in places.items() if place in self.cells}

    @property
    def main_column(self) -> str:
        """Return the column that summarises a row: the harmonic mean, the mean over targets, or the most shots."""
        return HARMONIC if HARMONIC in self.columns else self.columns[-1]

    def main_place(self, row: tuple[str, str]) -> Place:
        return self._or_untrained(Place(*row, self.main_column))

    def is_best(self, place: Place) -> bool:
        """Return whether the cell has the best rounded value of two or more in its group and column."""
        rivals = (Place(*row, place.column) for row in self.rows if row[0] == place.group)
        means = [round(self.cells[rival].mean, 2) for rival in rivals if rival in self.cells]
        best = min if self.view.keyword in LOWER_IS_BETTER else max
        return len(means) > 1 and round(self.cells[place].mean, 2) == best(means)

    def rows_named(self, name: str) -> list[str]:
        """Return the method with exactly this name, or else all the rows of this trainer."""
        return [name] if name in self.methods else [method for method in self.methods if _words(method)[0] == name]

    def reference(self, place: Place) -> Place | None:
        """Return the cell to compare with. If the reference has several rows, prefer one with matching settings."""
        named = self.rows_named(self.view.against or _words(self.rows[0][1])[0])
        alike = [method for method in named if set(_words(method)[1:]) <= set(_words(place.method))]
        column = self.main_column if place.column == shots_column(0) else place.column
        others = (self._or_untrained(Place(place.group, method, column)) for method in (*alike, *named))
        other = next((other for other in others if other in self.cells), None)
        return other if other and other.method != place.method else None

    def difference(self, place: Place) -> Estimate | None:
        """Return the difference from the reference. Results on different images get no interval and no test."""
        if place not in self.cells or not (other := self.reference(place)):
            return None
        ours, theirs = self.cells[place].estimate, self.cells[other].estimate
        return ours - theirs if ours.images == theirs.images else Estimate(ours.mean - theirs.mean, [])

    def interval(self, estimate: Estimate, is_difference: bool = False) -> tuple[float, float] | None:
        """Return the 95% confidence interval, clipped to the possible range of the metric."""
        if not (interval := estimate.interval):
            return None
        most = 100.0 if self.view.in_percent else inf
        return max(-most if is_difference else 0.0, interval[0]), min(most, interval[1])

    def _or_untrained(self, place: Place) -> Place:
        """Return the method's 0-shot cell if it has one, since that applies to every number of shots."""
        untrained = place._replace(column=shots_column(0))
        return untrained if untrained in self.cells else place

    def _pool(self, place: Place, seeds: Sequence[Entry]) -> None:
        done = [entry for entry in seeds if entry.value is not None]
        values = {entry.seed: entry.value for entry in seeds if entry.value is not None}
        missing = [entry.seed for entry in seeds if entry.value is None and not entry.impossible]
        if missing:
            which = "" if missing == [None] else f"seed {', '.join(map(str, missing))} "
            self.notes.append(f"* {', '.join(place)}: {which}missing or unfinished")
        if values:
            spread = spread_of(list(values.values()), self.view.ci95) if len(values) > 1 else None
            estimate = Estimate.of(Sample(values, *self._by_image(done)))
            records = [entry.record for entry in done if entry.record]
            self.cells[place] = Cell(estimate, records, spread, len(values), bool(missing))
        else:
            self.blanks[place] = "*" if missing else "n/a"

    def _by_image(self, entries: Sequence[Entry]) -> tuple[str, np.ndarray | None]:
        """Return the images' digest and each image's mean accuracy, or ("", None) if the seeds' images differ."""
        if self.view.keyword not in ("accuracy", "error"):
            return "", None
        try:
            scores = [entry.record.scores for entry in entries if entry.record and entry.record.scores]
        except DataError as error:
            self.notes.append(str(error))
            return "", None
        if len(scores) < len(entries) or len({each.images for each in scores}) > 1:
            return "", None
        return scores[0].images, 100 * np.mean([each.correct for each in scores], axis=0)

    def _derive(
        self, place: Place, parts: Sequence[Place], combine: Callable[[Sequence[Estimate]], Estimate] = mean_of
    ) -> None:
        """Add a cell derived from others, only if they all exist. A partial mean could be mistaken for the full one."""
        if parts and all(part in self.cells for part in parts):
            cells = [self.cells[part] for part in parts]
            records = [record for cell in cells for record in cell.records]
            incomplete = any(cell.incomplete for cell in cells)
            self.cells[place] = Cell(combine([cell.estimate for cell in cells]), records, incomplete=incomplete)

    def _average_targets(self) -> None:
        targets, sources = [column for column in self.columns if column != SOURCE], self.groups
        targets.sort(key=lambda target: sources.index(target) if target in sources else len(sources))
        self.columns = [SOURCE, *targets]
        if len(targets) > 1:
            self.columns.append(TARGETS)
            for group, method in self.rows:
                self._derive(Place(group, method, TARGETS), [Place(group, method, t) for t in targets if t != group])

    def _average_groups(self) -> None:
        groups = self.groups
        for method in self.methods if len(groups) > 1 else ():
            for column in self.columns:
                self._derive(Place(AVERAGE, method, column), [Place(group, method, column) for group in groups])
            if any(Place(AVERAGE, method, column) in self.cells for column in self.columns):
                self.rows.append((AVERAGE, method))

    def _add_harmonic_means(self) -> None:
        self.columns.insert(max(map(self.columns.index, (BASE, NEW))) + 1, HARMONIC)
        for row in self.rows:
            self._derive(Place(*row, HARMONIC), [Place(*row, BASE), Place(*row, NEW)], harmonic_mean_of)


def _words(method: str) -> list[str]:
    """Split a row's name into its trainer and settings. `GPE (K=3), 4-shot` has three parts."""
    return re.split(r"\)?, | \(", method.removesuffix(")"))
