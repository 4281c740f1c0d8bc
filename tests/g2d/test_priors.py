"""The text priors, and the files that they read."""

import json
import pickle
import re
from pathlib import PurePath

import pytest
import torch
import torch.nn.functional as F

from coopkit.clip import Images
from coopkit.datasets import build_dataset
from coopkit.engine import Classes, setup_cfg
from coopkit.trainers.parts.descriptors import clause, descriptors_of, read_words
from coopkit.trainers.priors import PRIORS, WaffleOptions
from coopkit.utils.errors import DataError

FILE = {"Sea Lion": ["a thick neck", "flippers", "often wet"], "owl": ["used for hooting"], "extra": ["zq"]}


@pytest.fixture
def prior(tiny_clip, tmp_path):
    def make(name, content=FILE, dataset="", **options):
        (tmp_path / "d.json").write_text(json.dumps(content))
        (tmp_path / "words.pkl").write_bytes(pickle.dumps(["abracadabra", "marmalade", "telescope"]))
        options = WaffleOptions(str(tmp_path / "d.json"), word_list=str(tmp_path / "words.pkl"), **options)
        return PRIORS[name](tiny_clip, Classes(["owl", "sea_lion"], dataset=dataset), options)

    return make


def test_prompts(prior):
    sea_lion = ["sea lion, which is a thick neck", "sea lion, which has flippers", "sea lion, which often wet"]
    assert prior("clip").texts() == [["a photo of a owl."], ["a photo of a sea lion."]]
    assert prior("dclip").texts() == [["owl, which is used for hooting"], sea_lion]
    assert prior("dclip", dataset="imagenet").texts()[1] == [f"{text}." for text in sea_lion]
    assert prior("comparative").texts()[1] == [f"A photo of a {text}." for text in sea_lion]
    assert prior("cupl").texts() == [FILE["owl"], FILE["Sea Lion"]]
    assert [clause("antlers"), clause("A tail")] == ["which is antlers", "which has A tail"]


def test_empty_lists(prior):
    assert prior("dclip", FILE | {"owl": []}).texts()[0] == ["owl, which has "]
    assert prior("comparative", FILE | {"owl": []}).texts()[0] == ["A photo of a owl."]
    with pytest.raises(DataError, match="does not cover 1 of the classes: 'owl'"):
        prior("cupl", FILE | {"owl": []}).texts()


def test_waffle_gives_all_classes_the_same_noise_of_the_names_size(prior):
    owl, sea_lion = prior("waffleclip").texts()
    assert [text.replace("owl", "sea lion", 1) for text in owl] == sea_lion
    items = [re.fullmatch(r"A photo of a owl, which (?:is |has )?(.*)\.", text)[1] for text in owl]
    assert len(items) == 30
    assert all(re.fullmatch("(abr|mar|tel) (abr|mar|tel)", item) for item in items[::2])
    assert all(re.fullmatch("[a-z]{7}", item) for item in items[1::2])
    assert set("".join(items[1::2])) <= set(str(list(FILE.values())))
    assert owl == prior("waffleclip").texts()[0] != prior("waffleclip", waffle_seed=1).texts()[0]

    mixed = prior("waffleclip", waffle_mixed=True, waffle_concept="bird").texts()[0]
    assert len(mixed) == 30
    assert 10 <= mixed.count("A photo of a bird: a owl, which is used for hooting.") <= 20


@pytest.mark.parametrize(
    ("name", "aggregate", "how"), [("dclip", "auto", "mean"), ("cupl", "auto", "merged"), ("comparative", "max", "max")]
)
def test_scores(prior, tiny_clip, name, aggregate, how):
    method, size = prior(name, aggregate=aggregate), tiny_clip.visual.image_size
    images = Images(tiny_clip, torch.randn(3, 3, size, size, generator=torch.Generator().manual_seed(0)))
    columns = []
    for texts in method.texts():
        features = tiny_clip.encode_text(texts)
        cosines, merged = images.features @ features.T, images.features @ F.normalize(features.mean(0), dim=0)
        columns.append({"mean": cosines.mean(1), "max": cosines.amax(1), "merged": merged}[how])
    logits = method.model_inference(images, method.class_features())
    torch.testing.assert_close(logits, tiny_clip.logit_scale * torch.stack(columns, 1), atol=1e-3, rtol=0)


def test_long_sentences_are_cut(prior):
    assert prior("cupl", FILE | {"owl": ["hoot " * 200]}).class_features().isfinite().all()


def test_classes_are_found_under_the_published_spellings(tmp_path):
    keys = ["Black-footed Albatross", "airplane cabin", "arcade (passageway)", "lake or sea", "C#", "C"]
    (file := tmp_path / "d.json").write_text("\ufeff" + json.dumps({key: [key] for key in reversed(keys)}), "utf-8")
    names = ["Black_footed_Albatross", "airplane_cabin", "arcade", "Sea or Lake", "C#", "C"]
    assert descriptors_of(names, file, allow_empty=True) == [[key] for key in keys]
    with pytest.raises(DataError, match=r"does not cover 2 of the classes: 'C\+\+', 'newt'"):
        descriptors_of(["C++", "C", "newt"], file, allow_empty=True)


def test_a_word_list_runs_no_code(tmp_path):
    (tmp_path / "words.pkl").write_bytes(pickle.dumps([PurePath("a")]))
    with pytest.raises(DataError, match="not plain data"):
        read_words(str(tmp_path / "words.pkl"))
    (tmp_path / "words.txt").write_bytes(b"\xef\xbb\xbfone\r\n\r\ntwo\r\n")
    assert read_words(str(tmp_path / "words.txt")) == ["one", "two"]


@pytest.mark.parametrize("content", ['{"0": ["a ring"', '["a ring"]', '{"0": [1]}'])
def test_a_broken_description_file_is_named(make_trainer, tmp_path, content):
    (file := tmp_path / "broken.json").write_text(content)
    with pytest.raises(DataError, match=r"broken\.json"):
        make_trainer("G2D", {"TRAINER.G2D.PRIOR": "dclip", "DATASET.DESCRIPTIONS": file}).run()


def test_a_prior_is_the_same_alone_and_under_g2d(make_trainer, tmp_path):
    names = build_dataset(setup_cfg({"TRAINER.NAME": "ZeroshotCLIP"})).classnames
    (file := tmp_path / "d.json").write_text(json.dumps({name: [f"a {name}", "ink"] for name in names}))
    confidences = []
    for name, own in [("DCLIP", {}), *(("G2D", {"PRIOR": p, "MODE": "clip"}) for p in ("dclip", "clip"))]:
        folder = tmp_path / str(len(confidences))
        settings = {f"TRAINER.G2D.{key}": value for key, value in own.items()}
        make_trainer(name, settings | {"DATASET.DESCRIPTIONS": file, "OUTPUT_DIR": folder}).run()
        lines = (folder / "predictions.jsonl").read_text().splitlines()
        confidences.append([json.loads(line)["confidence"] for line in lines])
    assert confidences[0] == pytest.approx(confidences[1], abs=1e-4)
    assert confidences[0] != pytest.approx(confidences[2], abs=1e-4)
