"""Every trainer and the public API on the machine's accelerator: CUDA, MPS, or the pretend one of test_pretend.py."""

import csv
import json

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import coopkit
from coopkit import streaming
from coopkit.backbones import FeatureCache, Images, load_backbone
from coopkit.cli import main
from coopkit.engine import TRAINER_REGISTRY
from coopkit.engine.device import pick_device
from coopkit.trainers.parts.low_rank import TunedEncoder
from support.runs import predictions
from support.tiny_backbones import write_dinov2, write_siglip

pytestmark = pytest.mark.skipif(pick_device().type == "cpu", reason="needs an accelerator")


@pytest.mark.parametrize("name", TRAINER_REGISTRY.names())
def test_a_trainer_learns_and_predicts_as_on_the_cpu(make_trainer, tmp_path, name):
    settings = {"OPTIM.MAX_EPOCH": 1, "OPTIM.WARMUP_EPOCH": 0, "OPTIM.LR": 1e-4}
    if name == "CLIPLoRA" and pick_device().type != "pretend":
        settings["TRAINER.CLIPLORA.DROPOUT"] = 0  # a GPU's generator draws other masks than the CPU's
    there = make_trainer(name, settings).run()
    here = make_trainer(name, settings | {"USE_CUDA": False, "OUTPUT_DIR": tmp_path / "cpu"}).run()
    assert there["device"] != here["device"]
    ours, expected = ([line["confidence"] for line in predictions(tmp_path / run)] for run in ("run", "cpu"))
    assert ours == pytest.approx(expected, abs=2e-3)


@pytest.fixture
def photos(tmp_path):
    for n in range(6):
        path = tmp_path / "photos" / ("test" if n < 2 else "train") / ("cat", "dog")[n % 2] / f"{n}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(n).integers(0, 256, (5, 5, 3), dtype=np.uint8)).save(path)
    return tmp_path / "photos"


def assert_same(ours, expected):
    assert [one.label for one in ours] == [one.label for one in expected]
    assert [one.confidence for one in ours] == pytest.approx([one.confidence for one in expected], abs=2e-3)


def test_a_fitted_model_predicts_as_on_the_cpu(photos, tiny_backbone, tmp_path):
    file, images, settings = tmp_path / "pets.model", sorted(photos.rglob("*.png")), {"PRECISION": "fp32"}
    model = coopkit.fit(photos, file, epochs=1, backbone=tiny_backbone, settings=settings)
    expected = coopkit.load(file, settings=settings | {"USE_CUDA": False}).predict(images)
    assert_same(model.predict(images), expected)

    output = tmp_path / "labels.csv"
    assert main(["predict", str(file), *map(str, images), "-o", str(output), "--set", "PRECISION", "fp32"]) == 0
    assert [row["prediction"] for row in csv.DictReader(output.read_text("utf-8-sig").splitlines())] == [
        one.label for one in expected
    ]


def test_the_default_fit_and_what_follows_it_work_as_on_the_cpu(photos, tmp_path):
    def results(accelerated):
        settings = {"PRECISION": "fp32", "USE_CUDA": accelerated, "TRAINER.RIDGE.COMPANIONS": (companion,)}
        model = coopkit.fit(photos, tmp_path / f"{accelerated}.model", backbone=backbone, settings=settings)
        findings = coopkit.audit(photos, backbone=backbone, settings=settings)
        more = model.with_classes(["cat", "dog", "owl"]).with_adaptation()
        predicted = [*model.predict(photos), *more.predict(photos), *model.to_label(photos / "test", 1)]
        return predicted, model.embed(photos), (model.evaluate(photos).accuracy, [one.path for one in findings])

    write_siglip(tmp_path / "siglip"), write_dinov2(tmp_path / "dinov2")
    backbone, companion = str(tmp_path / "siglip"), str(tmp_path / "dinov2")
    ours, expected = results(True), results(False)
    assert_same(ours[0], expected[0])
    np.testing.assert_allclose(ours[1], expected[1], atol=2e-3)
    assert ours[2] == expected[2]


def test_zero_shot_predicts_as_on_the_cpu(photos, tiny_backbone):
    def predict(accelerated):
        settings = {"PRECISION": "fp32", "USE_CUDA": accelerated}
        model = coopkit.zero_shot(["cat", "dog"], backbone=tiny_backbone, settings=settings)
        return model.predict(sorted(photos.rglob("*.png")))

    assert_same(predict(True), predict(False))


def test_workers_read_many_files_in_order_and_past_damaged_ones(photos, tiny_backbone, monkeypatch):
    def stream(accelerated):
        settings = {"PRECISION": "fp32", "USE_CUDA": accelerated, "DATALOADER.TEST.BATCH_SIZE": 2, "TEST.CACHE_MB": 0}
        return list(coopkit.zero_shot(["cat", "dog"], backbone=tiny_backbone, settings=settings).stream(files))

    files, in_threads, decoded = sorted(map(str, photos.rglob("*.png"))), [], streaming.Pipeline._decoded
    (damaged := photos / "damaged.png").write_text("no picture")
    files.insert(3, str(damaged))
    expected = stream(False)
    monkeypatch.setattr(streaming, "FEWEST_FOR_WORKERS", len(files))
    monkeypatch.setattr(
        streaming.Pipeline, "_decoded", lambda self, part: in_threads.extend(part) or decoded(self, part)
    )
    ours = stream(True)
    assert [one.path for one in ours] == files
    assert in_threads == files[2:4]
    assert str(ours.pop(3).error) == str(expected.pop(3).error)
    assert_same(ours, expected)


def test_the_accelerator_refuses_a_tensor_from_the_cpu():
    """The other tests rest on this."""
    with pytest.raises(RuntimeError, match="device"):
        torch.ones(2, device=pick_device()) + torch.ones(2)


@pytest.mark.skipif(pick_device().type == "cuda", reason="CUDA has float64")
def test_the_accelerator_refuses_float64():
    with pytest.raises(TypeError, match="float64"):
        torch.ones(2, device=pick_device()).double()


def write_open_clip(folder):
    """A model that only open_clip runs, and whose text parameters are partly on the model itself."""
    sizes = {"layers": 12, "width": 16}
    vision = sizes | {"image_size": 32, "patch_size": 8, "head_width": 8, "pool_type": "avg"}
    config = {"embed_dim": 8, "vision_cfg": vision, "text_cfg": sizes | {"layers": 1, "heads": 2}}
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    save_file(open_clip.CLIP(**config).state_dict(), folder / "open_clip_model.safetensors")


@pytest.mark.parametrize("write", [write_siglip, write_dinov2, write_open_clip])
def test_a_librarys_backbone_works_as_on_the_cpu(tmp_path, write):
    def results(device):
        backbone = load_backbone(str(tmp_path), device, cache=FeatureCache(1))
        pixels = torch.randn(2, 3, *[backbone.image_size] * 2, generator=torch.Generator().manual_seed(0))
        images, encoder = Images(backbone, pixels, backbone.cache), TunedEncoder(backbone, 10, rank=2).to(device)
        tuned = encoder(images, [11], keep=True)
        tuned.features.sum().backward()
        text = [backbone.encode_text(["a dog"])] if "text" in backbone.offers else []
        backbone.free_text()
        return [tensor.detach().cpu() for tensor in (images.pooled([4]), images.features, *tuned, *text)]

    write(tmp_path)
    torch.testing.assert_close(results(pick_device()), results("cpu"), atol=2e-3, rtol=0)
