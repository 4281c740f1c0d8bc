"""Measuring a fitted model's accuracy on held-out images, and calibrating it on them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import torch
import torch.nn.functional as F
from torch import Tensor

from coopkit.copies import find_originals
from coopkit.datasets import Datum
from coopkit.datasets.image_folder import LabelledImages
from coopkit.engine import Decision, Model, Scores, Step
from coopkit.engine.classes import PHOTO
from coopkit.engine.trust.bursts import find_bursts, folds_of
from coopkit.engine.trust.calibration import Calibration, OutOfFold, calibrate
from coopkit.predictions import Evaluation, HeldOut
from coopkit.trainers.ridge import Ridge
from coopkit.utils.digests import file_digests
from coopkit.utils.logs import log, progress_bar

SPLIT, FOLDS, FIFTH = "the test split", "cross-validation", "a held-out fifth"


@dataclass(frozen=True)
class Assessment:
    items: list[Datum]  # the training images, then those of the test split or the held-out fifth
    scored: OutOfFold  # the items' features, folds and logits
    reported: Tensor  # [N], boolean: the items that `held_out` counts
    calibration: Calibration
    strangeness: Tensor  # [N]: the distance to the training images of other folds; above 1, an image counts as unknown
    held_out: HeldOut | None
    splits: list[str]  # each item's split in the user's data
    scenes: Tensor  # [N]: the index of the first item of each item's burst or group, across splits
    originals: list[int] | None  # the index of the first copy of each item, or None if copies were not searched for

    def decisions(self, rows: Tensor) -> list[Decision]:
        """Return the calibrated held-out predictions for the items at `rows`."""
        logits, strangeness = self.scored.logits[rows], self.strangeness[rows]
        confidences = self.calibration(logits, strangeness)[1]
        details = [{"unknown": unknown} for unknown in (strangeness > 1).tolist()]
        return list(map(Decision, logits.argmax(1).tolist(), confidences.tolist(), details))


class _KeepFeatures(Step):
    needs_features = True

    def __call__(self, scores: Scores) -> Scores:
        return scores


def assess(model: Model, images: LabelledImages, source: str, seen: Collection[str] | None) -> Assessment:
    """Evaluate and calibrate a model that has just been trained on `images.train`.

    `source` says where `images.test` came from. `seen` holds the digests of the images that the initial weights were
    trained on, or is None if they are unknown.
    """
    train, test, method = images.train, images.test, model.method
    own = method.out_of_fold if isinstance(method, Ridge) else None
    own = own or score(model, train, tested=False)
    scored = _joined(own, score(model, test, tested=True)) if test else own
    items = [*train, *test]
    in_test = torch.arange(len(items)) >= len(train)

    usable = torch.ones(len(items), dtype=torch.bool)
    if seen is None:
        usable = in_test.clone()
    elif seen:
        spoilt = torch.tensor([digest in seen for digest in file_digests([item.impath for item in items])])
        usable = ~torch.isin(scored.folds, scored.folds[spoilt])
    splits, scenes, originals = ["train"] * len(items), scored.folds, None
    if test and source == SPLIT:
        splits[len(train) :], originals = ["test"] * len(test), find_originals([item.impath for item in items])
        scenes = folds_of(find_bursts(scored.features, scored.labels), [item.domain for item in items])
        copies = in_test & (torch.tensor(originals) < len(train))
        _warn_of_leaks(images, copies, in_test & (scenes < len(train)) & ~copies)
        usable &= ~copies
    scored = replace(scored, tested=scored.tested & usable)
    reported = scored.tested & in_test
    if not reported.any():
        reported, source = scored.tested, FIFTH if method.has_epochs else FOLDS

    held_out = None
    if reported.any():
        names, (rows,) = model.classes.names, torch.where(reported)
        labels, folds = scored.labels[rows].tolist(), scored.folds[rows].tolist()
        trained = Evaluation.of(labels, scored.logits.argmax(1)[rows].tolist(), names, folds)
        plain = _zero_shot(model, [items[row] for row in rows.tolist()], scored.features, rows)
        untested = tuple(names[label] for label in sorted(set(range(len(names))) - set(labels)))
        held_out = HeldOut(trained, Evaluation.of(labels, plain, names, folds) if plain else None, source, untested)
    return Assessment(items, scored, reported, *calibrate(scored, ~in_test), held_out, splits, scenes, originals)


def score(model: Model, items: Sequence[Datum], tested: bool) -> OutOfFold:
    """Compute the features and logits of images. Each burst or group among them becomes one fold."""
    features, logits = [], []
    with progress_bar("evaluating", len(items)) as bar:
        for scores in model.score(items, [*model.method.steps(), _KeepFeatures()]):
            assert scores.features is not None
            features.append(F.normalize(scores.features, dim=-1).half())
            logits.append(scores.logits)
            bar.update(len(scores))
    joined, labels = torch.cat(features), torch.tensor([item.label for item in items])
    folds = folds_of(find_bursts(joined, labels), [item.domain for item in items])
    return OutOfFold(joined, labels, folds, torch.cat(logits), torch.full([len(items)], tested))


def _joined(train: OutOfFold, test: OutOfFold) -> OutOfFold:
    test = replace(test, folds=test.folds + len(train.labels))
    return OutOfFold(*map(torch.cat, zip(vars(train).values(), vars(test).values(), strict=True)))


def _warn_of_leaks(images: LabelledImages, copies: Tensor, similar: Tensor) -> None:
    """Warn about test images that leak into training. Both masks cover the training images, then the test images."""
    messages = (
        "Not testing on %d copies of training images, such as %s",
        "%d test image(s), such as %s, share a scene or a group with a training image, which inflates the accuracy. "
        "`coopkit audit` lists them.",
    )
    for message, leaks in zip(messages, (copies, similar), strict=True):
        if paths := [item.impath for item in compress([*images.train, *images.test], leaks.tolist())]:
            log.warning(message, len(paths), images.origins.get(paths[0], paths[0]))


def _zero_shot(model: Model, items: Sequence[Datum], features: Tensor, rows: Tensor) -> list[int]:
    """Return the backbone's zero-shot predictions, or [] if it has no text encoder.

    With Ridge no image is encoded again, because its features begin with the backbone's frozen ones.
    """
    backbone = model.backbone
    if "text" not in backbone.offers:
        return []
    texts = backbone.encode_text(model.classes.prompts(model.settings["DATASET.PROMPT"] or PHOTO)).cpu()
    if isinstance(model.method, Ridge):
        frozen = features[rows, : backbone.feature_size]
    else:
        frozen = model.examples(items).features().cpu()
    return [label for part in frozen.split(1024) for label in (part.float() @ texts.T).argmax(1).tolist()]
