"""Labelled images from any source: a folder, a table file, sequences, a pandas table or a Hugging Face dataset."""

import io
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, replace
from hashlib import sha256
from inspect import signature
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from PIL import Image

from coopkit.datasets.cells import LABEL_HEADINGS, heading_key
from coopkit.datasets.examples import UNLABELLED, DataOptions, Example, split_of
from coopkit.datasets.image_folder import LabelledImages, read_images
from coopkit.datasets.image_search import ImageSearch
from coopkit.datasets.label_columns import LabelTable, NoLabelsError, find_column
from coopkit.datasets.label_tables import PATH_HEADINGS, distinct_examples, image_dir, listed_examples, text_frame
from coopkit.inputs import picture
from coopkit.utils.errors import DataError, unknown_name
from coopkit.utils.files import atomic_write
from coopkit.utils.logs import log

if TYPE_CHECKING:
    from pandas import DataFrame


@contextmanager
def labelled_images(
    images: Any, labels: Iterable[Any] | None = None, options: DataOptions | None = None, classes: Collection[str] = ()
) -> Iterator[LabelledImages]:
    """Read labelled images from any source. Images in memory get temporary files, which last until the context exits.

    `labels` is only for a sequence of images, since every other source has its own. `classes` is as in `read_images`.
    """
    options = options or DataOptions()
    on_disk = isinstance(images, str | os.PathLike)
    if labels is not None and (on_disk or _is_dataset(images) or _is_table(images) or isinstance(images, Mapping)):
        raise DataError("Labels go with a sequence of images. For a table or dataset, name their label_column instead.")
    if on_disk:
        yield read_images(images, options, classes)
        return
    with TemporaryDirectory(prefix="coopkit-") as folder:
        reader = _Reader(Path(folder), options)
        yield replace(LabelledImages.of(reader.read(images, labels)), origins=reader.origins)


def data_options_of(function: Callable[..., Any], keywords: Mapping[str, Any]) -> DataOptions:
    """Build DataOptions from the extra keyword arguments of `function`.

    For a misspelt keyword, the error suggests the closest of both the options and the function's own arguments.
    """
    known = [field.name for field in fields(DataOptions)]
    if unknown := [name for name in keywords if name not in known]:
        own = [name for name, p in signature(function).parameters.items() if p.kind != p.VAR_KEYWORD]
        raise unknown_name(f"argument of {function.__name__}:", unknown[0], own + known)
    return DataOptions(**keywords)


def source_name(images: Any) -> str:
    """Return the name of a source for messages and reports."""
    return os.fspath(images) if isinstance(images, str | os.PathLike) else f"the given {type(images).__name__}"


class _Reader:
    def __init__(self, folder: Path, options: DataOptions) -> None:
        self.folder, self.options = folder, options
        self.search = ImageSearch(image_dir(options))
        self.origins: dict[str, str] = {}
        self.label_columns: list[str] | None = None  # the label columns of the first split

    def read(self, images: Any, labels: Iterable[Any] | None) -> list[Example]:
        if isinstance(images, Mapping) and images and all(_is_dataset(v) or _is_table(v) for v in images.values()):
            return self._splits(images)
        if _is_dataset(images) or _is_table(images):
            return self._columns(images, source_name(images))
        if labels is None or isinstance(labels, str | Mapping) or not isinstance(images, Iterable):
            raise DataError(
                f"Cannot tell the labels of {source_name(images)}. Give a sequence of images and one of labels, a "
                "pandas table, a Hugging Face dataset, or the path of a folder or table."
            )
        labels = list(labels)
        frame = text_frame([("label", labels)], range(len(labels)))
        return self._with_files(LabelTable(frame, "the images", replace(self.options, label_column="label")), images)

    def _splits(self, parts: Mapping[Any, Any]) -> list[Example]:
        examples: list[Example] = []
        for name, part in sorted(parts.items(), key=lambda pair: split_of(str(pair[0]), True) != "train"):
            if not (split := split_of(str(name), True)) and len(parts) > 1:
                raise DataError(f"It is not clear what the split {name!r} is for. Keep train, validation and test.")
            try:
                if split != UNLABELLED:
                    examples += self._columns(part, f"the split {name!r}", split if len(parts) > 1 else "", str(name))
            except NoLabelsError as error:
                if split not in ("val", "test"):
                    raise
                log.warning("Left out the split %r: %s", name, error)
        if not examples:
            raise DataError("No split has labelled images. Add labels, or check label_column.")
        return examples

    def _columns(self, data: Any, source: str, split: str = "", part: str = "") -> list[Example]:
        frame, images, options = (_of_table if _is_table(data) else _of_dataset)(data, source, self.options)
        table = LabelTable(frame, source, options, expected=self.label_columns)
        if images is None:
            examples = listed_examples(table, self.search, split)
        else:
            examples = self._with_files(table, images, split, part)
        self.label_columns = self.label_columns or table.labels
        return examples

    def _with_files(self, table: LabelTable, images: Iterable[Any], split: str = "", part: str = "") -> list[Example]:
        rows, paths, count = table.read(split), [], 0
        labelled = set(rows.index)
        for count, image in enumerate(images, 1):
            if count - 1 in labelled:
                try:
                    paths.append(self._file(image, f"{part} row {count - 1}".strip()))
                except DataError as error:
                    raise DataError(f"{table.where(count - 1)}: {error}") from error
        if count != len(table.frame):
            raise DataError(f"There are {count:,} images and {len(table.frame):,} labels. Give one label for each.")
        return distinct_examples(table, rows.assign(path=paths))

    def _file(self, image: Any, origin: str) -> str:
        """Return the image's path. An image in memory is saved under its hash, in a folder named after its row."""
        if isinstance(image, Mapping):  # as Hugging Face stores an image
            image = image.get("bytes") or image.get("path")
        if isinstance(image, str | os.PathLike):
            if len(found := self.search.at(os.fspath(image))) != 1:
                raise DataError(f"{os.fspath(image)!r:.200} is not a file. Correct the path, or give image_dir.")
            return found[0]
        if isinstance(image, bytes):
            content, name = image, sha256(image).hexdigest()[:32]
        else:
            pixels, buffer = picture(image), io.BytesIO()
            pixels.save(buffer, "PNG", compress_level=1)
            content, name = buffer.getvalue(), f"{sha256(buffer.getbuffer()).hexdigest()[:32]}.png"
        path = self.folder / "".join(letter if letter.isalnum() else "-" for letter in origin) / name
        with atomic_write(path, durable=False) as file:
            file.write(content)
        self.origins[str(path)] = origin
        return str(path)


def _is_table(data: Any) -> bool:
    return hasattr(data, "iloc") and hasattr(data, "columns")


def _is_dataset(data: Any) -> bool:
    return hasattr(data, "features") and hasattr(data, "cast_column")


def _image_column(headings: list[str], found: list[str], source: str, options: DataOptions) -> str:
    """Choose the image column among those `found` to hold images. Return "" if the table holds paths instead."""
    if given := find_column(options.path_column, headings, source, "--path-column"):
        return given if given in found else ""
    found = [heading for heading in found if heading_key(heading) in PATH_HEADINGS] or found
    if len(found) > 1:
        raise DataError(f"Several columns of {source} hold images. Name one as path_column: {', '.join(found)}.")
    return found[0] if found else ""


def _of_table(table: Any, source: str, options: DataOptions) -> tuple["DataFrame", Iterable[Any] | None, DataOptions]:
    """Return a pandas table's other cells as text, its images (None if it holds paths), and the options."""

    def is_image(value: Any) -> bool:
        stored = isinstance(value, Mapping) and "bytes" in value
        return stored or isinstance(value, Image.Image | bytes | io.IOBase) or getattr(value, "ndim", 0) > 1

    columns = [(str(heading), values) for heading, values in table.items()]
    found = [heading for heading, values in columns if any(map(is_image, values))]
    column = _image_column([heading for heading, _ in columns], found, source, options)
    frame = text_frame((pair for pair in columns if pair[0] not in found), range(len(table)))
    return frame, dict(columns)[column] if column else None, options


def _of_dataset(data: Any, source: str, options: DataOptions) -> tuple["DataFrame", Iterable[Any] | None, DataOptions]:
    """Like `_of_table`, for a Hugging Face dataset. Images are read lazily, and class numbers become names."""
    data, features = data.with_format(None), data.features
    if not features:
        raise DataError(f"{source} does not say what its columns hold. Load it without streaming.")
    kinds = {heading: type(feature).__name__ for heading, feature in features.items()}
    found = [h for h in features if kinds[h] == "Image" or "binary" in str(getattr(features[h], "dtype", ""))]
    column = _image_column(list(features), found, source, options)
    named = [h for h in features if h == options.label_column or heading_key(h) in LABEL_HEADINGS]
    cells: dict[str, list[Any]] = {
        h: [] for h in features if h not in found and (kinds[h] in ("Value", "ClassLabel") or h in named)
    }
    if not cells:
        raise NoLabelsError(f"{source} has no column of labels. Add one.")
    for batch in data.select_columns(list(cells)).iter(1000):
        for heading, values in batch.items():
            if kinds[heading] == "ClassLabel":
                values = [None if value is None or value < 0 else features[heading].names[value] for value in values]
            cells[heading] += [None if value == -1 else value for value in values]
    classes = [h for h in cells if kinds[h] == "ClassLabel" and h not in (options.split_column, options.group_column)]
    classes = [heading for heading in classes if heading in named or not named]
    only = classes[0] if len(classes) == 1 else None
    options = replace(options, label_column=options.label_column or only, skip_unlabelled=True)
    frame = text_frame(cells.items(), range(len(next(iter(cells.values())))))
    if not column:
        return frame, None, options

    def images() -> Iterator[Any]:
        feature, stored = features[column], data.select_columns([column])
        for row in stored.cast_column(column, replace(feature, decode=False)) if kinds[column] == "Image" else stored:
            image = row[column]
            # A path with a protocol points into an archive or a remote store, which only `datasets` can read.
            elsewhere = isinstance(image, dict) and not image["bytes"] and "://" in image["path"]
            yield feature.decode_example(image) if elsewhere else image

    return frame, images(), options
