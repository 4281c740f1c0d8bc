"""A run as the report lists it."""

from dataclasses import dataclass, field
from pathlib import Path

from coopkit.report.curves import Curve, read_curves
from coopkit.tables.records import RunRecord, read_record
from coopkit.utils.errors import DataError


@dataclass(frozen=True)
class ClassResult:
    name: str
    total: int
    correct: int

    @property
    def accuracy(self) -> float:
        return 100 * self.correct / self.total


@dataclass(frozen=True)
class ListedRun:
    record: RunRecord
    place: str  # its folder, relative to the runs' common parent
    classes: dict[int, ClassResult] = field(default_factory=dict)
    images: str = ""  # identifies the images that it was tested on, if it has predictions

    def setting(self, key: str, default: str = "") -> str:
        return self.record.config.get(key, default)

    @property
    def accuracy(self) -> float | None:
        return self.record.figure("accuracy")

    @property
    def status(self) -> str:
        """The reason why the run has no accuracy."""
        untested = self.setting("TEST.NO_TEST") == "True" and _training_is_over(self.record)
        return "trained, not tested" if untested else "unfinished"

    def curves(self) -> dict[str, Curve]:
        """Return the training curves. An evaluation on its model's training classes uses that model's curves."""
        run, model, classes = self.record, self.record.model, "DATASET.SUBSAMPLE_CLASSES"
        if model and (model.dataset, model.config.get(classes)) == (run.dataset, run.config.get(classes)):
            run = model
        epochs = run.config.get("OPTIM.MAX_EPOCH", "")
        return read_curves(run.folder, int(epochs) if epochs.isdecimal() and _training_is_over(run) else 0)


def read_run(folder: Path, place: str) -> ListedRun:
    try:
        record = read_record(folder)
        classes = {
            int(row["label"]): ClassResult(str(row["name"]), int(row["total"]), int(row["correct"]))
            for row in (record.results["per_class"] if record.results else ())
            if row["total"]
        }
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise DataError(f"The run in {folder} is damaged. Restore its results.json and config.yaml.") from error
    return ListedRun(record, place, classes, record.scores.images if record.scores else "")


def _training_is_over(record: RunRecord) -> bool:
    return bool(record.figures) or any(record.folder.glob("*/checkpoint"))
