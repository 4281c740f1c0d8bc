"""The training loop."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, nullcontext

import torch
from torch import Tensor
from yacs.config import CfgNode

from coopkit.backbones import Images
from coopkit.datasets import Datum
from coopkit.engine.device import derive_seed, seeded
from coopkit.engine.loop.callbacks import Callbacks, Progress, Report, State
from coopkit.engine.loop.capture import Graphs
from coopkit.engine.loop.optim import build_optimizer, learning_rate
from coopkit.engine.method import Method
from coopkit.engine.model.model import Model
from coopkit.engine.model.settings import section
from coopkit.utils.digests import file_digests
from coopkit.utils.errors import DataError, RunError
from coopkit.utils.hardware import to_device
from coopkit.utils.logs import progress_bar
from coopkit.utils.signals import uninterrupted

FP16_TRIES = 16
SAVE_EVERY = 120.0  # seconds between saves of the resume state, within an epoch or an evaluation


def train(model: Model, items: Sequence[Datum], val: Sequence[Datum] = (), callbacks: Callbacks | None = None) -> float:
    """Train a model in place according to its settings, and return the training time in seconds. No file is written."""
    return Training(model, items, val, callbacks or Callbacks()).run()


def keeps_best(model: Model) -> bool:
    return model.method_class.has_epochs and model.settings["TEST.FINAL_MODEL"] == "best_val"


class Updater:
    """Performs one optimisation step. It does not synchronise with the device, except for fp16's overflow check."""

    def __init__(self, method: Method, optim: CfgNode, capture: bool = False) -> None:
        self.method = method
        self.optimizer = build_optimizer(method.parameters(), optim)
        self.scaler = torch.amp.GradScaler(method.backbone.device.type, enabled=method.backbone.dtype == torch.float16)
        self.graphs = Graphs(method, capture)

    def __call__(self, pixels: Tensor, labels: Tensor) -> dict[str, Tensor]:
        # An overflow halves the loss scale. Retry the step instead of skipping it, because a short run has few steps.
        for _ in range(FP16_TRIES):
            scale, scalars = self.scaler.get_scale(), self.graphs(self._pass, pixels, labels)
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()
            if self.scaler.get_scale() >= scale:
                break
        self.method.after_step()
        return scalars

    def _pass(self, pixels: Tensor, labels: Tensor) -> dict[str, Tensor]:
        labels = to_device(labels, self.method.backbone.device)
        logits, terms = self.method.losses(Images(self.method.backbone, pixels), labels)
        self.method.backward({name: self.scaler.scale(term) for name, term in terms.items()})
        terms = {name: term.detach() for name, term in terms.items()}
        accuracy = 100 * (logits.argmax(-1) == labels).float().mean()
        return {"loss": self.method.total_loss(terms), **terms, "acc": accuracy}


class Training:
    update: Updater  # created once the method has all its parameters

    def __init__(self, model: Model, items: Sequence[Datum], val: Sequence[Datum], callbacks: Callbacks) -> None:
        self.model, self.method, self.callbacks = model, model.method, callbacks
        self.train, self.val = model.examples(items), model.examples(val)
        self.seed, self.optim = model.settings["SEED"], section(model.settings, "OPTIM")
        self.epochs: int = self.optim.MAX_EPOCH
        self.validates = keeps_best(model)  # validation can be slow, so the state is saved before it too
        if self.validates and not val:
            raise DataError("TEST.FINAL_MODEL best_val needs validation images. Add some, or leave it out.")
        self.progress = Progress()

    def run(self) -> float:
        model, method = self.model, self.method
        model.class_features, model.trained_on = None, self._trained_on()
        model.extras = {}  # a warm start's labels, calibration and accuracy do not describe the new model
        if state := self.callbacks.load_state():
            self._resume(state)
        elif method.has_epochs:
            with torch.no_grad():
                self._call(method.prepare, "start")
            self._set_up()
        progress = self.progress
        if not progress.finished:
            if method.has_epochs:
                self._run_epochs()
                if progress.best:
                    method.load_state_dict(progress.best)
                with torch.no_grad():
                    self._call(method.eval().finish, "finish")
            else:
                self._call(method.fit, "fit")
            progress.finished, progress.average, progress.best = True, {}, {}
            self._save()
        model.adopt(model.checkpoint(*(progress.best_epoch, progress.best_val) if self.validates else (self.epochs,)))
        return progress.seconds

    def _trained_on(self) -> list[str] | None:
        """Return the digests of all images that the model is trained on, including those of a warm start.

        Return None if the training images of the warm-start model are unknown.
        """
        if self.model.saved and self.model.trained_on is None:
            return None
        own = file_digests([item.impath for item in (*self.train.items, *self.val.items)])
        return sorted({*own, *(self.model.trained_on or ())})

    def _call(self, hook: Callable[..., None], seed: str) -> None:
        """Call a hook that receives all images and may create parameters."""
        started = time.monotonic()
        with seeded(self.seed, seed):
            hook(self.train, self.val)
        self.method.place_parameters()
        self.method.outline()  # if the new modules cannot be saved, fail now rather than after training
        self.progress.seconds += time.monotonic() - started

    def _set_up(self) -> None:
        self.update = Updater(self.method, self.optim, self.model.settings["TRAIN.CAPTURE"])
        self.weights = self.method.epoch_weights(self.epochs)
        self.per_epoch = len(self._batches(0))

    def _resume(self, state: State) -> None:
        try:
            self.progress = progress = Progress(**state["progress"])
            self.method.rebuild(state.get("outline", {}), state["state_dict"])
            self.method.load_state_dict(state["state_dict"])
            if not progress.finished:
                self._set_up()
                self.update.optimizer.load_state_dict(state["optimizer"])
                if state["scaler"]:
                    self.update.scaler.load_state_dict(state["scaler"])
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise RunError(
                f"{self.callbacks.name} is not a resume point of this run. Remove it to train from the start."
            ) from error
        if not self.method.has_epochs:
            self.callbacks.resumed("the fitted model")
        elif progress.epoch == self.epochs or progress.batch == self.per_epoch:
            self.callbacks.resumed(f"the end of epoch {progress.epoch + bool(progress.batch)}")
        else:
            self.callbacks.resumed(f"epoch {progress.epoch + 1}, batch {progress.batch + 1}")

    def _save(self) -> None:
        method = self.method
        state = {"state_dict": method.state_dict(), "outline": method.outline(), "progress": vars(self.progress)}
        if not self.progress.finished:
            state |= {"optimizer": self.update.optimizer.state_dict(), "scaler": self.update.scaler.state_dict()}
        self.callbacks.save_state(state)

    def _run_epochs(self) -> None:
        progress, loader = self.progress, self.model.augmenting_loader
        done = progress.epoch * self.per_epoch + progress.batch
        with (
            closing(loader.together(self.train.items, self._remaining(progress.epoch, progress.batch))) as stream,
            progress_bar("training", self.epochs * self.per_epoch, done, "step") as bar,
        ):
            while progress.epoch < self.epochs:
                self._run_epoch(stream, bar.update)
                with nullcontext() if self.validates else uninterrupted():
                    self._average()
                    progress.epoch, progress.batch, progress.sums = progress.epoch + 1, 0, {}
                    if self.validates:
                        self._validate()
                    self.callbacks.epoch_ended(self.model, progress)
                    self._save()

    def _batches(self, epoch: int) -> list[list[int]]:
        labels, size = [item.label for item in self.train.items], self.model.settings["DATALOADER.TRAIN_X.BATCH_SIZE"]
        with seeded(self.seed, "order", epoch):
            return self.method.batches(labels, size)

    def _remaining(self, first_epoch: int, first_batch: int) -> Iterator[tuple[list[int], int]]:
        """Yield the batches of all remaining epochs with their seeds.

        A single stream keeps the loader's workers alive and prefetching across epochs.
        """
        for epoch in range(first_epoch, self.epochs):
            batches = self._batches(epoch)
            if len(batches) != self.per_epoch:
                raise RunError(
                    f"{type(self.method).__name__}.batches must return the same number of batches in every epoch."
                )
            view, seen = epoch % self.method.views if self.method.views else epoch, set[int]()
            for index, batch in enumerate(batches):
                again = () if seen.isdisjoint(batch) else (index,)  # a repeated image gets a new augmentation
                seen.update(batch)
                if epoch > first_epoch or index >= first_batch:
                    yield batch, derive_seed(self.seed, "views", view, *again)

    def _set_rate(self, batch: int) -> float:
        epoch = self.progress.epoch + (batch / self.per_epoch if self.optim.LR_PER_STEP else 0)
        rate = learning_rate(self.optim, epoch) * self.method.rate_factor(self.per_epoch)
        for group in self.update.optimizer.param_groups:
            group["lr"] = rate
        return rate

    def _run_epoch(self, stream: Iterator[tuple[Tensor, Tensor]], advance: Callable[[], object]) -> None:
        progress, report_every = self.progress, self.model.settings["TRAIN.PRINT_FREQ"]
        self.method.train()
        pending: list[dict[str, Tensor]] = []
        reported = saved = time.monotonic()
        between_steps = True
        try:
            for index in range(progress.batch, self.per_epoch):
                pixels, labels = next(stream)
                with uninterrupted():
                    between_steps, last, rate = False, index + 1 == self.per_epoch, self._set_rate(index)
                    with seeded(self.seed, "step", progress.epoch, index):
                        pending.append(self.update(pixels, labels))
                    advance()
                    save = time.monotonic() - saved > SAVE_EVERY or (last and self.validates)
                    if save or last or (index + 1) % report_every == 0:
                        self._report(pending, rate, len(labels), reported)
                        pending, reported = [], time.monotonic()
                    if save:
                        self._save()
                        saved = time.monotonic()
                    between_steps = True
        except KeyboardInterrupt:
            if between_steps:  # within a step, the parameters may be only partly updated
                if pending:
                    self._report(pending, rate, len(labels), reported)
                self._save()
            raise

    def _report(self, steps: list[dict[str, Tensor]], rate: float, batch_size: int, since: float) -> None:
        """Copy the scalars of several steps from the device at once, check for divergence, and report them."""
        progress, means = self.progress, []
        table = torch.stack([torch.stack(list(step.values())) for step in steps]).tolist()
        seconds = time.monotonic() - since
        progress.seconds += seconds
        for row in table:
            progress.batch += 1
            scalars = dict(zip(steps[0], row, strict=True))
            if not math.isfinite(scalars["loss"]):
                raise self._diverged(f"The loss is {scalars['loss']}")
            progress.sums = {name: progress.sums.get(name, 0.0) + value for name, value in scalars.items()}
            means.append({name: total / progress.batch for name, total in progress.sums.items()})
        if not torch.stack([p.isfinite().all() for p in self.method.parameters()]).all():
            raise self._diverged("The parameters are not finite")
        position = (progress.epoch + 1, self.epochs, progress.batch, self.per_epoch)
        self.callbacks.stepped(
            Report(*position, scalars, means, rate, batch_size, seconds / len(steps), progress.seconds)
        )

    def _diverged(self, what: str) -> RunError:
        return RunError(
            f"{what} at epoch {self.progress.epoch + 1}, batch {self.progress.batch}. Earlier checkpoints are "
            "untouched. Lower OPTIM.LR, or set PRECISION fp32."
        )

    def _average(self) -> None:
        if self.weights is None:
            return
        average, weight = self.progress.average, float(self.weights[self.progress.epoch])
        for name, tensor in self.method.state_dict().items():
            if tensor.is_floating_point():
                average[name] = average.get(name, 0.0) + weight * tensor.cpu()
        if self.progress.epoch + 1 == len(self.weights):
            self.method.load_state_dict(average, strict=False)

    def _validate(self) -> None:
        progress = self.progress
        if (accuracy := self.callbacks.validate(self.model, self.val, progress.epoch)) > progress.best_val:
            progress.best_val, progress.best_epoch = accuracy, progress.epoch
            progress.best = {name: tensor.to("cpu", copy=True) for name, tensor in self.method.state_dict().items()}
