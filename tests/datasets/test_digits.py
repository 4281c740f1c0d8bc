from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from coopkit.datasets import build_dataset, dataset_class
from coopkit.utils.errors import RunError
from coopkit.utils.images import open_image
from support.layouts import dataset_cfg


def test_digits_are_written_once_by_concurrent_runs_after_a_crashed_one(tmp_path, monkeypatch):
    monkeypatch.setenv("COOPKIT_CACHE", str(tmp_path))
    cut_short = tmp_path / "digits/zero/0000.png"
    cut_short.parent.mkdir(parents=True)
    cut_short.write_bytes(b"\x89PNG")
    cfg = dataset_cfg("", "digits")
    dataset_class("digits")  # the registry is filled by one thread
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(build_dataset, [cfg, cfg])

    assert first.train_x == second.train_x
    assert (first.classnames[0], first.classnames[9]) == ("zero", "nine")
    assert min(Counter(item.label for item in first.train_x).values()) >= 16
    paths = [item.impath for split in ("train", "val", "test") for item in first.split(split)]
    assert len(paths) == len(set(paths)) == 1797
    image = open_image(cut_short)
    assert image.getpixel((0, 0)) == (255, 255, 255)
    assert image.convert("L").getextrema()[0] < 50

    written = cut_short.stat().st_mtime_ns
    build_dataset(cfg)
    assert cut_short.stat().st_mtime_ns == written


def test_cache_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("COOPKIT_CACHE", str(tmp_path / "file"))
    with pytest.raises(RunError, match="Set COOPKIT_CACHE"):
        build_dataset(dataset_cfg("", "digits"))
