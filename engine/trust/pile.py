"""Active learning and self-training on a set of unlabelled images (a "pile"). See docs/users/predict.md."""

import math
from dataclasses import replace
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor

from coopkit.engine.steps import Decision, Scores, Step
from coopkit.utils.logs import log

CANDIDATES, PICKS = 2048, 256  # per round: the images that are compared pairwise, and the most that are picked
FEWEST, USUAL_PILE = 30, 200  # the fewest images to adapt to, and the size above which the ridge penalty grows
ROUNDS, PENALTY, WEIGHT = 6, 1.0, 5.0
OF_SHARE = 0.25  # how far a class's predicted frequency is trusted as real, rather than treated as model bias


def worth_labelling(features: Tensor, probabilities: Tensor, unknown: Tensor, count: int) -> list[int]:
    """Return the indices of the `count` images that are most useful to label, best first.

    Each pick is uncertain, and similar to other uncertain images that earlier picks do not cover.
    """
    first, second = probabilities.topk(2).values.T
    doubt = (1 - first + second).clamp(min=1e-4)
    # Give unknown images average uncertainty. A cluster of them (a new class) is then picked, but a lone outlier is
    # not.
    if not unknown.all():
        doubt[unknown] = doubt[~unknown].mean()
    mean, generator = features.mean(0, dtype=torch.float32), torch.Generator().manual_seed(0)
    picks: list[int] = []
    while left := min(count, len(doubt)) - len(picks):
        rows = doubt.multinomial(min(CANDIDATES, len(doubt) - len(picks)), generator=generator).sort().values
        new = rows[_covering(F.normalize(features[rows] - mean, dim=1), doubt[rows], min(left, PICKS))]
        doubt[new] = 0
        picks += new.tolist()
    return picks


def _covering(features: Tensor, weights: Tensor, count: int) -> list[int]:
    """Greedy facility location, in which both the candidates and the images that they cover are weighted."""
    gains = (features @ features.T).clamp_(min=0)
    picks: list[int] = []
    for _ in range(count):
        worth = gains @ weights * weights
        worth[picks] = -1
        picks.append(int(worth.argmax()))
        gains.sub_(gains[picks[-1]].clone()).clamp_(min=0)
    return picks


class AdaptToPile(Step):
    """Refines the predictions by self-training on all images, and preserves their mean confidence.

    Unknown images are excluded, and keep their results.
    """

    whole_set = needs_features = True

    def __call__(self, scores: Scores) -> Scores:
        assert scores.features is not None
        rows = [row for row, decision in enumerate(scores.decisions) if not decision.details.get("unknown")]
        if len(rows) < FEWEST:
            log.warning("Not adapting: that needs %d images that are not unknown, and there are %d", FEWEST, len(rows))
            return scores
        confidence = fmean(scores.decisions[row].confidence for row in rows)
        adapted = _as_confident(self_trained(scores.features[rows], scores.probabilities[rows]), confidence)
        probabilities, decisions = (
            scores.probabilities.index_put((torch.tensor(rows),), adapted),
            list(scores.decisions),
        )
        for row, label, best in zip(rows, adapted.argmax(1).tolist(), adapted.amax(1).tolist(), strict=True):
            decisions[row] = Decision(label, best)
        return replace(scores.with_decisions(decisions), probabilities=probabilities)


def self_trained(features: Tensor, probabilities: Tensor) -> Tensor:
    """Return new logits [N, C]: each image's own, plus a leave-one-out ridge prediction from the others' soft labels.

    Time and memory are linear in N.
    """
    (count, classes), x = probabilities.shape, F.normalize(features, dim=1)
    x -= x.mean(0)
    x /= (x.norm() / count**0.5).clamp(min=1e-3)
    values, vectors = torch.linalg.eigh(x.T @ x)
    # After this whitening, x @ x.T is the hat matrix.
    x = x @ (vectors * (values.clamp(min=0) + PENALTY * max(1, count / USUAL_PILE)).rsqrt())
    leverage = (x.square().sum(1, keepdim=True) + 1 / count).clamp(max=0.999)
    own = probabilities.clamp(min=1e-12).log()
    logits = own = own / own.std(1).mean().clamp(min=1e-6) * (classes + 1) / (classes - 1)
    for _ in range(ROUNDS):
        spread, share = torch.std_mean(soft := logits.softmax(1), dim=0)
        others = (x @ (x.T @ (soft - share)) - leverage * (soft - share)) / (1 - leverage)
        # Without this rescaling, a rarely predicted class would lose its remaining images to other classes.
        others /= (spread / spread.mean().clamp(min=1e-9) + 0.1).sqrt()
        logits = own + WEIGHT * (others + OF_SHARE * share)
    return logits


def _as_confident(logits: Tensor, confidence: float) -> Tensor:
    """Return the probabilities at the temperature that gives this mean confidence, found by bisection."""
    low, high = -5.0, 5.0
    for _ in range(20):
        probabilities = (logits * math.exp(middle := (low + high) / 2)).softmax(1)
        low, high = (middle, high) if probabilities.amax(1).mean() < confidence else (low, middle)
    return probabilities
