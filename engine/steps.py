"""Post-processing steps for the scores, used both in runs and in `predict`."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from coopkit.datasets import Datum
from coopkit.utils.errors import RunError

UNLABELLED = -1  # the label of an item that is only to be predicted


@dataclass(frozen=True)
class Decision:
    label: int
    confidence: float
    details: dict[str, Any] = field(default_factory=dict)  # extra fields for the image's line in predictions.jsonl


@dataclass(frozen=True)
class Scores:
    """A model's results for N images. The tensors are on the CPU."""

    logits: Tensor  # [N, C]
    probabilities: Tensor  # [N, C]
    decisions: Sequence[Decision]
    features: Tensor | None = None  # the method's image features [N, D], if a step needs them
    items: Sequence[Datum] = ()  # an image that was given in memory has an empty path
    pictures: Sequence[Image | None] = ()  # the images that have no path, if a step needs them

    @classmethod
    def of(cls, logits: Tensor, features: Tensor | None = None) -> "Scores":
        """Build the scores from logits, predicting the most probable class for each image."""
        probabilities = logits.softmax(-1)
        if not probabilities.isfinite().all():
            raise RunError("The model's scores are not finite. Set PRECISION fp32, or check the checkpoint.")
        confidences, labels = probabilities.max(-1)
        return cls(logits, probabilities, list(map(Decision, labels.tolist(), confidences.tolist())), features)

    @classmethod
    def joined(cls, parts: Sequence["Scores"]) -> "Scores":
        features = [part.features for part in parts if part.features is not None]
        return cls(
            torch.cat([part.logits for part in parts]),
            torch.cat([part.probabilities for part in parts]),
            [decision for part in parts for decision in part.decisions],
            torch.cat(features) if features else None,
            [item for part in parts for item in part.items],
            [picture for part in parts for picture in part.pictures],
        )

    def __len__(self) -> int:
        return len(self.logits)

    def with_logits(self, logits: Tensor) -> "Scores":
        """Return a copy with new logits, and decisions recomputed from them. The old decisions' details are kept."""
        new = Scores.of(logits.float().cpu())
        return replace(self.with_decisions(new.decisions), logits=new.logits, probabilities=new.probabilities)

    def with_decisions(self, decisions: Iterable[Decision]) -> "Scores":
        """Return a copy with new decisions, whose details are merged into those of the old ones."""
        pairs = zip(self.decisions, decisions, strict=True)
        return replace(self, decisions=[replace(new, details=old.details | new.details) for old, new in pairs])


class Step:
    """Revises the scores of a batch of images, or of all of them at once."""

    whole_set = False  # True to be called once with all images, so that each result can depend on the other images
    needs_features = False
    needs_pictures = False
    batch_size = 0  # the batch size that `predict` should use for this step, if larger than the encoder's

    def __call__(self, scores: Scores) -> Scores:
        raise NotImplementedError

    def stream(self, batches: Iterable[Scores]) -> Iterator[Scores]:
        if self.whole_set and (batches := list(batches)):
            batches = [Scores.joined(batches)]
        yield from map(self, batches)


class Adapt(Step):
    """Computes new logits from the features [N, D] and the logits [N, C] of all the unlabelled images."""

    whole_set = needs_features = True

    def __init__(self, adapt: Callable[[Tensor, Tensor], Tensor]) -> None:
        self.adapt = adapt

    @torch.no_grad()
    def __call__(self, scores: Scores) -> Scores:
        assert scores.features is not None
        return scores.with_logits(self.adapt(scores.features, scores.logits))


class Decide(Step):
    """Wraps a function that maps a stream of (item, probabilities) to decisions. The function may read ahead."""

    def __init__(self, decide: Callable[[Iterable[tuple[Datum, Tensor]]], Iterable[Decision]]) -> None:
        self.decide = decide

    def stream(self, batches: Iterable[Scores]) -> Iterator[Scores]:
        waiting: deque[Scores] = deque()

        def scored() -> Iterator[tuple[Datum, Tensor]]:
            for scores in batches:
                waiting.append(scores)
                yield from zip(scores.items, scores.probabilities, strict=True)

        decisions = []
        for decision in self.decide(scored()):
            decisions.append(decision)
            if len(decisions) == len(waiting[0]):
                yield waiting.popleft().with_decisions(decisions)
                decisions = []


def run_steps(steps: Iterable[Step], batches: Iterable[Scores]) -> Iterator[Scores]:
    for step in steps:
        batches = step.stream(batches)
    return iter(batches)
