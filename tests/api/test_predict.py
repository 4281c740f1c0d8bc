"""`coopkit predict`."""

import csv
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from PIL import Image

from coopkit.cli import main
from coopkit.utils.text import spreadsheet_text
from coopkit.vlm import Verdict
from support.tiny_vlm import chat_server


def read_csv(text):
    return list(csv.DictReader(text.splitlines()))


def test_all_formats_say_what_the_api_says(model, model_file, photos, command):
    expected = [(p.path, p.label, pytest.approx(p.confidence, abs=1e-3)) for p in model.predict(photos / "dog")]
    table = command("predict", model_file, photos / "dog")[1].splitlines()
    assert table[0].split() == ["path", "prediction", "confidence", "unknown"]
    assert command("predict", model_file, photos / "dog", "-o", "out.CSV")[:2] == (0, "")
    lines = command("predict", model_file, "--format", "jsonl", photos / "dog")[1].splitlines()
    for rows in (
        [dict(zip(table[0].split(), line.split(), strict=True)) for line in table[1:]],
        read_csv(Path("out.CSV").read_text()),
        [json.loads(line) for line in lines],
    ):
        assert [(row["path"], row["prediction"], float(row["confidence"])) for row in rows] == expected


def test_unknown_is_the_last_column_and_precision_leaves_labels_out(model, model_file, photos, command):
    Image.effect_mandelbrot((40, 40), (-2, -1, 1, 1), 9).save("stray.png")
    predictions, (threshold, share) = model.predict(["stray.png", photos]), model.threshold(0.9)
    assert [p.unknown for p in predictions] == [True] + [False] * 25
    arguments = ("predict", model_file, "stray.png", photos, "--precision", "0.9", "--format")
    _, out, err = command(*arguments, "csv")
    assert out.splitlines()[0] == "path,prediction,confidence,error,unknown"
    expected = [(p.label * (p.confidence >= threshold and not p.unknown), p.unknown) for p in predictions]
    assert [(row["prediction"], json.loads(row["unknown"])) for row in read_csv(out)] == expected
    rows = map(json.loads, command(*arguments, "jsonl")[1].splitlines())
    assert [(row["prediction"] or "", row["unknown"]) for row in rows] == expected
    assert command(*arguments, "table")[1].splitlines()[1].split()[1::2] == ["-", "true"]
    assert f"expect {share:.0%} to be kept" in err
    out = command("predict", model_file, photos, "--precision", "0.999999999", "-k", "2", "--format", "csv")[1]
    assert {(row["prediction"], row["prediction_2"]) for row in read_csv(out)} == {("", "")}


@pytest.mark.parametrize(
    ("options", "decoding", "threshold"),
    [
        ("--classes a,b", "score", 0.7),
        ("--classes a,b --set TRAINER.G2D.DECODING trie", "trie", 0.7),
        ("--classes a,b --server URL", "vote", 0.7),
        ("MODEL", "score", 0),
        ("MODEL --set TRAINER.G2D.THETA_HIGH 0.6", "score", 0.6),
        ("MODEL --server URL --set TRAINER.G2D.THETA_HIGH 0.6", "cascade", 0.6),
        ("MODEL --server URL --set TRAINER.G2D.THETA_HIGH 0.6 --set TRAINER.G2D.PRIOR_WEIGHT 4", "vote", 0.6),
    ],
)
def test_a_verifiers_defaults_are_cautious(model_file, photos, command, monkeypatch, options, decoding, threshold):
    used, words = [], {"MODEL": model_file, "URL": "http://127.0.0.1:1/v1"}

    def decide(verifier, images, *_, **__):
        used.append(verifier.settings)
        return [Verdict(0, 0.5, "clip", [0, 1])] * len(images)

    monkeypatch.setattr("coopkit.vlm.Verifier.decide", decide)
    options = [words.get(word, word) for word in options.split()]
    status, _, err = command("predict", *options, photos / "cat/0.png", "--verifier", "model")
    assert (status, used[0].decoding, used[0].theta_high, used[0].prior_weight) == (0, decoding, threshold, 4)
    assert ("The verifier is not asked" in err) == (threshold == 0)


def test_unseen_classes_and_top_k_with_and_without_a_model(model_file, photos, command):
    arguments = (photos / "cat/0.png", "--classes", "owl,fox,bee", "-k", "5", "--format", "csv")
    [trained], [plain] = (read_csv(command("predict", *first, *arguments)[1]) for first in ([model_file], []))
    for row in (trained, plain):
        assert {row["prediction"], row["prediction_2"], row["prediction_3"]} == {"owl", "fox", "bee"}
        assert float(row["confidence"]) >= float(row["confidence_2"]) >= float(row["confidence_3"])
        assert "prediction_4" not in row
    assert trained["confidence"] != plain["confidence"]


def test_a_bad_image_is_recorded(make_photos, command):
    root = make_photos({".": 2})
    (root / "05.jpg").write_text("no picture")
    status, _, err = command("predict", "--classes", "a,b", root, "missing.jpg", "-o", "out.jsonl")
    rows = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    assert [(bool(row["prediction"]), "error" in row) for row in rows] == [(True, False), (False, True)] * 2
    assert (status, "05.jpg" in err, "2 of 4" in err) == (1, True, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("photos", "Give a model and then images"),
        ("photos/0.png photos/0.png", "Give a model and then images"),
        ("typo.model photos --classes a,b", "typo.model does not exist"),
        ("old.csv photos --classes a,b", "Cannot load old.csv"),
        ("photos/empty --classes a,b", "holds no images"),
        ("photos --classes a", "only one class"),
        ("photos --classes a,b -o old.csv", "already exists"),
        ("photos --classes old.csv -o old.csv --overwrite", "an input too"),
        ("photos --classes a,b -o out.xlsx", "End it in .csv"),
        ("photos --classes a,b -k 0", "at least 1"),
        ("photos --classes a,b --server http://127.0.0.1:1/v1", "needs --verifier"),
        ("photos --classes a,b --precision 0.9 --sort-into new", "never calibrated"),
        ("photos --classes a,b --to-label 0", "at least 1"),
        ("old.csv photos --prompt {}", "its own trainer and prompt"),
    ],
)
def test_refusals(make_photos, command, arguments, message):
    make_photos({".": 1, "empty": 0})
    Path("old.csv").write_text("cat\ndog\n")
    status, out, err = command("predict", *arguments.split())
    assert (status, out, message in err) == (1, "", True), err
    assert (sorted(path.name for path in Path().iterdir()), Path("old.csv").read_text()) == (
        ["old.csv", "photos"],
        "cat\ndog\n",
    )


def test_names_stay_text(photos, command):
    names = ["=1+1.png", "red\x1b[31m\n.png", "Screenshot 1\u202fPM é.png"]
    for name in names:
        shutil.copy(photos / "cat/0.png", name)
    arguments = ("predict", *names, "--classes", "@SUM(A1),-1", "-k", "2", "--format")
    rows = read_csv(command(*arguments, "csv")[1])
    assert [row["path"] for row in rows] == ["./=1+1.png", "red\\x1b[31m\\n.png", names[2]]
    assert {rows[0]["prediction"], rows[0]["prediction_2"]} == {"'@SUM(A1)", "-1"}
    table = command(*arguments, "table")[1]
    assert ("\x1b" in table, len(table.splitlines())) == (False, 4)
    assert [json.loads(line)["path"] for line in command(*arguments, "jsonl")[1].splitlines()] == names
    assert spreadsheet_text(" =a;+b-c") == "' =a;'+b-c"


def test_a_closed_pipe_ends_it_quietly(photos, monkeypatch, capsys):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert main(["predict", "--classes", "a,b", str(photos)]) == 141
    assert capsys.readouterr().err == ""


def test_a_failing_verifier_loses_no_answer(photos, command, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("coopkit.trainers.g2d.Verify.batch_size", 8)
    with chat_server(lambda _: (500, "{}") if len(server.requests) == 9 else "owl") as server:
        arguments = ["predict", "--classes", "cat,owl", photos / "dog", "-o", "out.csv", "--verifier", "model"]
        arguments += ["--server", server.url, "--set", "TRAINER.G2D.THETA_HIGH", "1"]
        arguments += ["--set", "TRAINER.G2D.RETRIES", "0", "--set", "TRAINER.G2D.CONCURRENCY", "1"]
        assert (command(*arguments)[0], Path("out.csv").exists()) == (1, False)
        assert command(*arguments)[0] == 0
    assert len(server.requests) <= 12  # ten images, the failure, and one that may have been under way
    assert [(row["prediction"], row["route"]) for row in read_csv(Path("out.csv").read_text())] == [
        ("owl", "verifier")
    ] * 10
    assert [path.name for path in Path().iterdir()] == ["out.csv"]
