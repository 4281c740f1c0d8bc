"""Opening images in advance, so that a damaged file is found before training starts."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from PIL.Image import Image

from coopkit.utils.errors import DataError
from coopkit.utils.images import open_image
from coopkit.utils.logs import progress_bar

T = TypeVar("T")

THREADS = 4  # a decoded image can take hundreds of megabytes
QUEUED = 256


def scan_images(paths: Sequence[str], keep: Callable[[Image], T], title: str = "checking") -> Iterator[T | DataError]:
    """Yield `keep(image)` for each file in order, or the DataError if the file cannot be read."""

    def look(path: str) -> T | DataError:
        try:
            return keep(open_image(path))
        except DataError as error:
            return DataError(*error.args)  # drop the traceback, whose frames keep the pixels in memory

    with ThreadPoolExecutor(min(THREADS, os.cpu_count() or 1)) as pool, progress_bar(title, len(paths)) as bar:
        for start in range(0, len(paths), QUEUED):
            for outcome in pool.map(look, paths[start : start + QUEUED]):
                bar.update()
                yield outcome


def image_faults(paths: Sequence[str], title: str = "checking") -> list[str]:
    """Return an error message for each file, or "" if the file can be read."""
    return list(map(str, scan_images(paths, lambda _: "", title)))
