"""Reading users' text files, and writing files atomically."""

import json
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import yaml

from coopkit.utils import limits
from coopkit.utils.errors import DataError, RunError


def cache_dir() -> Path:
    """Return the folder for files that coopkit can always recreate: $COOPKIT_CACHE, or ~/.cache/coopkit."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "coopkit"
    return Path(os.environ.get("COOPKIT_CACHE") or default).expanduser()


def read_text(path: str | Path, what: str = "file", kind: str = "") -> str:
    """Read a UTF-8 file with any line endings, with or without a byte-order mark.

    `what` names the file in messages. `kind`, which defaults to `what`, selects the size limit in `limits.MAX_BYTES`.
    Kinds that are not listed there, such as the files written by a run, have no limit.
    """
    kind = kind or what
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            if kind not in limits.MAX_BYTES:
                return file.read()
            limits.check_size(path, os.fstat(file.fileno()).st_size, kind)
            text = file.read(limits.MAX_BYTES[kind] + 1)  # a pipe does not report its size
    except OSError as error:
        raise DataError(f"Cannot read the {what} {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise DataError(f"The {what} {path} is not UTF-8 text. Save it as UTF-8.") from error
    limits.check_size(path, len(text), kind)
    if "\0" in text:  # UTF-16 without a byte-order mark
        raise DataError(f"The {what} {path} is not UTF-8 text. Save it as UTF-8.")
    return text


def read_json(path: str | Path, what: str = "file", unique: bool = False) -> Any:
    """Read a JSON file. With `unique`, a key repeated with another value is an error; otherwise the last value wins."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        content: dict[str, Any] = {}
        for key, value in pairs:
            if content.setdefault(key, value) != value:
                raise DataError(f"The {what} {path} has the key {key!r:.100} twice. Merge the two entries.")
        return content

    try:
        return json.loads(read_text(path, what), object_pairs_hook=without_repeats if unique else None)
    except (ValueError, RecursionError) as error:
        raise DataError(f"The {what} {path} is not valid JSON: {error}. Repair or replace it.") from error


def read_yaml(path: str | Path, what: str = "file") -> dict[str, Any]:
    text = read_text(path, what, "YAML file")
    # The fast parser rejects the escapes that PyYAML itself writes for a path whose bytes are not UTF-8.
    loader = yaml.SafeLoader if "\\uDC" in text else getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    try:
        _check_yaml(text, loader, f"The {what} {path}")
        tree = yaml.load(text, loader) or {}
    except (yaml.YAMLError, ValueError) as error:  # ValueError comes from an invalid date such as 2024-13-01
        cause = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        hint = " Indent with plain spaces, not tabs or no-break spaces." if {"\t", "\xa0"} & set(text) else ""
        raise DataError(f"The {what} {path} is not valid YAML: {cause}.{hint}") from error
    if not isinstance(tree, dict):
        raise DataError(f"The {what} {path} must hold `KEY: value` lines.")
    return tree


def _check_yaml(text: str, loader: Any, file: str) -> None:
    """Reject duplicate keys, which PyYAML silently drops, and oversized documents. Deep nesting crashes PyYAML."""
    depth = 0
    for event in yaml.parse(text, loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > limits.MAX_YAML_DEPTH:
            raise DataError(f"{file} is nested more than {limits.MAX_YAML_DEPTH} deep. Check its brackets.")
    nodes = [yaml.compose(text, loader)]
    for node in nodes:  # the list grows during the loop, and an alias is expanded each time it is used
        if isinstance(node, yaml.SequenceNode):
            nodes += node.value
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                    if key.value in seen:
                        where = f"the second time in line {key.start_mark.line + 1}"
                        raise DataError(f"{file} has the key {key.value!r:.100} twice, {where}. Merge the two.")
                    seen.add(key.value)
                nodes.append(value)
        if len(nodes) > limits.MAX_YAML_VALUES:
            raise DataError(f"{file} holds more than {limits.MAX_YAML_VALUES:,} values. Check its aliases.")


@contextmanager
def atomic_write(path: str | Path, durable: bool = True) -> Iterator[BinaryIO]:
    """Open a binary file that replaces `path` only once it is complete and, if `durable`, synced to disk.

    It gets the permissions of the file it replaces before anything is written to it.
    """
    path = Path(path)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    with writing_to(path):
        try:
            with create_like(partial, path) as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Create the parent folder of `path`, and turn an OSError inside this context into a RunError."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror or error}. Free some space or choose another folder."
        ) from error


def create_like(path: Path, model: Path) -> BinaryIO:
    """Create a file with permissions no wider than those of `model`, if that exists."""
    if not model.is_file():
        return path.open("xb")
    old = model.stat()
    file = open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
    with suppress(OSError):  # if the group or the permissions cannot be set, the file stays private
        if os.fstat(file.fileno()).st_gid != old.st_gid:
            os.fchown(file.fileno(), -1, old.st_gid)
        path.chmod(old.st_mode & 0o777)
    return file


def remove_old(folder: Path, pattern: str, seconds: float) -> None:
    """Delete matching files that have not been modified for `seconds`, such as the leftovers of killed commands."""
    with suppress(OSError):
        for file in folder.glob(pattern):
            if file.stat().st_mtime < time.time() - seconds:
                file.unlink()


def write_text(path: str | Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: str | Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")
