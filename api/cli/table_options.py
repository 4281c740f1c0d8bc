"""Table options and list parsing, shared by `coopkit protocol` and `coopkit results`."""

import argparse
import re
from collections.abc import Sequence

from coopkit.tables.layout import EXTRAS
from coopkit.utils.errors import ConfigError, unknown_name

SHOWN = (*EXTRAS, "joint")


def add_table_options(parser: argparse.ArgumentParser, default_reference: str) -> None:
    add = parser.add_argument_group("the table").add_argument
    add("--against", default="", metavar="NAME", help=f"the method to compare with (default: {default_reference})")
    add(
        "--show",
        default="",
        metavar="A,B",
        help="extra columns: ece (calibration error), joint (accuracy over base and new classes together), "
        "parameters, time (training time)",
    )


def columns_to_show(text: str) -> list[str]:
    if unknown := [name for name in names_in(text) if name not in SHOWN]:
        raise unknown_name("column for --show", unknown[0], SHOWN)
    return names_in(text)


def names_in(text: str) -> list[str]:
    return list(dict.fromkeys(text.replace(",", " ").split()))


def whole_numbers(text: str, what: str, least: int = 0) -> list[int]:
    """Parse a list of seeds or shots, separated by commas or spaces."""
    if not all(word.isdecimal() and int(word) >= least for word in names_in(text)):
        raise ConfigError(f"The {what} must be whole numbers from {least} up, such as 1,2,4, and not {text!r}.")
    return list(dict.fromkeys(map(int, names_in(text))))


def values_by_key(texts: Sequence[str], flag: str) -> dict[str, list[str]]:
    """Parse arguments such as KEY=1,2,3. A comma inside brackets is part of the value."""
    lists: dict[str, list[str]] = {}
    for text in texts:
        key, _, listed = (part.strip() for part in text.partition("="))
        values = [value.strip() for value in re.split(r",(?![^\[(]*[\])])", listed)]
        if not key or not all(values):
            raise ConfigError(f"{flag} takes a config key and its values, such as OPTIM.LR=0.1,0.01, and not {text!r}.")
        lists[key] = list(dict.fromkeys([*lists.get(key, ()), *values]))
    return lists
