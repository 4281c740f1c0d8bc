"""Reading other programs' pickles as plain data, without importing or calling anything they refer to."""

import pickle
from collections.abc import Collection
from pathlib import Path
from typing import Any, BinaryIO

from coopkit.utils.errors import DataError
from coopkit.utils.limits import check_size


class Record:
    """Stands in for an object of a foreign class, and only holds its pickled state."""

    __slots__ = ("state",)

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, classes: Collection[str]) -> None:
        super().__init__(file)
        self.classes = classes

    def find_class(self, module: str, name: str) -> type[Record]:
        if f"{module}.{name}" not in self.classes:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is not plain data")
        return Record


def read_pickle(path: str | Path, classes: Collection[str] = (), what: str = "pickle") -> Any:
    """Read a pickle of containers, numbers and strings.

    Instances of `classes`, given as "module.Name", become Records. A reference to any other class or function is an
    error.
    """
    try:
        check_size(path, Path(path).stat().st_size, "pickle")
        with Path(path).open("rb") as file:
            return _Unpickler(file, classes).load()
    except DataError:
        raise
    except Exception as error:  # a damaged pickle can raise almost any exception
        cause = str(getattr(error, "strerror", None) or error)[:200] or type(error).__name__
        raise DataError(f"Cannot read the {what} {path}: {cause}. Replace or remove it.") from error
