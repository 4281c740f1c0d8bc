"""Which of a dataset's images a run trains, validates and tests on."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from coopkit.datasets import DatasetBase, Datum
from coopkit.datasets.image_folder import ImageFolder
from coopkit.engine.examples import evenly_spaced
from coopkit.engine.loop.training import keeps_best
from coopkit.engine.model.model import Model
from coopkit.engine.runs.unreadable import readable
from coopkit.utils.digests import file_digests
from coopkit.utils.errors import DataError
from coopkit.utils.files import read_text
from coopkit.utils.run_files import SHOTS


@dataclass(frozen=True)
class Splits:
    train: Sequence[Datum]
    val: Sequence[Datum]
    test: Sequence[Datum]
    skipped: dict[str, dict[str, str]]  # for each split, maps the path of an unreadable image to its error


def choose_splits(dataset: DatasetBase, model: Model) -> Splits:
    settings, method = model.settings, model.method_class
    if settings["EVAL_ONLY"]:
        dataset.test_unseen(training_digests(model), file_digests)
    train = [] if settings["EVAL_ONLY"] else dataset.split("train")
    sees_val = not method.has_epochs or method.overrides("prepare") or method.overrides("finish")
    val = dataset.split("val") if train and (keeps_best(model) or (sees_val and dataset.val)) else []
    tests = settings["EVAL_ONLY"] or not settings["TEST.NO_TEST"]
    test = evenly_spaced(dataset.split(settings["TEST.SPLIT"]), settings["TEST.MAX_IMAGES"]) if tests else []
    if not settings["DATASET.SKIP_UNREADABLE"]:
        return Splits(train, val, test, {})
    kept, faults = zip(*map(readable, (train, val, test)), strict=True)
    return Splits(kept[0], kept[1], kept[2], dict(zip(("training", "validation", "testing"), faults, strict=True)))


def training_digests(model: Model) -> set[str] | None:
    """Return the digests of the user's images that the model was trained on, or None if they are unknown."""
    if model.trained_on is not None:
        return set(model.trained_on)
    if not model.saved or model.saved.settings.get("DATASET.NAME") != ImageFolder.__name__:
        return set()
    with suppress(DataError):  # format 1 checkpoints store no digests, so use the run's list of training images
        if all(digests := file_digests(read_text(Path(model.source).parent.parent / SHOTS).splitlines())):
            return set(digests)
    return None
