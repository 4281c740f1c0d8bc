"""Validating all runs before the first one starts, so that bad input cannot fail a later run."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from yacs.config import CfgNode

from coopkit.backbones import Backbone
from coopkit.engine import TRAINER_REGISTRY, Classes, build_trainer
from coopkit.engine.classes import classes_of
from coopkit.engine.runs.former import FORMER_DEFAULTS, LATER_IN_RECIPES
from coopkit.protocols.experiment import BASELINE
from coopkit.protocols.listings import dataset_for
from coopkit.protocols.run import Run
from coopkit.utils.config import flatten
from coopkit.utils.errors import CoopkitError, DataError, RunError
from coopkit.utils.logs import log

SHOWN = 20


def check(runs: Sequence[Run]) -> tuple[set[Path], dict[Path, str]]:
    """Return the folders of the finished runs, and the reason for each run that its method cannot do.

    In `runs`, a training run must come before the runs that use its model. All problems with data and folders are
    reported in one error.
    """
    checker = _Checker()
    problems: dict[object, str] = {}
    with _without_repeats():
        # Baselines last, once the other runs have shown whether the backbone has a text encoder.
        for run in sorted(runs, key=lambda run: run.trainer == BASELINE):
            try:
                checker.check(run)
            except DataError as error:
                problems.setdefault(run.settings.get("DATASET.NAME"), str(error))
            except RunError as error:
                problems[run.folder] = str(error)
    if found := list(dict.fromkeys(problems.values())):
        more = [f"... and {len(found) - SHOWN} more"] if len(found) > SHOWN else []
        raise CoopkitError("\n  ".join(["No run was started.", *found[:SHOWN], *more]))
    return checker.finished, checker.impossible


class _Checker:
    def __init__(self) -> None:
        self.finished: set[Path] = set()
        self.impossible: dict[Path, str] = {}
        self.names: dict[Path, Sequence[str]] = {}
        self.class_specific: dict[str, bool] = {}
        self.backbone: Backbone | None = None
        self.recipe_values: dict[tuple[str, str], object] = {}
        self.without_text: set[str] = set()  # names of backbones

    def check(self, run: Run) -> None:
        cfg = run.cfg(with_model=bool(run.model and run.model.folder in self.finished))
        method = TRAINER_REGISTRY.get(cfg.TRAINER.NAME)
        if run.trainer == BASELINE and cfg.MODEL.BACKBONE.NAME in self.without_text:
            self.impossible[run.folder] = "This backbone has no text encoder, so there is no zero-shot result."
            return
        if not run.model:
            self._check_recipe(run, cfg)
        dataset = dataset_for(cfg)
        if run.model and not cfg.MODEL_DIR:
            dataset.split(cfg.TEST.SPLIT)
            classes = classes_of(dataset, cfg, method.uses_descriptions, method.templates)
        else:
            trainer = build_trainer(cfg, dataset)
            classes, self.backbone = trainer.classes, trainer.backbone
            if "text" not in trainer.backbone.offers:
                self.without_text.add(cfg.MODEL.BACKBONE.NAME)
            if trainer.finished:
                self.finished.add(run.folder)
        names = self.names[run.folder] = list(classes.names)
        if not method.trainable or run.folder in self.finished:
            return
        if self._try_model(cfg, classes) and run.model and self.names.get(run.model.folder, names) != names:
            reason = f"{method.__name__} learns parameters for each training class, so it cannot score other classes."
            self.impossible[run.folder] = reason

    def _check_recipe(self, run: Run, cfg: CfgNode) -> None:
        """Runs that version 0.1.0 began keep its recipes, and a table must not average them with today's."""
        settings = flatten(cfg)
        for key in (*FORMER_DEFAULTS, *LATER_IN_RECIPES):
            if key in settings and key not in run.settings:
                first = self.recipe_values.setdefault((run.trainer, key), settings[key])
                if first != settings[key]:
                    raise RunError(
                        f"Version 0.1.0 began some of the {run.trainer} runs, and the recipe's {key} has changed "
                        "since. Choose another --output, or ask only for the datasets and seeds that it began."
                    )

    def _try_model(self, cfg: CfgNode, classes: Classes) -> bool:
        """Build a model for the two longest class names, as a cheap check that the names and options are valid.

        Return whether the model is class-specific, which may depend on its options.
        """
        key = repr((cfg.TRAINER, cfg.DATASET.NAME, cfg.DATASET.SUBSAMPLE_CLASSES))
        if self.backbone and key not in self.class_specific:
            method, words = TRAINER_REGISTRY.get(cfg.TRAINER.NAME), classes.words
            labels = sorted(range(len(classes)), key=lambda label: len(words[label].encode()))[-2:]
            descriptions = [classes.descriptions[label] for label in labels] if classes.descriptions else ()
            two = replace(classes, names=[classes.names[label] for label in labels], descriptions=descriptions)
            self.class_specific[key] = method(self.backbone, two, method.options_from(cfg)).class_specific
        return self.class_specific.get(key, False)


@contextmanager
def _without_repeats() -> Iterator[None]:
    """Drop repeated log messages, because many runs read the same dataset."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        new = record.getMessage() not in seen
        seen.add(record.getMessage())
        return new

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)
