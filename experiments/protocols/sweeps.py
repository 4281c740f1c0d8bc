"""Choosing a method's settings on validation images, and testing only the winner."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from math import isnan, nan
from statistics import fmean, harmonic_mean
from typing import Any

from coopkit.datasets import dataset_class
from coopkit.protocols.experiment import Experiment
from coopkit.protocols.run import Run
from coopkit.protocols.runner import Outcome
from coopkit.tables import BASE, NEW, read_record
from coopkit.tables.naming import grouped, row_name
from coopkit.tables.records import SWEEP
from coopkit.utils.errors import ConfigError
from coopkit.utils.files import write_json
from coopkit.utils.run_files import FORMAT, RESULTS

Plan = Callable[[Experiment], list[Run]]
Task = tuple[str, int]  # the training dataset and the shots; each task has its own winner

CHOOSE_ON = {"base": (BASE,), "new": (NEW,), "hm": (BASE, NEW)}
FIXED = {
    "MODEL.BACKBONE.NAME": "Run the command once for each --backbone, and `coopkit results` puts them side by side.",
    **dict.fromkeys(("TEST.SPLIT", "TEST.MAX_IMAGES", "DATASET.ROOT"), "All settings must see the same images."),
}


class Sweep:
    """Trains every combination of the values in `grid`, and scores each on the whole validation split."""

    def __init__(
        self, experiment: Experiment, plan: Plan, grid: Mapping[str, Sequence[Any]], choose_on: str = "base"
    ) -> None:
        for key in grid:
            if key in FIXED:
                raise ConfigError(f"{key} cannot be swept. {FIXED[key]}")
            if key in experiment.overrides:
                raise ConfigError(f"{key} is both set and swept. Give it only to --sweep.")
            if key in experiment.keys_without_effect:
                raise ConfigError(f"{key} has no effect on the results, so there is nothing to choose. Leave it out.")
        self.experiment, self.plan, self.keys = experiment, plan, list(grid)
        self.settings = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
        self.trials = [self._trial(setting, CHOOSE_ON[choose_on]) for setting in self.settings]
        if not self.trials[0]:
            raise ConfigError(
                "A sweep chooses on validation images, and the training dataset has none. "
                "Sweep on another dataset, and then set the chosen value here as KEY VALUE."
            )
        self.tests: list[Run] = []
        self.notes: list[str] = []

    def choose(self, outcome: Outcome) -> None:
        """After the trials, plan the winners' `tests`, which reuse the models trained in their trials.

        The highest mean over seeds wins, and the first setting wins a tie. A setting with a failed run cannot win. A
        dataset without validation images uses the setting with the best average over the other datasets.
        """
        scores = [
            {task: _score(runs, outcome) for task, runs in grouped(trial, _task).items()} for trial in self.trials
        ]
        tests = [grouped(self._tests(setting), _task) for setting in self.settings]
        for task in tests[0]:
            judges = [task] if task in scores[0] else [other for other in scores[0] if other[1] == task[1]]
            averages = (fmean(score[judge] for judge in judges) for score in scores)
            means = {n: mean for n, mean in enumerate(averages) if not isnan(mean)}
            winner = max(means, key=lambda n: round(means[n], 9), default=None)
            self.tests += tests[winner or 0][task]
            where = f"{task[0]}, {task[1]}-shot" if task[1] > 0 else task[0]
            if winner is None:
                reason = f"No setting of {self.experiment.trainer} has all its validation results on {where}."
                outcome.failed |= {run.folder: reason for run in tests[0][task]}
            else:
                images = "validation images" if task in scores[0] else "the other datasets' validation images"
                self.notes.append(f"{where}: {self._name(self.settings[winner])} was best on {images}")

    def mark_winners(self) -> None:
        """Mark the winners, so that `coopkit results` puts them in one row although their values differ."""
        for run in self.tests:
            if (run.folder / RESULTS).is_file() and not (run.folder / SWEEP).is_file():
                write_json(run.folder / SWEEP, {"format": FORMAT, "keys": self.keys})

    def _name(self, setting: Mapping[str, Any]) -> str:
        return row_name(self.experiment.row(), setting)

    def _validating(self, setting: Mapping[str, Any]) -> Experiment:
        return self.experiment.varied({**setting, "TEST.SPLIT": "val"}, self._name(setting))

    def _trial(self, setting: Mapping[str, Any], halves: Sequence[str]) -> list[Run]:
        """Return the runs that score a setting: on the training dataset and, in base-to-new, on the given halves."""
        runs = own_runs(self._validating(setting), self.plan)
        classes = halves if any(run.classes == BASE for run in runs) else ("all",)
        return [
            run for run in runs if run.classes in classes and run.dataset == _task(run)[0] and _has_val(run.dataset)
        ]

    def _tests(self, setting: Mapping[str, Any]) -> list[Run]:
        winner = replace(self.experiment.varied(setting), swept=True)
        loaded = own_runs(replace(winner, trained_by=self._validating(setting)), self.plan)
        trained = own_runs(winner, self.plan)
        return [run if _has_val(_task(run)[0]) else own for run, own in zip(loaded, trained, strict=True)]


def own_runs(experiment: Experiment, plan: Plan) -> list[Run]:
    """Return the experiment's runs, without those of the zero-shot baseline."""
    return [run for run in plan(experiment) if run.trainer == experiment.trainer]


def _task(run: Run) -> Task:
    assert run.place
    return run.place.group, (run.model or run).settings["DATASET.NUM_SHOTS"]


def _has_val(dataset: str) -> bool:
    """Return whether a dataset has validation images. One that states no sizes is checked before the first run."""
    sizes = getattr(dataset_class(dataset), "sizes", None)
    return not sizes or bool(sizes[1])


def _score(runs: Sequence[Run], outcome: Outcome) -> float:
    """Return the mean accuracy over seeds, or the harmonic mean for two halves. It is NaN if any result is missing."""
    if any(run.folder in outcome.failed or run.folder in outcome.impossible for run in runs):
        return nan
    halves = grouped(runs, lambda run: run.classes).values()
    return harmonic_mean([fmean(read_record(run.folder).figures["accuracy"] for run in half) for half in halves])
