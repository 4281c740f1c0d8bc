"""The examples of docs/own-images.md and docs/python-api.md, on the tiny CLIP."""

import re
import shlex
from pathlib import Path

import pytest
from PIL import Image

from coopkit import fitting
from support.tiny_vlm import chat_server

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture
def examples(photos, monkeypatch):
    monkeypatch.setattr(fitting, "FEWEST_STEPS", 1)
    monkeypatch.setattr(fitting, "MOST_STEPS", 1)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    Path("photos").symlink_to(photos)
    Path("new").mkdir()
    Image.open(photos / "cat/0.png").save("new/a.jpg")
    with chat_server(lambda _: "cat") as server:

        def read(page, language):
            code = "".join(re.findall(f"```{language}\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL))
            return code.replace("http://localhost:8000/v1", server.url)

        yield read


def test_the_commands(examples, command):
    for line in examples("own-images.md", "bash").replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(line, comments=True)
        status, _, err = command(*arguments)
        assert (program, status) == ("coopkit", 0), err
    assert all(Path(name).is_file() for name in ("pets.model", "zero-shot.csv", "quick.html", "verified.jsonl"))


def test_the_python_api(examples, capsys):
    exec(examples("python-api.md", "python"), {})
    out = capsys.readouterr().out
    assert out.startswith("Accuracy on held-out images: trained")
    assert "missing.jpg Cannot read" in out
