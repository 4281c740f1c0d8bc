"""Images and labels in memory."""

import argparse
import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from PIL import Image

from coopkit import DataError
from coopkit.cli.data_options import add_data_options, data_arguments
from coopkit.datasets.examples import DataOptions
from coopkit.labelled import labelled_images
from coopkit.utils.images import open_image

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 9, 7, 3), dtype=np.uint8)
NAMES = ["fern", "moss", "fern", "moss"]
EXPECTED = [(n, "train", name) for n, name in enumerate(NAMES)]


def png(pixels):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def files():
    return [Path(f"{n}.png") for n, pixels in enumerate(PIXELS) if Path(f"{n}.png").write_bytes(png(pixels))]


def read(images, labels=None, **options):
    """For each image, which of PIXELS it is exactly, its split and its class."""
    with labelled_images(images, labels, DataOptions(**options)) as found:
        return sorted(
            ([p.tobytes() for p in PIXELS].index(open_image(item.impath).tobytes()), split, item.classname)
            for split in ("train", "val", "test")
            for item in getattr(found, split)
        )


KINDS = {
    "array": lambda: PIXELS,
    "tensor": lambda: torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255,
    "PIL": lambda: map(Image.fromarray, PIXELS),
    "bytes": lambda: [png(pixels) for pixels in PIXELS],
    "paths": files,
    "mixed": lambda: [str(files()[0]), png(PIXELS[1]), Image.fromarray(PIXELS[2]), PIXELS[3]],
}


@pytest.mark.parametrize("kind", KINDS)
def test_sequences_and_tables(kind):
    assert read(KINDS[kind](), np.array(NAMES)) == EXPECTED
    if kind != "tensor":
        table = pandas.DataFrame({"photo": pandas.Series(list(KINDS[kind]()), dtype=object), "plant": NAMES})
        assert read(table.set_axis([7, 7, 3, 1])) == EXPECTED


def test_numbers_and_missing_labels():
    assert read(PIXELS[:2], torch.tensor([1, 0])) == [(0, "train", "1"), (1, "train", "0")]
    labels = pandas.Series([1, None, 0, 1])
    with pytest.raises(DataError, match=r"Row 1 .* no label"):
        read(PIXELS, labels)
    assert read(PIXELS, labels, skip_unlabelled=True) == [(0, "train", "1"), (2, "train", "0"), (3, "train", "1")]


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (PIXELS, NAMES[:3], "4 images and 3 labels"),
        (PIXELS[:2], NAMES, "2 images and 4 labels"),
        (PIXELS, None, "Cannot tell the labels"),
        ([], [], "No row"),
        (".", NAMES, "Labels go with a sequence"),
        (PIXELS[:2], np.eye(2), "several labels"),
        ([PIXELS[0], "gone.png"], NAMES[:2], "Row 1 .*gone.png"),
        ([PIXELS[0], None], NAMES[:2], "Row 1 .* not an image"),
    ],
)
def test_refusals(images, labels, message):
    with pytest.raises(DataError, match=message):
        read(images, labels)


def test_temporary_files_are_named_by_content_and_removed():
    with labelled_images(PIXELS, NAMES) as first, labelled_images(PIXELS[::-1], NAMES[::-1]) as second:
        names = [{origin: Path(path).name for path, origin in found.origins.items()} for found in (first, second)]
        assert [names[0][f"row {n}"] for n in range(4)] == [names[1][f"row {3 - n}"] for n in range(4)]
        assert len(set(names[0].values())) == 4
    assert not Path(first.train[0].impath).parents[1].exists()


def test_a_table_has_splits_and_groups():
    table = pandas.DataFrame(
        {"image": list(PIXELS), "y": NAMES, "is_valid": [False] * 3 + [True], "site": [1, 1, 2, 3]}
    )
    assert read(table) == [*EXPECTED[:3], (3, "val", "moss")]
    with labelled_images(table, options=DataOptions(group_column="site")) as found:
        assert {found.origins[path]: group for path, group in found.groups.items()}["row 2"] == "2"


def test_hugging_face_datasets():
    datasets = pytest.importorskip("datasets", minversion="3.0")
    features = datasets.Features(
        img=datasets.Image(), kind=datasets.ClassLabel(names=["moss", "fern", "unused"]), note=datasets.Value("string")
    )

    def dataset(images, labels):
        return datasets.Dataset.from_dict(
            {"img": images, "kind": labels, "note": list("abcd")[: len(labels)]}, features
        )

    whole = dataset([str(files()[0]), *map(Image.fromarray, PIXELS[1:])], [1, 0, 1, -1])
    assert read(whole) == read(whole.with_format("numpy")) == read(whole.to_iterable_dataset()) == EXPECTED[:3]
    assert read(whole.select([2, 1])) == EXPECTED[1:3]
    parts = datasets.DatasetDict(train=whole.select([0, 1]), validation=whole.select([2]), test=whole.select([3]))
    assert read(parts) == [*EXPECTED[:2], (2, "val", "fern")]
    with pytest.raises(DataError, match="split 'extra'"):
        read(datasets.DatasetDict(train=whole, extra=whole))


def test_each_flag_is_an_option():
    add_data_options(parser := argparse.ArgumentParser())
    assert data_arguments(parser.parse_args([])) == {}
    words = "--images a --path-column b --label-column c --split-column d --group-column e --skip-unlabelled"
    assert data_arguments(parser.parse_args(words.split())) == vars(DataOptions(*"abcde", True))


def test_a_folder_is_read_without_importing_pandas(photos):
    code = f"from coopkit.datasets.image_folder import *; import sys; read_images({str(photos)!r}); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"pandas", "datasets"} & set(modules)
