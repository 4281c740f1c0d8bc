"""Reading users' text files, and writing files so that a crash never leaves half of one."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import yaml

from coopkit.utils.errors import DataError, RunError


def cache_dir() -> Path:
    """The folder for files that coopkit can always make again: $COOPKIT_CACHE, or ~/.cache/coopkit."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "coopkit"
    return Path(os.environ.get("COOPKIT_CACHE") or default).expanduser()


def read_text(path: str | Path, what: str = "file") -> str:
    """The text of a UTF-8 file, with any line ends and with or without a byte-order mark."""
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise DataError(f"Cannot read the {what} {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise DataError(f"The {what} {path} is not UTF-8 text. Save it as UTF-8.") from error


def read_json(path: str | Path, what: str = "file") -> Any:
    try:
        return json.loads(read_text(path, what))
    except json.JSONDecodeError as error:
        raise DataError(f"The {what} {path} is not valid JSON: {error}. Repair or replace it.") from error


def read_yaml(path: str | Path, what: str = "file") -> dict[str, Any]:
    try:
        tree = yaml.load(read_text(path, what), getattr(yaml, "CSafeLoader", yaml.SafeLoader)) or {}
    except yaml.YAMLError as error:
        raise DataError(f"The {what} {path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(tree, dict):
        raise DataError(f"The {what} {path} must hold `KEY: value` lines.")
    return tree


@contextmanager
def atomic_write(path: str | Path, durable: bool = True) -> Iterator[BinaryIO]:
    """A binary file that takes the place of `path` only once it is whole and, if `durable`, on disk."""
    path = Path(path)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror or error}. Free some space or choose another folder."
        ) from error


def write_text(path: str | Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: str | Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")
