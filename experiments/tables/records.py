"""Reading a run folder: results.json for coopkit's runs, and the log for CoOp's."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import sha256
from math import isfinite
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from coopkit.tables.coop_log import logs_in, read_log
from coopkit.tables.estimates import calibration_error
from coopkit.tables.naming import differing
from coopkit.utils.config import Settings, read_settings
from coopkit.utils.errors import DataError
from coopkit.utils.files import read_json
from coopkit.utils.run_files import CODE, CONFIG, FORMAT, IDENTITY, LATER_KEYS, PREDICTIONS, RESULTS

# Runs that differ only in these keys count as seeds of one setting.
INCIDENTAL = frozenset(
    {
        *("SEED", "OUTPUT_DIR", "RESUME", "VERBOSE", "USE_CUDA", "EVAL_ONLY", "MODEL_DIR", "DATASET.ROOT"),
        *("DATALOADER.NUM_WORKERS", "DATALOADER.TEST.BATCH_SIZE", "TRAIN.PRINT_FREQ", "TRAIN.CHECKPOINT_FREQ"),
        *("TRAIN.CAPTURE", "DATASET.SKIP_UNREADABLE", "DATASET.SKIP_UNLABELLED", "DATASET.IMAGES"),
        *("DATASET.PATH_COLUMN", "DATASET.LABEL_COLUMN", "DATASET.SPLIT_COLUMN", "DATASET.GROUP_COLUMN"),
        *("TEST.CACHE_MB", "TEST.PER_CLASS_RESULT", "TEST.COMPUTE_CMAT", "TEST.NO_TEST"),
    }
)
NAME, CLASSES, SHOTS = "DATASET.NAME", "DATASET.SUBSAMPLE_CLASSES", "DATASET.NUM_SHOTS"
OF_TRAINING = ("OPTIM.", "DATALOADER.TRAIN", SHOTS, "MODEL.INIT_WEIGHTS", "TEST.FINAL_MODEL")
OF_TESTING = ("TEST.", "DATASET.", "LOAD_EPOCH")
SOURCE_NAME, SOURCE_CLASSES, VAL_SHOTS, PROGRAM = "trained_on", "trained_classes", "val_shots", "program"
FIRST_INPUTS = ("backbone", "class names or descriptions", "test images", "models' folder")
SWEEP = "sweep.json"  # in the folder of a sweep's winner: the keys that were chosen on validation images


@dataclass(frozen=True, eq=False)
class Scores:
    """The per-image results of a run, as the statistics need them."""

    images: str  # a digest of the images' names, classes and order
    correct: np.ndarray
    calibration_error: float


@dataclass(frozen=True)
class RunRecord:
    folder: Path
    file: Path | None = None  # the file that the metrics came from, if there are any yet
    figures: Mapping[str, float] = field(default_factory=dict)
    config: Mapping[str, str] = field(default_factory=dict)  # every key, as a string
    digests: Mapping[str, str] = field(default_factory=dict)  # of the files that it read
    model: "RunRecord | None" = None  # the training run behind an evaluation
    skipped: Mapping[str, int] = field(default_factory=dict)  # counts of unreadable images, by stage
    results: Mapping[str, Any] = field(default_factory=dict)  # all of results.json
    swept: Sequence[str] = ()  # the keys whose values a sweep chose

    @property
    def notes(self) -> list[str]:
        """Return the caveats that must be shown with this run's figures."""
        counts = [f"{count} for {use}" for use, count in self.skipped.items() if count]
        own = [f"{self.folder} left out unreadable images: {', '.join(counts)}"] if counts else []
        return own + (self.model.notes if self.model else [])

    def figure(self, keyword: str) -> float | None:
        """Return a metric. For an evaluation run, the training time and parameter count are those of its model."""
        if keyword == "ece":
            return self.scores.calibration_error if self.scores else None
        if keyword in ("time", "parameters") and self.figures and self.config.get("MODEL_DIR"):
            return self.model.figure(keyword) if self.model else None
        return self.figures.get(keyword)

    def predictions(self) -> Iterator[dict[str, Any]]:
        """Yield the lines of predictions.jsonl, and raise at the end if any are missing."""
        file, count, total = self.folder / PREDICTIONS, 0, self.results.get("total")
        try:
            with file.open(encoding="utf-8-sig") as lines:
                for line in filter(str.strip, lines):
                    count += 1
                    yield json.loads(line)
        except OSError as error:
            raise DataError(f"Cannot read {file}: {error.strerror}. Restore it, or check its permissions.") from error
        except ValueError as error:
            raise damaged(file) from error
        if count != total:
            raise damaged(file, f": it has {count} predictions, but the run made {total}")

    @cached_property
    def scores(self) -> Scores | None:
        if not self.results or not (self.folder / PREDICTIONS).is_file():
            return None
        images, correct, confidences = sha256(), [], []
        try:
            for line in self.predictions():
                images.update(ascii((line["path"].replace("\\", "/").rsplit("/", 2)[-2:], line["class"])).encode())
                correct.append(line["class"] == line["predicted_class"])
                confidences.append(float(line["confidence"]))
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise damaged(self.folder / PREDICTIONS) from error
        return Scores(images.hexdigest(), np.array(correct), calibration_error(confidences, correct))

    @property
    def trainer(self) -> str:
        return self.config.get("TRAINER.NAME", str(self.folder.parent))

    @property
    def dataset(self) -> str:
        """The dataset's name, or the folder name for a user's own images."""
        name = self.config.get(NAME, "?")
        return Path(self.config.get("DATASET.ROOT", "")).name or name if name == "ImageFolder" else name

    @property
    def split(self) -> str:
        return self.config.get("TEST.SPLIT", "test")

    @property
    def trained(self) -> bool:
        return self.config.get("EVAL_ONLY") != "True" or bool(self.config.get("MODEL_DIR"))

    @property
    def seed(self) -> int | None:
        """The seed. For an evaluation run, it is the seed of its model."""
        stated = (self.model or self).config.get("SEED", self.folder.name.removeprefix("seed"))
        return int(stated) if stated.isdecimal() else None

    @property
    def settings(self) -> dict[str, str]:
        """The settings that affect the result, except the seed. An evaluation includes its model's training keys."""
        own = {key: value for key, value in self.config.items() if key not in INCIDENTAL}
        if not own:
            return {}
        own[VAL_SHOTS] = own.get(SHOTS, "-1") if self.split == "val" else "-1"
        if not self.trained:
            return {key: value for key, value in own.items() if not key.startswith(OF_TRAINING)}
        for key, value in (self.model or self).config.items():
            if key.startswith(OF_TRAINING):
                own[key] = value
            elif own.get(key, value) != value and not key.startswith(OF_TESTING):
                own[f"{key}_in_training"] = value
        if self.model or not self.config.get("MODEL_DIR"):
            source = (self.model or self).config
            own |= {SOURCE_NAME: source.get(NAME, "?"), SOURCE_CLASSES: source.get(CLASSES, "all")}
        if own.get("LOAD_EPOCH") == own.get("OPTIM.MAX_EPOCH") and own.get("TEST.FINAL_MODEL") != "best_val":
            own["LOAD_EPOCH"] = "0"
        return own

    @property
    def inputs(self) -> dict[str, str]:
        """The digests of the inputs that all seeds share. If a model's run is gone, its folder stands in for it."""
        by_seed: tuple[str, ...] = ("loaded model", "training images")
        if self.settings.get(VAL_SHOTS, "-1") != "-1":
            by_seed += ("test images",)
        shared = {name: digest for name, digest in self.digests.items() if not name.startswith(by_seed)}
        if self.config.get("MODEL_DIR") and not self.model:
            shared["models' folder"] = str(Path(self.config["MODEL_DIR"]).parent)
        return shared


def differing_inputs(inputs: Sequence[Mapping[str, str]]) -> list[str]:
    """Return the inputs that differ. Digests that 0.1.0 did not store are compared only where they are present."""
    stated = differing(inputs, where_stated=True)
    return [name for name in differing(inputs) if name in FIRST_INPUTS or name in stated]


def is_run(folder: Path) -> bool:
    return (folder / IDENTITY).is_file() or (folder / RESULTS).is_file() or bool(logs_in(folder))


def find_runs(folder: Path) -> Iterator[Path]:
    """Yield each run folder at any depth once, in sorted order."""
    seen = set()
    for parent, folders, _ in os.walk(folder, followlinks=True):
        path = Path(parent)
        folders[:] = [] if path.resolve() in seen else sorted(name for name in folders if not name.startswith("."))
        if path.resolve() not in seen and is_run(path):
            yield path
        seen.add(path.resolve())


def read_records(folders: Iterable[Path], test_log: bool = False) -> list[RunRecord]:
    """Read the record of each distinct run in and below `folders`."""
    runs = {run.resolve(): run for folder in folders for run in find_runs(folder)}
    return [read_record(run, test_log) for run in runs.values()]


def read_record(folder: Path, test_log: bool = False) -> RunRecord:
    """Read a run and its model's run. With `test_log`, a log that does not say whether it trained is an evaluation."""
    record = _read(folder, test_log)
    stated = record.config.get("MODEL_DIR")
    if not stated:
        return record
    places = [Path(stated)]
    if (output := Path(record.config.get("OUTPUT_DIR", ""))).is_absolute() == Path(stated).is_absolute():
        places.insert(0, Path(os.path.normpath(folder.absolute() / os.path.relpath(stated, output))))  # if both moved
    runs = (run for place in places for run in ([place.parent.parent] if place.is_file() else [place]) if is_run(run))
    model = next((_read(run, test_log) for run in runs), None)
    return replace(record, model=model if model and model.config else None)


def code_in(folder: Path) -> set[str]:
    """Return the plugin code digests of the runs directly in `folder`."""
    codes = set()
    for file in folder.glob(f"*/{IDENTITY}"):
        with suppress(DataError, LookupError, TypeError):  # a damaged run is reported when it is used
            codes.add(_read_object(file)["inputs"][CODE])
    return codes


def read_config(folder: Path) -> Settings:
    """Read a run's config. Keys added since the run was saved get their defaults, except those of other trainers."""
    stored = read_settings(folder / CONFIG) if (folder / CONFIG).is_file() else {}
    sections = {key.rpartition(".")[0] for key in stored}
    later = {key: value for key, value in LATER_KEYS.items() if key.rpartition(".")[0] in sections}
    return stored | {key: value for key, value in later.items() if key not in stored}


def damaged(file: Path, how: str = "") -> DataError:
    return DataError(f"{file} is damaged{how}. Restore it, or evaluate the run again in another folder.")


def _read(folder: Path, test_log: bool) -> RunRecord:
    if not (folder / IDENTITY).is_file() and not (folder / RESULTS).is_file():
        logs = [RunRecord(folder, file, *read_log(file, test_log)) for file in logs_in(folder)]
        latest = next((log for log in reversed(logs) if log.figures), logs[-1] if logs else RunRecord(folder))
        return replace(latest, config={**latest.config, PROGRAM: "Dassl"} if latest.config else {})
    settings = read_config(folder)
    config = {key: str(list(value) if isinstance(value, tuple) else value) for key, value in settings.items()}
    identity = _read_object(folder / IDENTITY)
    results = _read_object(folder / RESULTS)
    figures = {key: value for key, value in results.items() if isinstance(value, int | float) and isfinite(value)}
    if "accuracy" in figures:
        figures["error"] = 100 - figures["accuracy"]
    try:
        if results.get("per_class"):
            figures["average"] = fmean(row["accuracy"] for row in results["per_class"])
        if "training_seconds" in results.get("timings", {}):
            figures["time"] = float(results["timings"]["training_seconds"])
        digests, skipped = dict(identity.get("inputs", {})), dict(identity.get("skipped", {}))
        swept = list(_read_object(folder / SWEEP).get("keys", ()))
    except (LookupError, TypeError, ValueError) as error:
        raise damaged(folder) from error
    file = folder / RESULTS if results else None
    return RunRecord(folder, file, figures, config, digests, skipped=skipped, results=results, swept=swept)


def _read_object(file: Path) -> dict[str, Any]:
    if not file.is_file():
        return {}
    content = read_json(file)
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise DataError(f"{file} is not from a coopkit run. Move it away, or give another folder.")
    if content["format"] > FORMAT:
        raise DataError(f"{file} was written by a newer coopkit. Upgrade coopkit.")
    return content
