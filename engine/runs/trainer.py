"""One run, from its config to its results."""

import json
import secrets
import time
from contextlib import ExitStack
from typing import Any

from yacs.config import CfgNode

from coopkit.clip.shards import process_count
from coopkit.datasets import DatasetBase, build_dataset
from coopkit.datasets.loading import explaining_dead_workers
from coopkit.engine.loop.training import train
from coopkit.engine.method import Method
from coopkit.engine.model import metrics
from coopkit.engine.model.checkpoint import POINTER
from coopkit.engine.model.model import Model
from coopkit.engine.processes import check_agreement, from_leader, leads
from coopkit.engine.runs.identity import Identity
from coopkit.engine.runs.recorder import Recorder
from coopkit.engine.runs.results import write_results
from coopkit.engine.runs.run_folder import RunFolder
from coopkit.engine.runs.setup import model_for
from coopkit.engine.runs.splits import choose_splits
from coopkit.utils import run_files as files
from coopkit.utils.config import flatten
from coopkit.utils.files import write_text
from coopkit.utils.hardware import device_name
from coopkit.utils.logs import clock, log
from coopkit.utils.signals import uninterrupted
from coopkit.utils.text import printable

# The hyperparameters that are logged to TensorBoard, in addition to the method's own keys.
COMPARED = (
    "TRAINER.NAME",
    "MODEL.BACKBONE.NAME",
    "DATASET.NAME",
    "DATASET.NUM_SHOTS",
    "DATASET.SUBSAMPLE_CLASSES",
    "SEED",
)
COMPARED_TRAINING = ("OPTIM.NAME", "OPTIM.LR", "OPTIM.MAX_EPOCH", "OPTIM.WEIGHT_DECAY", "DATALOADER.TRAIN_X.BATCH_SIZE")


class Trainer:
    """Trains and evaluates a model, and writes the output to a folder.

    The constructor only checks the model, the data and the folder. Nothing is written there until `run` is called.
    """

    def __init__(self, cfg: CfgNode, dataset: DatasetBase | None = None) -> None:
        self.started = time.monotonic()
        self.folder = RunFolder(cfg.OUTPUT_DIR)
        self.cfg = cfg = _with_seed(cfg)
        self.dataset = dataset or build_dataset(cfg)
        self.model = model = model_for(cfg, self.dataset)
        self.classes, self.backbone = model.classes, model.backbone
        splits = choose_splits(self.dataset, model)
        self.train_items, self.val_items, self.test_items = splits.train, splits.val, splits.test
        self.skipped, self._has_trained = splits.skipped, False
        self.identity = Identity.of(model, [*splits.train, *splits.val], splits.test)
        self.recorder = Recorder(self.folder, model, self.identity)
        inputs = {f"the {name}": digest for name, digest in self.identity.inputs.items()}
        machine = {"the precision": model.precision, "the kind of device": self.backbone.device.type}
        check_agreement(self.identity.settings | inputs | machine)
        from_leader(lambda: self.folder.check(self.identity))

    @property
    def method(self) -> Method:
        return self.model.method

    @property
    def finished(self) -> bool:
        return (self.folder / files.RESULTS if self.test_items else self.recorder.checkpoints / POINTER).is_file()

    def run(self, wait: bool = False) -> dict[str, Any] | None:
        """Train, test, or both, and return the content of results.json.

        An interrupted run is resumed, and finished work is not repeated. If another process is writing to the folder,
        this raises an error, or with `wait` blocks until that process has finished.
        """
        with ExitStack() as held:
            if from_leader(lambda: self._claim(held, wait)):
                return self._run()
        log.info("The run in %s has finished already", self.folder.path)
        if results := from_leader(self.folder.results):
            log.info(metrics.result_lines(results, self.cfg.TEST.PER_CLASS_RESULT))
        return results

    def trained_model(self) -> Model:
        """Return the model after `run`. If the training had already finished, it is read from its checkpoint."""
        model = self.model
        if self.train_items and not self._has_trained:
            saved = from_leader(self.recorder.read_final)
            saved.load_into(model.method, self.recorder.final)
            model.adopt(saved)
        return model

    def _claim(self, held: ExitStack, wait: bool) -> bool:
        """Return whether there is work left. If so, the folder stays locked for this run until `held` is closed."""
        if not self.finished:
            held.enter_context(self.folder.lock(wait))
        continues = self.folder.check(self.identity)  # check again, now that no other process can write
        if self.finished:
            self.folder.results()  # raises an error if the file is damaged
            self.folder.drop_resume_points()
            return False
        earlier = self.folder.setups() or (RunFolder(self.cfg.RESUME).setups() if self.cfg.RESUME else [])
        others = [setup for setup in earlier if setup != self._setup]
        identity = {"inputs": self.identity.inputs, "setups": [*others, self._setup]} | self._skipped_counts
        if RunFolder(self.cfg.RESUME or self.folder.path).keeps_former_settings():
            identity[files.FORMER] = True
        held.enter_context(self.folder.recording(self.cfg, identity, continues))
        if others:
            log.warning(
                "This run continues with %s, after %s. It will round differently from an uninterrupted run.",
                *(json.dumps(self._setup), json.dumps(others[-1])),
            )
        return True

    @property
    def _setup(self) -> dict[str, Any]:
        """The factors besides the settings that affect floating-point rounding."""
        device = device_name(self.backbone.device)
        return {"precision": self.model.precision, "device": device, "processes": process_count()}

    @property
    def _skipped_counts(self) -> dict[str, Any]:
        return {"skipped": {use: len(faults) for use, faults in self.skipped.items()}} if self.skipped else {}

    @explaining_dead_workers()
    def _run(self) -> dict[str, Any] | None:
        self._introduce()
        if leads():
            self.folder.board.write_settings(self._hyperparameters())
        training_seconds = self._train() if self.train_items else 0.0
        results = self._test(training_seconds) if self.test_items else None
        if leads():
            self.folder.drop_resume_points()
        log.info("Elapsed: %s", clock(time.monotonic() - self.started))
        return results

    def _introduce(self) -> None:
        cfg = self.cfg
        if cfg.VERBOSE:
            keys = {} if cfg.EVAL_ONLY else self._keys_in_force()
            shown = ": " * bool(keys) + ", ".join(f"{key} {value!r}" for key, value in keys.items())
            log.info("Settings in %s%s", self.folder / files.CONFIG, shown)
        log.info(
            "%s on %s: %d classes, %d training and %d %s images, seed %d",
            *(cfg.TRAINER.NAME, cfg.DATASET.NAME, len(self.classes), len(self.train_items), len(self.test_items)),
            *(cfg.TEST.SPLIT, cfg.SEED),
        )
        log.info("%s in %s on %s", cfg.MODEL.BACKBONE.NAME, self.model.precision, device_name(self.backbone.device))
        if process_count() > 1:
            log.info("%d processes share the images and classes", process_count())
        for use, faults in self.skipped.items():
            if faults:
                log.warning(
                    "Left out %d unreadable image(s) for %s:\n  %s", len(faults), use, "\n  ".join(faults.values())
                )
        if self.model.saved:
            log.info("Loading %s", self.model.source)

    def _keys_in_force(self) -> dict[str, Any]:
        cfg, method = self.cfg, self.method
        optimiser = {"OPTIM": cfg.OPTIM.NAME, "LR": cfg.OPTIM.LR} if method.has_epochs else {}
        return method.keys_in_force(flatten(cfg.TRAINER[method.section])) | optimiser

    def _hyperparameters(self) -> dict[str, Any]:
        settings, method = self.model.settings, self.method
        names = COMPARED + COMPARED_TRAINING if self.train_items and method.has_epochs else COMPARED
        own = method.keys_in_force(flatten(self.cfg.TRAINER[method.section]))
        own = {f"TRAINER.{method.section}.{key}": value for key, value in own.items()}
        own = {key: value for key, value in own.items() if key in self.identity.settings}
        return {key: settings[key] for key in names} | own | {"PRECISION": self.model.precision}

    def _train(self) -> float:
        if leads():
            write_text(self.folder / files.SHOTS, "".join(f"{printable(item.impath)}\n" for item in self.train_items))
        seconds = train(self.model, self.train_items, self.val_items, self.recorder)
        self._has_trained = True
        self.recorder.trained()
        return seconds

    def _test(self, training_seconds: float) -> dict[str, Any]:
        cfg, model, items = self.cfg, self.model, self.test_items
        epoch = (model.saved.epoch if model.saved else 0) if cfg.EVAL_ONLY else cfg.OPTIM.MAX_EPOCH
        done, figures = self.recorder.evaluate(cfg.TEST.SPLIT, items, epoch, final=True)
        entries = model.method.summarize(items, done.decisions) | figures | self._skipped_counts | self._setup
        with uninterrupted():
            return from_leader(lambda: write_results(self.folder, model, items, done, entries, training_seconds))


def build_trainer(cfg: CfgNode, dataset: DatasetBase | None = None) -> Trainer:
    return Trainer(cfg, dataset)


def _with_seed(cfg: CfgNode) -> CfgNode:
    """An unseeded run draws a seed and records it, so that it can be continued and repeated like any other."""
    if cfg.SEED >= 0:
        return cfg
    cfg = cfg.clone()
    cfg.defrost()
    earlier = RunFolder(cfg.RESUME or cfg.OUTPUT_DIR)
    cfg.SEED = from_leader(lambda: earlier.settings().get("SEED", secrets.randbelow(1 << 31)))
    cfg.freeze()
    return cfg
