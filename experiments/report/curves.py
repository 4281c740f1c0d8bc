"""A run's training curves, from its TensorBoard files."""

import math
import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from coopkit.utils.run_files import LOG

POINTS = 100  # the most points in a curve
BATCHES = re.compile(r"epoch \[\d+/\d+\] batch \[\d+/([1-9]\d*)\]")

Curve = list[tuple[float, float]]  # epoch, value


def read_curves(folder: Path, finished_epochs: int) -> dict[str, Curve]:
    """Return one point per epoch for each tag. Training scalars are running means, so each epoch's last is used."""
    scalars: dict[str, dict[int, float]] = defaultdict(dict)
    for file in sorted(folder.glob("tensorboard/events.out.tfevents.*")):  # a resumed run's later file wins
        for event in _events(file):
            for value in event.summary.value:
                if math.isfinite(value.simple_value):
                    scalars[value.tag][event.step] = value.simple_value
    if "train/loss" not in scalars:
        return {}
    last = max(scalars["train/loss"])
    per_epoch = (last + 1) // finished_epochs if finished_epochs else _batches_in_log(folder / LOG)
    curves = {}
    for tag, values in scalars.items() if per_epoch else ():
        if tag.startswith("train/"):
            ends = sorted(step for step in values if (step + 1) % per_epoch == 0 or step == last)
            curves[tag] = _thinned([((step + 1) / per_epoch, values[step]) for step in ends])
        elif tag == "val/accuracy":
            curves[tag] = _thinned([(epoch + 1, value) for epoch, value in sorted(values.items())])
    return {tag: curve for tag, curve in curves.items() if curve}


def _thinned(curve: Curve) -> Curve:
    if len(curve) <= POINTS:
        return curve
    return [curve[n * (len(curve) - 1) // (POINTS - 1)] for n in range(POINTS)]


def _batches_in_log(file: Path) -> int:
    """Return the batches per epoch from the log, which is the only record of them for an unfinished run."""
    with suppress(OSError), file.open(encoding="utf-8", errors="replace") as lines:
        return next((int(match[1]) for line in lines if (match := BATCHES.search(line))), 0)
    return 0


def _events(file: Path) -> Iterator[Any]:
    """Yield the events up to the first incomplete one. TensorBoard's reader is slow, as it checksums in Python."""
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event

    with suppress(OSError, DecodeError, struct.error):
        data, start = file.read_bytes(), 0
        while (end := start + 12 + struct.unpack_from("<Q", data, start)[0]) + 4 <= len(data):
            yield Event.FromString(data[start + 12 : end])  # a record is a length, a checksum, the event and a checksum
            start = end + 4
