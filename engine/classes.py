"""The classes that a method tells apart, and the words that go with them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from yacs.config import CfgNode

from coopkit.configs import CONFIG_DIR
from coopkit.datasets import DatasetBase
from coopkit.utils.errors import ConfigError, DataError
from coopkit.utils.files import read_json

PHOTO = "a photo of a {}."


@dataclass(frozen=True)
class Classes:
    """Everything is indexed by label. Names may repeat."""

    names: Sequence[str]
    template: str = PHOTO
    descriptions: Sequence[Sequence[str]] = ()  # a list for each class, maybe empty; or none at all
    dataset: str = ""  # the config name, for methods whose authors treat some datasets apart

    def __len__(self) -> int:
        return len(self.names)

    @property
    def words(self) -> list[str]:
        """The names as CLIP reads them."""
        return [name.replace("_", " ") for name in self.names]

    def prompts(self, template: str | None = None) -> list[str]:
        return [fill(template or self.template, words) for words in self.words]


def fill(template: str, words: str) -> str:
    return template.replace("{}", words)


def classes_of(dataset: DatasetBase, cfg: CfgNode, described: bool) -> Classes:
    template = cfg.DATASET.PROMPT or dataset.template
    if "{}" not in template:
        if "_" not in template:
            raise ConfigError(f"DATASET.PROMPT {template!r} has no place for the class name. Mark it with {{}}.")
        template = template.replace("_", "{}")  # RPO's files mark it so
    descriptions: Sequence[Sequence[str]] = ()
    shipped = CONFIG_DIR / "descriptions" / f"{dataset.descriptions}.json"
    if described and (cfg.DATASET.DESCRIPTIONS or shipped.is_file()):
        descriptions = describe(dataset.classnames, read_descriptions(cfg.DATASET.DESCRIPTIONS or shipped))
        if cfg.DATASET.DESCRIPTIONS and not any(descriptions):
            raise DataError(
                f"{cfg.DATASET.DESCRIPTIONS} describes none of the classes, such as {dataset.classnames[0]!r}. "
                "Use the class names as its keys."
            )
    return Classes(dataset.classnames, template, descriptions, dataset.config_name)


def read_descriptions(file: str | Path) -> dict[str, list[str]]:
    content = read_json(file, "description file")
    form = 'It must be one JSON object of the form {"class name": ["description", ...]}.'
    if not isinstance(content, dict):
        raise DataError(f"The description file {file} holds no class names. {form}")
    content = {name: [texts] if isinstance(texts, str) else texts for name, texts in content.items()}
    for name, texts in content.items():
        if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
            raise DataError(f"The description file {file} has no list of texts for {name!r}. {form}")
    return {name: [text.strip() for text in texts if text.strip()] for name, texts in content.items()}


def describe(names: Sequence[str], descriptions: Mapping[str, list[str]]) -> list[list[str]]:
    """Each class's descriptions: under its exact name, or else whatever the letter case, underscores and spacing."""

    def loose(name: str) -> str:
        return " ".join(name.replace("_", " ").casefold().split())

    by_loose_name = {loose(name): texts for name, texts in descriptions.items()}
    return [descriptions.get(name) or by_loose_name.get(loose(name), []) for name in names]
