"""The options and records shared by the readers of users' images, and the words that name splits."""

import os
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

UNLABELLED = "unlabelled"  # a split whose images are ignored
NO_COLUMN = "none"  # the value of a column option that means "use no column"

_SPLITS = {
    "train": "train training trn trainval entrenamiento entrainement apprentissage treino treinamento",
    "val": "val valid validation validate validating dev eval evaluation validacion validacao",
    "test": "test testing tests tst holdout heldout prueba teste",
    UNLABELLED: "unlabeled unlabelled pred predict prediction predictions inference",
}
SPLIT_WORDS = {word: split for split, words in _SPLITS.items() for word in words.split()}
_FILLERS = re.compile(
    "sets?|data|dataset|split|images?|imgs?|photos|pictures|files|dir|folder|part|batch|fold|"
    "is|in|used?|flag|for|to|public|private"
)


@dataclass(frozen=True)
class DataOptions:
    """Options for reading a table of labels. An omitted option is inferred, or an error asks for it."""

    image_dir: str | os.PathLike[str] | None = None
    path_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    group_column: str | None = None
    skip_unlabelled: bool = False


class Example(NamedTuple):
    path: str
    name: str
    split: str = ""  # empty if the data does not give one
    group: str = ""


def words_of(name: str) -> list[str]:
    """Split a name into lower-case words, dropping fillers such as `set`.

    `seg_train`, `SegTrain` and `seg train 2` all give ["seg", "train"].
    """
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    text = re.sub(r"\b(hold|held)[\W_]out", r"\1out", text)
    text = re.sub(r"(?<=[a-z]{3})(?:dataset|set|data|images)(?![a-z])", "", text)
    return [word for word in re.findall(r"[^\W\d_]+", text) if not _FILLERS.fullmatch(word)]


@lru_cache(maxsize=4096)
def split_of(name: str, loosely: bool = False) -> str:
    """Return the split that a name such as `Training_set` stands for, or "". `loosely` also accepts `seg_train`."""
    words = words_of(name)
    splits = {SPLIT_WORDS.get(word, "") for word in words} - ({""} if loosely else set())
    if len(splits) > 1:  # as in train_val and test-dev
        splits -= {"val"}
    return splits.pop() if len(splits) == 1 else ""
