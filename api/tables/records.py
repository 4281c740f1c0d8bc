"""What a run's folder says of the run."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from coopkit.utils.errors import DataError
from coopkit.utils.files import read_json, read_text


@dataclass(frozen=True)
class Record:
    folder: Path
    figures: dict[str, float] = field(default_factory=dict)

    def figure(self, keyword: str) -> float | None:
        return self.figures.get(keyword)


def read_record(folder: Path) -> Record:
    return Record(folder, read_json(folder / "results.json") if (folder / "results.json").is_file() else {})


def read_yaml(file: Path, what: str) -> dict[str, Any]:
    try:
        tree = yaml.safe_load(read_text(file, what))
    except yaml.YAMLError as error:
        raise DataError(f"The {what} {file} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(tree, dict):
        raise DataError(f"The {what} {file} must hold `KEY: value` lines.")
    return tree
