"""Errors that a user can fix. Commands print only the message, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class CoopkitError(Exception):
    """Bad input, or the failure of something outside coopkit. The message names the cause and the fix."""


class ConfigError(CoopkitError):
    """An unknown name, key or value, or settings that contradict each other."""


class DataError(CoopkitError):
    """A dataset, image, class name or description that is missing or unusable."""


class ModelError(CoopkitError):
    """Weights, a checkpoint or a model server that cannot be used."""


class RunError(CoopkitError):
    """A run that cannot start or continue, or a result that cannot be written."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> ConfigError:
    """Return the error for a name that is not in `known`, with a suggestion of the closest match."""
    by_lower_case = {other.lower(): other for other in sorted(known)}
    nearest = get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.5)
    message = f"Unknown {kind} {name!r}."
    if nearest:
        message += f" Did you mean {by_lower_case[nearest[0]]!r}?"
    if len(by_lower_case) <= 25:
        message += f" Choose from: {', '.join(by_lower_case.values())}."
    return ConfigError(message)
