"""The server back end: any OpenAI-compatible chat endpoint."""

import base64
import io
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from itertools import islice
from typing import Any, TypeVar

import openai
from PIL import Image

from coopkit.utils.errors import ConfigError, ModelError
from coopkit.vlm.generator import Question, Reply, load_picture
from coopkit.vlm.matching import match
from coopkit.vlm.prompts import ANSWER_MARK, NAME_ALONE, THINK_FIRST, after_thinking
from coopkit.vlm.settings import KEY_VARIABLE, GeneratorSettings

T = TypeVar("T")
R = TypeVar("R")
Message = dict[str, Any]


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


class _RejectedError(ModelError):
    """The server found fault with the request itself."""


class ServerGenerator:
    def __init__(self, settings: GeneratorSettings, images: bool) -> None:
        self.settings = settings
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise ConfigError(f"{KEY_VARIABLE} holds a character that no key has. Set it again.")
        key = self._key or "none"
        self.client = openai.OpenAI(
            base_url=settings.server,
            api_key=key,
            timeout=settings.timeout,
            max_retries=settings.retries,
            # What the environment holds for OpenAI's own service is not for this server.
            default_headers={
                "Authorization": f"Bearer {key}",
                **dict.fromkeys(("OpenAI-Organization", "OpenAI-Project"), openai.omit),  # type: ignore[arg-type]
            },
            # Images go to the given address alone: no redirect, and no proxy from the environment.
            http_client=openai.DefaultHttpxClient(follow_redirects=False, trust_env=False),
        )
        self.kind = self._identify() if settings.server_type == "auto" else settings.server_type
        self._switches_thinking = True
        try:
            greeting = self._complete([_user("Hello")], 1)
        except _RejectedError:  # perhaps for the thinking switch, which is no part of OpenAI's own protocol
            self._switches_thinking = False
            greeting = self._complete([_user("Hello")], 1)
        if images:
            self._check_images(greeting)

    def answer(self, questions: Sequence[Question], decoding: str) -> Iterator[dict[int, Reply]]:
        if decoding != "cascade" and self.kind not in CONSTRAINTS:
            raise self._cannot_constrain()
        return self._in_parallel(lambda question: self._answer(question, decoding), questions)

    def write(self, prompts: Sequence[str], max_tokens: int) -> Iterator[dict[int, str]]:
        return self._in_parallel(lambda prompt: self._ask([_user(prompt)], max_tokens), prompts)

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
        reply = self._complete(messages, max_tokens, thinking, fields)
        try:
            choice = reply["choices"][0]
            content = choice["message"].get("content")
            if content is None and choice["finish_reason"] == "length":  # every token went on thinking
                return ""
            return after_thinking(content)
        except (LookupError, TypeError, AttributeError):
            raise self._error("sent a reply with no message in it", "Look at its log") from None

    def _complete(
        self, messages: list[Any], max_tokens: int, thinking: bool = False, fields: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        switch = {"chat_template_kwargs": {"enable_thinking": thinking}} if self._switches_thinking else {}
        try:
            return self._json(
                self.client.chat.completions.with_raw_response.create(
                    model=self.settings.model,
                    messages=messages,
                    max_tokens=max_tokens,
                    temperature=0,
                    extra_body=switch | (fields or {}),
                )
            )
        except openai.OpenAIError as error:
            raise self._failure(error) from None  # the cause may quote the key

    def _identify(self) -> str:
        try:
            models = self._json(self.client.models.with_raw_response.list()).get("data")
        except openai.APIStatusError as error:
            if error.status_code in (404, 405):  # the list is optional
                return "plain"
            raise self._failure(error) from None
        except openai.OpenAIError as error:
            raise self._failure(error) from None
        owners = [model.get("owned_by") for model in models or [] if isinstance(model, dict)]
        return next((kind for kind in CONSTRAINTS if kind in owners), "plain")

    def _check_images(self, greeting: dict[str, Any]) -> None:
        """Some servers drop the image when their model takes none. The number of tokens that they read shows it."""
        replies = greeting, self._complete([_user("Hello", Image.new("RGB", (64, 64), "grey"))], 1)
        without, with_image = ((reply.get("usage") or {}).get("prompt_tokens") for reply in replies)
        if without and without == with_image:
            raise self._error(f"runs {self.settings.model}, which takes no images", "Serve a vision-language model")

    def _in_parallel(self, work: Callable[[T], R], items: Sequence[T]) -> Iterator[dict[int, R]]:
        """After a failure nothing new is started, and the requests in flight are still delivered."""
        waiting, failure = enumerate(items), None
        running: dict[Future[R], int] = {}
        pool = ThreadPoolExecutor(self.settings.concurrency)
        try:
            while True:
                for index, item in islice(waiting, 0 if failure else self.settings.concurrency - len(running)):
                    running[pool.submit(work, item)] = index
                if not running:
                    break
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    index = running.pop(future)
                    if error := future.exception():
                        failure = failure or error
                    else:
                        yield {index: future.result()}
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        if failure:
            raise failure

    def _json(self, response: Any) -> dict[str, Any]:
        try:
            body = json.loads(response.content)
        except ValueError:
            body = None
        if not isinstance(body, dict):
            raise self._error("sent a reply that is empty or not a JSON object", "Check the address and its log")
        return body

    def _failure(self, error: openai.OpenAIError) -> ModelError:
        tries = f"in {self.settings.retries + 1} attempt(s)"
        if isinstance(error, openai.APITimeoutError):
            return self._error(f"did not answer {tries} of {self.settings.timeout:g} s", "Raise TIMEOUT or check it")
        if not isinstance(error, openai.APIStatusError):
            return self._error(f"cannot be reached {tries}", "Start it, or check the address")
        status, said = error.status_code, error.response.text
        if status in (401, 403):  # the reply is left out, as it often quotes a part of the key
            return self._error(f"refused access ({status})", f"Put its key in {KEY_VARIABLE}")
        if status < 400:
            return self._error(f"redirects elsewhere ({status}), where no image is sent", "Give the final address")
        said = " ".join((said.replace(self._key, "***") if self._key else said).split())[:300]
        if status in (400, 404, 422):
            fix = f"Check that the address ends in /v1, and that {self.settings.model} is served and takes images"
            return _RejectedError(*self._error(f"answered {status}: {said}", fix).args)
        fix = "Lower CONCURRENCY, or try again later" if status == 429 else "Look at its log"
        return self._error(f"answered {status}: {said}", fix)

    def _cannot_constrain(self) -> ModelError:
        return self._error(
            "does not limit its answers to the candidates",
            "Use DECODING cascade, or a current vLLM, SGLang or llama.cpp (SERVER_TYPE names it)",
        )

    def _error(self, what: str, fix: str) -> ModelError:
        return ModelError(f"The server at {self.settings.server} {what}. {fix}.")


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
