"""A finished G2D run as arrays, one entry for each image."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from coopkit.tables.naming import differing
from coopkit.tables.records import RunRecord, damaged, read_config, read_records
from coopkit.utils.errors import DataError
from coopkit.utils.logs import log
from coopkit.vlm.verifier import posterior, route_of

NOT_ASKED, NO_CLASS = -2, -1
SECTION = "TRAINER.G2D."
# These keys of TRAINER.G2D do not affect the predictions, so tables ignore them.
NEUTRAL = {"ANSWERS", "ASK_ALL", "BATCH_SIZE", "CONCURRENCY", "TIMEOUT", "RETRIES"}


@dataclass
class G2DRun:
    folder: Path
    dataset: str
    settings: dict[str, Any]
    results: Mapping[str, Any]
    records: list[dict[str, Any]]  # the lines of predictions.jsonl
    setting: str = ""  # what sets it apart from the runs that it is compared with

    @cached_property
    def truth(self) -> np.ndarray:
        return np.array([record["class"] for record in self.records])

    @cached_property
    def clip(self) -> np.ndarray:
        return np.array([record["prior"]["classes"][0] for record in self.records])

    @cached_property
    def confidence(self) -> np.ndarray:
        return np.array([record["prior"]["probabilities"][0] for record in self.records])

    @cached_property
    def verifier(self) -> np.ndarray:
        return self._classes("verifier")

    @cached_property
    def generator(self) -> np.ndarray:
        return self._classes("generator")

    def answers(self, role: str) -> list[dict[str, Any]]:
        return [record[role] for record in self.records if role in record]

    def routed(self, theta_high: float, theta_low: float = 0.0) -> np.ndarray:
        """Return the predictions that a run with these thresholds would make."""
        routes = np.array([route_of(top, theta_high, theta_low) for top in self.confidence.tolist()])
        picked = np.select([routes == "verifier", routes == "generator"], [self.verifier, self.generator], self.clip)
        return np.where(picked == NO_CLASS, self.clip, picked)

    def rescored(self, prior_weight: float) -> np.ndarray:
        """Return the predictions under the decoding `score`, with the run's own high threshold."""
        predictions = self.clip.copy()
        for row in np.flatnonzero(self.confidence < self.settings["THETA_HIGH"]):
            prior, scores = self.records[row]["prior"], self.records[row].get("verifier", {}).get("scores")
            if scores is None:
                predictions[row] = NOT_ASKED
            else:
                scores = [-np.inf if score is None else score for score in scores]
                predictions[row] = prior["classes"][posterior(scores, prior["probabilities"], prior_weight).argmax()]
        return predictions

    def accuracy(self, predictions: np.ndarray, rows: Any = slice(None)) -> float | None:
        """Return the accuracy in percent, or None if it needs an answer that the run did not ask for."""
        chosen = predictions[rows]
        if not len(chosen) or (chosen == NOT_ASKED).any():
            return None
        return 100 * float((chosen == self.truth[rows]).mean())

    def _classes(self, role: str) -> np.ndarray:
        classes = (record[role]["class"] if role in record else NOT_ASKED for record in self.records)
        return np.array([NO_CLASS if index is None else index for index in classes])


def find_runs(folders: Sequence[str | Path]) -> list[G2DRun]:
    """Return the finished G2D runs in and below `folders`."""
    runs: dict[Path, G2DRun] = {}
    for folder in folders:
        records = read_records([Path(folder).expanduser()])
        found = {record.folder.resolve(): run for record in records if (run := _of_g2d(record))}
        if not found:
            raise DataError(f"{folder} holds no finished G2D run. Give a run's output folder, or a folder above it.")
        runs |= found
    _name_settings(list(runs.values()))
    return list(runs.values())


def _of_g2d(record: RunRecord) -> G2DRun | None:
    folder, results = record.folder, record.results
    if "g2d" not in results:
        if record.trainer == "G2D":
            log.warning("Left out %s, which is unfinished", folder)
        return None
    cfg = read_config(folder)
    own = {key.removeprefix(SECTION): value for key, value in cfg.items() if key.startswith(SECTION)}
    settings = {key: value for key, value in own.items() if key not in NEUTRAL}
    try:
        settings |= {"BACKBONE": cfg["MODEL.BACKBONE.NAME"], "TEMPLATE": cfg["DATASET.PROMPT"]}
        settings |= {"SPLIT": results["split"], "MAX_IMAGES": cfg["TEST.MAX_IMAGES"], "CLASSES": results["classes"]}
        return G2DRun(folder, results["dataset"], settings, results, list(record.predictions()))
    except KeyError as error:
        raise damaged(folder) from error


def _name_settings(runs: list[G2DRun]) -> None:
    """Runs are never pooled: those that differ in nothing that is listed get their folder's name."""
    keys = differing([run.settings for run in runs])
    seen = set()
    for run in runs:
        run.setting = ", ".join(f"{key} {run.settings.get(key)}" for key in keys)
        if (run.setting, run.dataset) in seen:
            run.setting = f"{run.setting} ({run.folder})".strip()
        seen.add((run.setting, run.dataset))
