"""The server back end, against scripted servers on loopback."""

import base64
import io
import json
import re
import socket
import threading
import time
import traceback

import pytest
from PIL import Image

from coopkit.utils.errors import ModelError
from coopkit.vlm import Verifier, VerifierSettings
from coopkit.vlm.server import CONSTRAINTS
from support.tiny_vlm import chat_server, pictures

NAMES, PRIOR = ["cat", 'C++ "x"', "été (1.5)"], [0.5, 0.3, 0.2]
FIELDS = {"vllm": "structured_outputs", "sglang": "regex", "llamacpp": "grammar"}


def decide(url, count=1, answers=None, **settings):
    verifier = Verifier(VerifierSettings(model="model", server=url, **settings), answers)
    return verifier.decide(pictures(count), [PRIOR] * count, NAMES)


def test_a_free_answer_takes_one_request_with_the_capped_image():
    with chat_server(lambda _: "Été (1.5) (20.0%)", "vllm") as server:
        (decision,) = decide(server.url, max_image_size=40)
    (request,) = server.requests
    assert (decision.label, decision.route) == (2, "verifier")
    assert (request["temperature"], request["chat_template_kwargs"]) == (0, {"enable_thinking": False})
    data = request["messages"][0]["content"][0]["image_url"]["url"].removeprefix("data:image/png;base64,")
    assert max(Image.open(io.BytesIO(base64.b64decode(data))).size) == 40


@pytest.mark.parametrize("owner", FIELDS)
@pytest.mark.parametrize(("decoding", "requests"), [("cascade", 2), ("trie", 1)])
def test_each_server_is_sent_its_own_constraint(owner, decoding, requests):
    with chat_server(lambda request: NAMES[1] if FIELDS[owner] in request else "no idea", owner) as server:
        (decision,) = decide(server.url, decoding=decoding)
    assert (decision.label, decision.verifier.stage, len(server.requests)) == (1, "trie", requests)
    assert server.requests[-1].keys() & FIELDS.values() == {FIELDS[owner]}


def test_constraints_take_names_literally():
    assert CONSTRAINTS["vllm"](NAMES) == {"structured_outputs": {"choice": NAMES}}
    assert CONSTRAINTS["llamacpp"](NAMES) == {"grammar": r'root ::= "cat" | "C++ \"x\"" | "été (1.5)"'}
    pattern = re.compile(CONSTRAINTS["sglang"](NAMES)["regex"])
    assert all(map(pattern.fullmatch, NAMES))
    assert not any(map(pattern.fullmatch, ['CC "x"', "été (1x5)", "cats"]))


@pytest.mark.parametrize("owner", ["someone", "vllm"])  # has no constraints; ignores them
@pytest.mark.parametrize("said", ["no idea", ""])
def test_without_constraints_the_cascade_falls_back_and_trie_is_refused(owner, said):
    with chat_server(lambda _: said, owner) as server:
        (decision,) = decide(server.url)
        with pytest.raises(ModelError, match="does not limit its answers"):
            decide(server.url, decoding="trie")
    assert (decision.label, decision.route, decision.verifier.label) == (0, "fallback", None)


def test_thinking():
    with chat_server(lambda _: "<think>a cat?</think>No whiskers.\nAnswer: été (1.5)", "vllm") as server:
        assert decide(server.url, thinking=True)[0].label == 2
    assert server.requests[0]["chat_template_kwargs"] == {"enable_thinking": True}


def test_a_server_that_rejects_the_thinking_switch_is_not_sent_it():
    with chat_server(lambda _: "cat", rejects="chat_template_kwargs") as server:
        assert decide(server.url)[0].route == "verifier"


def test_requests_overlap_up_to_the_limit():
    three, lock, active, counts = threading.Barrier(3), threading.Lock(), [], []

    def respond(_):
        with lock:
            active.append(1)
            counts.append(len(active))
        three.wait(timeout=600)
        with lock:
            active.pop()
        return "cat"

    with chat_server(respond) as server:
        decide(server.url, 9, concurrency=3, timeout=900)
    assert max(counts) == 3


def test_passing_failures_are_retried():
    replies = iter([(429, "{}"), (500, "{}"), NAMES[1]])
    with chat_server(lambda _: next(replies)) as server:
        assert decide(server.url)[0].label == 1


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((500, "out of memory"), "answered 500: out of memory"),
        ((429, "{}"), "Lower CONCURRENCY"),
        ((401, "{}"), "COOPKIT_API_KEY"),
        ((400, "not a multimodal model"), "takes images"),
        ((200, ""), "empty or not a JSON"),
        ((200, "<html>"), "empty or not a JSON"),
        ((200, '{"choices": []}'), "no message"),
        ((200, '{"choices": [{"finish_reason": "stop", "message": {"content": null}}]}'), "no message"),
    ],
)
def test_a_failure_is_an_error_and_the_answers_so_far_are_kept(reply, message, tmp_path):
    file, replies = tmp_path / "answers.jsonl", iter([NAMES[1]] * 2)
    with chat_server(lambda _: next(replies, reply)) as server:
        with pytest.raises(ModelError, match=message):
            decide(server.url, 20, file, concurrency=2, retries=0)
        assert len(file.read_text().splitlines()) == 2
        assert len(server.requests) <= 5
        replies = iter([NAMES[2]] * 18)
        assert sorted(decision.label for decision in decide(server.url, 20, file)) == [1] * 2 + [2] * 18


def test_a_dead_server():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))  # ours, and not listening
        with pytest.raises(ModelError, match="cannot be reached"):
            decide(f"http://127.0.0.1:{unused.getsockname()[1]}/v1", retries=0)


def test_a_server_that_hangs():
    with chat_server(lambda _: time.sleep(5)) as server, pytest.raises(ModelError, match="Raise TIMEOUT"):
        decide(server.url, timeout=0.2, retries=0)


def test_a_server_that_drops_images_is_refused():
    with chat_server(lambda _: "cat", sees_images=False) as server, pytest.raises(ModelError, match="takes no images"):
        decide(server.url)


def test_only_our_key_is_sent_and_it_is_never_shown(monkeypatch, tmp_path):
    key = "made-up-" + "key"
    monkeypatch.setenv("COOPKIT_API_KEY", key)
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "for-another-service")
    replies = iter(["cat", (500, json.dumps({"error": f"bad key {key}"}))])
    with chat_server(lambda _: next(replies)) as server, pytest.raises(ModelError) as error:
        decide(server.url, 2, tmp_path / "answers.jsonl", concurrency=1, retries=0)
    assert server.headers[-1]["Authorization"] == f"Bearer {key}"
    assert "for-another-service" not in str(server.headers[-1])
    assert key not in "".join(traceback.format_exception(error.value)) + (tmp_path / "answers.jsonl").read_text()


def test_images_go_to_the_given_address_alone(monkeypatch):
    with chat_server(lambda _: "cat") as other:
        for name in ("OPENAI_BASE_URL", "HTTP_PROXY", "http_proxy"):
            monkeypatch.setenv(name, other.url)
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        redirect = 307, "", {"Location": f"{other.url}/chat/completions"}
        with chat_server(lambda _: redirect) as server, pytest.raises(ModelError, match="redirects"):
            decide(server.url)
    assert server.requests
    assert not other.headers
