"""Writes the result files of a finished evaluation."""

import json
import platform
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from coopkit.datasets import Datum
from coopkit.engine.model import metrics
from coopkit.engine.model.checkpoint import write_pickle
from coopkit.engine.model.model import Model
from coopkit.engine.runs.evaluation import Decided
from coopkit.engine.runs.run_folder import RunFolder
from coopkit.utils import run_files as files
from coopkit.utils.files import atomic_write, write_json


def write_results(
    folder: RunFolder,
    model: Model,
    items: Sequence[Datum],
    done: Decided,
    entries: dict[str, Any],
    training_seconds: float,
) -> dict[str, Any]:
    """Write the result files, and return the content of results.json, which includes `entries`.

    results.json is written last, because its presence marks the run as finished.
    """
    settings, names = model.settings, model.classes.names
    with atomic_write(folder / files.PREDICTIONS) as file:
        for item, decision in zip(items, done.decisions, strict=True):
            line = {"path": item.impath, "label": names[item.label], "prediction": names[decision.label]}
            numbers = {"confidence": decision.confidence, "class": item.label, "predicted_class": decision.label}
            file.write(json.dumps(line | numbers | decision.details).encode() + b"\n")
    if settings["TEST.COMPUTE_CMAT"]:
        matrix = metrics.confusion_matrix([i.label for i in items], [d.label for d in done.decisions], len(names))
        write_pickle(folder / "cmat.pt", matrix)
    results = {
        "format": files.FORMAT,
        "trainer": settings["TRAINER.NAME"],
        "dataset": settings["DATASET.NAME"],
        "classes": settings["DATASET.SUBSAMPLE_CLASSES"],
        "split": settings["TEST.SPLIT"],
        "seed": settings["SEED"],
        "parameters": model.learned_values,
        **entries,
        "timings": {
            "training_seconds": training_seconds,
            "evaluation_seconds": done.seconds,
            "images_per_second": len(items) / done.seconds,
        },
        "versions": {"python": platform.python_version()} | {p: version(p) for p in ("coopkit", "torch", "pillow")},
    }
    if others := folder.setups()[:-1]:
        results["continued_from"] = others
    write_json(folder / files.RESULTS, results)
    return results
