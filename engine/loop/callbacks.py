"""Callbacks through which the training loop reports its progress and saves its state."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from coopkit.engine.examples import Examples
from coopkit.engine.model.model import Model

State = dict[str, Any]  # tensors and plain data, from which training can continue


@dataclass
class Progress:
    """Together with the parameters and the optimiser's state, this is all that is needed to resume training."""

    epoch: int = 0  # epochs finished
    batch: int = 0  # batches finished in the current epoch
    seconds: float = 0.0
    sums: dict[str, float] = field(default_factory=dict)  # the running sum of each logged scalar in this epoch
    average: dict[str, Tensor] = field(default_factory=dict)  # the weighted sum of the epochs' parameters so far
    # With TEST.FINAL_MODEL best_val: the best validation accuracy so far, with its epoch and parameters.
    best_val: float = -1.0
    best_epoch: int = 0
    best: dict[str, Tensor] = field(default_factory=dict)
    finished: bool = False  # whether the parameters are the final ones


@dataclass(frozen=True)
class Report:
    """Statistics of the steps since the last report. Epochs and batches count from 1."""

    epoch: int
    epochs: int
    batch: int
    batches: int  # per epoch
    latest: dict[str, float]  # the last step's loss, loss terms and accuracy
    means: list[dict[str, float]]  # for each step, the running means of those scalars in the epoch
    learning_rate: float
    batch_size: int
    step_seconds: float
    seconds: float  # total training time so far

    @property
    def steps_done(self) -> int:
        return (self.epoch - 1) * self.batches + self.batch

    @property
    def seconds_left(self) -> float:
        return (self.epochs * self.batches - self.steps_done) * self.seconds / self.steps_done


class Callbacks:
    """Hooks that the training loop calls. In a multi-process run, every process calls each hook."""

    name = "The resume point"  # what error messages call the saved state

    def load_state(self) -> State | None:
        """Return the state that `save_state` last received, if this training was started before."""
        return None

    def save_state(self, state: State) -> None:
        """Called after each epoch, every two minutes, on an interrupt, and at the end."""

    def resumed(self, position: str) -> None:
        """Called when training resumes. `position` is a text such as "epoch 2, batch 5"."""

    def stepped(self, report: Report) -> None:
        """Called every TRAIN.PRINT_FREQ steps, and at the end of an epoch."""

    def validate(self, model: Model, val: Examples, epoch: int) -> float:
        """Return the validation accuracy by which the best epoch is chosen."""
        return model.evaluate(val.items, exact=True)["accuracy"]

    def epoch_ended(self, model: Model, progress: Progress) -> None:
        """Called after validation, if there is any, and before the state is saved.

        If the method averages its parameters over epochs, the last call sees the averaged parameters.
        """
