"""Every published dataset on a miniature of its folder, whole and broken."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from importlib.resources import files

import pytest
import yaml
from PIL import ImageStat

from coopkit.datasets import DATASET_REGISTRY, build_dataset, dataset_class
from coopkit.datasets.published import PublishedDataset
from coopkit.utils.errors import ConfigError, DataError
from coopkit.utils.images import open_image
from support.layouts import CLASSNAMES, CONFIG_NAMES, IMAGENET, class_colour, dataset_cfg, make_dataset

TEST_ONLY = {*IMAGENET, "places365"} - {"imagenet"}
WITHOUT_VAL = {*TEST_ONLY, "imagenet", "cub200"}


def build(root, name, **keys):
    return build_dataset(dataset_cfg(root, name, **keys))


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.parametrize("name", CONFIG_NAMES)
def test_miniature_loads_with_right_labels_and_writes_nothing(tmp_path, name):
    make_dataset(tmp_path, name)
    before = snapshot(tmp_path)
    dataset = build(tmp_path, name, shots=3)
    assert dataset.classnames == list(CLASSNAMES)
    assert dataset.lab2cname == dict(enumerate(CLASSNAMES))
    sizes = {"train": 0 if name in TEST_ONLY else 12, "val": 0 if name in WITHOUT_VAL else 8, "test": 8}
    for split, size in sizes.items():
        if not size:
            with pytest.raises(DataError, match=f"has no {split} images"):
                dataset.split(split)
            continue
        assert len(dataset.split(split)) == size
        for item in dataset.split(split):
            assert item.classname == CLASSNAMES[item.label]
            assert ImageStat.Stat(open_image(item.impath)).mean == pytest.approx(class_colour(item.label), abs=20)
    assert len({item.impath for item in dataset.train_x + dataset.val + dataset.test}) == sum(sizes.values())
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("name", CONFIG_NAMES)
def test_lists_saved_on_windows_give_the_same_dataset(tmp_path, name):
    folder = make_dataset(tmp_path, name, train=1, val=1, test=1)
    clean = build(tmp_path, name)
    for file in [*folder.glob("*.txt"), *folder.glob("*.json")]:
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b" \r\n\r\n"))
    saved = build(tmp_path, name)
    assert (saved.classnames, saved.train_x, saved.test) == (clean.classnames, clean.train_x, clean.test)


@pytest.mark.parametrize("name", CONFIG_NAMES)
def test_half_unpacked_dataset_is_named(tmp_path, name):
    make_dataset(tmp_path, name, train=1, val=1)
    for item in build(tmp_path, name).test[-2:]:
        os.remove(item.impath)  # noqa: PTH107
    with pytest.raises(DataError, match="partly unpacked"):
        build(tmp_path, name).split("test")


def test_every_dataset_has_its_config_file_and_a_miniature():
    classes = [DATASET_REGISTRY.get(name) for name in DATASET_REGISTRY.names()]
    classes = [cls for cls in classes if cls.__module__.startswith("coopkit.")]
    assert {cls.config_name for cls in classes if issubclass(cls, PublishedDataset)} == set(CONFIG_NAMES)
    for cls in classes:
        config = yaml.safe_load((files("coopkit.configs") / "datasets" / f"{cls.config_name}.yaml").read_text())
        assert config["DATASET"]["NAME"] == cls.__name__
        assert cls.template.count("{}") == 1
        assert cls.descriptions == ("imagenet" if cls.config_name in IMAGENET else cls.config_name)


def test_names_in_any_spelling_and_the_nearest_for_a_typo():
    assert {dataset_class(name).__name__ for name in ("dtd", "DTD", "describabletextures")} == {"DescribableTextures"}
    with pytest.raises(ConfigError, match="Did you mean 'oxford_pets'"):
        dataset_class("oxford_pet")


def test_looking_up_a_dataset_imports_no_heavy_library(tmp_path):
    code = "import sys, coopkit.datasets as d; d.dataset_class('dtd'); print({'torch', 'sklearn'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).strip() == "set()"


def test_missing_folder_and_missing_split_file(tmp_path):
    with pytest.raises(DataError, match=r"no folder .*eurosat.*--root"):
        build(tmp_path, "eurosat")
    split_file = make_dataset(tmp_path, "eurosat") / "split_zhou_EuroSAT.json"
    split_file.unlink()
    with pytest.raises(DataError, match=r"lacks split_zhou_EuroSAT\.json.*coopkit data download eurosat"):
        build(tmp_path, "eurosat")
    assert not split_file.exists()


def test_missing_images_harm_only_their_split(tmp_path):
    shutil.rmtree(make_dataset(tmp_path, "stanford_cars") / "cars_train")
    dataset = build(tmp_path, "stanford_cars")
    assert len(dataset.split("test")) == 8
    with pytest.raises(DataError, match=r"16 of the 16 train images .*00001\.jpg.* lacks cars_train/"):
        dataset.split("train")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"train": [', "not valid JSON"),
        ("[]", "needs the lists train, val and test"),
        ([["a.jpg", "0", "a"]], r"in place of \[path, label, class name\]"),
        ([["a.jpg", 1, "a"]], "no image with label 0"),
        ([["a.jpg", 0, "a"], ["b.jpg", 0, "b"]], "both 'a' and 'b'"),
        ([], "has no images"),
    ],
)
def test_bad_split_file(tmp_path, content, cause):
    text = content if isinstance(content, str) else json.dumps({"train": content, "val": [], "test": []})
    (make_dataset(tmp_path, "dtd", train=1) / "split_zhou_DescribableTextures.json").write_text(text)
    with pytest.raises(DataError, match=cause):
        build(tmp_path, "dtd")


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("fgvc_aircraft", "variants.txt"),
        ("cub200", "images.txt"),
        ("cub200", "train_test_split.txt"),
        ("places365", "categories_places365.txt"),
        ("imagenet_r", "classnames.txt"),
    ],
)
def test_list_that_was_cut_short(tmp_path, name, file):
    path = make_dataset(tmp_path, name, train=1) / file
    path.write_text("\n".join(path.read_text().splitlines()[:-1]))
    with pytest.raises(DataError, match=f"{file} has no entry"):
        build(tmp_path, name)


def test_a_smaller_test_set_is_reported(tmp_path, caplog):
    make_dataset(tmp_path, "eurosat")
    build(tmp_path, "eurosat").split("test")
    assert "8 test images, not 8,100" in caplog.text


def test_names_with_blanks_and_slashes(tmp_path):
    names = ["Cessna 172", "F/A-18"]
    make_dataset(tmp_path, "fgvc_aircraft", names)
    assert build(tmp_path, "fgvc_aircraft").classnames == names
    folder = make_dataset(tmp_path, "places365", ["arena/hockey", "attic"])
    (folder / "val_256").rename(folder / "val_large")
    assert build(tmp_path, "places365").split("test")[0].classname == "arena/hockey"


def test_imagenet_with_a_flat_validation_folder(tmp_path):
    val = make_dataset(tmp_path, "imagenet") / "images/val"
    for image in list(val.glob("*/*")):
        image.rename(val / image.name)
    with pytest.raises(DataError, match="val holds 8 images outside class folders"):
        build(tmp_path, "imagenet").split("test")


def test_imagenet_with_one_test_image_missing(tmp_path):
    next((make_dataset(tmp_path, "imagenet") / "images/val/n00000002").iterdir()).unlink()
    with pytest.raises(DataError, match="n00000002 has 1 images, but another class has 2"):
        build(tmp_path, "imagenet").split("test")


def test_imagenet_unpacked_one_level_too_deep(tmp_path):
    images = make_dataset(tmp_path, "imagenet") / "images"
    (images / "val").rename(images / "inner")
    (images / "val").mkdir()
    (images / "inner").rename(images / "val/val")
    with pytest.raises(DataError, match="val/val is not a class"):
        build(tmp_path, "imagenet").split("test")


def test_imagenet_is_tested_without_its_training_images(tmp_path):
    shutil.rmtree(make_dataset(tmp_path, "imagenet") / "images/train")
    dataset = build(tmp_path, "imagenet", shots=16)
    assert len(dataset.split("test")) == 8
    assert dataset.val == []
    with pytest.raises(DataError, match="lacks images/train/"):
        dataset.split("train")


def test_imagenet_shots_do_not_depend_on_listing_order(tmp_path, monkeypatch):
    make_dataset(tmp_path, "imagenet", train=8)
    scandir, picks = os.scandir, []
    for reverse in (False, True):

        @contextmanager
        def ordered(path, reverse=reverse):
            yield sorted(scandir(path), key=lambda entry: entry.name, reverse=reverse)

        with monkeypatch.context() as patch:
            patch.setattr(os, "scandir", ordered)
            picks.append(build(tmp_path, "imagenet", shots=2).train_x)
    assert picks[0] == picks[1]


def test_imagenetv2_folders_are_numbers_and_equal_names_stay_two_classes(tmp_path):
    names = [*"abcdefghij", "missile", "missile"]
    make_dataset(tmp_path, "imagenetv2", names, test=1)
    dataset = build(tmp_path, "imagenetv2")
    assert dataset.classnames == names
    assert [item.impath.split("/")[-2] for item in dataset.test] == [str(label) for label in range(12)]


def test_imagenet_a_has_200_of_the_1000_classes(tmp_path):
    folder = tmp_path / "imagenet-adversarial"
    for number in range(0, 1000, 5):
        (folder / f"imagenet-a/n{number:08d}").mkdir(parents=True)
        (folder / f"imagenet-a/n{number:08d}/0.1_a _ b.jpg").touch()
    (folder / "classnames.txt").write_text("".join(f"n{number:08d} class {number}\n" for number in range(1000)))
    dataset = build(tmp_path, "imagenet_a")
    assert (dataset.num_classes, dataset.test[1].label, dataset.test[1].classname) == (200, 1, "class 5")
    shutil.rmtree(folder / "imagenet-a/n00000995")
    with pytest.raises(DataError, match="199 class folders, not 200"):
        build(tmp_path, "imagenet_a")
