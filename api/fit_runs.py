"""Storing the training state of `fit`, in a hidden resume file or in a run folder."""

import logging
import sys
from pathlib import Path

from yacs.config import CfgNode

from coopkit.assessment import Assessment
from coopkit.classifier import OwnImages
from coopkit.engine import Callbacks, Model, Trainer, build_trainer, train
from coopkit.engine.loop.callbacks import Report
from coopkit.engine.model.metrics import classification_metrics
from coopkit.engine.runs.evaluation import Decided
from coopkit.engine.runs.identity import Identity
from coopkit.engine.runs.results import write_results
from coopkit.engine.runs.resume_file import ResumeFile
from coopkit.engine.runs.setup import model_for
from coopkit.engine.runs.splits import choose_splits
from coopkit.trainers.ridge import Ridge
from coopkit.utils.digests import digest_of
from coopkit.utils.errors import RunError
from coopkit.utils.files import cache_dir
from coopkit.utils.logs import clock

log = logging.getLogger("coopkit.fit")


class _Reporter(Callbacks):
    def resumed(self, position: str) -> None:
        log.info("Continuing from %s", position)

    def stepped(self, report: Report) -> None:
        if not sys.stderr.isatty():  # a terminal has the progress bar
            position = (report.epoch, report.epochs, report.batch, report.batches)
            log.info("epoch %d/%d, step %d/%d, %s left", *position, clock(report.seconds_left))
        losses = " ".join(f"{name} {value:.4f}" for name, value in report.means[-1].items())
        logging.getLogger("coopkit").info("epoch %d, step %d: %s", report.epoch, report.batch, losses)


class _ResumableReporter(ResumeFile, _Reporter):
    pass


def train_resumably(dataset: OwnImages, cfg: CfgNode, target: Path | None) -> tuple[Model, ResumeFile | None]:
    """Train with a resume file, which is kept until the model is saved. It is hidden so that image scans skip it.

    A method without epochs needs no such file, because it resumes from the feature cache.
    """
    model = model_for(cfg, dataset)
    splits, state = choose_splits(dataset, model), None
    if model.method_class.has_epochs:
        identity = Identity.of(model, [*splits.train, *splits.val])
        unnamed = cache_dir() / "fits" / digest_of((identity.settings, identity.inputs))
        state = _ResumableReporter(target.with_name(f".{target.name}.resume") if target else unnamed, identity)
    _announce(model, state.path if state else None)
    train(model, splits.train, splits.val, state)
    return model, state


def train_in_folder(dataset: OwnImages, cfg: CfgNode) -> Trainer:
    try:
        run = build_trainer(cfg, dataset)
        run.recorder.listener = _Reporter()
        _announce(run.model, run.folder.path)
        run.run()
        return run
    except RunError as error:
        raise RunError(str(error).replace("another --output-dir", "another --run-dir")) from error


def _announce(model: Model, state: Path | None) -> None:
    method = model.method  # class names that are too long fail here, before anything is written
    backbones = method.backbones if isinstance(method, Ridge) else [model.backbone]
    kept = f", with its state in {state}" if state else ""
    log.info("Training %s on %s%s", type(method).__name__, " and ".join(b.name for b in backbones), kept)


def record_in_folder(run: Trainer, assessment: Assessment, training_seconds: float, seconds: float) -> None:
    """Save the calibrated model in the run folder, with the held-out predictions as the run's results."""
    model, (rows,) = run.model, assessment.reported.nonzero(as_tuple=True)
    with run.folder.lock():
        model.checkpoint(model.saved.epoch if model.saved else 0).save(run.recorder.final)
        if len(rows) and not run.folder.results():
            items, done = [assessment.items[row] for row in rows.tolist()], Decided(assessment.decisions(rows), seconds)
            labels, predicted = ([one.label for one in many] for many in (items, done.decisions))
            figures = classification_metrics(labels, predicted, model.classes.names) | run.folder.setups()[-1]
            write_results(run.folder, model, items, done, figures, training_seconds)
