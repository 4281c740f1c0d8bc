"""The Python API's classifier, and its file."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

import coopkit
from coopkit.clip import Images
from coopkit.engine.trust.calibration import Calibration
from coopkit.vlm import Verdict
from coopkit.vlm.generator import Reply
from support.tiny_vlm import chat_server, prompt_of


def test_paths_images_and_arrays_agree(model, photos):
    path = photos / "cat/0.png"
    image = Image.open(path)
    array = np.array(image)
    forms = [path, str(path), image, array, array / 255, array.astype(np.uint16) * 257, array[None]]
    forms += [torch.from_numpy(array).permute(2, 0, 1), np.array(image.convert("RGBA")), np.array([str(path)])]
    [first] = model.predict(path)
    for form in forms:
        assert model.predict(form)[0].scores == first.scores
    assert [p.path for p in model.predict(iter([path, image]))] == [str(path), None]
    assert model.predict([]) == []


def test_a_prediction(model, photos):
    [prediction] = model.predict(photos / "cat/0.png", "owl, cat,fox")
    ranked = list(prediction.scores.items())
    assert ranked == sorted(ranked, key=lambda pair: -pair[1]) == prediction.top(9)
    assert prediction.top(1) == [(prediction.label, prediction.confidence)] == ranked[:1]
    assert sum(prediction.scores.values()) == pytest.approx(1)
    assert model.classes == ["cat", "dog"]


@pytest.mark.parametrize(
    "image", ["missing.png", 7, b"bytes", np.zeros((5, 6, 7)), np.full((9, 9), -1.5), np.full((9, 9), np.nan)]
)
def test_a_bad_image_raises_in_predict_and_is_passed_in_stream(model, photos, image):
    images = [image, photos / "cat/0.png"]
    assert [type(result) for result in model.stream(images)] == [coopkit.Unreadable, coopkit.Prediction]
    with pytest.raises(coopkit.DataError):
        model.predict(images)


def test_stream_reads_no_further_than_a_batch(model):
    frames = (np.full((9, 9), n, np.uint8) for n in range(100))
    next(model.stream(frames))
    assert len(list(frames)) >= 92


def test_frames_that_share_one_object(model, photos):
    frames = [Image.open(photos / name) for name in ("cat/0.png", "dog/0.png")]
    frames[0].save("film.tif", save_all=True, append_images=frames[1:])
    with Image.open("film.tif") as film:
        assert model.predict(ImageSequence.Iterator(film)) == model.predict(frames)


def test_evaluate(model, make_photos):
    root = make_photos({"train/owl": 1, "test/Cat": 3, "test/dog": 2})
    reordered = model.with_classes(["dog", "fox", "cat"])
    right = [Path(p.path).parent.name.lower() == p.label for p in reordered.predict(root / "test")]
    result = reordered.evaluate(root)
    assert (result.correct, result.total, result.accuracy) == (sum(right), 5, 20 * sum(right))
    assert result.per_class == {"dog": 50 * sum(right[3:]), "cat": 100 * sum(right[:3]) / 3}
    with pytest.raises(coopkit.DataError, match="'owl'"):
        model.evaluate(root / "train")


def test_rename_changes_the_labels_alone(model, photos):
    model.rename({"CAT": "dog", "dog": "Hund"}).save("m")
    renamed, before = coopkit.load("m"), model.predict(photos)
    expected = [({"cat": "dog", "dog": "Hund"}[p.label], p.confidence) for p in before]
    assert [(p.label, p.confidence) for p in renamed.predict(photos)] == expected
    assert (list(renamed.held_out.trained.per_class), model.classes) == (["dog", "Hund"], ["cat", "dog"])
    assert [p.label for p in renamed.predict(photos, ["Hund", "dog"])] == [label for label, _ in expected]
    assert model.rename({"cat": "Katze"}).evaluate(photos).per_class == {"Katze": 100, "dog": 100}
    for labels in ({"fox": "a"}, {"cat": "Dog"}, {"cat": " "}):
        with pytest.raises(coopkit.ConfigError):
            model.rename(labels)


def test_threshold(model_file):
    model, right = coopkit.load(model_file), torch.tensor([True, True, True, False])
    confidences = torch.tensor([0.99, 0.98, 0.9, 0.8])
    model._calibration = replace(model._calibration, confidences=confidences, right=right, tested=5)
    assert [model.threshold(p) for p in (0.7, 0.9, 0.97)] == [
        pytest.approx(pair) for pair in [(0.8, 0.8), (0.9, 0.6), (0.98, 0.4)]
    ]
    assert (model.threshold(0.999), model.with_classes("cat,dog,fox").threshold(0.9)) == ((0.999, 0), (0.9, None))
    with pytest.raises(coopkit.ConfigError, match="between 0 and 1"):
        model.threshold(95)


def test_the_file_holds_all_that_another_machine_needs(model, model_file, photos, tiny_backbone):
    content = torch.load(model_file, weights_only=True)
    assert (content["format"], content["classnames"]) == (2, ["cat", "dog"])
    assert content["descriptions"] == [["it is small"], ["it has a tail"]]
    assert str(photos.parent) not in repr(content)
    content["settings"]["MODEL.BACKBONE.NAME"] = "/only/on/the/first/machine"
    torch.save(content, "m")
    with pytest.raises(coopkit.ModelError, match="--backbone"):
        coopkit.load("m")
    moved = coopkit.load("m", backbone=str(shutil.copytree(tiny_backbone, Path.cwd() / "weights")))
    assert moved.predict(photos / "dog") == model.predict(photos / "dog")


def test_other_weights_and_other_files_are_refused(model_file, photos):
    content = torch.load(model_file, weights_only=True)
    torch.save(content | {"backbone": "another"}, "other")
    torch.save(content | {"format": 99}, "newer")
    Path("short").write_bytes(model_file.read_bytes()[:999])
    cases = {"other": "other CLIP weights", "newer": "Upgrade", "short": "cut short", "absent": "does not exist"}
    for name, message in (cases | {photos: "no checkpoint"}).items():
        with pytest.raises(coopkit.ModelError, match=message):
            coopkit.load(name)


def test_save(model, photos):
    Path("about.json").write_text('{"owl": "it has large eyes"}')
    for other in (coopkit.zero_shot(["a", "b"], prompt="art of {}"), model.with_classes("owl,cat", "about.json")):
        other.save("m", overwrite=True)
        assert coopkit.load("m").predict(photos / "cat/0.png") == other.predict(photos / "cat/0.png")
    assert torch.load("m", weights_only=True)["descriptions"] == [["it has large eyes"], ["it is small"]]
    with pytest.raises(coopkit.RunError, match="already exists"):
        model.save("m")


def test_a_run_folder_scores_new_classes_as_train_py_does(make_trainer):
    base = make_trainer("DZGCoOp", {"DATASET.SUBSAMPLE_CLASSES": "base", "OPTIM.MAX_EPOCH": 1, "TEST.NO_TEST": True})
    base.run()
    settings = {"DATASET.SUBSAMPLE_CLASSES": "new", "OUTPUT_DIR": "new", "EVAL_ONLY": True, "TEST.MAX_IMAGES": 4}
    new = make_trainer("DZGCoOp", settings | {"MODEL_DIR": base.cfg.OUTPUT_DIR})
    new.run()
    rows = [json.loads(line) for line in Path("new/predictions.jsonl").read_text().splitlines()]
    ours = coopkit.load(base.cfg.OUTPUT_DIR).predict([row["path"] for row in rows], new.classes.names)
    assert [(p.label, p.confidence) for p in ours] == [(row["prediction"], row["confidence"]) for row in rows]


def test_zero_shot_is_clip(tiny_clip, photos):
    [prediction] = coopkit.zero_shot(["sea_lion", "{x}"], prompt="art of {}!").predict(photos / "cat/0.png")
    pixels = torch.from_numpy(np.array(Image.open(photos / "cat/0.png").resize((32, 32), Image.Resampling.BICUBIC)))
    pixels = ((pixels / 255 - torch.tensor(tiny_clip.mean)) / torch.tensor(tiny_clip.std)).permute(2, 0, 1)[None]
    cosines = Images(tiny_clip, pixels).features @ tiny_clip.encode_text(["art of sea lion!", "art of {x}!"]).T
    assert prediction.probabilities == pytest.approx((tiny_clip.logit_scale * cosines).softmax(-1)[0].numpy(), abs=1e-5)


def test_zero_shot_refuses_what_it_would_ignore():
    with pytest.raises(coopkit.ConfigError, match="trained first"):
        coopkit.zero_shot("a,b", trainer="GPE")
    with pytest.raises(coopkit.ConfigError, match=r"reads no descriptions.*CuPL"):
        coopkit.zero_shot("a,b", descriptions="about.json")
    with pytest.raises(coopkit.DataError, match="only one class"):
        coopkit.zero_shot("cat")


def test_a_verifier_revises_a_trained_model(photos, monkeypatch):
    model = coopkit.fit(photos, trainer="KgCoOp", epochs=1)  # which is never so sure that nothing is left to verify
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    images = [photos / "cat/0.png", np.zeros((20, 20), np.uint8)]
    [before] = model.predict(images[0])
    other = before.top(2)[1]
    with chat_server(lambda _: other[0]) as server:
        verified = model.with_verifier("model", server=server.url, theta_high=1.0)
        first, bad, last = verified.stream([images[0], "missing.png", images[1]])
        sure = model.with_verifier("model", server=server.url, theta_high=0.5).predict(images[0])[0]
    assert (first.label, first.confidence, first.route) == (other[0], pytest.approx(other[1], abs=1e-5), "verifier")
    assert [name for name, _ in first.top(2)] == [other[0], before.label]
    assert (type(bad), last.label) == (coopkit.Unreadable, other[0])
    assert (sure.label, sure.route) == (before.label, "clip")
    assert ["cat" in prompt_of(request) for request in server.requests] == [True, True]
    assert model.predict(images[0]) == [before]


def test_a_missing_file_does_not_stop_a_stream_that_uses_the_cache(model, model_file, photos):
    first, *rest = coopkit.load(model_file, settings={"TEST.CACHE_MB": 10}).stream(["missing.png", photos / "dog"])
    assert (type(first), first.path) == (coopkit.Unreadable, "missing.png")
    assert [(p.path, p.label) for p in rest] == [(p.path, p.label) for p in model.predict(photos / "dog")]


def test_an_unknown_image_keeps_its_low_confidence_under_a_verifier(model, monkeypatch):
    sure = Verdict(0, 0.99, "verifier", [0, 1])
    monkeypatch.setattr("coopkit.vlm.Verifier.decide", lambda *_, **__: [sure])
    [prediction] = model.with_verifier("model").predict(Image.new("RGB", (40, 40), "green"))
    assert (prediction.label, prediction.unknown, prediction.route) == ("cat", True, "verifier")
    assert max(confidence for _, confidence in prediction.top(2)) < 0.1


@pytest.mark.parametrize("settings", [{}, {"decoding": "cascade", "theta_high": 1}], ids=["not asked", "agreeing"])
def test_a_verifier_that_changes_nothing_leaves_the_confidence(model, photos, monkeypatch, settings):
    monkeypatch.setattr(Calibration, "strangeness", lambda _, features: torch.full([len(features)], 0.95))
    plain, verified = model.predict(photos / "cat/0.png")[0], model.with_verifier("model", **settings)
    verified._verify.verifier.generator = SimpleNamespace(answer=lambda *_: [{0: Reply("cat", 0, None)}])
    [prediction] = verified.predict(photos / "cat/0.png")
    assert not plain.unknown
    assert plain.confidence < plain.probabilities.max() - 0.05
    assert (prediction.route, prediction.confidence) == ("verifier" if settings else "clip", plain.confidence)
    with pytest.raises(coopkit.ConfigError, match="without a verifier"):
        verified.threshold(0.9)


def test_a_class_that_comes_back_is_calibrated_as_before(model, photos):
    images = [photos / "cat/0.png", photos / "dog/0.png", Image.new("RGB", (40, 40), "green")]
    expected = [(p.label, pytest.approx(p.confidence), p.unknown) for p in model.predict(images)]
    for other in (model.with_classes("owl,cat"), model.with_classes("owl,fox"), model.rename({"dog": "Hund"})):
        assert [(p.label, p.confidence, p.unknown) for p in other.predict(images, "dog,cat")] == expected


def test_numbered_classes_are_renamed_and_then_described_by_their_labels(photos):
    model = coopkit.fit([photos / "cat/0.png", photos / "dog/0.png"], labels=[0, 1]).rename({0: "cat", 1: "dog"})
    Path("about.json").write_text('{"dog": ["it barks"]}')
    described = model.with_classes(["dog", "cat"], "about.json")
    assert (described.classes, described._model.classes.descriptions) == (["dog", "cat"], [["it barks"], []])
