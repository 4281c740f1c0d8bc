"""Finding the label, split and group columns of a table, and interpreting their cells."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING

from coopkit.datasets.cells import LABEL_HEADINGS, heading_key
from coopkit.datasets.examples import NO_COLUMN, SPLIT_WORDS, UNLABELLED, DataOptions, split_of, words_of
from coopkit.utils.errors import DataError
from coopkit.utils.logs import log
from coopkit.utils.text import name_key

if TYPE_CHECKING:
    from pandas import DataFrame, Series

# Headings, normalised by `heading_key`
NUMBER_HEADINGS = {"target", "y", "labelid", "labelidx", "classid", "classidx", "classindex", "categoryid"}
SPLIT_HEADINGS = {"split", "set", "subset", "dataset", "partition", "usage", "phase"}
LABEL_STUDIO = {"annotationid", "annotator", "leadtime"}
NO_LABELS = LABEL_STUDIO | {"", "unnamed0", "id", "index", "createdat", "updatedat", "agreement", "width", "height"}
NO_LABELS |= {"text", "caption", "prompt"}

MISSING = (
    r"(?i)|nan|inf|n/?a|null|<na>|\\N|\?|-|unlabell?ed|#(?:n/a|nv|ref!|value!|name\?|null!|div/0!)"  # but not `None`
)
NUMBER = r"[-+]?\d+(?:[.,]\d+)?(?:[eE][-+]?\d{1,2})?"
TRUE, FALSE = ("1", "true", "t", "yes", "y"), ("0", "false", "f", "no", "n", "")


class NoLabelsError(DataError):
    """The table does not appear to list images and their labels."""


class UnclearLabelsError(NoLabelsError):
    """Several columns of the table could hold the labels."""


@dataclass
class LabelTable:
    """A table whose cells are strings. Its index holds the row numbers used in messages."""

    frame: "DataFrame"
    source: str
    options: DataOptions
    unit: str = "Row"
    # If given, the labels must be in one of these columns or under a heading such as `label`. A test table often has
    # every column of the training table except the labels, and no other column should be mistaken for them.
    expected: list[str] | None = None
    labels: list[str] = field(default_factory=list)  # the label columns, set by `read`

    def where(self, row: int) -> str:
        return f"{self.unit} {row} of {self.source}"

    def read(self, split: str = "") -> "DataFrame":
        """Return the `name`, `split` and `group` of each labelled row. `split` applies if there is no split column."""
        frame, given = self.frame, self.options.label_column
        group = find_column(self.options.group_column, frame.columns, self.source, "--group-column")
        names = [] if not given else [given] if given in frame else given.split(",")
        chosen = [find_column(name, frame.columns, self.source, "--label-column") for name in names]
        free = [column for column in frame if column not in (*chosen, group) and frame[column].ne("").any()]
        splits = self._split_columns(free)
        self.labels = chosen or self._label_columns([column for column in free if column not in splits])
        ticked = len(self.labels) > 1 or (len(self.expected or ()) > 1 and self._holds_flags(self.labels[0]))
        rows = frame[[]].assign(
            name=self._ticked(self.labels) if ticked else self._names(self.labels[0]),
            split=self._splits(splits) if splits else split,
            group=_filled(_whole_numbers(frame[group])).reindex(frame.index, fill_value="") if group else "",
        )
        return self._labelled(rows, ticked)

    def _label_columns(self, columns: list[str]) -> list[str]:
        """Return the label column, or the one-hot columns if there is one for each class."""
        columns = [column for column in columns if heading_key(column) not in NO_LABELS]
        named = _headed(columns, LABEL_HEADINGS) if self.expected else _label_headed(columns)
        flags = list(filter(self._holds_flags, columns))
        texts = [c for c in columns if c not in flags and not _filled(self.frame[c]).str.fullmatch(NUMBER).all()]
        if len(flags) > 1 and set(flags).intersection(self.expected or flags):
            one_each = self._ticks(flags).sum(axis=1).eq(1).all()
            if (flags == columns and not named) or (one_each and not texts and set(named) <= set(flags)):
                return flags
        found = named or [column for column in columns if self.expected is None or column in self.expected]
        if len(numbers := [column for column in found if column not in texts]) == 1:
            # Prefer a column of names to a column of numbers that it matches. If they only nearly match, the user must
            # choose.
            fits = {column: self._pair_up([*numbers, column]) for column in texts}
            paired = 1 in fits.values()
            found = [*numbers * (not paired), *(c for c in texts if c in found or fits[c] <= (1 if paired else 1.5))]
        if len(found) == 1 and (named or self.expected or not self._holds_ids(found[0], found[0] in texts)):
            return found
        raise (UnclearLabelsError if found else NoLabelsError)(
            f"It is not clear which column of {self.source} holds the labels. Name it with --label-column: "
            f"{_listed(found or self.frame.columns)}."
            + " If each class has a column, name them all, with commas between them."
            * (len(flags) > 1)
        )

    def _holds_ids(self, column: str, is_text: bool) -> bool:
        """Return whether nearly every row has a different value, as with ids, measurements and captions.

        Up to 20 distinct strings may still be class names.
        """
        return _whole_numbers(self.frame[column]).nunique() > max(0.9 * len(self.frame), 20 if is_text else 2)

    def _pair_up(self, columns: list[str]) -> float:
        """Return the number of distinct value combinations per value. It is 1 if the columns match one to one."""
        cells = self.frame[columns].drop_duplicates().apply(lambda cells: _filled(_whole_numbers(cells))).dropna()
        cells = cells.map(name_key).drop_duplicates()
        return len(cells) / cells.nunique().min() if len(cells) else math.inf

    def _holds_flags(self, column: str) -> bool:
        return all(_plain(cell).lower() in TRUE + FALSE for cell in self.frame[column].unique())

    def _ticks(self, columns: list[str]) -> "DataFrame":
        cells = self.frame[columns].map(cache(lambda cell: _plain(cell).lower()))
        if len(wrong := cells.stack()[lambda cell: ~cell.isin(TRUE + FALSE)]):
            row, column = wrong.index[0]
            raise DataError(
                f"{self.where(row)} has {self.frame.loc[row, column]!r:.100} under {column!r}. Write True or False, or "
                "name other columns with --label-column and --split-column, which may be `none`."
            )
        return cells.isin(TRUE)

    def _ticked(self, columns: list[str]) -> "Series":
        ticks = self._ticks(columns)
        if len(several := ticks[ticks.sum(axis=1) > 1]):
            raise self._several(several.index[0], _listed(ticks.columns[several.iloc[0]]))
        return ticks.idxmax(axis=1).where(ticks.any(axis=1), "")

    def _names(self, column: str) -> "Series":
        names = _whole_numbers(self.frame[column].str.replace(r"""^\[(['"])([^'"]*)\1\]$""", r"\2", regex=True))
        known = set(names.unique()) - {""}
        for row, name in names.drop_duplicates().items():
            parts = set(re.split(r"[ ,;|]+", name))  # fastai and Kaggle write several labels as `cat dog`
            joined = len(parts) > 1 and parts <= known and not self.options.label_column
            if joined or re.match(r"""[\[{(]\s*['"{]|\[[\d.]+, """, name):
                raise self._several(row, f"{name!r:.100}")
        return names

    def _several(self, row: int, labels: str) -> DataError:
        return DataError(
            f"{self.where(row)} has several labels, {labels}, and coopkit gives each image one class. Keep one "
            "label in each row, or name the column whose cells are the classes with --label-column."
        )

    def _split_columns(self, columns: list[str]) -> list[str]:
        """Find the split columns under any heading, because missing one would put test images into training."""
        if given := self.options.split_column:
            return [] if given == NO_COLUMN else [find_column(given, self.frame.columns, self.source, "--split-column")]
        columns = [column for column in columns if heading_key(column) not in NO_LABELS]
        headed = [column for column in columns if heading_key(column) in SPLIT_HEADINGS or "split" in column.lower()]
        if len(columns) < 2 and not self.options.label_column:  # the only column must hold the labels
            return _headed(columns, {"split"})
        worded = [c for c in columns if heading_key(c) not in LABEL_HEADINGS and _names_splits(self.frame[c])]
        flags = [c for c in columns if split_of(c) not in ("", UNLABELLED) and self.frame[c].nunique() < 5]
        if self.options.label_column or not all(map(self._holds_flags, columns)) or _label_headed(columns):
            headed += [c for c in columns if SPLIT_WORDS.keys() & {*words_of(c)} and self._holds_flags(c)]
        else:  # there is a column for each class, and `train` may be one
            flags = [column for column in flags if heading_key(column).startswith("is")]
        return ([column for column in headed if column in worded] or worded)[:1] or flags or headed[:1]

    def _splits(self, columns: list[str]) -> "Series":
        first, cells = columns[0], self.frame[columns[0]]
        splits = cells.map(lambda cell: split_of(cell, True))
        if splits.eq("").all() and (split_of(first) or (self.options.split_column and self._holds_flags(first))):
            meanings = {column: split_of(column, True) or "test" for column in columns}
            splits[:] = "test" if "train" in meanings.values() else "train"
            for column, ticked in self._ticks(columns).items():
                splits[ticked] = meanings[column]
        if len(wrong := cells[splits == ""]):
            raise DataError(
                f"{self.where(wrong.index[0])} has the split {wrong.iloc[0]!r:.100}. Write train, val or test. If "
                f"{first!r} does not hold the splits, name another column, or `none`, with --split-column."
                + " If True or 1 marks the test images, name this one."
                * self._holds_flags(first)
            )
        return splits

    def _labelled(self, rows: "DataFrame", ticked: bool) -> "DataFrame":
        names, splits = rows["name"], rows["split"]
        missing = names.str.fullmatch(MISSING)
        if names.ne("-2").all() and not _filled(names).isin(["-1", "1"]).all():  # on such scales, -1 is a class
            missing |= names.eq("-1")
        # Benchmarks hide the labels of a whole test split. Roboflow and Label Studio mark images that have none.
        meant = (missing | names.eq("-1")).groupby(splits).transform("all") & splits.isin(["val", "test"])
        meant |= splits.eq(UNLABELLED) | (names.eq("Unlabeled") & ticked)
        meant |= names.eq("") & (set(map(heading_key, self.frame)) >= LABEL_STUDIO)
        if (missing | meant).all():
            raise NoLabelsError(f"No row of {self.source} has a label. Add them, or check --label-column.")
        if len(wrong := names[missing & ~meant]) and not self.options.skip_unlabelled:
            raise DataError(
                f"{self.where(wrong.index[0])} has no label{f', only {wrong.iloc[0]!r}' if wrong.iloc[0] else ''}. "
                f"Add one, or pass --skip-unlabelled to leave out the {len(wrong):,} row(s) without."
            )
        if left_out := (missing | meant).sum():
            log.warning("Left out %d image(s) of %s that have no label", left_out, self.source)
        return rows[~(missing | meant)]


def find_column(given: str | None, columns: Iterable[str], source: str, option: str) -> str:
    """The column that an option names, in any letter case, or "" if the option is not given."""
    if not given:
        return ""
    columns = list(columns)
    if found := [given] if given in columns else _headed(columns, {heading_key(given)}):
        return found[0]
    raise NoLabelsError(f"{source} has no column {given!r}. Give {option} one of {_listed(columns)}.")


def _names_splits(cells: "Series") -> bool:
    """Return whether most cells name a split, or val or test occurs with train or among very few other values."""
    splits = cells.map(split_of)
    held_out = splits.isin(["val", "test"]).any() and (splits.eq("train").any() or cells.nunique() < 4)
    return held_out or splits.ne("").mean() >= 0.5


def _headed(columns: Iterable[str], headings: set[str]) -> list[str]:
    return [column for column in columns if heading_key(column) in headings]


def _label_headed(columns: list[str]) -> list[str]:
    return _headed(columns, LABEL_HEADINGS) or _headed(columns, NUMBER_HEADINGS)


def _listed(columns: Iterable[str]) -> str:
    return f"{', '.join(map(repr, columns)):.400}" or "it has no other column"


def _filled(cells: "Series") -> "Series":
    return cells[~cells.str.fullmatch(MISSING)]


def _plain(cell: str) -> str:
    """Return "1" for "1.0", and for NumPy's "1.000e+00"."""
    if re.fullmatch(r"-?\d(\.\d+)?[eE]\+0\d", cell) and float(cell).is_integer():
        return str(int(float(cell)))
    return re.sub(r"^(-?\d+)(?:\.0+|,0)$", r"\1", cell)


def _whole_numbers(cells: "Series") -> "Series":
    """Undo the conversion of integers to 1.0, 2.0 and so on, which a missing value causes in exported tables."""
    short = cells.map(cache(_plain))
    whole = _filled(short).str.fullmatch(r"-?\d+").all()
    return short if whole else short.where(short.isin(cells.unique()), cells)
