"""The classes that a method distinguishes, with their template and descriptions."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from yacs.config import CfgNode

from coopkit.configs import CONFIG_DIR
from coopkit.datasets import DatasetBase
from coopkit.utils.errors import ConfigError, DataError
from coopkit.utils.files import read_json
from coopkit.utils.logs import log
from coopkit.utils.text import name_key

PHOTO = "a photo of a {}."

# Alternative names that published description files use for some EuroSAT and ImageNet classes.
ALIASES = {
    "Herbaceous Vegetation Land": "brushland or shrubland",
    "Industrial Buildings": "industrial buildings or commercial buildings",
    "Residential Buildings": "residential buildings or homes or apartments",
    "Sea or Lake": "lake or sea",
    "newt": "eft",
    "tights": "maillot",
}


@dataclass(frozen=True)
class Classes:
    """The classes of a task. `names` and `descriptions` are indexed by label, and names may repeat."""

    names: Sequence[str]
    template: str = PHOTO
    descriptions: Sequence[Sequence[str]] = ()  # one list per class, which may be empty; () if there are none
    dataset: str = ""  # the dataset's config name, for methods with dataset-specific settings

    def __len__(self) -> int:
        return len(self.names)

    @property
    def words(self) -> list[str]:
        """The class names with spaces in place of underscores."""
        return [name.replace("_", " ") for name in self.names]

    def prompts(self, template: str | None = None) -> list[str]:
        return [fill(template or self.template, words) for words in self.words]


def fill(template: str, words: str) -> str:
    return template.replace("{}", words)


def classes_of(
    dataset: DatasetBase, cfg: CfgNode, described: bool, templates: Mapping[str, str] | None = None
) -> Classes:
    """Build a dataset's `Classes`. `described` and `templates` are the method's `uses_descriptions` and `templates`."""
    own = templates or {}
    template = cfg.DATASET.PROMPT or own.get(dataset.config_name) or own.get("*") or dataset.template
    if "{}" not in template:
        if "_" not in template:
            raise ConfigError(f"DATASET.PROMPT {template!r} has no placeholder for the class name. Add {{}}.")
        template = template.replace("_", "{}")  # RPO's configs use "_" as the placeholder
    if shared := [repr(name) for name, count in Counter(dataset.classnames).items() if count > 1]:
        log.info("Classes that share a name are kept apart, and a tie goes to the first: %s", ", ".join(shared[:10]))
    descriptions: Sequence[Sequence[str]] = ()
    shipped = CONFIG_DIR / "descriptions" / f"{dataset.descriptions}.json"
    if described and (cfg.DATASET.DESCRIPTIONS or shipped.is_file()):
        descriptions = describe(dataset.classnames, read_descriptions(cfg.DATASET.DESCRIPTIONS or shipped))
        if cfg.DATASET.DESCRIPTIONS and not any(descriptions):
            raise DataError(
                f"{cfg.DATASET.DESCRIPTIONS} describes none of the classes, such as {dataset.classnames[0]!r}. "
                "Use the class names as its keys."
            )
        bare = [name for name, texts in zip(dataset.classnames, descriptions, strict=True) if not texts]
        if cfg.DATASET.DESCRIPTIONS and bare:
            log.warning("%s does not describe %d class(es), such as %r", cfg.DATASET.DESCRIPTIONS, len(bare), bare[0])
    return Classes(dataset.classnames, template, descriptions, dataset.config_name)


def read_descriptions(file: str | Path) -> dict[str, list[str]]:
    content = read_json(file, "description file", unique=True)
    form = 'It must be one JSON object of the form {"class name": ["description", ...]}.'
    if not isinstance(content, dict):
        raise DataError(f"The description file {file} holds no class names. {form}")
    content = {name: [texts] if isinstance(texts, str) else texts for name, texts in content.items()}
    for name, texts in content.items():
        if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
            raise DataError(f"The description file {file} has no list of texts for {name!r:.100}. {form}")
    return {name: [text.strip() for text in texts if text.strip()] for name, texts in content.items()}


def describe(names: Sequence[str], descriptions: Mapping[str, list[str]]) -> list[list[str]]:
    """Return each class's descriptions. A class without a matching key gets an empty list."""
    return [[] if key is None else descriptions[key] for key in match_names(names, list(descriptions))]


def match_names(names: Sequence[str], keys: Sequence[str]) -> list[str | None]:
    """Return the key that matches each class name, or None.

    Increasingly loose comparisons are tried in turn, and a key is accepted only if it is the only match.
    """
    found: dict[str, str] = {}

    def search(among: Sequence[str], form: Callable[[str], str], wanted: Callable[[str], str]) -> None:
        if pending := [name for name in names if name not in found]:
            index: dict[str, list[str]] = {}
            for key in among:
                index.setdefault(form(key), []).append(key)
            index.pop("", None)
            found.update({name: fits[0] for name in pending if len(fits := index.get(wanted(name), [])) == 1})

    search(keys, str, str)
    search(keys, name_key, name_key)
    taken = set(found.values())  # so that the class "A-" cannot also match the key "A" of the class "A"
    free = [key for key in keys if key not in taken]
    search(free, _letters, _letters)
    search(free, lambda key: _letters(key.partition("(")[0]), _letters)
    search(keys, str, lambda name: ALIASES.get(name, ""))
    return [found.get(name) for name in names]


def _letters(name: str) -> str:
    """Remove spaces and the punctuation between words, but keep the punctuation in names such as C++, A- and 1.5."""
    return re.sub(r"""(?<!\d)\.|[\s'"(),]|[-–/&](?=.)""", "", name_key(name).casefold())
