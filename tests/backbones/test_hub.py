"""The hub's real client, against a small hub on loopback."""

import socket

import pytest
from huggingface_hub import constants, hf_hub_download

from coopkit.clip import load_clip
from coopkit.clip.sources import BACKBONES, find_files
from coopkit.utils.errors import ModelError
from support.tiny_hub import point_at, tiny_hub


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with tiny_hub(monkeypatch, tmp_path / "cache") as server:
        yield server


@pytest.mark.parametrize("layout", ["open_clip", "transformers"])
def test_a_repository_is_asked_only_once(hub, request, layout):
    folder = hub.repositories["some/clip"] = request.getfixturevalue(f"{layout}_folder")
    assert load_clip("some/clip").fingerprint == load_clip(str(folder)).fingerprint
    hub.requests.clear()
    load_clip("some/clip")
    assert hub.requests == []


def test_what_transformers_has_cached_is_enough(hub, transformers_folder):
    hub.repositories["some/clip"] = transformers_folder
    for file in transformers_folder.iterdir():
        hf_hub_download("some/clip", file.name)
    hub.requests.clear()
    assert load_clip("some/clip").visual.image_size == 28
    assert hub.requests == []


def test_timms_own_files_in_the_cache_are_passed_over(hub, open_clip_folder, tiny_clip):
    hub.repositories[BACKBONES["RN101"]] = open_clip_folder
    for name in ("config.json", "model.safetensors"):
        (open_clip_folder / name).write_text('{"architecture": "the image encoder alone"}')
        hf_hub_download(BACKBONES["RN101"], name)
    assert load_clip("RN101").fingerprint == tiny_clip.fingerprint


def test_another_architecture_is_refused_before_its_weights_are_fetched(hub, transformers_folder):
    hub.repositories["some/siglip"] = transformers_folder
    (transformers_folder / "config.json").write_text('{"model_type": "siglip"}')
    with pytest.raises(ModelError, match="model_type is 'siglip'"):
        load_clip("some/siglip")
    assert "model.safetensors" not in hub.requests


def test_unknown_and_empty_repositories(hub, tmp_path):
    hub.repositories["some/empty"] = tmp_path
    for name, cause in {
        "some/empty": "holds no model",
        "some/typo": "not found, or you lack access",
        "my photos/clip": "Check",
    }.items():
        with pytest.raises(ModelError, match=cause):
            load_clip(name)


def test_without_a_connection_there_is_no_waiting(hub, monkeypatch):
    waits = []
    monkeypatch.setattr("time.sleep", waits.append)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        point_at(monkeypatch, deaf.getsockname()[1])
        with pytest.raises(ModelError, match=r"no connection.*give its folder"):
            load_clip("RN50")
    assert waits == []


def test_offline_mode(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE is set"):
        load_clip("RN50")
    assert hub.requests == []


def test_a_hub_that_hangs_is_asked_once(hub, monkeypatch):
    hub.hangs = True
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
    with pytest.raises(ModelError, match="no connection"):
        load_clip("RN50")
    assert len(hub.requests) <= 1


def test_a_download_that_breaks_off_is_done_again(hub, open_clip_folder, tiny_clip, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    hub.repositories["some/clip"], hub.breaks_off = open_clip_folder, "open_clip_model.safetensors"
    with pytest.raises(ModelError, match=r"Cannot fetch open_clip_model\.safetensors"):
        load_clip("some/clip")
    hub.breaks_off = None
    assert load_clip("some/clip").fingerprint == tiny_clip.fingerprint


def test_a_later_upload_neither_mixes_in_nor_hides_the_cached_weights(hub, open_clip_folder):
    hub.repositories["some/clip"] = open_clip_folder
    hf_hub_download("some/clip", "open_clip_model.safetensors")
    hub.commit = "b" * 40
    files = find_files("some/clip")
    assert {file.parent.name for file in (files.weights, files.config, files.tokenizer)} == {"a" * 40}
    hub.requests.clear()
    assert (find_files("some/clip"), hub.requests) == (files, [])


def test_openais_backbones_share_a_cached_tokenizer(hub, open_clip_folder, tiny_clip):
    hub.repositories = dict.fromkeys(BACKBONES.values(), open_clip_folder)
    hf_hub_download(BACKBONES["RN50"], "tokenizer.json")
    for name in ("open_clip_config.json", "open_clip_model.safetensors"):
        hf_hub_download(BACKBONES["RN101"], name)
    hub.requests.clear()
    assert (load_clip("RN101").fingerprint, hub.requests) == (tiny_clip.fingerprint, [])
