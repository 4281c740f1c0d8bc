"""Small copies of images, to embed in a page."""

import base64
import io
import os
from pathlib import Path

from PIL import ImageOps

from coopkit.utils.errors import DataError
from coopkit.utils.images import OwnPath, open_image

SIDE = 160  # pixels


class Thumbnails:
    """Makes thumbnails, reading each file only once."""

    def __init__(self) -> None:
        self._made: dict[Path, str | None] = {}

    def __call__(self, path: str | Path) -> str | None:
        """Return a data URL of the image's central square, or None if the file is missing or unreadable."""
        file = Path(path)
        if file not in self._made:
            self._made[file] = _encode(file) if os.path.isfile(file) else None  # noqa: PTH113  (this one never raises)
        return self._made[file]

    @property
    def missing(self) -> list[Path]:
        return [file for file, url in self._made.items() if url is None]


def _encode(file: Path) -> str | None:
    try:
        image = open_image(OwnPath(file))
    except DataError:
        return None
    buffer = io.BytesIO()
    ImageOps.fit(image, (min(SIDE, *image.size),) * 2).save(
        buffer, "JPEG", quality=80 if min(image.size) > SIDE else 92
    )
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
