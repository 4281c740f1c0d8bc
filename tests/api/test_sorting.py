"""The labelling loop: `--sort-into` and `--to-label`."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest
import torch

import coopkit
from coopkit.engine.model.scoring import Scorer
from coopkit.engine.trust import pile
from coopkit.predictions import Prediction
from coopkit.sorting import folder_names, sorting_into


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*.png"))


@pytest.fixture
def scored(monkeypatch):
    """The size of each batch that is scored. After `stop_at` batches, Ctrl-C is pressed."""

    class Sizes(list):
        stop_at = None

    def counting(self, images, score=Scorer.__call__):
        if len(sizes) == sizes.stop_at:
            raise KeyboardInterrupt
        sizes.append(len(images))
        return score(self, images)

    sizes = Sizes()
    monkeypatch.setattr(Scorer, "__call__", counting)
    return sizes


def test_images_go_under_their_class_with_names_of_their_own(model, photos):
    before = files(photos)
    assert model.sort_into(photos, "sorted") == {"cat": 15, "dog": 10}
    for name in ("cat", "dog"):
        copies, originals = (
            {path.read_bytes() for path in (root / name).iterdir()} for root in (Path("sorted"), photos)
        )
        assert copies == originals
    assert (len({Path(name).name for name in files("sorted")}), files(photos)) == (25, before)


@pytest.mark.parametrize("links", [True, False])
def test_unsure_and_unknown_images_and_files_that_were_there(make_photos, monkeypatch, links):
    def refuse(*_):
        raise OSError(errno.EXDEV, "another disk")

    if not links:
        monkeypatch.setattr(os, "link", refuse)
    root, cases = make_photos({".": 3}), [(0.9, False), (0.79, False), (0.9, True)]
    Path("sorted/a").mkdir(parents=True)
    Path("sorted/a/0.png").write_text("mine")
    given = [Prediction("a", p, f"{root}/{n}.png", 0, "ab", None, unknown=u) for n, (p, u) in enumerate(cases)]
    with sorting_into("sorted", "ab", 0.8) as sorter:
        assert list(sorter.placing(given)) == given
        with pytest.raises(coopkit.RunError, match="other command"), sorting_into("sorted", "ab", None):
            pass
    unknown, unsure, sure, mine = files("sorted")
    assert (unknown, unsure, sure[:4], Path("sorted", mine).read_text()) == (
        "_unknown/2.png",
        "_unsure/a/1.png",
        "a/0-",
        "mine",
    )
    assert Path("sorted", sure).read_bytes() == (root / "0.png").read_bytes()
    assert Path("sorted", sure).samefile(root / "0.png") == links


def test_no_class_name_leads_out_of_the_folder_or_into_another_class():
    names = ["..", "../up", "/root", "a/b", "a_b", "a\\b", "A_B", ".", "_unknown", "NUL", ".hidden", "é" * 300, "x\0"]
    folders = folder_names(names)
    assert (folders["a_b"], folders["../up"], folders["NUL"], folders[".hidden"]) == ("a_b", "_up", "_NUL", "hidden")
    assert len({name.lower() for name in folders.values()} - {"_unknown"}) == len(names)
    for name in folders.values():
        Path(name).mkdir()
    assert len([path for path in Path().iterdir() if not path.name.startswith(".")]) == len(names)


def test_a_stopped_command_continues_without_encoding_again(model_file, photos, command, scored):
    shutil.copytree(photos, "pile")
    expected = command("predict", model_file, "pile", "-k", "2", "--format", "csv")[1]
    arguments = ("predict", model_file, "pile", "-k", "2", "--sort-into", "pile/sorted", "-o", "out.csv")
    scored.clear()
    scored.stop_at = 1
    assert (command(*arguments)[0], len(files("pile/sorted"))) == (130, scored[0])
    scored.stop_at = None
    status, _, err = command(*arguments)
    assert (status, sum(scored), len(files("pile/sorted")), Path("out.csv").read_text()) == (0, 25, 25, expected)
    assert "25 image(s) under their class" in err


def test_corrections_stay_and_changes_are_noticed(model, photos, scored, caplog):
    shutil.copytree(photos / "cat", "pile")
    model.sort_into("pile", "sorted")
    Path("sorted/dog").mkdir()
    Path("sorted/cat/0.png").rename("sorted/dog/0.png")
    Path("sorted/cat/1.png").unlink()
    Path("pile/2.png").unlink()
    shutil.copy(photos / "dog/0.png", "pile/2.png")
    assert (model.sort_into("pile", "sorted"), sum(scored)) == ({"cat": 13, "dog": 2}, 16)
    assert {"cat/0.png", "cat/1.png", "dog/0.png"} & set(files("sorted")) == {"cat/1.png", "dog/0.png"}
    assert "1 image(s) stay" in caplog.text
    model.with_classes(["dog", "cat"]).sort_into("pile", "sorted")
    assert sum(scored) == 31


def test_refusals(model, photos):
    Path("file").touch()
    with pytest.raises(coopkit.RunError, match="not a folder"):
        model.sort_into(photos, "file")
    with pytest.raises(coopkit.DataError, match="All the images are in"):
        model.sort_into(photos / "cat", photos)
    with pytest.raises(coopkit.DataError, match="no path"):
        model.to_label([(photos / "cat/0.png").read_bytes()], 1)


def test_picks_are_new_and_the_next_round_encodes_nothing(model, model_file, photos, make_photos, command, monkeypatch):
    root = make_photos({"new/cat": 3, "new/owl": 3})
    shutil.copy(root / "new/owl/0.png", root / "new/owl/same.png")
    picks = [p.path for p in model.to_label([photos, root], 9)]
    assert sorted(picks) == sorted(map(str, root.glob("new/*/?.png")))
    (root / "bad.png").write_text("no picture")
    arguments = ("predict", model_file, root / "new", "--to-label", "2", "--format", "jsonl", "--sort-into", "next")
    assert command(*arguments, root / "bad.png")[0] == 1
    monkeypatch.setattr("coopkit.engine.model.loading.Loader.__call__", lambda *_: iter(()))
    status, out, _ = command(*arguments)
    assert (status, [json.loads(line)["path"] for line in out.splitlines()]) == (0, picks[:2])
    assert len(files("next")) == 2


@pytest.mark.parametrize("candidates", [2048, 30])
def test_picks_are_doubtful_and_varied(monkeypatch, candidates):
    monkeypatch.setattr(pile, "CANDIDATES", candidates)
    monkeypatch.setattr(pile, "PICKS", 3)
    clusters = torch.arange(5).repeat_interleave(10)
    features = torch.eye(5)[clusters] + 0.01 * torch.randn(50, 5, generator=torch.Generator().manual_seed(0))
    first = torch.tensor([0.5, 0.99, 0.6, 0.99, 0.7])[clusters]
    arguments = (features, torch.stack([first, 1 - first], 1), torch.zeros(50, dtype=torch.bool))
    assert sorted(clusters[pile.worth_labelling(*arguments, 3)].tolist()) == [0, 2, 4]
    assert sorted(pile.worth_labelling(*arguments, 99)) == list(range(50))
