"""Fits a classifier to a user's images, and measures its accuracy."""

import logging
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from coopkit import presets
from coopkit.assessment import FIFTH, SPLIT, Assessment, assess
from coopkit.classifier import CALIBRATION, HELD_OUT, Classifier, OwnImages, check_predicts, named_settings
from coopkit.datasets.image_folder import LabelledImages
from coopkit.datasets.loading import explaining_dead_workers
from coopkit.engine import TRAINER_REGISTRY, Model
from coopkit.engine.device import own_precision
from coopkit.engine.runs.resume_file import ResumeFile
from coopkit.engine.runs.setup import model_for
from coopkit.engine.runs.splits import training_digests
from coopkit.engine.trust.bursts import find_bursts, folds_of
from coopkit.findings import mention_clearest
from coopkit.fit_report import write_fit_report
from coopkit.fit_runs import record_in_folder, train_in_folder, train_resumably
from coopkit.inputs import PathLike
from coopkit.labelled import data_options_of, labelled_images, source_name
from coopkit.outputs import check_output
from coopkit.report.scorecard import check_report
from coopkit.selection import balanced, held_out_fifth, select
from coopkit.trainers.ridge import Ridge, pooled_layers
from coopkit.utils.config import Settings

log = logging.getLogger("coopkit.fit")


@own_precision()
def fit(
    images: Any,
    output: PathLike | None = None,
    *,
    labels: Iterable[Any] | None = None,
    preset: str | None = None,
    trainer: str | None = None,
    shots: int | None = None,
    epochs: int | None = None,
    seed: int = 1,
    prompt: str | None = None,
    descriptions: PathLike | None = None,
    backbone: str | None = None,
    hold_out: bool = True,
    skip_unreadable: bool = False,
    overwrite: bool = False,
    run_dir: PathLike | None = None,
    report: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    **data_options: Any,
) -> Classifier:
    """Fit a classifier to a folder, a table, a Hugging Face dataset, or a sequence of images with their `labels`.

    `preset` is "fast", "default" or "best". The model is saved to `output`, if given. An interrupted call resumes when
    it is repeated. `run_dir` is a folder for the run's logs and predictions, and `report` is the path of an HTML report
    to write. `settings` overrides config keys, such as PRECISION. `data_options` control how a table is read: see
    `coopkit.datasets.examples.DataOptions`.
    """
    source, options = source_name(images), data_options_of(fit, data_options)
    target = check_output(output, overwrite, (source, descriptions)) if output is not None else None
    page = check_report(report, (target, run_dir)) if report is not None else None
    named = {"shots": shots, "epochs": epochs, "seed": seed, "prompt": prompt, "backbone": backbone}
    given = presets.with_preset(preset, named_settings(trainer=trainer, **named) | dict(settings or {}))
    given = named_settings(trainer=given["TRAINER.NAME"], descriptions=descriptions) | given
    cfg = presets.fit_config(given)
    check_predicts(cfg.TRAINER.NAME)
    with labelled_images(images, labels, options) as found:
        log.info("%s", found.summary())
        chosen = select(found, source, cfg.DATASET.NUM_SHOTS, cfg.SEED, cfg.TEST.MAX_IMAGES, skip_unreadable)
        if not trainer and epochs is None and len(chosen.train) < presets.FEWEST_TUNED * len(chosen.names):
            given = presets.without_tuning(given)
        given |= {"DATASET.ROOT": source, "OUTPUT_DIR": run_dir}
        model, assessment, state = fit_model(chosen, given, hold_out, target)
        model.cache, model.settings["TEST.CACHE_MB"] = None, 0  # predicting writes no cache files, as in a loaded model
        classifier = Classifier(model)
        if target:
            classifier.save(target, overwrite)
        if state:
            state.remove()
        mention_clearest(assessment, chosen)
        if page:
            write_fit_report(page, classifier, assessment, chosen, source)
    return classifier


@explaining_dead_workers()
@torch.inference_mode(False)  # which also turns gradients on
def fit_model(
    images: LabelledImages, given: Settings, hold_out: bool = True, target: Path | None = None
) -> tuple[Model, Assessment, ResumeFile | None]:
    """Train and assess a model. The caller removes the resume file, if there is one, after saving the model."""
    method, source = TRAINER_REGISTRY.get(given["TRAINER.NAME"]), SPLIT
    given = {"TEST.CACHE_MB": presets.cache_megabytes(len(images.items))} | given
    untrained = model_for(presets.fit_config(given), OwnImages(classnames=images.names))
    seen = training_digests(untrained)
    if hold_out and not images.test:
        if not issubclass(method, Ridge):
            images, source = _with_hold_out(images, untrained, seen), FIFTH
        elif method.has_epochs:
            given = {"TRAINER.RIDGE.SPARE": True} | given
    log.info("%d images to train on, %d held out", len(images.train), len(images.test))

    items = balanced(images.train) if method.has_epochs and not issubclass(method, Ridge) else images.train
    plan = presets.schedule(presets.fit_config(given), len(items), "OPTIM.MAX_EPOCH" in given)
    cfg = presets.fit_config(plan | {"TEST.NO_TEST": True} | given)
    dataset, run, state = OwnImages(items, val=images.val, classnames=images.names), None, None
    started = time.monotonic()
    if not method.trainable:
        model = untrained
    elif cfg.OUTPUT_DIR:
        model = (run := train_in_folder(dataset, cfg)).trained_model()
    else:
        model, state = train_resumably(dataset, cfg, target)
    if isinstance(model.method, Ridge) and not model.method.out_of_fold:  # the model was loaded from an interrupted run
        model.method.finish(model.examples(items), model.examples(()))
        model.method.place_parameters()

    trained = time.monotonic()
    assessment = assess(model, images, source, seen)
    model.extras = {CALIBRATION: vars(assessment.calibration)}
    if assessment.held_out:
        model.extras[HELD_OUT] = asdict(assessment.held_out)
    if run:
        record_in_folder(run, assessment, trained - started, time.monotonic() - trained)
    model.backbone.free_text()
    return model, assessment, state


def _with_hold_out(images: LabelledImages, model: Model, seen: Collection[str] | None) -> LabelledImages:
    """Hold out a fifth of the images, for a method that is too slow to cross-validate."""
    if seen is None:
        log.warning("The warm start does not record its training images, so no images can safely be held out")
        return images
    examples = model.examples(images.train)
    layers = pooled_layers(model.backbone)
    features = torch.cat([batch.pooled(layers)[:, -1, -1] for batch, _ in examples]) if layers else examples.features()
    bursts = find_bursts(F.normalize(features.cpu(), dim=-1), examples.labels, textures=bool(layers))
    test = held_out_fifth(images.train, folds_of(bursts, [item.domain for item in images.train]), seen)
    held = set(test)
    return replace(images, train=[item for item in images.train if item not in held], test=test)
