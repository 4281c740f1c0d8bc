"""Finding and opening pictures as people have them."""

import logging
import os
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from coopkit.utils.errors import DataError

log = logging.getLogger("coopkit")

MAX_PIXELS = 175_000_000  # just below the size at which Pillow itself refuses

# By Pillow's name. Pillow opens more, but some of those (EPS) start another program.
FORMATS = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif"),
    "MPO": (".mpo",),
    "PNG": (".png",),
    "WEBP": (".webp",),
    "HEIF": (".heic", ".heif", ".hif"),
    "AVIF": (".avif",),
    "TIFF": (".tif", ".tiff"),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "PPM": (".ppm", ".pgm", ".pbm", ".pnm"),
    "JPEG2000": (".jp2",),
}
IMAGE_SUFFIXES = tuple(suffix for suffixes in FORMATS.values() for suffix in suffixes)
NOTE_SUFFIXES = (".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".xmp", ".aae", ".yaml", ".yml")
SYSTEM_NAMES = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r"}


def is_passed_over(name: str) -> bool:
    """Whether a file or folder is hidden, or was put there by an operating system."""
    return name.startswith(".") or name.lower() in SYSTEM_NAMES


def scan_folder(folder: str | Path) -> tuple[list[str], list[str]]:
    """The sorted names of a folder's subfolders, and of its images.

    An image is a file with one of IMAGE_SUFFIXES, in any letter case. Hidden files, system files and text
    are passed over. Any other file might be a picture, so it is left out with a warning.
    """
    folders, images, others = [], [], []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                name = entry.name
                if is_passed_over(name):
                    continue
                if entry.is_dir():
                    folders.append(name)
                elif name.lower().endswith(IMAGE_SUFFIXES):
                    images.append(name)
                elif not name.lower().endswith(NOTE_SUFFIXES):
                    others.append(name)
    except OSError as error:
        raise DataError(f"Cannot list the folder {folder}: {error.strerror}. Check the path.") from error
    if others:
        log.warning("Left out %d file(s) of %s without an image suffix, such as %s", len(others), folder, min(others))
    return sorted(folders), sorted(images)


def list_images(folder: str | Path) -> list[str]:
    """The paths of all images in and below a folder, in an order that no file system changes. Links are followed."""

    def walk(path: Path, above: frozenset[Path]) -> list[str]:
        real = path.resolve()
        if real in above:  # a link that leads back up
            return []
        folders, images = scan_folder(path)
        prefix = f"{path}{os.sep}"
        found = [prefix + name for name in images]
        for name in folders:
            found += walk(path / name, above | {real})
        return found

    return walk(Path(folder), frozenset())


def open_image(path: str | Path) -> Image.Image:
    """The picture in a file, upright and in RGB. The content decides the format, not the suffix."""
    _register_heif()
    too_large = f"The image {path} has more than {MAX_PIXELS:,} pixels. Scale it down."
    unknown = f"The file {path} is not an image in a known format, or is damaged. Replace it, or save it as JPEG."
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            warnings.filterwarnings("ignore", ".*EXIF")
            with Image.open(path) as image:
                if image.format not in FORMATS:
                    raise DataError(unknown)
                if image.width * image.height > MAX_PIXELS:
                    raise DataError(too_large)
                image.load()
                return to_rgb(image)
    except DataError:
        raise
    except Image.DecompressionBombError as error:
        raise DataError(too_large) from error
    except UnidentifiedImageError as error:
        raise DataError(unknown) from error
    except Exception as error:  # decoders meet damage with OSError, SyntaxError, ValueError, EOFError and more
        cause = str(getattr(error, "strerror", None) or error).strip() or type(error).__name__
        raise DataError(f"Cannot read the image {path}: {cause}. Replace or remove it.") from error


def to_rgb(image: Image.Image) -> Image.Image:
    """A copy as a viewer shows it: turned by its EXIF tag, 8 bits deep, and with transparent parts on white."""
    if 0 in image.size:
        raise DataError("The image has no pixels. Replace or remove it.")
    image = _upright(image)
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    if image.has_transparency_data:
        return _flatten(image.convert("LA" if image.mode == "La" else "RGBA").convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _upright(image: Image.Image) -> Image.Image:
    image = image.copy()
    with suppress(Exception):  # damaged EXIF data is common, and the picture under it is whole
        ImageOps.exif_transpose(image, in_place=True)
    image.info = {key: value for key, value in image.info.items() if key == "transparency"}  # never turned twice
    return image


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit picture white."""
    values = np.nan_to_num(np.array(image, dtype=np.float32), copy=False, posinf=0, neginf=0)
    low, high = min(float(values.min()), 0), float(values.max())
    # 32-bit pictures do not say what white is: take the first usual range that holds them, or else their own.
    usual = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
    white = next((top for top in usual if low == 0 and high <= top), high)
    values -= low
    values *= 255 / ((white - low) or 1)
    return Image.fromarray(values.round().astype(np.uint8))


def _flatten(image: Image.Image) -> Image.Image:
    for background in ("white", "black"):  # black only for a white drawing, which would vanish
        flat = Image.new("RGB", image.size, background)
        flat.paste(image, mask=image)
        if flat.getextrema() != ((255, 255),) * 3:
            break
    return flat


@cache
def _register_heif() -> None:
    from pillow_heif import register_heif_opener

    register_heif_opener()
