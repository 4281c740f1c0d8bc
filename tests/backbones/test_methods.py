"""Which methods run on which backbones."""

import json

import pytest

from coopkit.utils.errors import ConfigError
from support.runs import predictions, weights
from support.tiny_backbones import write_dinov2, write_siglip


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("backbones")
    write_siglip(folder / "siglip"), write_dinov2(folder / "dinov2")
    return folder


@pytest.mark.parametrize(
    ("name", "backbone"),
    [("ZeroshotCLIP2", "siglip"), ("CuPL", "siglip"), ("LinearProbe", "dinov2"), ("QuickTune", "siglip")],
)
def test_a_method_runs_alike_with_and_without_the_cache(make_trainer, folders, tmp_path, name, backbone):
    settings = {"MODEL.BACKBONE.NAME": str(folders / backbone), "OPTIM.MAX_EPOCH": 1}
    if name == "CuPL":
        names = make_trainer("ZeroshotCLIP").model.classes.names
        (tmp_path / "cupl.json").write_text(json.dumps({name: [name, f"{name} " * 99] for name in names}))
        settings["DATASET.DESCRIPTIONS"] = str(tmp_path / "cupl.json")
    if name == "QuickTune":
        settings |= {"TRAINER.QUICKTUNE.CENTRE": 1, "TRAINER.QUICKTUNE.CLASS_RATE": 0.2}
    for run, megabytes in (("uncached", 0), ("cached", 8)):
        make_trainer(name, settings | {"OUTPUT_DIR": tmp_path / run, "TEST.CACHE_MB": megabytes}).run()
    assert predictions(tmp_path / "cached") == predictions(tmp_path / "uncached") != []
    if name == "QuickTune":
        assert all(tensor.any() for tensor in weights(tmp_path / "cached").values())


@pytest.mark.parametrize(
    ("name", "backbone", "cause"),
    [("ZeroshotCLIP", "dinov2", "no text encoder"), ("CoOp", "siglip", "only models with OpenAI's architecture")],
)
def test_a_mismatch_is_explained(make_trainer, folders, name, backbone, cause):
    with pytest.raises(ConfigError, match=f"{name} .*{cause}"):
        make_trainer(name, {"MODEL.BACKBONE.NAME": str(folders / backbone)})
