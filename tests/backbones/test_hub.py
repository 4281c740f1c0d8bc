"""The hub's real client, against a small hub on loopback."""

import socket
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_hub_download

from coopkit.clip import load_clip
from coopkit.clip.sources import BACKBONES
from coopkit.utils.errors import ModelError


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        repository, _, name = self.path[1:].partition("/resolve/main/")
        self.server.requests.append(name)
        folder = self.server.repositories.get(repository)
        found = folder and (folder / name).is_file()
        body = (folder / name).read_bytes() if found else b""
        self.send_response(200 if found else 404)
        if not found:
            self.send_header("X-Error-Code", "EntryNotFound" if folder else "RepoNotFound")
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


def point_at(monkeypatch, port):
    endpoint = f"http://127.0.0.1:{port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repositories, server.requests = {}, []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        point_at(monkeypatch, server.server_port)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield server
        server.shutdown()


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
    for name, cause in {"some/empty": "holds no CLIP", "some/typo": "unknown there", "my photos/clip": "Check"}.items():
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
