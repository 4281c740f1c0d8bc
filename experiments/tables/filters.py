"""Filtering run records by trainer, dataset, shots and settings."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

from coopkit.tables.records import SHOTS, RunRecord
from coopkit.utils.errors import unknown_name

CONFIG_NAMES = {"dtd": "describabletextures"}  # the others differ from their class names only in case and underscores


def select(
    records: Sequence[RunRecord],
    trainers: Collection[str] = (),
    datasets: Collection[str] = (),
    shots: Collection[int] = (),
    where: Mapping[str, Collection[str]] | None = None,
) -> list[RunRecord]:
    """Return the runs that pass every filter. A value that no run has is an error, since it is probably misspelt.

    A run without the key passes, so that zero-shot rows remain when filtering by shots or by a trainer's option.
    """
    filters: list[tuple[str, Collection[object], Callable[[RunRecord], str | None]]] = [
        ("trainer", trainers, lambda record: record.trainer),
        ("dataset", datasets, lambda record: record.dataset),
        ("number of shots", shots, partial(_setting, SHOTS)),
    ]
    keys = {key for record in records for key in record.settings}
    for key, values in (where or {}).items():
        if key not in keys:
            raise unknown_name("key for --where", key, keys)
        filters.append((key, values, partial(_setting, key)))
    kept = list(records)
    for what, wanted, value_of in filters:
        if wanted:
            known = {_plain(value): value for record in records if (value := value_of(record)) is not None}
            chosen = {_plain(str(value)): str(value) for value in wanted}
            if absent := [value for plain, value in chosen.items() if plain not in known]:
                raise unknown_name(what, absent[0], known.values())
            kept = [record for record in kept if (value := value_of(record)) is None or _plain(value) in chosen]
    return kept


def _setting(key: str, record: RunRecord) -> str | None:
    return record.settings.get(key)


def _plain(value: str) -> str:
    """Normalise a value, so that 1 matches 1.0, (1,2) matches [1, 2], and oxford_pets matches OxfordPets."""
    try:
        return repr(float(value))
    except ValueError:
        plain = value.lower().translate(str.maketrans("()", "[]", "_ "))
        return CONFIG_NAMES.get(plain, plain)
