"""The command, the file of a fitted model, and the examples of docs/users/export.md."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from fastapi.testclient import TestClient
from PIL import Image

import coopkit
from coopkit.cli import main
from coopkit.engine.defaults import DEFAULTS
from coopkit.export import graph
from coopkit.export.checking import check_file
from coopkit.export.tracing import Pipeline
from coopkit.utils.errors import ConfigError, ModelError
from support.tiny_backbones import write_transformers_model

PAGE = (Path(__file__).parents[2] / "docs/users/export.md").read_text("utf-8")
COMMANDS, SERVICE = (re.search(f"```{kind}\n(.*?)```", PAGE, re.DOTALL)[1] for kind in ("bash", "python"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory, photos, shallow_clip):
    """Where the page's commands have run. The model is of the preset best, with a companion from transformers."""
    from transformers import BitImageProcessorPil, Dinov2Config

    folder = tmp_path_factory.mktemp("exported")
    config = Dinov2Config(hidden_size=24, num_attention_heads=3, num_hidden_layers=2, image_size=42, patch_size=7)
    write_transformers_model(folder / "dino", config, BitImageProcessorPil(size={"shortest_edge": 32}, crop_size=28))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setitem(DEFAULTS["MODEL"]["BACKBONE"], "NAME", shallow_clip)
        patch.setattr("coopkit.trainers.parts.head.LEAST_SHARE", 0)
        settings = {"TRAINER.RIDGE.COMPANIONS": (str(folder / "dino"),), "PRECISION": "fp32", "USE_CUDA": False}
        model = coopkit.fit(photos, preset="best", epochs=2, backbone=shallow_clip, settings=settings)
        model.rename({"owl": 'сова "1"'}).save("pets.model")
        assert [main(shlex.split(line)[1:]) for line in COMMANDS.splitlines()] == [0, 0]
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return coopkit.load(folder / "pets.model", settings={"PRECISION": "fp32", "USE_CUDA": False})


def weights_of(file):
    return [onnx.numpy_helper.to_array(t) for t in onnx.load(file).graph.node[-1].attribute[-1].g.initializer]


def test_batches_of_any_size_get_the_models_answers(folder, model, photos):
    session = onnxruntime.InferenceSession(folder / "pets.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == ["cat", "dog", 'сова "1"']
    assert len(model._model.method.backbones) == 2
    stripes = Image.fromarray(np.uint8(np.indices((8, 8)).sum(0) % 2 * 255)).convert("RGB")
    for size in ((32, 32), (17, 25), (640, 480)):
        pictures = [picture.resize(size) for picture in (*map(Image.open, sorted(photos.glob("*/0.png"))), stripes)]
        expected = model.predict(pictures)
        probabilities, unknown = session.run(["probabilities", "unknown"], {"images": np.stack(pictures)})
        assert probabilities == pytest.approx(np.stack([p.probabilities for p in expected]), abs=2e-3)
        assert unknown.tolist() == [p.unknown for p in expected] == [False, False, False, True]


def test_the_file_is_standard_and_holds_nothing_twice_or_private(folder):
    onnx.checker.check_model(folder / "pets.onnx", full_check=True)
    matrices = [
        weight.tobytes() for weight in weights_of(folder / "pets.onnx") if weight.ndim == 2 and weight.size > 500
    ]
    assert len(set(matrices)) == len(matrices) > 20
    assert not re.search(rb"\.py\b", (folder / "pets.onnx").read_bytes())


def test_int8_keeps_the_answers_of_a_zero_shot_model(folder, photos, shallow_clip):
    model = coopkit.zero_shot("cat,dog,owl", backbone=shallow_clip, settings={"PRECISION": "fp32"})
    session, path = onnxruntime.InferenceSession(folder / "zero-shot.onnx"), photos / "cat/2.png"
    probabilities, _ = session.run(None, {"images": np.asarray(Image.open(path))[None]})
    assert probabilities[0] == pytest.approx(model.predict(path)[0].probabilities, abs=0.02)
    integers = [weight for weight in weights_of(folder / "zero-shot.onnx") if weight.dtype == np.int8]
    assert len(integers) == 1 + 2 * 5  # the patches' embedding and the blocks' layers, and nothing after them


def test_the_web_service(folder, model, photos, monkeypatch):
    monkeypatch.chdir(folder)
    exec(SERVICE, service := {})
    client, path = TestClient(service["app"]), photos / "dog/4.png"
    headers = {"content-type": "application/x-www-form-urlencoded"}  # as curl sends it
    answer, expected = (
        client.post("/predict", content=path.read_bytes(), headers=headers).json(),
        model.predict(path)[0],
    )
    probability = pytest.approx(expected.probabilities.max(), abs=2e-3)
    assert answer == {"label": "dog", "probability": probability, "unknown": False}
    assert client.post("/predict", content=path.read_bytes()[:200], headers=headers).status_code == 400


def test_the_check_notices_a_file_that_answers_otherwise(folder, model):
    other = model.with_classes(model.classes[::-1])
    with pytest.raises(ModelError, match="does not match the model"):
        check_file(str(folder / "pets.onnx"), Pipeline(other._model, other._steps), int8=False)


def test_a_failure_leaves_the_earlier_file(shallow_clip, tmp_path, monkeypatch):
    """In bf16, which the export has to leave before it gets that far."""
    (file := tmp_path / "model.onnx").write_text("earlier")
    monkeypatch.setattr(graph, "MOST_BYTES", 1000)
    model = coopkit.zero_shot("cat,dog", backbone=shallow_clip, settings={"PRECISION": "bf16", "USE_CUDA": False})
    with pytest.raises(ModelError, match=r"one ONNX file holds 2.1 GB. Pass --int8"):
        model.export(file, overwrite=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_a_verifier_is_refused(model, tmp_path):
    with pytest.raises(ConfigError, match="step Verify cannot be exported"):
        model.with_verifier("judge", server="http://127.0.0.1:1/v1").export(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-o new.onnx", "Give a model, or --classes"),
        ("pets.model -o taken.onnx", "already exists"),
        ("pets.model -o pets.model --overwrite", "is an input too"),
        ("absent.model -o new.onnx", "does not exist"),
        ("pets.model -o new.onnx --prompt a{}", "brings its own trainer and prompt"),
    ],
)
def test_bad_arguments(folder, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    shutil.copy(folder / "pets.model", tmp_path)
    Path("taken.onnx").touch()
    assert main(["export", *arguments.split()]) == 1
    assert message in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["pets.model", "taken.onnx"]


def test_a_missing_extra_is_named(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert main(["export", str(folder / "pets.model"), "-o", str(tmp_path / "new.onnx")]) == 1
    assert "extra `export`, and onnxscript is not installed" in capsys.readouterr().err
