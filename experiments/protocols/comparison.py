"""Comparing several methods under one protocol in one table, optionally with a sweep for each."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from coopkit.engine.runs.setup import RECIPES
from coopkit.protocols.experiment import BASELINE, Experiment
from coopkit.protocols.run import Run
from coopkit.protocols.runner import Outcome, execute, table_of
from coopkit.protocols.sweeps import Plan, Sweep, own_runs
from coopkit.tables import Table, View
from coopkit.tables.naming import grouped
from coopkit.utils.errors import ConfigError, unknown_name

T = TypeVar("T")


class Comparison:
    """`shared` holds the common settings. Its recipe and TRAINER keys apply only to the trainers that have them."""

    def __init__(
        self,
        shared: Experiment,
        trainers: Sequence[str],
        plan: Plan,
        grid: Mapping[str, Sequence[Any]] | None = None,
        choose_on: str = "base",
    ) -> None:
        grid, everyone = grid or {}, _with_recipes([replace(shared, trainer=trainer) for trainer in trainers])
        self.experiments = [replace(each, overrides=_meant_for(each, everyone, each.overrides)) for each in everyone]
        self.sweeps = {
            each.trainer: Sweep(each, plan, own, choose_on)
            for each in self.experiments
            if (own := {key: values for key, values in _meant_for(each, everyone, grid).items() if _reads(each, key)})
        }
        if unused := [key for key in grid if not any(key in sweep.keys for sweep in self.sweeps.values())]:
            raise ConfigError(f"{unused[0]} has no effect on {' or '.join(trainers)}, so it cannot be swept.")
        self.validates = shared.validates
        self.baseline = [] if BASELINE in trainers else [r for r in plan(self.experiments[0]) if r.trainer == BASELINE]
        self.unswept = {e.trainer: own_runs(e, plan) for e in self.experiments if e.trainer not in self.sweeps}
        self.outcome = Outcome()

    @property
    def trials(self) -> list[Run]:
        return _by_dataset([run for sweep in self.sweeps.values() for trial in sweep.trials for run in trial])

    @property
    def runs(self) -> list[Run]:
        """The runs in the table. A sweep's winners are included only after `execute`."""
        runs = [run for run in self.baseline if run.folder not in self.outcome.impossible]
        for trainer in (each.trainer for each in self.experiments):
            if sweep := self.sweeps.get(trainer):
                runs += [run for trial in sweep.trials for run in trial] if self.validates else sweep.tests
            else:
                runs += self.unswept[trainer]
        return _by_dataset(runs)

    def execute(self, devices: Sequence[str | int] = (), plugins: Sequence[str] = ()) -> Outcome:
        self.outcome = outcome = execute([*self.runs, *self.trials], devices, plugins)
        if self.sweeps and not self.validates:
            for sweep in self.sweeps.values():
                sweep.choose(outcome)
            winners = [run for sweep in self.sweeps.values() for run in sweep.tests if run.folder not in outcome.failed]
            tested = execute(winners, devices, plugins)
            outcome.failed |= tested.failed
            outcome.impossible |= tested.impossible
            for sweep in self.sweeps.values():
                sweep.mark_winners()
        return outcome

    def table(self, title: str = "", view: View | None = None) -> Table:
        """Build the table. The default reference is the first trainer, or zero-shot CLIP if there is only one."""
        view = view or View()
        if len(self.experiments) > 1:
            view = replace(view, against=view.against or self.experiments[0].row())
        table = table_of(self.runs, self.outcome, title, view)
        table.notes += [note for sweep in self.sweeps.values() for note in sweep.notes]
        return table

    def validation_table(self, title: str = "") -> Table:
        """Return the validation results that the sweeps used to choose, with a row for each setting."""
        return table_of(self.trials, self.outcome, title, View(compares=False))


def _with_recipes(experiments: list[Experiment]) -> list[Experiment]:
    """A trainer that lacks the named recipe keeps the protocol's."""
    if not (recipe := experiments[0].recipe):
        return experiments
    if experiments[0].config_file:
        raise ConfigError("A config file replaces the recipe. Give either --recipe or --config-file.")
    shipped = [
        {file.name.split(".")[0] for cls in each.method.__mro__ for file in (RECIPES / cls.__name__).glob("*.yaml")}
        for each in experiments
    ]
    if not any(recipe in names for names in shipped):
        raise unknown_name("recipe", recipe, set().union(*shipped) or ["default"])
    return [each if recipe in own else replace(each, recipe="") for each, own in zip(experiments, shipped, strict=True)]


def _meant_for(experiment: Experiment, everyone: Sequence[Experiment], settings: Mapping[str, T]) -> dict[str, T]:
    """Drop the keys of the other trainers. A key that belongs to no trainer stays, and is then reported as unknown."""
    others = {each.method.section for each in everyone} - {experiment.method.section}
    prefixes = tuple(f"TRAINER.{section}." for section in others)
    return {key: value for key, value in settings.items() if not key.startswith(prefixes)}


def _reads(experiment: Experiment, key: str) -> bool:
    """Return whether the key affects the method. One without a training loop ignores the loop's keys."""
    method = experiment.method
    return (method.trainable and method.has_epochs) or not key.startswith(("OPTIM.", "DATALOADER.TRAIN", "TRAIN."))


def _by_dataset(runs: Sequence[Run]) -> list[Run]:
    return [run for group in grouped(runs, lambda run: run.place and run.place.group).values() for run in group]
