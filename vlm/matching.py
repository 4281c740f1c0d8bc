"""Matches a free answer to one of the candidates, as the exact and the fuzzy stage of the cascade do."""

import re
import unicodedata
from collections.abc import Sequence
from difflib import SequenceMatcher
from functools import lru_cache

FUZZY_RATIO = 0.85
_ECHOED_PROBABILITY = re.compile(r"(?:[(\[]?(?<![\d.])\d+(?:\.\d+)? ?%|\(\d+\.\d\))\W*$")  # 31.2% or (31.2)


@lru_cache(maxsize=2**16)
def normalize(text: str) -> str:
    """Fold the case, turn `_` and dashes into spaces, and remove all punctuation except / & and '."""
    kept = []
    for char in unicodedata.normalize("NFKC", text).casefold().replace("’", "'"):
        category = unicodedata.category(char)
        if category in ("Pc", "Pd"):
            kept.append(" ")
        elif char in "/&'" or not (category.startswith("P") or char == "`"):
            kept.append(char)
    return " ".join("".join(kept).split())


def match(answer: str, labels: Sequence[str], fuzzy: bool = True) -> int | None:
    """Return the index of the label that `answer` names, or None.

    An exact spelling wins, so that "C#" stays apart from "C". Otherwise the first of the labels that
    normalise alike does: list them best first.
    """
    forms = [answer.strip(), _ECHOED_PROBABILITY.sub("", answer).strip()]
    for form in forms:
        if form in labels:
            return labels.index(form)
    first = {normalize(label): index for index, label in reversed(list(enumerate(labels)))}
    first.pop("", None)
    for form in forms:
        if normalize(form) in first:
            return first[normalize(form)]
    if not fuzzy:
        return None
    ratios = {index: _ratio(normalize(forms[1]), label) for label, index in first.items()}
    best = max(ratios.values(), default=0)
    winners = [index for index, ratio in ratios.items() if ratio == best]
    return winners[0] if best >= FUZZY_RATIO and len(winners) == 1 else None


def _ratio(answer: str, label: str) -> float:
    matcher = SequenceMatcher(None, answer, label, autojunk=False)
    return matcher.ratio() if matcher.quick_ratio() >= FUZZY_RATIO else 0  # an upper bound, and far cheaper
