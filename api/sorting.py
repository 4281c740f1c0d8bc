"""Sorting images into one folder per class. An interrupted sort can be resumed."""

import os
import re
import shutil
import sqlite3
import unicodedata
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from pathlib import Path

import numpy as np

from coopkit.inputs import PathLike
from coopkit.predictions import Prediction, Unreadable
from coopkit.utils.digests import digest_of
from coopkit.utils.errors import DataError, RunError
from coopkit.utils.files import writing_to
from coopkit.utils.images import IMAGE_SUFFIXES
from coopkit.utils.logs import log

UNKNOWN, UNSURE = "_unknown", "_unsure"
LEAST_CONFIDENCE = 0.5  # the default, if no precision is requested
JOURNAL, PARTIAL = ".coopkit-sorting", ".coopkit-partial"
LONGEST_NAME = 200  # bytes
FORBIDDEN = re.compile('[\0-\x1f\x7f-\x9f\ud800-\udfff/\\\\:*?"<>|]')  # not allowed in a folder name on some system
DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)  # reserved on Windows
# The table `names` records the name that each file was given, and `present` the folder that each name is in now.
SETUP = """
    PRAGMA locking_mode = EXCLUSIVE;
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS names (file TEXT PRIMARY KEY, name BLOB, key BLOB UNIQUE);
    CREATE TABLE IF NOT EXISTS predictions (
        file TEXT UNIQUE, model TEXT, label INT, confidence REAL, probabilities BLOB, route TEXT, unknown INT
    );
    CREATE TEMP TABLE present (key BLOB PRIMARY KEY, folder BLOB);
"""

Results = Iterator[Prediction | Unreadable]


def outside(paths: Iterable[str], folder: PathLike) -> list[str]:
    """Return the paths that are not inside the output folder, which may itself be below an input folder."""
    root = Path(folder).expanduser().resolve()
    if root.exists() and not root.is_dir():
        raise RunError(f"{folder} already exists, and is not a folder. Choose another name to sort into.")
    inside = lru_cache(1024)(lambda parent: Path(os.path.realpath(parent)).is_relative_to(root))
    given = list(paths)
    kept = [path for path in given if not inside(os.path.dirname(path))]  # noqa: PTH120
    if given and not kept:
        raise DataError(f"All the images are in {folder} already. Sort them into a folder that does not hold them.")
    if len(kept) < len(given):
        log.info("Skipping %d image(s) that are already in %s", len(given) - len(kept), folder)
    return kept


def folder_names(classes: Sequence[str]) -> dict[str, str]:
    """Return a safe folder name for each class. The names are distinct even on a case-insensitive file system."""
    taken, folders = {_key(UNKNOWN), _key(UNSURE)}, {}
    for name in sorted(dict.fromkeys(classes), key=lambda name: bool(FORBIDDEN.search(name))):
        plain = _shortened(FORBIDDEN.sub("_", name)).strip(". ") or "_"
        plain = f"_{plain}" if DEVICE.match(plain) else plain
        folders[name] = f"{plain}-{digest_of(name)[:8]}" if _key(plain) in taken else plain
        taken.add(_key(folders[name]))
    return folders


@contextmanager
def sorting_into(folder: PathLike, classes: Sequence[str], threshold: float | None) -> Iterator["Sorter"]:
    """Yield a Sorter for the folder. Images with a confidence below `threshold` go to the `_unsure` folder."""
    root = Path(folder).expanduser()
    with writing_to(root / JOURNAL):
        (root / JOURNAL).touch(0o600)  # it lists the images' names, which may be private
    try:
        with closing(sqlite3.connect(root / JOURNAL, timeout=0, isolation_level=None)) as journal:
            journal.executescript(SETUP)
            sorter = Sorter(root, journal, classes, LEAST_CONFIDENCE if threshold is None else threshold)
            yield sorter
    except sqlite3.Error as error:
        fix = (
            "Wait for the other command that is sorting there" if "locked" in str(error) else "Sort into another folder"
        )
        raise RunError(f"Cannot use {root / JOURNAL}: {error}. {fix}.") from error
    if sorter.elsewhere:
        log.warning(
            "%d image(s) stay where you or an earlier command put them in %s, though they would now go elsewhere. "
            "To sort them all again, choose another folder.",
            *(sorter.elsewhere, folder),
        )


class Sorter:
    """Places images in class folders. File names are unique across folders, so a user can move any image anywhere."""

    def __init__(self, root: Path, journal: sqlite3.Connection, classes: Sequence[str], threshold: float) -> None:
        self.root, self.journal, self.classes, self.threshold = root, journal, classes, threshold
        self.folders = folder_names(classes)
        self.counts: Counter[str] = Counter()  # the number of images in each top-level folder
        self.elsewhere = 0
        for parent, _, names in os.walk(root):
            folder = os.fsencode(Path(parent).relative_to(root))
            journal.executemany("REPLACE INTO present VALUES (?, ?)", ((_key(name), folder) for name in names))

    def remembered(self, paths: Sequence[str], model: str, predict: Callable[[list[str]], Results]) -> Results:
        """Yield a result for each path, calling `predict` only for files without a stored prediction.

        `model` is the model's fingerprint. The stored predictions of any other model are discarded.
        """
        run = self.journal.execute
        run("DELETE FROM predictions WHERE model != ?", [model])
        found = (run("SELECT rowid FROM predictions WHERE file = ?", [_identity(path)]).fetchone() for path in paths)
        rows = array("q", (row[0] if row else 0 for row in found))
        new = [path for path, row in zip(paths, rows, strict=True) if not row]
        if len(new) < len(paths):
            log.info("Continuing: %d image(s) have their predictions already", len(paths) - len(new))
        results = predict(new)
        for path, row in zip(paths, rows, strict=True):
            if row:
                stored = run("SELECT * FROM predictions WHERE rowid = ?", [row]).fetchone()
                label, confidence, values, route, unknown = stored[2:]
                among = np.frombuffer(values, np.float32).copy()
                yield Prediction(self.classes[label], confidence, path, label, self.classes, among, route, unknown > 0)
                continue
            if isinstance(result := next(results), Prediction):
                fields = (result.index, result.confidence, result.probabilities.tobytes(), result.route, result.unknown)
                run("INSERT OR IGNORE INTO predictions VALUES (?, ?, ?, ?, ?, ?, ?)", [_identity(path), model, *fields])
            yield result

    def placing(self, results: Iterable[Prediction | Unreadable]) -> Results:
        for result in results:
            if isinstance(result, Prediction):
                try:
                    self._place(result)
                except DataError as error:
                    yield Unreadable(result.path, error)
                    continue
            yield result

    def _place(self, prediction: Prediction) -> None:
        source, folder = str(prediction.path), Path(self.folders[prediction.label])
        if prediction.unknown:
            folder = Path(UNKNOWN)
        elif prediction.confidence < self.threshold:
            folder = UNSURE / folder
        if not (file := _identity(source)):
            raise DataError(f"The image {source} was removed while it was being sorted.")
        name = self._name(file, Path(source))
        if now := self.journal.execute("SELECT folder FROM present WHERE key = ?", [_key(name)]).fetchone():
            self.elsewhere += _key(os.fsdecode(now[0])) != _key(str(folder))
            folder = Path(os.fsdecode(now[0]))
        else:
            self._link_or_copy(source, self.root / folder / name)
            self.journal.execute("INSERT INTO present VALUES (?, ?)", [_key(name), os.fsencode(folder)])
        self.counts[(*folder.parts, ".")[0]] += 1

    def _name(self, file: str, source: Path) -> str:
        """Return a unique file name. It is recorded before the file is created, so that a rerun recognises the file."""
        if known := self.journal.execute("SELECT name FROM names WHERE file = ?", [file]).fetchone():
            return os.fsdecode(known[0])
        name, query = source.name, "SELECT 1 FROM names WHERE key = ?1 UNION SELECT 1 FROM present WHERE key = ?1"
        suffix = source.suffix if source.suffix.lower() in IMAGE_SUFFIXES else ""
        while self.journal.execute(query, [_key(name)]).fetchone():
            name = f"{_shortened(source.name.removesuffix(suffix))}-{digest_of((file, name))[:8]}{suffix}"
        self.journal.execute("INSERT INTO names VALUES (?, ?, ?)", [file, os.fsencode(name), _key(name)])
        return name

    def _link_or_copy(self, source: str, target: Path) -> None:
        with writing_to(target):
            with suppress(OSError):  # for example, on another disk or one without hard links
                os.link(os.path.realpath(source), target)
                return
            if os.path.lexists(target):
                raise RunError(f"{target} appeared while the images were being sorted. Repeat the command.")
            (partial := self.root / PARTIAL).unlink(missing_ok=True)
            Path(shutil.copy2(source, partial)).rename(target)


def _identity(path: str) -> str:
    """Return a digest that changes with the file, or "" if it is missing. It omits ctime, which linking changes."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return ""
    return digest_of((os.path.abspath(path), status.st_size, status.st_mtime_ns))  # noqa: PTH100


def _key(name: str) -> bytes:
    return os.fsencode(unicodedata.normalize("NFC", name).casefold())


def _shortened(name: str) -> str:
    return os.fsencode(name)[:LONGEST_NAME].decode(errors="ignore")
