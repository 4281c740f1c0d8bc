"""Folder and file names that tell settings apart."""

import re
from collections.abc import Iterable, Mapping
from hashlib import sha256
from typing import Any

LONGEST = 80


def short_name(parts: Iterable[str]) -> str:
    """Join the parts. A name that is too long or unsafe in a path is cleaned up, and gets a digest to stay unique."""
    whole = ",".join(parts)
    safe = re.sub(r"[^\w.,=+-]+", "_", whole, flags=re.ASCII).lstrip(".")
    if safe == whole and len(whole) <= LONGEST:
        return whole
    return f"{safe[: LONGEST - 9]}-{sha256(whole.encode(errors='backslashreplace')).hexdigest()[:8]}"


def config_name(stem: str, settings: Mapping[str, Any]) -> str:
    """Return CoOp's CFG name followed by the overrides, as in `base2new,max_epoch=5`."""
    return short_name([stem, *setting_words(settings)])


def setting_words(settings: Mapping[str, Any]) -> list[str]:
    return [f"{_telling(key.lower().removesuffix('.name').split('.'))}={settings[key]}" for key in sorted(settings)]


def _telling(words: list[str]) -> str:
    return ".".join(words[1:]) if words[0] == "dataloader" else words[-1]  # there are two batch sizes
