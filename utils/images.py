"""Finding and opening image files in all common formats."""

import io
import logging
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from stat import S_ISREG
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, PngImagePlugin, UnidentifiedImageError

from coopkit.utils import limits
from coopkit.utils.colour import to_srgb
from coopkit.utils.depth import to_8_bits
from coopkit.utils.errors import DataError

log = logging.getLogger("coopkit")

# The minimum side of a downscaled image: three times the usual input size, so that small crops stay sharp.
LEAST_SIDE = 672
# Images with more pixels are always downscaled, because Pillow refuses to crop much larger ones.
ALWAYS_REDUCED = 175_000_000

# The keys are Pillow's format names. Pillow supports more formats, but some of them (EPS) start another program.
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
SYSTEM_NAMES = {"thumbs.db", "ehthumbs.db", "desktop.ini", "$recycle.bin", "system volume information"}
SYSTEM_NAMES |= {"__macosx", "icon\r", "@eadir", "lost+found"}

TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
IN_MEMORY = "that was given in memory"

_LIMITS_RAISED = threading.Lock()


class OwnPath(str):
    """The path of a user's image, which `open_image` may convert and downscale. Benchmark images are left as is."""

    __slots__ = ()


def scan_folder(folder: str | Path) -> tuple[list[str], list[str]]:
    """Return the sorted names of a folder's subfolders and of its images.

    An image is a file with one of IMAGE_SUFFIXES, in any letter case. System files and text files are skipped silently.
    Hidden images, and other files that might be images, are skipped with a warning.
    """
    folders, images, others, hidden = [], [], [], []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                name, lower = entry.name, entry.name.lower()
                if lower in SYSTEM_NAMES:
                    continue
                if name.startswith("."):
                    hidden += [name] * _hides_pictures(entry)
                elif entry.is_dir():
                    folders.append(name)
                elif lower.endswith(IMAGE_SUFFIXES):
                    images.append(name)
                elif not lower.endswith(NOTE_SUFFIXES):
                    others.append(name)
    except OSError as error:
        raise DataError(f"Cannot list the folder {folder}: {error.strerror}. Check the path.") from error
    if others:
        log.warning("Left out %d file(s) of %s without an image suffix, such as %s", len(others), folder, min(others))
    if hidden:
        log.warning(
            "Left out %d hidden image(s) or image folder(s) of %s, such as %s", len(hidden), folder, min(hidden)
        )
    return sorted(folders), sorted(images)


def _hides_pictures(entry: os.DirEntry[str]) -> bool:
    """Return whether a hidden entry is an image, an iCloud placeholder for one (.NAME.icloud), or a folder of them."""
    names = [entry.name]
    with suppress(OSError):
        names = os.listdir(entry) if entry.is_dir() else names  # noqa: PTH208
    return any(n.lower().removesuffix(".icloud").endswith(IMAGE_SUFFIXES) and not n.startswith("._") for n in names)


def list_images(folder: str | Path) -> list[str]:
    """List the images in and below a folder, in the same order on every file system. Symbolic links are followed."""

    def walk(path: Path, above: frozenset[str]) -> list[str]:
        folders, images = scan_folder(path)
        prefix = f"{path}{os.sep}"
        found = [prefix + name for name in images]
        if folders:
            real = path.resolve()
            above |= {str(real), *map(str, real.parents), os.path.realpath(path.parent)}
        for name in folders:
            if os.path.realpath(path / name) in above:  # following it would include the other classes, or loop forever
                log.warning("Left out the link %s, which leads to a folder above it", path / name)
            else:
                found += walk(path / name, above)
        return found

    return walk(Path(folder), frozenset())


def open_image(path: str | Path) -> Image.Image:
    """Open an image file, upright and in RGB. The format is detected from the content, not the suffix.

    If `path` is an `OwnPath`, the image is converted from its colour profile to sRGB. A large one is also downscaled by
    an integer factor, to no less than LEAST_SIDE pixels per side.
    """
    with _explaining_damage(path):
        status = os.stat(path)  # noqa: PTH116
        if not S_ISREG(status.st_mode):  # opening a pipe would block forever
            raise DataError(f"The image {path} is not a regular file. Replace or remove it.")
        limits.check_size(path, status.st_size, "image")
        with open(path, "rb") as file:  # noqa: PTH123
            return _read(file, path, own=isinstance(path, OwnPath))


def decode_image(content: bytes, name: str = IN_MEMORY) -> Image.Image:
    """Decode the bytes of an image file, as `open_image` does for an `OwnPath`. `name` is used in messages."""
    with _explaining_damage(name):
        limits.check_size(f"The image {name}", len(content), "image")
        return _read(io.BytesIO(content), name, own=True)


def to_rgb(image: Image.Image) -> Image.Image:
    """Return a copy as a viewer shows it: rotated by its EXIF tag, in 8-bit sRGB, with transparent parts on white."""
    if 0 in image.size:
        raise DataError("The image has no pixels. Replace or remove it.")
    _check_pixels(image.width * image.height, IN_MEMORY)
    with _explaining_damage(IN_MEMORY):
        return _as_shown(_deep_picture(image, IN_MEMORY) or image.copy(), managed=True, reduced=False)


@contextmanager
def _explaining_damage(name: str | Path) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except Image.DecompressionBombError as error:
        raise _too_large(name) from error
    except MemoryError as error:
        raise DataError(f"There is not enough memory for the image {name}. Scale it down.") from error
    except Exception as error:  # for damaged files, decoders raise OSError, SyntaxError, ValueError, EOFError and more
        cause = str(getattr(error, "strerror", None) or error).strip() or type(error).__name__
        raise DataError(f"Cannot read the image {name}: {cause}. Replace or remove it.") from error


def _read(file: IO[bytes], name: str | Path, own: bool) -> Image.Image:
    _register_heif()
    with _QUIET:
        try:
            return _decode(file, name, own)
        except (Image.DecompressionBombError, ValueError):
            with _raised_limits():
                return _decode(file, name, own)


def _decode(file: IO[bytes], name: str | Path, own: bool) -> Image.Image:
    try:
        image = Image.open(file)
    except UnidentifiedImageError as error:
        file.seek(0)
        if file.read(4) not in TIFF_MARKS:
            raise _unknown(name) from error
        # Pillow cannot open TIFFs with colour floats, or with 16-bit or 64-bit floats.
        return _as_shown(_deep_tiff(file, name), own, own)
    with image:
        pixels = image.width * image.height
        if image.format not in FORMATS:
            raise _unknown(name)
        _check_pixels(pixels, name)
        reduced = own or pixels > ALWAYS_REDUCED
        if reduced and image.format in ("JPEG", "MPO"):
            image.draft(None, (LEAST_SIDE, LEAST_SIDE))  # decodes at a half, a quarter or an eighth of the size
        return _as_shown(_deep_picture(image, name) or image, own, reduced)


def _deep_picture(image: Image.Image, name: str | Path) -> Image.Image | None:
    """Decode a TIFF or PNG with more than 8 bits per channel. Return None for other or already decoded images.

    This uses other libraries, because Pillow keeps only the upper byte of 16-bit colour.
    """
    if not isinstance(image, ImageFile.ImageFile) or not image.tile or not image.fp:
        return None
    if image.format == "TIFF" and image.mode != "CMYK":
        bits = image.getexif().get(ExifTags.Base.BitsPerSample, 1)
        return _deep_tiff(image.fp, name, image.tell()) if np.max(bits) > 8 else None
    if image.format != "PNG" or image.tell() or image.tile[0].args not in ("RGB;16B", "RGBA;16B", "LA;16B"):
        return None
    from imagecodecs import png_decode

    image.fp.seek(0)
    deep = to_8_bits(png_decode(image.fp.read()))
    deep.info = {key: value for key, value in image.info.items() if key != "transparency"}
    return deep


def _deep_tiff(file: IO[bytes], name: str | Path, frame: int = 0) -> Image.Image:
    from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffFile

    with TiffFile(file, offset=0) as tiff:
        page = tiff.pages[frame].aspage()
        _check_pixels(page.imagedepth * page.imagelength * page.imagewidth, name)
        alpha = tuple(page.extrasamples) in ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,))
        channels = 3 if page.photometric == PHOTOMETRIC.RGB else page.samplesperpixel - alpha
        plain = page.photometric in (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)
        if not plain or channels not in (1, 3) or page.samplesperpixel > 4 or page.imagedepth > 1:
            raise DataError(
                f"The image {name} has {page.samplesperpixel} band(s) that are neither greyscale nor RGB. "
                "Save the bands that matter as an RGB picture."
            )
        values = page.asarray(maxworkers=1)
        values = np.moveaxis(values, 0, -1) if page.axes == "SYX" else np.atleast_3d(values)
        image = to_8_bits(values[..., : channels + alpha])
        if page.photometric == PHOTOMETRIC.MINISWHITE and not alpha:
            image = ImageOps.invert(image)
        image.info["icc_profile"] = page.tags.valueof("InterColorProfile")
        image.getexif()[ExifTags.Base.Orientation] = int(page.tags.valueof("Orientation", 1))
        return image


class _Quiet:
    """Hides Pillow's warnings. Warning filters are global, so only the last thread to exit restores them."""

    def __init__(self) -> None:
        self.lock, self.threads, self.filters = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self.lock:
            self.threads += 1
            if self.threads == 1:
                self.filters.enter_context(warnings.catch_warnings())
                warnings.simplefilter("ignore", Image.DecompressionBombWarning)
                warnings.filterwarnings("ignore", ".*EXIF")

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.threads -= 1
            if not self.threads:
                self.filters.close()


_QUIET = _Quiet()


@contextmanager
def _raised_limits() -> Iterator[None]:
    """Temporarily raise Pillow's limits, which reject 200-megapixel photos and Photoshop's PNG metadata.

    The limits are global, so they are raised only to retry a file that has exceeded one.
    """
    with _LIMITS_RAISED:
        before = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK
        Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = limits.MAX_PIXELS, PngImagePlugin.MAX_TEXT_MEMORY
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = before


def _check_pixels(pixels: int, name: str | Path) -> None:
    if pixels > limits.MAX_PIXELS:
        raise _too_large(name)


def _too_large(path: str | Path) -> DataError:
    return DataError(f"The image {path} has more than {limits.MAX_PIXELS:,} pixels. Scale it down.")


def _unknown(path: str | Path) -> DataError:
    return DataError(
        f"The file {path} is not an image in a known format, or is damaged. Replace it, or save it as JPEG."
    )


def _as_shown(image: Image.Image, managed: bool, reduced: bool) -> Image.Image:
    """Return the image as a viewer shows it. This may modify and return `image` itself.

    `managed` applies its colour profile, and `reduced` downscales a large image.
    """
    image.load()
    with suppress(Exception):  # damaged EXIF data is common, and does not affect the pixels
        ImageOps.exif_transpose(image, in_place=True)
    profile = image.info.get("icc_profile") if managed else None
    if image.mode.startswith(("I", "F")):
        image = to_8_bits(np.asarray(image))
    if image.has_transparency_data:
        image = image.convert("LA" if Image.getmodebase(image.mode) == "L" else "RGBA")
        image, profile = _flatten(to_srgb(image.convert(image.mode[:-1]), profile), image.getchannel("A")), None
    # Downscale first, because applying a profile takes longer than decoding.
    if reduced and (factor := min(image.size) // LEAST_SIDE) > 1:
        image = (image if image.mode in ("L", "RGB", "CMYK") else image.convert("RGB")).reduce(factor)
    image = to_srgb(image, profile)
    if isinstance(image, ImageFile.ImageFile):  # its decoder may still need `info`, and its file will be closed
        image = image.copy()
    image.info = {}  # so that the image is never rotated or converted twice
    return image


def _flatten(image: Image.Image, alpha: Image.Image) -> Image.Image:
    for background in ("white", "black"):  # black only for a white drawing, which would vanish
        flat = Image.new("RGB", image.size, background)
        flat.paste(image, mask=alpha)
        if flat.getextrema() != ((255, 255),) * 3:
            break
    return flat


@cache
def _register_heif() -> None:
    from pillow_heif import register_heif_opener

    register_heif_opener()
