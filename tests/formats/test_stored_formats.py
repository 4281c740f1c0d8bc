"""What a release wrote must open in every later one. Never remake a sample: add a folder for the new format."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import coopkit
from coopkit.configs import CONFIG_DIR
from coopkit.datasets import dataset_class
from coopkit.engine import TRAINER_REGISTRY, build_trainer, load_model, setup_cfg
from coopkit.engine.loop.training import Updater
from coopkit.engine.model.checkpoint import read_checkpoint
from coopkit.engine.runs.setup import default_cfg
from coopkit.protocols.checks import check
from coopkit.protocols.run import Run
from coopkit.tables import read_record
from coopkit.tables.gather import differing
from coopkit.utils.config import flatten, read_settings
from coopkit.utils.digests import file_digests
from coopkit.utils.errors import CoopkitError, RunError
from coopkit.utils.run_files import LATER_KEYS
from support.runs import predictions, weights
from support.samples import sample_run, write_inputs


@pytest.fixture
def stored(tmp_path):
    shutil.copytree(Path(__file__).parent / "1", tmp_path, dirs_exist_ok=True)
    write_inputs(tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", ["DZGCoOp", "GPE", "QuickTune"])
def test_a_finished_run_is_recognised_and_read(stored, name):
    results = json.loads((stored / name / "results.json").read_text())
    assert sample_run(stored, name, name).run() == results
    assert read_record(stored / name).figure("accuracy") == results["accuracy"]


@pytest.mark.parametrize(
    ("model", "run"), [("DZGCoOp", "DZGCoOp"), ("GPE", "GPE"), ("QuickTune", "QuickTune"), ("pets.model", "DZGCoOp")]
)
def test_a_model_predicts_as_it_did(stored, model, run):
    predicted = coopkit.load(stored / model, backbone=str(stored / "clip"), settings={"PRECISION": "fp32"}).predict(
        stored / "photos" / "test"
    )
    expected = predictions(stored / run)
    assert [p.label for p in predicted] == [line["prediction"] for line in expected]
    assert [p.confidence for p in predicted] == pytest.approx([line["confidence"] for line in expected], abs=1e-4)


def test_a_model_of_format_2_predicts_as_it_did_from_its_class_features(stored, monkeypatch):
    monkeypatch.setattr("coopkit.trainers.dzgcoop.DZGCoOp.class_features", None)
    folder = Path(__file__).parent / "2"
    model = load_model(folder / "pets.model", {"MODEL.BACKBONE.NAME": stored / "clip", "PRECISION": "fp32"})
    (scores,) = model.score(sample_run(stored, "DZGCoOp", "new").test_items)
    expected = [line["confidence"] for line in predictions(folder)]
    assert [decision.confidence for decision in scores.decisions] == pytest.approx(expected, abs=1e-4)
    assert model.trained_on == sorted({*file_digests(list(map(str, stored.glob("photos/train/*/*"))))})
    assert model.extras == {"sample": {"scale": torch.tensor(2.0), "names": ["cat", None]}}


@pytest.mark.parametrize("name", ["DZGCoOp", "GPE"])
def test_a_model_keeps_its_own_keys_where_the_recipe_has_others(stored, name):
    cfg = setup_cfg({"MODEL_DIR": stored / name, "EVAL_ONLY": True})
    own = {key: value for key, value in read_settings(stored / name / "config.yaml").items() if "TRAINER." in key}
    assert own.items() <= flatten(cfg).items()
    assert not own.items() <= flatten(setup_cfg({"TRAINER.NAME": name})).items()


def test_an_unfinished_run_continues(stored):
    sample_run(stored, "DZGCoOp", "unfinished").run()
    assert "Continuing from epoch 2" in (stored / "unfinished" / "log.txt").read_text()
    torch.testing.assert_close(weights(stored / "unfinished"), read_checkpoint(stored / "pets.model").state_dict)


def test_what_was_made_with_the_crop_keeps_it_and_a_new_run_sees_the_whole_picture(stored):
    own = {"DATASET.NAME": "ImageFolder", "EVAL_ONLY": True, "MODEL_DIR": stored / "pets.model"}
    evaluated = setup_cfg(own, dataset_config_file=CONFIG_DIR / "datasets" / "image_folder.yaml")
    continued, new = (sample_run(stored, "DZGCoOp", folder).model for folder in ("unfinished", "new"))
    loaded = load_model(stored / "pets.model", {"MODEL.BACKBONE.NAME": stored / "clip"})
    assert evaluated.INPUT.RESIZE == ""
    assert [model.loader.preprocessing.RESIZE for model in (loaded, continued, new)] == ["crop", "crop", "squash"]


def test_a_stored_quicktune_run_keeps_its_defaults_and_a_new_one_gets_the_present_ones(stored):
    old, new = (sample_run(stored, "QuickTune", folder).cfg.TRAINER.QUICKTUNE for folder in ("QuickTune", "new"))
    assert (old.CENTRE, old.CLASS_RATE, new.CENTRE, new.CLASS_RATE) == (1, 0.2, 0, 0)


def test_a_continued_run_keeps_its_recipe_each_time(stored):
    def weight(folder, **shipped):
        given = {"TRAINER.NAME": "DZGCoOp", "OUTPUT_DIR": stored / folder}
        return setup_cfg(given, **shipped).TRAINER.DZGCOOP.VISUAL_WEIGHT

    recipe = CONFIG_DIR / "trainers" / "DZGCoOp" / "base2new.yaml"
    assert (weight("unfinished"), weight("unfinished", config_file=recipe)) == (8, 8)
    sample_run(stored, "DZGCoOp", "unfinished").run()
    sample_run(stored, "DZGCoOp", "new").run()
    assert (weight("unfinished"), weight("new")) == (8, 40)


def test_a_stored_gpe_model_is_evaluated_with_the_ensemble_that_it_had(stored):
    evaluated = setup_cfg({"MODEL_DIR": stored / "GPE", "EVAL_ONLY": True})
    assert evaluated.TRAINER.GPE.SPECIAL_WEIGHT == 1 < setup_cfg({"TRAINER.NAME": "GPE"}).TRAINER.GPE.SPECIAL_WEIGHT


def test_a_protocol_does_not_mix_the_former_recipe_with_the_present_one(stored):
    settings = {
        key: value for key, value in flatten(sample_run(stored, "GPE", "GPE").cfg).items() if key != "OUTPUT_DIR"
    }
    del settings["TRAINER.GPE.SPECIAL_WEIGHT"]
    with pytest.raises(CoopkitError, match="SPECIAL_WEIGHT has changed"):
        check([Run(stored / folder, settings) for folder in ("GPE", "new")])


def test_a_key_that_a_folder_lacks_has_its_default_there(stored):
    cfg = sample_run(stored, "DZGCoOp", "DZGCoOp").cfg
    with pytest.raises(RunError, match=r"INPUT.TRUNCATE_PROMPTS \(False there, True here\)"):
        build_trainer(setup_cfg(flatten(cfg) | {"INPUT.TRUNCATE_PROMPTS": True}))


def test_a_trainers_later_key_is_filled_in_for_that_trainer_alone(stored):
    key, file = "TRAINER.SKIP.HALF_WEIGHTS", stored / "skip" / "config.yaml"
    sample_run(stored, "SkipTuning", "skip").run()
    assert read_record(file.parent).settings[key] == "True"
    file.write_text(file.read_text().replace("    HALF_WEIGHTS: true\n", ""))
    assert read_record(file.parent).settings[key] == "False"
    assert key not in read_record(stored / "GPE").settings
    with pytest.raises(RunError, match=r"HALF_WEIGHTS \(False there, True here\)"):
        sample_run(stored, "SkipTuning", "skip")


def test_tables_take_old_and_new_runs_for_one_setting(stored):
    cfg = sample_run(stored, "GPE", "GPE").cfg
    build_trainer(setup_cfg(flatten(cfg) | {"OUTPUT_DIR": stored / "new"})).run()
    old, new = (read_record(stored / run).settings for run in ("GPE", "new"))
    assert differing([old, new]) == ["MODEL.BACKBONE.NAME"]  # a path


@pytest.mark.parametrize("name", ["DZGCoOp", "GPE", "G2D", "QuickTune"])
def test_the_readers_know_the_default_of_every_later_key(name):
    released = read_settings(Path(__file__).parent / "1" / name / "config.yaml")
    defaults = flatten(default_cfg(TRAINER_REGISTRY.get(name), dataset_class("ImageFolder")))
    assert {key: value for key, value in defaults.items() if key not in released}.items() <= LATER_KEYS.items()


@pytest.mark.parametrize(("name", "final"), [("GPE", "best_val"), ("LinearProbe", "last_step")])
def test_a_resume_point_of_format_1_is_completed_from_the_checkpoint(make_trainer, monkeypatch, name, final):
    """It held neither a fitted model nor the best epoch's parameters."""
    monkeypatch.setattr("coopkit.engine.runs.run_folder.RunFolder.drop_resume_points", lambda _: None)
    run = make_trainer(name, {"TEST.FINAL_MODEL": final})
    run.run()
    file, expected = run.folder / "resume.pth", weights(run.folder.path)
    old = {"seconds": 1.0}
    if final == "best_val":
        state = {key: tensor + 1 for key, tensor in expected.items()}
        optimizer = Updater(run.method, run.cfg.OPTIM).optimizer.state_dict()
        old = {
            "state_dict": state,
            "optimizer": optimizer,
            "scaler": {},
            "progress": old | {"epoch": 2, "best_val": 0.0},
        }
    torch.save({"format": 1, **old}, file)
    (run.folder / "results.json").unlink()
    make_trainer(name, {"TEST.FINAL_MODEL": final}).run()
    assert "Continuing from" in (run.folder / "log.txt").read_text()
    torch.testing.assert_close(weights(run.folder.path), expected, rtol=0, atol=0)
