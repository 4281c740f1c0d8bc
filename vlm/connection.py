"""Requests to an OpenAI-compatible server: what is sent, what is tried again, and what a failure says."""

import json
import os
import re
import ssl
import time
from collections.abc import Callable
from typing import Any, TypeVar

import openai

from coopkit.utils.errors import ConfigError, ModelError
from coopkit.vlm.settings import KEY_VARIABLE, GeneratorSettings

T = TypeVar("T")

CONNECT_TIMEOUT, LONGEST_TIMEOUT = 10.0, 1e6  # seconds; a socket takes no infinite one
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 8.0  # seconds to wait before a retry
MAX_REPLY_BYTES = 32 << 20
REAL_KEY_LENGTH = 12  # a shorter one is a placeholder, and may be a word that a model says
OWN_HEADERS = re.compile(r"host|accept(-encoding)?|content-(type|length)|user-agent|x-stainless-.*")


class RejectedError(ModelError):
    """The server rejected the request as invalid."""


class BadReplyError(ModelError):
    """The server reported success, but sent no answer."""


class Connection:
    """The client repeats a request that fails before its reply begins. `retrying` repeats the others."""

    def __init__(self, settings: GeneratorSettings) -> None:
        self.settings = settings
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise ConfigError(f"{KEY_VARIABLE} holds a character that no key has. Set it again.")
        own_authorities = os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR")
        self._client = openai.OpenAI(
            base_url=settings.server,
            api_key="none",  # `_sign` adds the key, so that the client cannot log it
            timeout=openai.Timeout(
                min(settings.timeout, LONGEST_TIMEOUT), connect=min(settings.timeout, CONNECT_TIMEOUT)
            ),
            max_retries=settings.retries,
            http_client=openai.DefaultHttpxClient(
                # Images go to the given address alone: no redirect, and no proxy from the environment.
                follow_redirects=False,
                trust_env=False,
                verify=ssl.create_default_context() if own_authorities and self._is_secure else True,
                event_hooks={"request": [self._sign]},
            ),
        )

    def models(self) -> Any:
        return self._json(self._client.models.with_streaming_response.list)

    def complete(self, messages: list[Any], fields: dict[str, Any]) -> Any:
        return self._json(
            self._client.chat.completions.with_streaming_response.create,
            model=self.settings.model,
            messages=messages,
            extra_body=fields,
        )

    def retrying(self, attempt: Callable[[], T]) -> T:
        pause = FIRST_PAUSE
        for _ in range(self.settings.retries):
            try:
                return attempt()
            except BadReplyError:
                time.sleep(pause)
                pause = min(2 * pause, LONGEST_PAUSE)
        return attempt()

    def holds_key(self, text: str) -> bool:
        return len(self._key) >= REAL_KEY_LENGTH and self._key in text

    def quote(self, said: object) -> str:
        """Return the start of a server's message, with the key and any part of it masked."""
        text = str(said).replace(self._key, "***") if self._key else str(said)
        text = re.sub(r"[A-Za-z0-9]{4,}", lambda word: "***" if word[0] in self._key else word[0], text[:2000])
        return " ".join(text.split())[:300]

    def error(self, what: str, fix: str, kind: type[ModelError] = ModelError) -> ModelError:
        return kind(f"The server at {self.settings.server} {what}. {fix}.")

    @property
    def _is_secure(self) -> bool:
        return self.settings.server.lower().startswith("https")

    def _sign(self, request: Any) -> None:
        """The client adds headers from OPENAI_* variables, keys among them. Those are meant for another service."""
        for name in [name for name in request.headers if not OWN_HEADERS.fullmatch(name)]:
            del request.headers[name]
        request.headers["Authorization"] = f"Bearer {self._key or 'none'}"

    def _json(self, send: Callable[..., Any], **arguments: Any) -> Any:
        try:
            with send(**arguments) as response:
                body = self._body(response)
        except openai.OpenAIError as error:
            raise self._failure(error) from None  # the cause may quote the key
        try:
            return json.loads(body)
        except (ValueError, RecursionError):
            fix = "Check the address and its log"
            raise self.error("sent a reply that is empty or not a JSON object", fix, BadReplyError) from None

    def _body(self, response: Any) -> bytearray:
        """The client's timeout starts anew with each byte, so it never ends a reply that trickles."""
        body, deadline = bytearray(), time.monotonic() + self.settings.timeout
        try:
            for part in response.iter_bytes():
                body += part
                if time.monotonic() > deadline or len(body) > MAX_REPLY_BYTES:
                    break
            else:
                return body
            how = "did not end"
        except Exception as error:  # of the client's HTTP library, which differs between its versions
            how = f"broke off ({type(error).__name__})"
        raise self.error(f"began a reply that {how}", "Look at its log, or raise TIMEOUT", BadReplyError)

    def _failure(self, error: openai.OpenAIError) -> ModelError:
        tries = f"in {self.settings.retries + 1} attempt(s)"
        if isinstance(error, openai.APITimeoutError):
            return self.error(f"did not answer {tries} of {self.settings.timeout:g} s", "Raise TIMEOUT or check it")
        if not isinstance(error, openai.APIStatusError):
            cause = self.quote(error.__cause__ or error).rstrip(".")
            untrusted = "certificate" in cause.lower()
            fix = "Name its authority's file in SSL_CERT_FILE" if untrusted else "Start it, or check the address"
            return self.error(f"cannot be reached {tries}: {cause}", fix)
        status = error.status_code
        if status in (401, 403):  # the reply is left out, as it often quotes a part of the key
            return self.error(f"refused access ({status})", f"Put its key in {KEY_VARIABLE}", RejectedError)
        if status < 400:
            return self.error(f"redirects elsewhere ({status}), where no image is sent", "Give the final address")
        what = f"answered {status}: {self.quote(error.response.text)}"
        if status in (400, 404, 405, 422, 501):
            fix = f"Check that the address ends in /v1, and that {self.settings.model} is served and takes images"
            return self.error(what, fix, RejectedError)
        fixes = {413: "Lower MAX_IMAGE_SIZE", 429: "Lower CONCURRENCY, or try again later"}
        return self.error(what, fixes.get(status, "Look at its log"))
