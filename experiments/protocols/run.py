"""One run of a protocol, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from coopkit.engine import setup_cfg
from coopkit.engine.runs.setup import DEFAULT_RECIPE
from coopkit.tables import Place


@dataclass(frozen=True)
class Run:
    """A run is identified by its folder. Its only dependency is its `model`."""

    folder: Path
    settings: Mapping[str, Any]  # dotted config keys
    recipe: str = DEFAULT_RECIPE
    config_file: Path | None = None  # replaces the recipe
    model: "Run | None" = None  # the training run whose final model this run evaluates
    place: Place | None = None  # the position of its result in the table

    @property
    def trainer(self) -> str:
        return self.settings["TRAINER.NAME"]

    @property
    def dataset(self) -> str:
        return self.settings["DATASET.NAME"]

    @property
    def classes(self) -> str:
        return self.settings["DATASET.SUBSAMPLE_CLASSES"]

    def at(self, group: str, method: str, column: str) -> "Run":
        return replace(self, place=Place(group, method, column))

    def cfg(self, with_model: bool = True) -> CfgNode:
        """Build the config. Without the model, which may not exist yet, it is only for checking settings and data."""
        model = self.model.folder if self.model and with_model else ""
        own = {"OUTPUT_DIR": self.folder, "MODEL_DIR": model, "EVAL_ONLY": bool(model)}
        return setup_cfg({**self.settings, **own}, config_file=self.config_file, recipe=self.recipe)
