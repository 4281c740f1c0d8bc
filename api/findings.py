"""Finds wrong labels, strays, copies and leaks between splits in labelled images. See docs/users/audit.md."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from coopkit.assessment import Assessment
from coopkit.copies import find_originals
from coopkit.datasets.image_folder import LabelledImages
from coopkit.engine.trust.bursts import members, testable
from coopkit.engine.trust.calibration import OutOfFold
from coopkit.engine.trust.neighbours import Neighbours, nearest
from coopkit.utils.logs import log
from coopkit.utils.text import printable

WRONG, DOUBTFUL, TWO_LABELS, STRAY = "likely wrong label", "doubtful label", "two labels", "stray"
LEAK, COPY, CLOSE, UNREADABLE = "leak", "copy", "close call", "unreadable"
WORSE_LABELS, CLEAR, DOUBTS, BETTER_LABELS, LEAKS, COPIES, CLOSE_CALLS = range(7)  # tiers, in ranking order

# A label is clearly wrong if another class leads by more than CLEAR_LEAD logits, none of the NEIGHBOURS has the label,
# and at least the fraction AGREEING of them have the other class.
CLEAR_LEAD, NEIGHBOURS, AGREEING = 7.0, 8, 0.75
STRAY_NEIGHBOUR, STRAY_DISTANCE = 3, 2.0  # a stray's third neighbour is twice as far as usual for its class
STRAY_LEAD = 3.0  # a stray is ranked as if another class led by this much
LISTED = 0.15  # close calls are added until this fraction of the images is listed
MENTIONED = 5


@dataclass(frozen=True)
class Finding:
    path: str  # for an image given in memory, its row, such as "row 7"
    label: str
    suggested: str | None  # a class that fits better
    reason: str  # begins with `kind`
    kind: str
    other: str | None = None  # the image that this one is a copy of, or shares a scene with


class _Note(NamedTuple):
    row: int
    rank: tuple[int, float]  # the lowest comes first
    kind: str
    text: str
    suggested: int | None = None
    other: int | None = None


def leads(scored: OutOfFold) -> tuple[Tensor, Tensor]:
    """Return, for each image, how far the best other class leads its label in the held-out logits, and that class.

    The lead is minus infinity for an image that has no held-out prediction.
    """
    best, classes = scored.logits.topk(2)
    other = (classes[:, :1] == scored.labels[:, None]).long()
    lead = (best.gather(1, other) - scored.logits.gather(1, scored.labels[:, None]))[:, 0]
    return lead.masked_fill(~scored.tested, -math.inf), classes.gather(1, other)[:, 0]


def rank_findings(assessment: Assessment, name: Callable[[str], str] = str) -> list[Finding]:
    """Return one finding per suspect image, the most doubtful first. `name` maps a path to its display name."""
    items, notes = assessment.items, defaultdict[int, list[_Note]](list)
    classes, paths = {item.label: item.classname for item in items}, [name(item.impath) for item in items]
    originals = assessment.originals or find_originals([item.impath for item in items])
    for note in (*_doubts(assessment, classes, originals), *_repeats(assessment, paths, originals)):
        notes[note.row].append(note)
    findings = []
    for own in sorted(notes.values(), key=lambda own: min(note.rank for note in own)):
        own = sorted([note for note in own if note.kind != CLOSE] or own, key=lambda note: note.rank)
        row, reason = own[0].row, "; ".join(f"{note.kind}: {note.text}" for note in own)
        suggested = next((classes[note.suggested] for note in own if note.suggested is not None), None)
        other = next((paths[note.other] for note in own if note.other is not None), None)
        findings.append(Finding(paths[row], items[row].classname, suggested, reason, own[0].kind, other))
    return findings


def mention_clearest(assessment: Assessment, images: LabelledImages) -> None:
    scored, (lead, rivals) = assessment.scored, leads(assessment.scored)
    if not (lead > CLEAR_LEAD).any():
        return
    (rows,) = torch.where(_clearly_wrong(scored, lead, rivals, nearest(scored.features, NEIGHBOURS, scored.folds)))
    lines = []
    for row in rows[lead[rows].argsort(descending=True)][:MENTIONED].tolist():
        item, rival = assessment.items[row], images.names[rivals[row]]
        path = images.origins.get(item.impath, item.impath)
        lines.append(printable(f"  {path} is labelled {item.classname}, but looks like {rival}"))
    if lines:
        log.warning("%d label(s) look wrong. `coopkit audit` lists all suspects.\n%s", len(rows), "\n".join(lines))


def _doubts(assessment: Assessment, classes: dict[int, str], originals: list[int]) -> Iterator[_Note]:
    """Yield the notes on doubtful labels and strays.

    A copy with the same label as its original is ranked with the copies, so that it does not push other images down.
    """
    scored, (lead, rivals) = assessment.scored, leads(assessment.scored)
    around, labels = nearest(scored.features, NEIGHBOURS, scored.folds), scored.labels.tolist()
    clear, strays = _clearly_wrong(scored, lead, rivals, around).tolist(), _strays(assessment, around).tolist()
    left = math.ceil(LISTED * len(labels))
    firsts = {key: row for row, key in reversed(list(enumerate(zip(originals, labels, strict=True))))}
    for row in lead.argsort(descending=True, stable=True).tolist():
        key, own, rival = (originals[row], labels[row]), float(lead[row]), int(rivals[row])
        tier = DOUBTS if firsts[key] == row else COPIES
        if strays[row] and not clear[row]:
            yield _Note(row, (tier, -max(own, STRAY_LEAD)), STRAY, "it is unlike the other images")
        if clear[row]:
            text = f"the model and the most similar images say {classes[rival]}"
            yield _Note(row, (CLEAR if tier == DOUBTS else tier, -own), WRONG, text, rival)
        elif own > (STRAY_LEAD if strays[row] else 0):
            yield _Note(row, (tier, -own), DOUBTFUL, f"a model trained without it says {classes[rival]}", rival)
        elif own > -math.inf and left > 0 and tier == DOUBTS:
            yield _Note(row, (CLOSE_CALLS, -own), CLOSE, f"the label fits best, and {classes[rival]} comes next")
        left -= tier == DOUBTS


def _repeats(assessment: Assessment, paths: list[str], originals: list[int]) -> Iterator[_Note]:
    items, splits, lead = assessment.items, assessment.splits, leads(assessment.scored)[0].tolist()
    for rows in (rows.tolist() for rows in members(torch.tensor(originals)) if len(rows) > 1):
        by_label = {items[row].label: row for row in reversed(rows)}
        if len(by_label) > 1:
            best, *rest = sorted(by_label.values(), key=lambda row: (math.isinf(lead[row]), lead[row]))
            for row, other in ((best, rest[0]), *((row, best) for row in rest)):
                text = f"the same picture is labelled {items[other].classname} as {paths[other]}"
                tier, suggested = (BETTER_LABELS, None) if row == best else (WORSE_LABELS, items[best].label)
                yield _Note(row, (tier, -lead[row]), TWO_LABELS, text, suggested, other)
        for row in rows[1:]:
            if splits[row] != splits[first := rows[0]]:
                text = f"this {splits[row]} image is the same picture as the {splits[first]} image {paths[first]}"
                yield _Note(row, (LEAKS, 0), LEAK, text, other=first)
            elif (first := by_label[items[row].label]) != row:
                yield _Note(row, (COPIES, 0), COPY, f"the same picture as {paths[first]}", other=first)
    for row, first in enumerate(assessment.scenes.tolist()):
        if splits[row] != splits[first] and splits[row] == splits[originals[row]]:
            text = f"this {splits[row]} image shares a scene or a group with the {splits[first]} image {paths[first]}"
            yield _Note(row, (LEAKS, 1), LEAK, text, other=first)


def _clearly_wrong(scored: OutOfFold, lead: Tensor, rivals: Tensor, around: Neighbours) -> Tensor:
    labels = scored.labels[around.indices].masked_fill(around.distances.isinf(), -1)
    agreeing = (labels == rivals[:, None]).sum(1) >= AGREEING * scored.labels.bincount()[rivals].clamp(max=NEIGHBOURS)
    return (lead > CLEAR_LEAD) & agreeing & (labels != scored.labels[:, None]).all(1)


def _strays(assessment: Assessment, around: Neighbours) -> Tensor:
    """Flag the images that the model would mark unknown, and small clusters of outliers that evade that test."""
    scored, distances = assessment.scored, around.distances[:, STRAY_NEIGHBOUR - 1]
    usual = torch.empty_like(distances)
    for rows in members(scored.labels):
        usual[rows] = distances[rows].median()
    far = distances > STRAY_DISTANCE * usual.clamp(min=distances.median())
    return (far | (assessment.strangeness > 1)) & testable(scored.labels, scored.folds)
