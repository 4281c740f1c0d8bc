"""Checks a verifier on labelled images, and chooses its threshold and weight."""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from coopkit.datasets import Datum
from coopkit.engine.device import own_precision, seeded
from coopkit.predictions import Evaluation, Prediction, VerifierCheck, VerifierEffect
from coopkit.utils.digests import file_digests
from coopkit.utils.errors import ConfigError, DataError
from coopkit.utils.logs import log
from coopkit.vlm import Verdict, Verifier
from coopkit.vlm.settings import WEIGHING
from coopkit.vlm.verifier import weighed

# Both run from the most cautious value to the least, so that a tie goes to the former.
THRESHOLDS = (0.0, 0.3, 0.5, 0.7, 0.9)
WEIGHTS = (8.0, 4.0, 2.0, 1.0, 0.0)
FOLDS = 10


def checkable(verifier: Verifier) -> Verifier:
    if verifier.settings.mode != "g2d" or verifier.settings.theta_low:
        raise ConfigError("The check of a verifier chooses one threshold itself. Leave out MODE and THETA_LOW.")
    return verifier


def unseen_splits(
    splits: Mapping[str, Sequence[Datum]], trained_on: Collection[str] | None, source: str
) -> dict[str, list[Datum]]:
    """Leave out the training images, on which the model is seldom unsure or wrong."""
    if trained_on is None:
        log.warning("The model does not record its training images, so some of these may be among them")
    known, unseen = set(trained_on or ()), {}
    for name, items in splits.items():
        digests = file_digests([item.impath for item in items])
        unseen[name] = [item for item, digest in zip(items, digests, strict=True) if digest not in known]
    if not any(unseen.values()):
        raise DataError(
            f"All images of {source} were used to train the model. Check the verifier on other labelled images."
        )
    if left_out := sum(map(len, splits.values())) - sum(map(len, unseen.values())):
        log.info("Left out %d image(s) that were used to train the model", left_out)
    return unseen


def check_verifier(
    verifier: Verifier,
    predictions: Sequence[Prediction],
    labels: Sequence[int],
    names: Sequence[str],
    groups: Mapping[str, str],
) -> VerifierCheck:
    """`predictions` were made without the verifier. It is asked once about each image, for all settings together."""
    settings, paths = verifier.settings, [str(prediction.path) for prediction in predictions]
    priors, truth = np.stack([prediction.probabilities for prediction in predictions]), np.array(labels)
    asking = copy.copy(verifier)
    asking.settings = replace(settings, theta_high=max(*THRESHOLDS, settings.theta_high), prior_weight=0.0)
    with own_precision(), seeded("verifier"):
        verdicts = asking.decide(paths, priors, names, progress=True)

    has_weight = settings.decoding in WEIGHING
    grid = [(threshold, weight) for threshold in THRESHOLDS for weight in (WEIGHTS if has_weight else [0.0])]
    tried = [*grid, (settings.theta_high, settings.prior_weight)]
    *rows, present = (labels_under(verdicts, priors, *pair, settings.decoding) == truth for pair in tried)
    right = np.stack(rows)  # [settings, images]; in the first row no image is routed
    folds = [groups.get(path) or digest for path, digest in zip(paths, file_digests(paths), strict=True)]
    best, expected = right.sum(1).argmax(), _effect(right[0], cross_validated(right, folds))
    chosen = {"decoding": settings.decoding, "theta_high": grid[best][0]}
    gain, standard_error = expected.rescued - expected.broken, (expected.rescued + expected.broken) ** 0.5
    return VerifierCheck(
        without=Evaluation.of(labels, priors.argmax(1).tolist(), predictions[0].classes, folds),
        present=_effect(right[0], present),
        best=_effect(right[0], right[best]),
        expected=expected,
        helps=gain > standard_error,
        best_settings=chosen | ({"prior_weight": grid[best][1]} if has_weight else {}),
    )


def labels_under(
    verdicts: Sequence[Verdict], priors: np.ndarray, threshold: float, weight: float, decoding: str
) -> np.ndarray:
    """Return the labels that a threshold and a weight would give, from verdicts that were made with the weight 0."""
    labels = priors.argmax(1)
    for row, (verdict, prior) in enumerate(zip(verdicts, priors, strict=True)):
        if float(prior.max()) < threshold and verdict.verifier and verdict.route == "verifier":
            labels[row] = weighed(verdict.verifier, prior, weight, decoding).label
    return labels


def cross_validated(right: np.ndarray, groups: Sequence[str]) -> np.ndarray:
    """Return whether each image is right under the row of `right` that does best on the other folds.

    The images of a group, such as copies or the frames of a burst, share a fold.
    """
    folds, result = np.unique(groups, return_inverse=True)[1] % FOLDS, np.empty_like(right[0])
    for fold in range(FOLDS):
        own = folds == fold
        result[own] = right[right[:, ~own].sum(1).argmax(), own]
    return result


def _effect(before: np.ndarray, after: np.ndarray) -> VerifierEffect:
    return VerifierEffect(100 * float(after.mean()), int((after & ~before).sum()), int((before & ~after).sum()))
