"""The server back end: any OpenAI-compatible chat endpoint."""

import base64
import io
import json
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from queue import SimpleQueue
from typing import Any, TypeVar

from PIL import Image

from coopkit.utils.errors import ModelError
from coopkit.vlm.connection import BadReplyError, Connection, RejectedError
from coopkit.vlm.dialects import Dialect, negotiate
from coopkit.vlm.generator import Question, Reply, load_picture
from coopkit.vlm.matching import match
from coopkit.vlm.prompts import ANSWER_MARK, NAME_ALONE, THINK_FIRST, THINK_OPEN, after_thinking
from coopkit.vlm.settings import GeneratorSettings

T = TypeVar("T")
R = TypeVar("R")
Message = dict[str, Any]

ANY_NAME_WILL_DO = ("sglang", "llamacpp")  # these answer with the model that they run, whichever is asked for
SMALL_TALK = "Name a colour."


def _regex(labels: Sequence[str]) -> str:
    # Not re.escape, which also escapes spaces and other characters that the servers' regex engines differ on.
    return "(" + "|".join(re.sub(r"[\\^$.|?*+()\[\]{}]", r"\\\g<0>", label) for label in labels) + ")"


def _grammar(labels: Sequence[str]) -> str:
    return "root ::= " + " | ".join(json.dumps(label, ensure_ascii=False) for label in labels)


# The request fields that limit a reply to given labels, by what each server calls itself in /models (`owned_by`).
CONSTRAINTS: dict[str, Callable[[Sequence[str]], dict[str, Any]]] = {
    "vllm": lambda labels: {"structured_outputs": {"choice": list(labels)}},
    "sglang": lambda labels: {"regex": _regex(labels)},
    "llamacpp": lambda labels: {"grammar": _grammar(labels)},
}


class _EmptyReplyError(BadReplyError):
    """A well-formed reply with no text, which may be the server's fault or the model's choice."""


class ServerGenerator:
    def __init__(self, settings: GeneratorSettings, images: bool) -> None:
        self.settings, self.server = settings, Connection(settings)
        self._blank = Image.new("RGB", (64, 64), "grey") if images else None
        self.kind = self._identify() if settings.server_type == "auto" else settings.server_type
        text_alone = negotiate(self._greet, takes_template_switch=self.kind in CONSTRAINTS)
        # Some servers drop the image when their model takes none. The number of tokens that they read shows it.
        if images and self._tokens_read(self._blank) == text_alone and text_alone:
            raise self.server.error(f"runs {settings.model}, which takes no images", "Serve a vision-language model")

    def answer(self, questions: Sequence[Question], decoding: str) -> Iterator[dict[int, Reply]]:
        if decoding != "cascade" and self.kind not in CONSTRAINTS:
            raise self._cannot_constrain()
        return _in_parallel(lambda question: self._answer(question, decoding), questions, self.settings.concurrency)

    def write(self, prompts: Sequence[str], max_tokens: int) -> Iterator[dict[int, str]]:
        return _in_parallel(lambda prompt: self._ask([_user(prompt)], max_tokens), prompts, self.settings.concurrency)

    def _answer(self, question: Question, decoding: str) -> Reply:
        settings, labels, text = self.settings, question.labels, None
        picture = load_picture(question.image, settings.max_image_size)
        messages = [_user(question.prompt + THINK_FIRST * settings.thinking, picture)]
        if settings.thinking:
            said = self._ask(messages, settings.thinking_tokens + settings.max_new_tokens, thinking=True)
            messages += [{"role": "assistant", "content": said or "..."}, _user(NAME_ALONE)]
            text = said.rpartition(ANSWER_MARK)[2].strip()
        elif decoding == "cascade":
            text = self._ask(messages, settings.max_new_tokens)
        if decoding == "cascade" and (match(text or "", labels) is not None or self.kind not in CONSTRAINTS):
            return Reply(text)
        room = max(len(label.encode()) for label in labels) + 8  # a token holds at least one byte
        said = self._ask(messages, room, fields=CONSTRAINTS[self.kind](labels))
        search = labels.index(said) if said in labels else None  # None if the server ignored the constraint
        if search is None and decoding != "cascade":
            raise self._cannot_constrain()
        return Reply(text, search)

    def _ask(
        self, messages: list[Message], max_tokens: int, thinking: bool = False, fields: dict[str, Any] | None = None
    ) -> str:
        """An empty reply counts as an answer only if every retry is empty too, while other questions work."""

        def attempt() -> str:
            return self._text(self._complete(messages, max_tokens, thinking, fields))

        try:
            return self.server.retrying(attempt)
        except _EmptyReplyError:
            self._text(self._complete([_user(SMALL_TALK, self._blank)], self.settings.max_new_tokens))
        try:
            return attempt()
        except _EmptyReplyError:
            return ""

    def _text(self, reply: dict[str, Any]) -> str:
        choice = reply["choices"][0]
        message, ending = choice["message"], choice.get("finish_reason")
        content = message.get("content") or ""
        if self.server.holds_key(content):  # the model never sees the key, so this is not its answer
            raise self.server.error(f"sent an error as its answer: {self.server.quote(content)}", "Check the key")
        if ending == "content_filter" or message.get("refusal"):
            return ""
        if text := after_thinking(content):
            return text
        if self.dialect.reasons and ending == "length":
            raise self.server.error(
                f"runs {self.settings.model}, which spends all its tokens on reasoning", "Raise THINKING_TOKENS"
            )
        thought = THINK_OPEN in content or message.get("reasoning_content") or message.get("reasoning")
        if not (thought and ending == "length"):
            fix = "Its reasoning parser took all the text: start it without one" if thought else "Look at its log"
            raise self.server.error("sent a reply with no message in it", fix, _EmptyReplyError)
        if not self.settings.thinking:
            raise self.server.error(
                f"runs {self.settings.model}, which spends all its tokens on thinking",
                "Serve a model that answers at once, or, for G2D, set THINKING True",
            )
        return ""

    def _complete(
        self, messages: list[Message], max_tokens: int, thinking: bool = False, fields: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        """Send one request, and return its reply if that holds a finished message."""
        common = self.dialect.fields(max_tokens, thinking, self.settings.thinking_tokens)
        reply = self.server.complete(messages, common | (fields or {}))
        match reply:
            case {"choices": [{"finish_reason": "abort" | "error"}, *_]}:  # with the text that it had by then
                what = "gave up on a request half way"
            case {"choices": [{"message": dict(message)}, *_]} if isinstance(message.get("content"), str | None):
                return reply
            case _:
                what = f"sent a reply with no message in it: {self.server.quote(json.dumps(reply))}"
        raise self.server.error(what, "Look at its log", BadReplyError)

    def _greet(self, dialect: Dialect) -> int | None:
        self.dialect = dialect
        return self._tokens_read(None)

    def _tokens_read(self, image: Image.Image | None) -> int | None:
        match self.server.retrying(partial(self._complete, [_user("Hello", image)], 1)):
            case {"usage": {"prompt_tokens": int(count)}}:
                return count
        return None

    def _identify(self) -> str:
        try:
            listing = self.server.retrying(self.server.models)
        except RejectedError:  # the list is optional, and some keys may not read it
            return "plain"
        entries = listing.get("data") if isinstance(listing, dict) else None
        models = [entry for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []
        wanted = _letters(self.settings.model.rstrip("/").rpartition("/")[2].removesuffix(".gguf"))
        ours = [model for model in models if wanted in _letters(f"{model.get('id')} {model.get('aliases', '')}")]
        owners = [model.get("owned_by") for model in ours or models]
        kind = next((kind for kind in CONSTRAINTS if kind in owners), "plain")
        if kind in ANY_NAME_WILL_DO and not ours:
            served = self.server.quote(", ".join(str(model.get("id")) for model in models))
            raise self.server.error(
                f"runs {served}, and its answers would be recorded as those of {self.settings.model}",
                "Give the server's name for the model (TRAINER.G2D.MODEL, --verifier, --model)",
            )
        return kind

    def _cannot_constrain(self) -> ModelError:
        return self.server.error(
            "does not limit its answers to the candidates",
            "Use DECODING cascade, or a current vLLM, SGLang or llama.cpp (SERVER_TYPE names it)",
        )


def _in_parallel(work: Callable[[T], R], items: Sequence[T], at_once: int) -> Iterator[dict[int, R]]:
    """After a failure nothing new is started, and the requests in flight are still delivered.

    The threads are daemons: after Ctrl-C, Python would wait for an executor's until a hanging server's last timeout.
    """
    finished: SimpleQueue[dict[int, R] | BaseException] = SimpleQueue()

    def run(index: int, item: T) -> None:
        try:
            finished.put({index: work(item)})
        except BaseException as error:
            finished.put(error)

    waiting, running, failure = enumerate(items), 0, None
    while True:
        for job in islice(waiting, 0 if failure else at_once - running):
            threading.Thread(target=run, args=job, daemon=True).start()
            running += 1
        if not running:
            break
        result = finished.get()
        running -= 1
        if isinstance(result, BaseException):
            failure = failure or result
        else:
            yield result
    if failure:
        raise failure


def _letters(name: str) -> str:
    """Qwen3-VL-8B-Instruct is served from a file such as Qwen3VL-8B-Instruct-Q4_K_M.gguf."""
    return re.sub(r"[\W_]", "", name).casefold()


def _user(text: str, image: Image.Image | None = None) -> Message:
    if image is None:
        return {"role": "user", "content": text}
    png = io.BytesIO()
    image.save(png, "PNG", compress_level=1)
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    return {
        "role": "user",
        "content": [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}],
    }
