"""Writes a run's training output: the log, TensorBoard scalars, checkpoints and the resume point."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from coopkit.datasets import Datum
from coopkit.engine.examples import Examples
from coopkit.engine.loop.callbacks import Callbacks, Progress, Report, State
from coopkit.engine.loop.training import keeps_best
from coopkit.engine.model import metrics
from coopkit.engine.model.checkpoint import (
    BEST,
    POINTER,
    Checkpoint,
    file_name,
    load_tensors,
    read_checkpoint,
    save_tensors,
)
from coopkit.engine.model.model import Model
from coopkit.engine.processes import from_leader, leads
from coopkit.engine.runs.confusion import confusion_picture
from coopkit.engine.runs.evaluation import Decided, evaluate
from coopkit.engine.runs.identity import Identity
from coopkit.engine.runs.run_folder import RunFolder
from coopkit.utils.errors import RunError
from coopkit.utils.files import write_text
from coopkit.utils.logs import clock, log
from coopkit.utils.run_files import EVALUATION_STATE, TRAINING_STATE


class Recorder(Callbacks):
    def __init__(self, folder: RunFolder, model: Model, identity: Identity) -> None:
        self.folder, self.model, self.identity = folder, model, identity
        self.name, self.checkpoints = str(folder / TRAINING_STATE), folder / model.method_class.checkpoint_name
        self.listener = Callbacks()  # receives the `resumed` and `stepped` calls too
        self.epochs = model.settings["OPTIM.MAX_EPOCH"]
        self.final = self.checkpoints / (BEST if keeps_best(model) else file_name(self.epochs))

    def load_state(self) -> State | None:
        return from_leader(self._stored_state)

    def save_state(self, state: State) -> None:
        if leads():
            save_tensors(self.folder / TRAINING_STATE, state)

    def resumed(self, position: str) -> None:
        log.info("Continuing from %s", position)
        self.listener.resumed(position)

    def stepped(self, report: Report) -> None:
        speed = {"lr": report.learning_rate, "images_per_second": report.batch_size / report.step_seconds}
        rows = [{f"train/{name}": value for name, value in (means | speed).items()} for means in report.means]
        if leads():
            self.folder.board.write(list(enumerate(rows, report.steps_done - len(rows))))
        log.info(
            "epoch [%d/%d] batch [%d/%d] time %.3f (%.3f) %s lr %.4e eta %s",
            *(report.epoch, report.epochs, report.batch, report.batches),
            *(report.step_seconds, report.seconds / report.steps_done),
            " ".join(f"{name} {value:.4f} ({report.means[-1][name]:.4f})" for name, value in report.latest.items()),
            *(report.learning_rate, clock(report.seconds_left)),
        )
        self.listener.stepped(report)

    def validate(self, model: Model, val: Examples, epoch: int) -> float:
        return self.evaluate("val", val.items, epoch)[1]["accuracy"]

    def epoch_ended(self, model: Model, progress: Progress) -> None:
        epoch, every = progress.epoch, model.settings["TRAIN.CHECKPOINT_FREQ"]
        if progress.best_epoch == epoch:
            self._save(model.checkpoint(epoch, progress.best_val), self.checkpoints / BEST)
        path = self.checkpoints / file_name(epoch)
        if path != self.final and (epoch == self.epochs or (every and epoch % every == 0)):
            self._save(model.checkpoint(epoch), path)

    def trained(self) -> None:
        """Save the final model, and write the pointer file that names it."""
        assert isinstance(self.model.saved, Checkpoint)
        self._save(self.model.saved, self.final)
        log.info("Finish training")
        if leads():
            write_text(self.checkpoints / POINTER, f"{self.final.name}\n")
        best = self.final.name == BEST
        log.info("Deploy the model with the best val performance" if best else "Deploy the last-epoch model")

    def evaluate(
        self, split: str, items: Sequence[Datum], epoch: int, final: bool = False
    ) -> tuple[Decided, dict[str, Any]]:
        log.info("Evaluate on the *%s* set", split)
        done = evaluate(self.model, items, self.folder / EVALUATION_STATE, 0 if final else epoch)
        labels, predictions = [item.label for item in items], [decision.label for decision in done.decisions]
        figures = metrics.classification_metrics(labels, predictions, self.model.classes.names)
        log.info(metrics.result_lines(figures, self.model.settings["TEST.PER_CLASS_RESULT"]))
        scalars = {
            "accuracy": figures["accuracy"],
            "error_rate": 100 - figures["accuracy"],
            "macro_f1": figures["macro_f1"],
            "perclass_accuracy": metrics.mean_class_accuracy(figures),
            "images_per_second": len(items) / done.seconds,
        }
        if leads():
            self.folder.board.write([(max(epoch - 1, 0), {f"{split}/{tag}": value for tag, value in scalars.items()})])
            if final:
                picture = confusion_picture(labels, predictions, self.model.classes.names)
                self.folder.board.write_image(f"{split}/confusion_matrix", picture, max(epoch - 1, 0))
        return done, figures

    def read_final(self) -> Checkpoint:
        if not self.final.is_file():
            raise RunError(f"{self.final} is missing. Restore it, or remove {self.name} to train from the start.")
        return read_checkpoint(self.final)

    def _save(self, checkpoint: Checkpoint, path: Path) -> None:
        if leads():
            checkpoint.save(path)
        log.info("Checkpoint saved to %s", path)

    def _stored_state(self) -> State | None:
        file = self.folder / TRAINING_STATE
        state = load_tensors(file) if file.is_file() else self._take_over()
        return self._upgraded(state) if state and "outline" not in state else state

    def _take_over(self) -> State | None:
        """Load the state of the interrupted run in the RESUME folder, and copy its checkpoints into this run."""
        other = RunFolder(self.model.settings["RESUME"] or self.folder.path)
        if other.path.resolve() == self.folder.path.resolve():
            return None
        if not (other / TRAINING_STATE).is_file() or not other.check(self.identity):
            raise RunError(f"{other.path} holds no unfinished training to resume. Leave out --resume to start over.")
        for path in (other / self.checkpoints.name).glob("model*.pth.tar*"):
            read_checkpoint(path).save(self.checkpoints / path.name)
        return load_tensors(other / TRAINING_STATE)

    def _upgraded(self, state: State) -> State:
        """Upgrade a format 1 state, which kept a fitted model and the best epoch's parameters only in checkpoints."""
        if state.keys() == {"seconds"}:
            return {"state_dict": self.read_final().state_dict, "progress": state | {"finished": True}}
        if isinstance(progress := state.get("progress"), dict) and progress.get("best_val", -1) >= 0:
            best = self.read_final()
            progress |= {"best": best.state_dict, "best_epoch": best.epoch}
        return state
