"""Reading the files that DCLIP, WaffleCLIP, CuPL and Comparative-CLIP publish."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from coopkit.engine.classes import read_descriptions
from coopkit.utils.errors import DataError
from coopkit.utils.files import read_text
from coopkit.utils.pickles import read_pickle

# Classes of EuroSAT and ImageNet that those files know by other words.
ALIASES = {
    "Herbaceous Vegetation Land": "brushland or shrubland",
    "Industrial Buildings": "industrial buildings or commercial buildings",
    "Residential Buildings": "residential buildings or homes or apartments",
    "Sea or Lake": "lake or sea",
    "newt": "eft",
    "tights": "maillot",
}


def _letters(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def _without_remark(name: str) -> str:
    return _letters(name.partition("(")[0])


def descriptors_of(names: Sequence[str], file: str | Path, allow_empty: bool) -> list[list[str]]:
    """Each class's list, found by name. The search gets looser step by step, and takes only a single fit."""
    content = read_descriptions(file)
    forms: tuple[Callable[[str], str], ...] = (str, _letters, _without_remark)
    indexes: list[dict[str, list[str]]] = [{} for _ in forms]
    for form, index in zip(forms, indexes, strict=True):
        for key in content:
            index.setdefault(form(key), []).append(key)

    def find(name: str) -> list[str] | None:
        wanted = name, _letters(name), _letters(name), ALIASES.get(name)
        for index, word in zip([*indexes, indexes[0]], wanted, strict=True):
            if word and len(keys := index.get(word, [])) == 1:
                return content[keys[0]] if content[keys[0]] or allow_empty else None
        return None

    found = [find(name) for name in names]
    # A class with a plain prompt among described ones would win or lose for that reason alone.
    if missing := [name for name, texts in zip(names, found, strict=True) if texts is None]:
        shown = ", ".join(map(repr, missing[:100])) + (" and more" if len(missing) > 100 else "")
        raise DataError(f"{file} does not cover {len(missing)} of the classes: {shown}. Add them under these names.")
    return [texts or [] for texts in found]


def clause(descriptor: str) -> str:
    """DCLIP's rule. It looks at the first characters, so any word that begins with "a" counts as the article."""
    if descriptor.startswith(("a", "used")):
        return f"which is {descriptor}"
    if descriptor.startswith(("has", "often", "typically", "may", "can")):
        return f"which {descriptor}"
    return f"which has {descriptor}"


def read_words(file: str) -> list[str]:
    path = Path(file).expanduser()
    pickled = path.suffix.lower() in (".pkl", ".pickle")
    words = read_pickle(path, what="word list") if pickled else read_text(path, "word list").split()
    if not (isinstance(words, list | tuple) and words and all(isinstance(word, str) for word in words)):
        raise DataError(f"The word list {file} is no list of words. Give WaffleCLIP's word_list.pkl, or a text file.")
    return list(words)
