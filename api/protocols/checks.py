"""Finding, before the first run starts, whatever would stop a later one."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from coopkit.datasets import build_dataset
from coopkit.engine import TRAINER_REGISTRY, Classes, Trainer, build_trainer
from coopkit.engine.classes import classes_of
from coopkit.protocols.run import Run
from coopkit.utils.errors import CoopkitError, DataError, RunError
from coopkit.utils.logs import log

SHOWN = 20


def check(runs: Sequence[Run]) -> tuple[set[Path], dict[Path, str]]:
    """The folders of the finished runs, and of those that their method cannot do, with the reason.

    A model's run comes before the runs that need it. Faults of data and folders are reported all at once.
    """
    finished: set[Path] = set()
    impossible: dict[Path, str] = {}
    bound: dict[Path, Sequence[str]] = {}  # the models that can score only these class names
    problems: dict[str, str] = {}
    with _without_repeats():
        for run in runs:
            try:
                cfg = run.cfg(with_model=bool(run.model and run.model.folder in finished))
                if run.model and not cfg.MODEL_DIR:
                    dataset = build_dataset(cfg)
                    dataset.split(cfg.TEST.SPLIT)
                    names = classes_of(dataset, cfg, TRAINER_REGISTRY.get(cfg.TRAINER.NAME).uses_descriptions).names
                else:
                    trainer = build_trainer(cfg)
                    names = trainer.classes.names
                    if trainer.finished:
                        finished.add(run.folder)
                    if not cfg.EVAL_ONLY and _class_specific(trainer):
                        bound[run.folder] = names
            except (DataError, RunError) as error:
                about = run.settings.get("DATASET.NAME", "") if isinstance(error, DataError) else run.folder
                problems.setdefault(str(about), str(error))
                continue
            if run.model and list(bound.get(run.model.folder, names)) != list(names):
                impossible[run.folder] = (
                    f"{cfg.TRAINER.NAME} learns parameters for each training class, so it cannot score other classes."
                )
    if found := list(dict.fromkeys(problems.values())):
        more = [f"... and {len(found) - SHOWN} more"] if len(found) > SHOWN else []
        raise CoopkitError("\n  ".join(["No run was started.", *found[:SHOWN], *more]))
    return finished, impossible


def _class_specific(trainer: Trainer) -> bool:
    """That may depend on the method's options, so a model must say. One for two classes costs next to nothing."""
    method, classes = trainer.method_class, trainer.classes
    two = Classes(classes.names[:2], classes.template, classes.descriptions[:2], classes.dataset)
    return method(trainer.clip, two, method.options_from(trainer.cfg)).class_specific


@contextmanager
def _without_repeats() -> Iterator[None]:
    """Many runs read one dataset, and each would log the same lines about it."""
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
