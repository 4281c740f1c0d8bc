"""Size limits for inputs. docs/users/limits.md lists them for users."""

from pathlib import Path

from coopkit.utils.errors import DataError

MIB = 2**20

MAX_PIXELS = 250_000_000
MAX_CLASSES = 100_000
MAX_NAME_LENGTH = 255
MAX_YAML_VALUES, MAX_YAML_DEPTH = 100_000, 50
MAX_BYTES = {
    "image": 2048 * MIB,
    "label file": 256 * MIB,
    "split file": 256 * MIB,
    "description file": 256 * MIB,
    "list": 256 * MIB,
    "pickle": 256 * MIB,
    "class list": 32 * MIB,
    "word list": 32 * MIB,
    "YAML file": MIB,
}


def check_size(path: str | Path, size: int, kind: str) -> None:
    if size > (limit := MAX_BYTES[kind]):
        raise DataError(f"{path} is larger than {limit // MIB:,} MiB, the limit for any {kind}. Check the path.")


def check_class_count(count: int) -> None:
    if count > MAX_CLASSES:
        raise DataError(f"There are {count:,} classes, and the limit is {MAX_CLASSES:,}. Check the labels.")


def check_name_length(name: str) -> None:
    if len(name) > MAX_NAME_LENGTH:
        raise DataError(f"The class name {name[:40]!r}... has more than {MAX_NAME_LENGTH} characters. Shorten it.")
