"""Converting users' inputs: images (paths, bytes, open files, PIL images or arrays) and class names."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, Protocol, runtime_checkable

import numpy as np
from PIL import Image

from coopkit.datasets.class_lists import read_class_list, spellings
from coopkit.utils import limits
from coopkit.utils.depth import FAINT, to_8_bits, value_range
from coopkit.utils.errors import DataError
from coopkit.utils.images import IN_MEMORY, OwnPath, decode_image, list_images, open_image, to_rgb
from coopkit.utils.logs import log


@runtime_checkable
class Array(Protocol):
    """A NumPy array, or a tensor on the CPU."""

    def __array__(self) -> np.ndarray: ...


PathLike = str | os.PathLike[str]
Bytes = bytes | bytearray | memoryview
OneImage = PathLike | Bytes | IO[bytes] | Image.Image | Array
ManyImages = OneImage | Iterable[OneImage]
ClassNames = Iterable[str] | PathLike

CHANNELS = (1, 3, 4)


def each_image(images: ManyImages) -> Iterator[Any]:
    """Yield single images, expanding folders and batches. Paths are yielded as strings, and no file is read yet."""
    parts: Any
    empty, found = [], False
    for given in images if _is_collection(images) else [images]:  # type: ignore[union-attr]
        if isinstance(given, str | os.PathLike):
            path = os.path.expanduser(given)  # noqa: PTH111 (Path would normalise it)
            parts = list_images(path) if os.path.isdir(path) else [path]  # noqa: PTH112
            if not parts:
                empty.append(path)
        else:
            parts = given if getattr(given, "ndim", 0) == 4 else [given]
        for part in parts:
            found = True
            yield part
    if empty and not found:
        raise DataError(f"The folder {empty[0]} holds no images. Check the path.")
    for folder in empty:
        log.warning("The folder %s holds no images", folder)


def image_files(images: ManyImages) -> list[str]:
    """Return the paths from `each_image`, for operations that need files. An image in memory is an error."""
    paths = []
    for image in each_image(images):
        if not isinstance(image, str):
            raise DataError(f"A {type(image).__name__} has no path. Give the paths of image files or of folders.")
        paths.append(image)
    return paths


def picture(image: Any) -> Image.Image:
    """Convert an item from `each_image` to an upright RGB image."""
    if isinstance(image, str):
        return open_image(OwnPath(image))
    if isinstance(image, Image.Image):
        return to_rgb(image)
    if isinstance(image, Bytes):
        return decode_image(bytes(image))
    if hasattr(image, "read"):
        return _from_file(image)
    if isinstance(image, Array):
        return to_rgb(_from_array(image))
    raise DataError(f"A {type(image).__name__} is not an image. Give paths, bytes, open files, PIL images or arrays.")


def class_names(classes: ClassNames) -> list[str]:
    """Return the distinct class names from an iterable, a comma-separated string or a file."""
    if isinstance(classes, str) and "," in classes and not os.path.isfile(classes):  # noqa: PTH113 (Path raises on long text)
        given = classes.split(",")
    elif isinstance(classes, str | os.PathLike):
        if not os.path.exists(file := os.path.expanduser(classes)):  # noqa: PTH110, PTH111
            raise DataError(
                f"{str(classes)!r:.200} is not a file, and names only one class. Name two or more, such as cat,dog."
            )
        given = read_class_list(Path(file))
        log.info("Read %d class names from %s, beginning with %s", len(given), file, given[:3])
    else:
        given = [str(name) for name in classes]
    given = [name for name in given if name.strip()]
    names = list(spellings(given).values())
    if len(names) < 2:
        raise DataError(f"A classifier needs two or more different classes, and has {names}. Add another.")
    if len(names) < len(given):
        log.warning("%d class name(s) repeat an earlier one, and count once", len(given) - len(names))
    return names


def _is_collection(images: object) -> bool:
    if isinstance(images, Array):  # a table's column of paths is an array too
        return getattr(images, "ndim", 0) == 1
    return isinstance(images, Iterable) and not isinstance(images, str | Bytes) and not hasattr(images, "read")


def _from_file(file: IO[bytes]) -> Image.Image:
    """Read an open file from its start, as Pillow would. The file stays open."""
    name = file.name if isinstance(getattr(file, "name", None), str) else IN_MEMORY
    content = bytearray()
    try:
        if hasattr(file, "seekable") and file.seekable():
            file.seek(0)
        while part := file.read(limits.MIB):
            content += part
            limits.check_size(f"The image {name}", len(content), "image")
    except (OSError, ValueError, TypeError) as error:
        raise DataError(f'Cannot read the image {name}: {error}. Open the file in the mode "rb".') from error
    return decode_image(bytes(content), name)


def _from_array(array: Array) -> Image.Image:
    try:
        values = np.asarray(array)
    except (TypeError, RuntimeError) as error:  # a tensor on a GPU, or one with gradients
        raise DataError(f"Cannot read an array as an image: {error}") from error
    if values.ndim == 3 and values.shape[2] not in CHANNELS and values.shape[0] in CHANNELS:
        values = values.transpose(1, 2, 0)
    if not values.size or values.ndim not in (2, 3) or (values.ndim == 3 and values.shape[2] not in CHANNELS):
        raise DataError(
            f"An array of shape {values.shape} is not an image. Give [H, W], or [H, W, C] with 1, 3 or 4 channels."
        )
    if values.dtype.kind not in "uifb" or not (values >= 0).any():
        raise DataError(f"An array of {values.dtype} does not hold pixel values. Give non-negative numbers.")
    if values.dtype.kind == "f" and values.shape[2:] == (3,) and _is_normalised(values):
        raise DataError("An array has negative colours, as if it were normalised. Give the original pixel values.")
    return to_8_bits(values)


def _is_normalised(values: np.ndarray) -> bool:
    black, white = value_range(values)
    return black < -FAINT * max(white, 1)
