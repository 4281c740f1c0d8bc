"""An experiment's settings, and the training, evaluation and zero-shot runs that protocols build from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from coopkit.engine import TRAINER_REGISTRY, Method, code_digest
from coopkit.engine.defaults import DEFAULTS, NO_EFFECT_ON_RESULTS
from coopkit.engine.options import keys_without_effect
from coopkit.engine.runs.setup import DEFAULT_RECIPE
from coopkit.protocols.names import config_name, short_name
from coopkit.protocols.run import Run
from coopkit.tables.records import code_in
from coopkit.tables.table import BASELINE
from coopkit.utils.config import Settings, flatten, read_settings
from coopkit.utils.errors import ConfigError

SET_BY_PROTOCOL = (
    *("TRAINER.NAME", "DATASET.NAME", "DATASET.SUBSAMPLE_CLASSES", "DATASET.NUM_SHOTS", "SEED", "OUTPUT_DIR"),
    *("EVAL_ONLY", "MODEL_DIR", "LOAD_EPOCH", "RESUME", "TEST.NO_TEST"),
)
# What the zero-shot baseline shares with the trainer, so that both score the same images on the same backbone.
FOR_BASELINE = (
    *("MODEL.BACKBONE.NAME", "PRECISION", "USE_CUDA", "VERBOSE", "DATASET.", "DATALOADER.NUM_WORKERS"),
    *("DATALOADER.TEST.BATCH_SIZE", "TEST.SPLIT", "TEST.MAX_IMAGES", "TEST.CACHE_MB", "TEST.INT8"),
    "INPUT.RESIZE",
)
ABOUT_SOURCE = ("DATASET.DESCRIPTIONS", "DATASET.PROMPT")
# The engine compares their contents, not their values.
NAMED_BY_CONTENT = {"MODEL.BACKBONE.NAME", "DATASET.DESCRIPTIONS"}


@dataclass(frozen=True)
class Experiment:
    """A trainer and the settings to run it with. Datasets are identified by their config names."""

    trainer: str
    root: str = ""
    output: Path = Path("output")
    seeds: Sequence[int] = (1, 2, 3)
    shots: Sequence[int] = (16,)
    overrides: Mapping[str, Any] = field(default_factory=dict)
    config_file: Path | None = None
    label: str = ""  # its name in tables; by default the trainer's
    recipe: str = ""  # a built-in recipe of the trainer, used instead of the protocol's
    trained_by: "Experiment | None" = None  # if set, only evaluate that experiment's models
    swept: bool = False  # whether it is the winner of a sweep

    def __post_init__(self) -> None:
        if taken := [key for key in self.overrides if key in SET_BY_PROTOCOL]:
            raise ConfigError(f"The protocol sets {taken[0]} for each run. Leave it out, or use train.py for one run.")

    @property
    def method(self) -> type[Method]:
        return TRAINER_REGISTRY.get(self.trainer)

    @property
    def given(self) -> Settings:
        return (read_settings(self.config_file) if self.config_file else {}) | dict(self.overrides)

    @property
    def validates(self) -> bool:
        return self.given.get("TEST.SPLIT") == "val"

    @property
    def owner(self) -> "Experiment":
        """The experiment that trains its models."""
        return self.trained_by or self

    @property
    def scored_in_training(self) -> bool:
        """Whether the table can use the evaluation at the end of the training run."""
        return not self.trained_by and not self.validates

    @property
    def keys_without_effect(self) -> frozenset[str]:
        own = keys_without_effect(self.method.Config, f"TRAINER.{self.method.section}")
        return NO_EFFECT_ON_RESULTS - NAMED_BY_CONTENT | own

    @property
    def effective_overrides(self) -> Settings:
        return {key: value for key, value in self.overrides.items() if key not in self.keys_without_effect}

    def varied(self, overrides: Mapping[str, Any], label: str = "") -> "Experiment":
        return replace(self, overrides={**self.overrides, **overrides}, label=label or self.label)

    def on_targets(self) -> "Experiment":
        """Drop the overrides that apply only to the source dataset's classes."""
        return replace(self, overrides={key: v for key, v in self.overrides.items() if key not in ABOUT_SOURCE})

    def baseline(self) -> "Experiment":
        """Return the zero-shot CLIP baseline. It keeps only the relevant settings, so all trainers share its runs."""
        defaults, left_out = flatten(DEFAULTS), (*SET_BY_PROTOCOL, "DATASET.DESCRIPTIONS")
        shared = {
            key: value
            for key, value in self.given.items()
            if key.startswith(FOR_BASELINE) and key not in left_out and str(value) != str(defaults.get(key))
        }
        return Experiment(BASELINE, self.root, self.output, overrides=shared)

    def name(self, recipe: str) -> str:
        """Return the CFG part of output folder names, which differs for different settings."""
        return config_name(self.stem(recipe) + ",swept" * self.swept, self.effective_overrides)

    def stem(self, recipe: str) -> str:
        """Return the name of the config file or recipe. `recipe` is the protocol's default."""
        if self.config_file:
            return self.config_file.stem
        return self.recipe or (recipe if self.method.trainable else "default")

    def row(self, shots: int | None = None) -> str:
        label = self.label or self.trainer
        return f"{label}, {shots}-shot" if shots is not None and len(self.shots) > 1 else label

    def train(self, folder: str, recipe: str, dataset: str, shots: int, seed: int, classes: str = "all") -> Run:
        """Return a training run. `folder` is relative to the output folder, and gets a subfolder for the seed."""
        settings = self._settings(dataset, classes, shots, seed)
        return Run(
            self._for_this_code(self.output / folder) / f"seed{seed}", settings, self.recipe or recipe, self.config_file
        )

    def evaluate(self, folder: str, model: Run, dataset: str, classes: str = "all") -> Run:
        # A few-shot run's validation split is a sample that depends on its seed. An evaluation uses the whole split.
        shots = -1 if self.validates else model.settings["DATASET.NUM_SHOTS"]
        run = self.train(folder, model.recipe, dataset, shots, model.settings["SEED"], classes)
        return replace(run, model=model)

    def zero_shot(self, dataset: str, classes: str = "all") -> Run:
        """Return the single run of a method without training, which does not depend on seeds or shots."""
        leaf = short_name([dataset if classes == "all" else f"{dataset}_{classes}"])
        folder = self._for_this_code(self.output / self.trainer / self.name("default")) / leaf
        return Run(folder, self._settings(dataset, classes, -1, 1), self.recipe or DEFAULT_RECIPE, self.config_file)

    def _for_this_code(self, folder: Path) -> Path:
        """Return `folder`, or a sibling named after the plugin's code if `folder` has runs of another version."""
        if not (code := code_digest(self.method)):
            return folder
        own = folder.with_name(f"{folder.name},code={code[:8]}")
        return own if own.is_dir() or code_in(folder) - {code} else folder

    def _settings(self, dataset: str, classes: str, shots: int, seed: int) -> Settings:
        data = {"NAME": dataset, "SUBSAMPLE_CLASSES": classes, "NUM_SHOTS": shots}
        own = flatten({"TRAINER": {"NAME": self.trainer}, "DATASET": data, "SEED": seed, "TEST": {"NO_TEST": False}})
        return dict(self.overrides) | ({"DATASET.ROOT": self.root} if self.root else {}) | own
