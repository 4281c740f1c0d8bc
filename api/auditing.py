"""Checking a user's labelled images, over all of their splits."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch

from coopkit import presets
from coopkit.classifier import named_settings
from coopkit.copies import find_originals
from coopkit.datasets import Datum
from coopkit.datasets.base import SPLITS
from coopkit.engine import TRAINER_REGISTRY
from coopkit.engine.device import own_precision
from coopkit.engine.trust.bursts import folds_of
from coopkit.findings import UNREADABLE, Finding, rank_findings
from coopkit.fitting import fit_model
from coopkit.inputs import PathLike
from coopkit.labelled import data_options_of, labelled_images, source_name
from coopkit.outputs import check_output, csv_lines, write_lines
from coopkit.selection import select
from coopkit.utils.errors import ConfigError

COLUMNS = ["path", "label", "suggested", "reason"]

log = logging.getLogger("coopkit.fit")


@own_precision()
def audit(
    images: Any,
    output: PathLike | None = None,
    *,
    labels: Iterable[Any] | None = None,
    preset: str | None = None,
    backbone: str | None = None,
    overwrite: bool = False,
    settings: Mapping[str, Any] | None = None,
    **data_options: Any,
) -> list[Finding]:
    """Find likely wrong labels, strays, copies and leaks between splits, and return the most doubtful first.

    The arguments are the same as for `fit`, except that `output` is a CSV file to write the findings to.
    """
    source, options = source_name(images), data_options_of(audit, data_options)
    target = check_output(output, overwrite, [source]) if output is not None else None
    given = presets.with_preset(preset, named_settings(backbone=backbone, seed=1) | dict(settings or {}))
    if TRAINER_REGISTRY.get(given["TRAINER.NAME"]).__name__ != presets.PRESETS["default"]:
        raise ConfigError("An audit cross-validates every image, which only the presets fast and default can do.")
    with labelled_images(images, labels, options) as found:
        log.info("%s", found.summary())
        chosen = select(replace(found, train=found.items, val=[], test=[]), source, skip_unreadable=True)
        paths = [item.impath for item in chosen.train]
        kept, originals = set(paths), find_originals(paths)
        items = _with_copies_grouped(chosen.train, originals)
        assessment = fit_model(replace(chosen, train=items), given | {"DATASET.ROOT": source})[1]

    def name(path: str) -> str:
        return found.origins.get(path, str(path))

    splits = [split for split in SPLITS for item in getattr(found, split) if item.impath in kept]
    findings = rank_findings(replace(assessment, splits=splits, originals=originals), name) + [
        Finding(name(item.impath), item.classname, None, f"{UNREADABLE}: it does not open as an image", UNREADABLE)
        for item in found.items
        if item.impath not in kept
    ]
    if target:
        rows = ({column: getattr(finding, column) for column in COLUMNS} for finding in findings)
        write_lines(target, csv_lines(rows, COLUMNS), overwrite)
    return findings


def _with_copies_grouped(items: list[Datum], originals: list[int]) -> list[Datum]:
    """Put each image into one group with its copies, so that a copy with another label does not count against it.

    Images without copies or a group stay ungrouped, so they can still form bursts.
    """
    folds = folds_of(torch.tensor(originals), [item.domain for item in items]).tolist()
    sizes = Counter(folds)
    grouped = zip(items, folds, strict=True)
    return [replace(item, domain=fold + 1 if item.domain or sizes[fold] > 1 else 0) for item, fold in grouped]
