"""Turns the dataclass that holds a method's or a dataset's options into a section of the config."""

from collections.abc import Mapping
from dataclasses import Field, field, fields
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from yacs.config import CfgNode

from coopkit.utils.errors import ConfigError, unknown_name

T = TypeVar("T")


def option(default: T, *, minimum: float | None = None, affects_results: bool = True) -> T:
    """Declare a config field with an optional lower bound.

    With `affects_results=False`, the value may change when a run is resumed, which suits options such as timeouts.
    """
    return field(default=default, metadata={"minimum": minimum, "affects_results": affects_results})


def to_section(options: type) -> CfgNode:
    defaults = options()
    return CfgNode({_key(f): getattr(defaults, f.name) for f in fields(options)})


def from_section(options: type[T], section: Mapping[str, Any], prefix: str) -> T:
    hints = get_type_hints(options)
    values = {}
    for f in fields(options):  # type: ignore[arg-type]
        key, value, hint = f"{prefix}.{_key(f)}", section[_key(f)], hints[f.name]
        admitted = get_args(hint) or (hint,)
        if get_origin(hint) is Literal:
            if value not in admitted:
                raise unknown_name(key, str(value), map(str, admitted))
        elif set(admitted) <= {int, float, type(None)}:
            if not isinstance(value, (*admitted, int)):
                raise ConfigError(f"{key} takes a {'number' if float in admitted else 'whole number'}, not {value!r}.")
            least = f.metadata.get("minimum")
            if value is not None and least is not None and value < least:
                raise ConfigError(f"{key} is {value}, but must be at least {least}.")
        values[f.name] = value
    return options(**values)


def keys_without_effect(options: type, prefix: str) -> set[str]:
    return {f"{prefix}.{_key(f)}" for f in fields(options) if not f.metadata.get("affects_results", True)}


def _key(f: Field[Any]) -> str:
    return f.name.rstrip("_").upper()  # a field named after a keyword has a trailing underscore, as in `lambda_`
