"""A run's output folder. It allows one writer at a time, and never mixes the results of different runs."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from yacs.config import CfgNode

from coopkit.engine.runs.board import Board
from coopkit.engine.runs.identity import TEST_IMAGES, Identity, differing_inputs
from coopkit.utils.config import Settings, dump, read_settings
from coopkit.utils.errors import DataError, RunError
from coopkit.utils.files import read_json, write_json, write_text
from coopkit.utils.logs import LogFile, log, logging_to
from coopkit.utils.run_files import (
    BOARD,
    CODE,
    CONFIG,
    EVALUATION_STATE,
    FORMAT,
    FORMER,
    IDENTITY,
    LOG,
    PREDICTIONS,
    RESULTS,
    SHOTS,
    TRAINING_STATE,
)

REPORTED = ("accuracy", "macro_f1", "total", "correct")


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.board = Board(self.path / BOARD)

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    def settings(self) -> Settings:
        """Return the settings of the run in this folder, or {} if there is none.

        Missing or damaged settings are an error if the folder holds saved work.
        """
        if not (self / IDENTITY).is_file():
            return {}
        with suppress(DataError):
            settings = read_settings(self / CONFIG)
            if isinstance(settings.get("SEED"), int) and "VERSION" in settings:  # VERSION is written last
                return settings
        if self.holds_work():
            raise self._damaged(CONFIG)
        return {}

    def identity(self) -> dict[str, Any]:
        """Return the content of run.json, or {} if there is none."""
        if not (self / IDENTITY).is_file():
            return {}
        with suppress(DataError, LookupError, TypeError):
            identity = read_json(self / IDENTITY)
            if identity["format"] > FORMAT:
                raise RunError(f"{self.path} was written by a newer coopkit. Upgrade, or choose another --output-dir.")
            if isinstance(identity["inputs"], dict) and isinstance(identity.get("setups", []), list):
                return identity
        raise self._damaged(IDENTITY)

    def results(self) -> dict[str, Any] | None:
        if not (self / RESULTS).is_file():
            return None
        with suppress(DataError, LookupError, TypeError):
            results = read_json(self / RESULTS)
            if all(isinstance(results[key], int | float) for key in REPORTED) and results["per_class"]:
                return results
        raise self._damaged(RESULTS)

    def setups(self) -> list[dict[str, Any]]:
        """Return each combination of precision, device and process count that this run has used."""
        return self.identity().get("setups", []) if (self / IDENTITY).is_file() and self.holds_work() else []

    def keeps_former_settings(self) -> bool:
        """Return whether version 0.1.0 began the work in this folder. Only that version recorded no digest of code."""
        identity = self.identity()
        return bool(identity) and self.holds_work() and (CODE not in identity["inputs"] or FORMER in identity)

    def check(self, run: Identity) -> bool:
        """Return whether the folder belongs to this run. Raise an error if it holds saved work of a different one."""
        if self.path.exists() and not self.path.is_dir():
            raise RunError(f"{self.path} is a file. Give a folder as --output-dir.")
        if not (self / IDENTITY).is_file():
            ours = (CONFIG, LOG, SHOTS, RESULTS, PREDICTIONS, TRAINING_STATE, EVALUATION_STATE, "*/model*.pth.tar*")
            if taken := [path for name in ours for path in self.path.glob(name)]:
                raise RunError(
                    f"{taken[0]} is not from a coopkit run, and would be overwritten. Choose another --output-dir."
                )
            return False
        read, stored = self.identity()["inputs"], self.settings()
        if not stored:
            return False
        if not (self / RESULTS).is_file():  # repairing a test image must not invalidate the training
            read = {name: digest for name, digest in read.items() if not name.startswith(TEST_IMAGES)}
        differences = run.differences(stored, read)
        if differences and self.holds_work():
            raise RunError(
                f"{self.path} holds a run that differs in {', '.join(differences)}. "
                "Choose another --output-dir, or delete that folder."
            )
        return not differences

    @contextmanager
    def lock(self, wait: bool = False) -> Iterator[None]:
        """Lock the folder. The OS releases the lock when its process dies, so a crashed run never blocks another."""
        lock = FileLock(self / ".lock", blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                if not wait:
                    raise
                log.info("Waiting for the run that is writing to %s", self.path)
                lock.acquire(blocking=True)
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
    def recording(self, cfg: CfgNode, identity: dict[str, Any], continues: bool) -> Iterator[None]:
        """Mark the locked folder as this run's, and copy the log into it."""
        if earlier := self.identity():
            if not continues:  # the earlier run failed before it saved any work
                shutil.rmtree(self / BOARD, ignore_errors=True)
                (self / SHOTS).unlink(missing_ok=True)
            if differing_inputs(earlier["inputs"], identity["inputs"]):
                (self / EVALUATION_STATE).unlink(missing_ok=True)
        for leftover in (*self.path.glob(".*.partial"), *self.path.glob("*/.*.partial")):
            # A subfolder may belong to another run, so remove only partial checkpoints there.
            if leftover.parent == self.path or leftover.name.startswith((".model", ".checkpoint")):
                leftover.unlink()
        write_json(self / IDENTITY, {"format": FORMAT, **identity})
        write_text(self / CONFIG, dump(cfg))
        with logging_to(LogFile(self / LOG)):
            yield

    def drop_resume_points(self) -> None:
        for state in (TRAINING_STATE, EVALUATION_STATE):
            with suppress(OSError):  # a finished run's folder may be read-only
                (self / state).unlink()

    def _damaged(self, name: str) -> RunError:
        return RunError(f"{self / name} is missing or damaged. Restore it from a copy, or choose another --output-dir.")

    def holds_work(self) -> bool:
        preamble = (CONFIG, IDENTITY, LOG, SHOTS, BOARD)
        return any(path.name not in preamble and not path.name.startswith(".") for path in self.path.iterdir())
