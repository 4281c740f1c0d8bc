"""A run's evaluation, which can be stopped and continued."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from coopkit.datasets import Datum
from coopkit.engine.loop import training
from coopkit.engine.model.model import Model
from coopkit.engine.processes import from_leader, leads
from coopkit.engine.steps import Decide, Decision
from coopkit.utils.digests import digest_of
from coopkit.utils.errors import DataError
from coopkit.utils.files import read_json, write_text
from coopkit.utils.logs import log, progress_bar


@dataclass
class Decided:
    """The decisions made so far in an evaluation, and the time that they took."""

    decisions: list[Decision] = field(default_factory=list)
    seconds: float = 0.0

    def save(self, state: Path, epoch: int, batch_size: int) -> None:
        """Save only complete batches, so that a resumed evaluation has the same batch boundaries."""
        kept = len(self.decisions) // batch_size * batch_size
        if leads() and kept:
            decisions = list(map(vars, self.decisions[:kept]))
            content = {"epoch": epoch, "seconds": self.seconds, "decisions": decisions}
            write_text(state, json.dumps(content | {"checksum": _checksum(content)}))

    @classmethod
    def load(cls, state: Path, epoch: int) -> "Decided":
        """Load the saved progress. The result is empty if the file is missing, damaged or from another epoch."""
        if state.is_file():
            try:
                content = read_json(state)
                if "checksum" in content and content.pop("checksum") != _checksum(content):  # old files lack it
                    raise ValueError(state)
                if content.get("epoch", 0) == epoch:
                    return cls([Decision(**decision) for decision in content["decisions"]], float(content["seconds"]))
            except (DataError, AttributeError, LookupError, TypeError, ValueError):
                log.warning("%s is damaged, so the evaluation starts again", state)
        return cls()


def _checksum(content: dict[str, Any]) -> str:
    return digest_of(json.dumps(content))


def evaluate(model: Model, items: Sequence[Datum], state: Path, epoch: int = 0) -> Decided:
    """Return a decision for each item. An interrupted evaluation resumes from the file `state` in the run's folder.

    `epoch` is the epoch being validated, or 0 for the final evaluation.
    """
    method, steps, batch_size = model.method, model.method.steps(), model.loader.test_batch
    resumable = not any(step.whole_set for step in steps)  # a whole-set step needs all images at once
    if method.overrides("decide"):
        steps = [*steps, Decide(lambda scored: method.decide(scored, state.parent))]
    done = from_leader(lambda: Decided.load(state, epoch))
    if done.decisions:
        log.info("Continuing from image %d of %d", len(done.decisions), len(items))
    scored = model.score(items[len(done.decisions) :], steps, exact=bool(epoch))
    saved = time.monotonic()
    started = saved - done.seconds
    try:
        with progress_bar("evaluating", len(items), len(done.decisions), "image") as bar:
            for scores in scored:
                done.decisions += scores.decisions
                done.seconds = time.monotonic() - started
                bar.update(len(scores))
                if resumable and time.monotonic() - saved > training.SAVE_EVERY:
                    done.save(state, epoch, batch_size)
                    saved = time.monotonic()
    except KeyboardInterrupt:
        if resumable:
            done.save(state, epoch, batch_size)
        raise
    return done
