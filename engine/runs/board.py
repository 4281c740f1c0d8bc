"""Scalars, hyperparameters and pictures for TensorBoard."""

import io
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL.Image import Image

from coopkit.utils.errors import RunError
from coopkit.utils.text import printable


class Board:
    """Writes TensorBoard event files directly, because TensorBoard's background writer hangs on a full disk."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.file: Path | None = None

    def write(self, rows: Sequence[tuple[int, Mapping[str, float]]]) -> None:
        """Write scalars, given as (step, {tag: value}) pairs."""
        self._append([(step, [{"tag": t, "simple_value": v} for t, v in scalars.items()]) for step, scalars in rows])

    def write_settings(self, settings: Mapping[str, Any]) -> None:
        """Write settings for the HParams dashboard, which shows them beside the last value of each scalar."""
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb

        plain = {key: v if isinstance(v, int | float) else printable(str(v)) for key, v in settings.items()}
        self._append([(0, hparams_pb(plain, trial_id=printable(str(self.folder.parent.absolute()))).value)])

    def write_image(self, tag: str, image: Image, step: int) -> None:
        image.save(png := io.BytesIO(), "PNG")
        content = {"height": image.height, "width": image.width, "encoded_image_string": png.getvalue()}
        self._append([(step, [{"tag": tag, "image": content}])])

    def _append(self, summaries: Sequence[tuple[int, Any]]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.summary_pb2 import Summary
        from tensorboard.summary.writer.record_writer import RecordWriter

        events = [] if self.file else [Event(wall_time=time.time(), file_version="brain.Event:2")]
        events += [Event(wall_time=time.time(), step=step, summary=Summary(value=values)) for step, values in summaries]
        self.file = self.file or self.folder / f"events.out.tfevents.{time.time_ns()}"
        try:
            self.folder.mkdir(exist_ok=True)
            with self.file.open("ab") as file:
                for event in events:
                    RecordWriter(file).write(event.SerializeToString())
        except OSError as error:
            raise RunError(f"Cannot write {self.file}: {error.strerror}. Free some space and run again.") from error
