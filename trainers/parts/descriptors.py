"""Reading the files that DCLIP, WaffleCLIP, CuPL and Comparative-CLIP publish."""

from collections.abc import Sequence
from pathlib import Path

from coopkit.engine.classes import match_names, read_descriptions
from coopkit.utils.errors import DataError
from coopkit.utils.files import read_text
from coopkit.utils.pickles import read_pickle


def descriptors_of(names: Sequence[str], file: str | Path, allow_empty: bool) -> list[list[str]]:
    """Return each class's descriptors from `file`, matched by class name."""
    content = read_descriptions(file)
    keys = match_names(names, list(content))
    found = [content[key] if key is not None and (content[key] or allow_empty) else None for key in keys]
    # A class that fell back to a plain prompt would be scored on a different scale from the described classes.
    if missing := [name for name, texts in zip(names, found, strict=True) if texts is None]:
        shown = ", ".join(map(repr, missing[:100])) + (" and more" if len(missing) > 100 else "")
        raise DataError(f"{file} does not cover {len(missing)} of the classes: {shown}. Add them under these names.")
    return [texts or [] for texts in found]


def clause(descriptor: str) -> str:
    """Turn a descriptor into a clause as DCLIP does. Any word that begins with "a" counts as the article."""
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
        raise DataError(f"{file} is not a list of words. Give WaffleCLIP's word_list.pkl, or a text file.")
    return list(words)
