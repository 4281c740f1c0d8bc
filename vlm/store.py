"""Stores each answer on disk as it arrives, so that no question is asked twice."""

import json
import os
import zlib
from dataclasses import asdict
from hashlib import sha256
from pathlib import Path
from typing import Any

from PIL import Image

from coopkit.utils.errors import DataError, RunError
from coopkit.utils.images import to_rgb
from coopkit.vlm.generator import ImageSource, Question, Reply
from coopkit.vlm.settings import GeneratorSettings

FORMAT = 1


class AnswerStore:
    """An append-only JSON Lines file. Runs may share it, because a key covers everything that affects the reply.

    `identity` describes the generator. A damaged line is skipped, and its question asked again. So is all of a
    batch that was written in part, because the rest of it would round differently in another batch.
    """

    def __init__(self, path: str | Path, identity: dict[str, Any]) -> None:
        self.path, self.identity = Path(path).expanduser(), identity
        self._replies: dict[str, dict[str, Reply]] = {}
        self._batch: list[tuple[str, str, Reply]] = []  # lines read, whose batch has not ended yet
        try:
            with self.path.open("rb") as lines:
                for number, line in enumerate(lines):
                    self._load(line, first=number == 0)
        except FileNotFoundError:
            pass
        except OSError as error:
            raise DataError(f"Cannot read the stored answers {self.path}: {error.strerror}. Check the path.") from error

    def key(self, question: Question) -> str:
        parts = [FORMAT, self.identity, _digest(question.image), question.prompt, list(question.labels)]
        return sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]

    def get(self, key: str, decoding: str) -> Reply | None:
        """Return the reply for this decoding, or else one for another decoding that holds what this one needs."""
        replies = self._replies.get(key, {})
        part = {"trie": "search", "score": "scores"}.get(decoding)
        others = (reply for reply in replies.values() if part and getattr(reply, part) is not None)
        return replies.get(decoding) or next(others, None)

    def add(self, decoding: str, entries: list[tuple[str, Reply, dict[str, Any]]]) -> None:
        """Append (key, reply, notes for a reader) in one write, which is on disk when this returns."""
        head = {"format": FORMAT, "model": self.identity["model"], "decoding": decoding}
        records = [head | {"key": key, **notes, "reply": asdict(reply)} for key, reply, notes in entries]
        lines = [
            json.dumps(record | {"following": len(records) - number, "checksum": _checksum(record)})
            for number, record in enumerate(records, start=1)
        ]
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a+b") as file:
                file.seek(max(file.tell() - 1, 0))
                torn = file.read(1) not in (b"", b"\n")
                file.write(("\n" * torn + "\n".join(lines) + "\n").encode())
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise RunError(f"Cannot write {self.path}: {error.strerror}. Free some space and run again.") from error
        for key, reply, _ in entries:
            self._replies.setdefault(key, {})[decoding] = reply

    def _load(self, line: bytes, first: bool) -> None:
        if first and not b'{"format": '.startswith(line.rstrip()[:11]):
            raise DataError(f"{self.path} is not a file of stored answers, and is left as it is. Choose another.")
        try:
            record = json.loads(line)
            if record["format"] == FORMAT and record.get("checksum") in (None, _checksum(record)):  # old files lack it
                self._batch.append((record["key"], record["decoding"], Reply(**record["reply"])))
            if not record.get("following"):
                for key, decoding, reply in self._batch:
                    self._replies.setdefault(key, {}).setdefault(decoding, reply)
                self._batch.clear()
        except (ValueError, LookupError, TypeError):
            self._batch.clear()


def _checksum(record: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps([record["key"], record["decoding"], record["reply"]]).encode())


def identity_of(settings: GeneratorSettings, precision: str) -> dict[str, Any]:
    """Return everything that can change a generator's reply, without loading the generator."""
    fields = ["model", "max_image_size", "max_new_tokens", "thinking", *["thinking_tokens"] * settings.thinking]
    identity = {name: getattr(settings, name) for name in fields}
    if settings.server:
        return identity | {"server": settings.server, "server_type": settings.server_type}
    folder = Path(settings.model).expanduser()
    files = sorted(file for file in folder.iterdir() if file.is_file()) if folder.is_dir() else []
    stamps = [[file.name, file.stat().st_size, file.stat().st_mtime_ns] for file in files]  # detects new weights
    return identity | {"precision": precision, "beams": settings.beams, "files": stamps}


def _digest(image: ImageSource) -> str:
    if isinstance(image, Image.Image):
        pixels = to_rgb(image)
        return sha256(repr(pixels.size).encode() + pixels.tobytes()).hexdigest()
    try:
        return sha256(Path(image).read_bytes()).hexdigest()
    except OSError as error:
        raise DataError(f"Cannot read the image {image}: {error.strerror}. Check the path.") from error
