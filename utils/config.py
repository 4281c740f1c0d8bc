"""Reading and merging yacs configs, with errors that name the key and the fix."""

import math
from ast import literal_eval
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from yacs.config import CfgNode

from coopkit.utils.errors import ConfigError, unknown_name
from coopkit.utils.files import read_yaml

Settings = dict[str, Any]  # dotted keys to values

RETIRED_KEYS = {"TRAINER.QUICKTUNE.UNSEEN_STRENGTH"}  # still present in models and run folders saved by 0.1.0
KINDS = {bool: "True or False", int: "a whole number", float: "a number", str: "text", tuple: "a list"}


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Settings:
    flat: Settings = {}
    for name, value in tree.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = tuple(value) if isinstance(value, list) else value
    return flat


def read_settings(file: str | Path, _inheriting: tuple[Path, ...] = ()) -> Settings:
    """Read the settings of a YAML file, merged over those of the file or files that its `_BASE_` key names."""
    path = Path(file).expanduser().resolve()
    tree = read_yaml(path, "config file")
    if path in _inheriting:
        raise ConfigError(f"The config file {file} inherits from itself. Remove its _BASE_ key.")
    bases = tree.pop("_BASE_", None) or []
    settings: Settings = {}
    for base in bases if isinstance(bases, list) else [bases]:
        settings |= read_settings(path.parent / str(base), (*_inheriting, path))
    return settings | without_retired(flatten(tree))


def without_retired(stored: Settings) -> Settings:
    return {key: value for key, value in stored.items() if key not in RETIRED_KEYS}


def merge(cfg: CfgNode, settings: Settings) -> None:
    """Set existing keys. A string is parsed as a Python literal unless the key takes a string."""
    known = flatten(cfg)
    for key, value in settings.items():
        if key not in known:
            if value is None and any(other.startswith(f"{key}.") for other in known):
                continue  # a section whose lines are all commented out
            raise unknown_name("config key", key, known)
        *parents, name = key.split(".")
        node = cfg
        for parent in parents:
            node = node[parent]
        node[name] = _convert(key, value, known[key])


def dump(cfg: CfgNode) -> str:
    def plain(node: Any) -> Any:
        return {name: plain(value) for name, value in node.items()} if isinstance(node, dict) else node

    return yaml.safe_dump(plain(cfg), allow_unicode=True, default_flow_style=False)


def _convert(key: str, given: Any, current: Any) -> Any:
    if isinstance(current, str):
        if isinstance(given, str | int | float | Path | None):
            return "" if given is None else str(given)
    else:
        value = _literal(given)
        number = isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
        if isinstance(current, bool):
            if value in (True, False):
                return bool(value)
        elif isinstance(current, int):
            if number and value == int(value):
                return int(value)
        elif isinstance(current, tuple):
            if isinstance(value, tuple | list):
                return tuple(map(_literal, value))
        elif value is None:  # the method that owns the key checks whether None is allowed
            if current is None or key.startswith("TRAINER."):
                return None
        elif number:
            return value if current is None else float(value)
        elif current is None:
            return value
    raise ConfigError(f"{key} takes {KINDS.get(type(current), 'a number')}, not {given!r}.")


def _literal(value: Any) -> Any:
    if isinstance(value, str):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return literal_eval(value.capitalize() if value.lower() in ("true", "false", "none") else value)
    return value
