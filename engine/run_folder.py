"""A run's output folder: one writer at a time, and never the results of two different runs."""

import os
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from yacs.config import CfgNode

from coopkit.datasets import Datum
from coopkit.engine.board import Board
from coopkit.utils.config import Settings, dump, flatten, read_settings
from coopkit.utils.errors import RunError
from coopkit.utils.files import read_json, write_json, write_text
from coopkit.utils.logs import LogFile, logging_to
from coopkit.utils.run_files import (
    BOARD,
    CONFIG,
    EVALUATION_STATE,
    FORMAT,
    IDENTITY,
    LOG,
    PREDICTIONS,
    RESULTS,
    SHOTS,
    TRAINING_STATE,
)


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.board = Board(self.path / BOARD)

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    def settings(self) -> Settings:
        """Those of the run that it holds, if any."""
        return read_settings(self / CONFIG) if (self / IDENTITY).is_file() and (self / CONFIG).is_file() else {}

    def results(self) -> dict[str, Any] | None:
        return read_json(self / RESULTS) if (self / RESULTS).is_file() else None

    def check(self, cfg: CfgNode, inputs: dict[str, str], ignored: Collection[str]) -> bool:
        """Whether the folder holds work of this very run. Any other run's work is an error.

        `inputs` names what the run reads, with a digest of each. `ignored` keys may differ.
        """
        if self.path.exists() and not self.path.is_dir():
            raise RunError(f"{self.path} is a file. Give a folder as --output-dir.")
        if not (self / IDENTITY).is_file():
            ours = (CONFIG, LOG, SHOTS, RESULTS, PREDICTIONS, TRAINING_STATE, EVALUATION_STATE, "*/model*.pth.tar*")
            if taken := [path for name in ours for path in self.path.glob(name)]:
                raise RunError(f"{taken[0]} is not from a coopkit run, and would be lost. Choose another --output-dir.")
            return False
        identity = read_json(self / IDENTITY)
        if identity["format"] > FORMAT:
            raise RunError(f"{self.path} was written by a newer coopkit. Upgrade, or choose another --output-dir.")
        stored, settings = self.settings(), flatten(cfg)
        differences = [
            f"{key} ({stored[key]!r} there, {value!r} here)"
            for key, value in settings.items()
            if stored.get(key, value) != value and key not in ignored
        ] or [f"the {name}" for name, digest in inputs.items() if identity["inputs"].get(name) != digest]
        if differences and self._holds_work():
            raise RunError(
                f"{self.path} holds a run that differs in {', '.join(differences)}. "
                "Choose another --output-dir, or delete that folder."
            )
        return not differences

    @contextmanager
    def lock(self) -> Iterator[None]:
        """The system releases the lock when its process dies, so a dead run never blocks."""
        lock = FileLock(self / ".lock", blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise RunError(
                f"Another run is writing to {self.path}. Wait for it, or choose another --output-dir."
            ) from None
        except OSError as error:
            raise RunError(f"Cannot write to {self.path}: {error.strerror}. Choose another --output-dir.") from error
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def recording(self, cfg: CfgNode, inputs: dict[str, str], continues: bool) -> Iterator[None]:
        """Mark the locked folder as this run's, and copy the log into it."""
        if not continues and (self / IDENTITY).is_file():  # a run that failed before it had anything to keep
            shutil.rmtree(self / BOARD, ignore_errors=True)
            (self / SHOTS).unlink(missing_ok=True)
        for leftover in self.path.glob(".*.partial"):
            leftover.unlink()
        write_json(self / IDENTITY, {"format": FORMAT, "inputs": inputs})
        write_text(self / CONFIG, dump(cfg))
        with logging_to(LogFile(self / LOG)):
            yield

    def _holds_work(self) -> bool:
        preamble = (CONFIG, IDENTITY, LOG, SHOTS, BOARD)
        return any(path.name not in preamble and not path.name.startswith(".") for path in self.path.iterdir())


def digest_of(value: object) -> str:
    return sha256(repr(value).encode(errors="backslashreplace")).hexdigest()[:16]


def digest_of_images(items: Sequence[Datum]) -> str:
    """By file name, size and class, so that the data may move."""
    return digest_of([(os.path.basename(i.impath), os.path.getsize(i.impath), i.label, i.classname) for i in items])  # noqa: PTH119, PTH202
