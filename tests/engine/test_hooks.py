"""What a plugin can do around its training and after scoring, through the model layer and through runs."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import coopkit
from coopkit.engine import TRAINER_REGISTRY, Callbacks, Classes, Decision, Method, build_model, load_model, train
from coopkit.engine.defaults import DEFAULTS
from coopkit.engine.loop.training import Updater
from coopkit.engine.model.scoring import Scorer
from support.runs import predictions, weights
from support.tiny_backbones import write_dinov2


class Plain(Method):
    needs = ("text",)

    def class_features(self):
        return self.backbone.encode_text(self.classes.prompts())


class Keys(Plain):
    """A key for each training image, a layer of their number, and a weight that is chosen afterwards."""

    def prepare(self, train, val):
        self.keys = nn.Parameter(train.features(views=2).mean(0))
        self.register_buffer("labels", train.labels)
        self.mix = nn.Sequential(nn.Linear(len(train), len(train), bias=False), nn.ReLU())
        self.register_buffer("weight", torch.tensor(1.0))

    def model_inference(self, images, class_features):
        votes = self.mix(images.features @ self.keys.T) @ F.one_hot(self.labels, len(self.classes)).float()
        return super().model_inference(images, class_features) + self.weight * votes

    def epoch_weights(self, epochs):
        return torch.full([epochs], 1 / epochs)

    def finish(self, train, val):
        self.weight += len(val)


class Shifted(Plain):
    def start(self, sample):
        self.shift = nn.Parameter(torch.zeros_like(next(iter(sample))[0].features[0]))

    def image_features(self, images):
        return images.features + self.shift


class Fitted(Plain):
    has_epochs = False

    def build_model(self):
        self.register_buffer("seen", torch.zeros(0))

    def fit(self, train, val):
        self.seen = train.features()


class Centred(Plain):
    trainable = False
    templates = {"*": "art of {}"}  # noqa: RUF012

    def adapt(self, features, logits):
        return 10 * (features - features.mean(0)) @ self.class_features().T + logits - logits.mean(0)


class Contrary(Centred):
    def decide(self, scored, folder):
        for _, row in list(scored):
            yield Decision(int(row.argmin()), float(row.min()), {"folder": folder.name})


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    TRAINER_REGISTRY.names()
    for method in (Keys, Shifted, Fitted, Centred, Contrary):
        monkeypatch.setitem(TRAINER_REGISTRY._classes, method.__name__, method)


def stop(monkeypatch, cls, call):
    original, calls = cls.__call__, []

    def stopping(*arguments):
        calls.append(1)
        if len(calls) == call:
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(cls, "__call__", stopping)


def assert_loads_with_the_runs_predictions(run):
    lines = predictions(run.folder.path)
    loaded = coopkit.load(run.folder.path, settings={"PRECISION": "fp32", "USE_CUDA": False})
    predicted = loaded.predict([line["path"] for line in lines])
    assert [p.confidence for p in predicted] == pytest.approx([line["confidence"] for line in lines], abs=1e-5)


def test_parts_made_from_all_images_train_and_load_again(make_trainer):
    run = make_trainer("Keys", {"DATASET.NUM_SHOTS": 30, "OPTIM.MAX_EPOCH": 3, "OPTIM.LR": 0.1})
    results, saved = run.run(), weights(run.folder.path)
    assert saved["labels"].tolist() == [item.label for item in run.train_items]
    assert results["parameters"] == 300 * run.backbone.feature_size + 300 * 300
    assert float(saved["weight"]) == pytest.approx(1 + 40)
    assert not torch.allclose(saved["keys"], run.model.examples(run.train_items).features(views=2).mean(0), atol=1e-4)
    assert_loads_with_the_runs_predictions(run)


def test_a_parameter_made_in_start_trains(make_trainer):
    (run := make_trainer("Shifted")).run()
    assert weights(run.folder.path)["shift"].abs().min() > 0
    assert_loads_with_the_runs_predictions(run)


@pytest.mark.parametrize(
    ("name", "cls", "final"),
    [
        ("Keys", Updater, "last_step"),
        ("Keys", Scorer, "last_step"),
        ("Keys", Updater, "best_val"),
        ("Fitted", Scorer, "last_step"),
    ],
)
def test_such_a_run_continues_in_a_fresh_instance(make_trainer, monkeypatch, tmp_path, name, cls, final):
    settings = {"TEST.FINAL_MODEL": final}
    make_trainer(name, settings | {"OUTPUT_DIR": tmp_path / "whole"}).run()
    stop(monkeypatch, cls, 3 if cls is Updater else 2)
    with pytest.raises(KeyboardInterrupt):
        make_trainer(name, settings).run()
    make_trainer(name, settings).run()
    assert "Continuing from" in (tmp_path / "run" / "log.txt").read_text()
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "whole"), rtol=0, atol=0)


def test_a_module_that_could_not_be_loaded_is_refused_before_training(make_trainer, monkeypatch):
    monkeypatch.setattr(Shifted, "start", lambda self, _: setattr(self, "layer", nn.TransformerEncoderLayer(4, 1)))
    with pytest.raises(coopkit.ConfigError, match="Create it in build_model"):
        make_trainer("Shifted").run()


def test_views_are_seeded_and_differ(make_trainer):
    def features(seed):
        run = make_trainer("Fitted", {"SEED": seed})
        return run.model.examples(items).features(views=2, normalize=False)

    items = make_trainer("Fitted").train_items
    first = features(1)
    assert torch.equal(first, features(1))
    assert not torch.allclose(first[0], first[1])
    assert not torch.allclose(first, features(2))


def test_a_step_sees_the_whole_set_in_runs_and_in_predict(make_trainer, monkeypatch, tiny_backbone):
    stop(monkeypatch, Scorer, 2)
    with pytest.raises(KeyboardInterrupt):
        make_trainer("Centred").run()
    (run := make_trainer("Centred")).run()
    features, text = run.model.examples(run.test_items).features(), run.method.class_features()
    logits = (10 + run.backbone.logit_scale) * (features - features.mean(0)) @ text.T
    expected, lines = logits.softmax(-1).amax(-1).tolist(), predictions(run.folder.path)
    assert [line["confidence"] for line in lines] == pytest.approx(expected, abs=1e-4)

    settings = {"PRECISION": "fp32", "USE_CUDA": False}
    model = coopkit.zero_shot(run.classes.names, trainer="Centred", backbone=tiny_backbone, settings=settings)
    paths = [line["path"] for line in lines]
    results = list(model.stream([*paths[:9], "missing.png", *paths[9:]]))
    assert isinstance(results.pop(9), coopkit.Unreadable)
    assert [p.confidence for p in results] == pytest.approx(expected, abs=1e-4)


def test_decide_follows_the_steps(make_trainer):
    (run := make_trainer("Contrary")).run()
    (scores,) = run.model.score(run.test_items)
    lines = predictions(run.folder.path)
    assert [line["predicted_class"] for line in lines] == scores.logits.argmin(-1).tolist()
    assert {line["folder"] for line in lines} == {"run"}


def test_a_model_trains_and_saves_without_a_config_or_a_folder(make_trainer, tiny_backbone, tmp_path, monkeypatch):
    class Listener(Callbacks):
        def stepped(self, report):
            heard.append((report.epoch, report.batch, report.steps_done))

    run, heard = make_trainer("CoOp"), []
    settings = {"TRAINER.NAME": "CoOp", "MODEL.BACKBONE.NAME": tiny_backbone, "OPTIM.MAX_EPOCH": 2, "USE_CUDA": False}
    model = build_model(settings | {"PRECISION": "fp32"}, Classes(run.classes.names))
    train(model, run.train_items, callbacks=Listener())
    assert (heard, list(tmp_path.iterdir())) == ([(1, 1, 1), (2, 1, 2)], [])
    model.extras["calibration"] = {"scale": torch.tensor([2.0]), "images": ["a", 1, None]}
    model.save(tmp_path / "m")

    other = model.with_classes(replace(model.classes, names=["cat", "dog"]))
    assert next(other.score(run.test_items)).logits.shape == (8, 2)
    monkeypatch.setattr(type(model.method), "class_features", None)
    loaded = load_model(tmp_path / "m", {"PRECISION": "fp32", "USE_CUDA": False})
    assert (loaded.extras, len(loaded.trained_on)) == (model.extras, 10)
    assert torch.equal(next(loaded.score(run.test_items)).logits, next(model.score(run.test_items)).logits)
    model.extras["other"] = json
    with pytest.raises(coopkit.ModelError, match="plain data"):
        model.save(tmp_path / "m")


def test_the_example_of_the_architecture_page(tiny_backbone, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/developers/architecture.md").read_text("utf-8")
    monkeypatch.setitem(DEFAULTS["MODEL"]["BACKBONE"], "NAME", tiny_backbone)
    monkeypatch.chdir(tmp_path)
    for name, colour in (("cat", "red"), ("dog", "blue")):
        Path("photos", name).mkdir(parents=True)
        Image.new("RGB", (9, 9), colour).save(f"photos/{name}/0.png")
    exec(page.partition("```python")[2].partition("```")[0], {})
    assert coopkit.load("pets.model").classes == ["cat", "dog"]


def test_a_backbone_without_text_serves_the_methods_that_need_none(make_trainer, tmp_path):
    write_dinov2(tmp_path / "dino")
    settings = {"MODEL.BACKBONE.NAME": tmp_path / "dino", "TRAINER.LINEARPROBE.C": 1.0}
    (run := make_trainer("LinearProbe", settings)).run()
    assert_loads_with_the_runs_predictions(run)
    with pytest.raises(coopkit.ConfigError, match="no text encoder"):
        make_trainer("Keys", {"MODEL.BACKBONE.NAME": tmp_path / "dino"})


@pytest.mark.parametrize("name", ["ZeroshotCLIP", "GDA"])
def test_a_saved_model_predicts_without_the_text_encoder(make_trainer, tmp_path, monkeypatch, name):
    (run := make_trainer(name)).run()
    run.model.save(tmp_path / "m")
    monkeypatch.setattr(type(run.backbone), "text", None)
    monkeypatch.setattr(type(run.backbone), "tokenizer", None)
    figures = load_model(tmp_path / "m", {"PRECISION": "fp32", "USE_CUDA": False}).evaluate(run.test_items)
    assert figures["per_class"] == run.run()["per_class"]
