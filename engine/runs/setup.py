"""Assembles a run's config from defaults, recipe, saved model, files and overrides."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from coopkit.configs import CONFIG_DIR
from coopkit.datasets import DatasetBase, dataset_class
from coopkit.engine.classes import classes_of
from coopkit.engine.defaults import DEFAULTS, get_cfg_default
from coopkit.engine.method import TRAINER_REGISTRY, Method
from coopkit.engine.model.checkpoint import Checkpoint, find_checkpoint
from coopkit.engine.model.coop_checkpoint import read_model
from coopkit.engine.model.model import Model, build_model
from coopkit.engine.model.settings import method_defaults, method_named, settle
from coopkit.engine.options import to_section
from coopkit.engine.runs.former import FORMER_DEFAULTS, LATER_IN_DATASETS, LATER_IN_RECIPES, is_former
from coopkit.utils.config import Settings, flatten, merge, read_settings
from coopkit.utils.errors import ConfigError, unknown_name

DEFAULT_RECIPE = "base2new"
RECIPES = CONFIG_DIR / "trainers"


def setup_cfg(
    overrides: Mapping[str, Any],
    *,
    config_file: str | Path | None = None,
    dataset_config_file: str | Path | None = None,
    recipe: str = DEFAULT_RECIPE,
) -> CfgNode:
    """Return a validated, frozen config. `overrides` maps dotted keys to values.

    Later sources override earlier ones:

    1. the defaults;
    2. the shipped dataset config and the trainer's `recipe`, unless a file is given in their place;
    3. the given files;
    4. the settings saved with the model, if `overrides` sets MODEL_DIR;
    5. `overrides`.
    """
    of_dataset, of_trainer = (read_settings(file) if file else {} for file in (dataset_config_file, config_file))
    saved = _saved_settings(overrides)
    given = of_dataset | of_trainer | dict(overrides)
    method = method_named(given if given.get("TRAINER.NAME") else saved)
    dataset = dataset_class(str(given.get("DATASET.NAME", DEFAULTS["DATASET"]["NAME"])))

    cfg = default_cfg(method, dataset)
    former = is_former(given, saved)
    later_in_dataset = LATER_IN_DATASETS.get(dataset.config_name, ()) if former else ()
    later_in_recipes = LATER_IN_RECIPES if former else ()
    merge(cfg, _without_other_trainers(FORMER_DEFAULTS, method) if former else {})
    file = CONFIG_DIR / "datasets" / f"{dataset.config_name}.yaml"
    shipped = read_settings(file) if file.is_file() else {}
    if not dataset_config_file or of_dataset == shipped:
        shipped = _without(shipped, later_in_dataset)
        of_dataset = shipped if dataset_config_file else {}
        merge(cfg, shipped)
    if not config_file:
        file = recipe_file(method, recipe, dataset, given.get("DATASET.NUM_SHOTS", -1))
        merge(cfg, _without(read_settings(file), later_in_recipes))
    elif Path(config_file).resolve().is_relative_to(RECIPES):
        of_trainer = _without(of_trainer, later_in_recipes)
    merge(cfg, _without_other_trainers(of_dataset | of_trainer, method))
    merge(cfg, _inherited(saved, method, dataset))
    merge(cfg, dict(overrides))

    cfg.TRAINER.NAME, cfg.DATASET.NAME = method.__name__, dataset.__name__
    settle(cfg, method)
    _check_mode(cfg, method)
    cfg.freeze()
    return cfg


def model_for(cfg: CfgNode, dataset: DatasetBase) -> Model:
    """Build the configured model for a dataset's classes, with the checkpoint that the config names, if any."""
    settings, method = flatten(cfg), TRAINER_REGISTRY.get(cfg.TRAINER.NAME)
    classes = classes_of(dataset, cfg, method.uses_descriptions, method.templates)
    if not (source := cfg.MODEL_DIR if cfg.EVAL_ONLY else cfg.MODEL.INIT_WEIGHTS):
        return build_model(settings, classes)
    saved = read_model(file := find_checkpoint(source, cfg.LOAD_EPOCH))
    if cfg.EVAL_ONLY and isinstance(saved, Checkpoint):
        classes = saved.describe(classes, settings)
    return build_model(settings, classes, saved, str(file))


def default_cfg(method: type[Method], dataset: type[DatasetBase]) -> CfgNode:
    """Return the default config for this method and dataset, before any recipe is applied."""
    cfg = method_defaults(method)
    if hasattr(dataset, "Config"):
        cfg.DATASET[dataset.__name__.upper()] = to_section(dataset.Config)
    return cfg


def recipe_file(method: type[Method], recipe: str, dataset: type[DatasetBase], shots: int | str = -1) -> Path:
    """Return the path of a recipe, configs/trainers/<Trainer>/<recipe>.yaml.

    <recipe>.<dataset>.yaml and then <recipe>.<K>shots.yaml take precedence if they exist. A method without its own
    recipes inherits those of its parent class, and default.yaml is the last resort.
    """
    folder = next((RECIPES / cls.__name__ for cls in method.__mro__ if (RECIPES / cls.__name__).is_dir()), None)
    if folder is None:
        return RECIPES / "default.yaml"
    for stem in (f"{recipe}.{dataset.config_name}", f"{recipe}.{shots}shots", recipe, "default"):
        if (file := folder / f"{stem}.yaml").is_file():
            return file
    raise unknown_name(f"{method.__name__} recipe", recipe, {file.name.split(".")[0] for file in folder.glob("*.yaml")})


def _saved_settings(overrides: Mapping[str, Any]) -> Settings:
    if not overrides.get("MODEL_DIR"):
        return {}
    cfg = get_cfg_default()
    merge(cfg, {key: overrides[key] for key in ("MODEL_DIR", "LOAD_EPOCH") if key in overrides})
    return read_model(find_checkpoint(cfg.MODEL_DIR, cfg.LOAD_EPOCH)).settings


def _inherited(saved: Settings, method: type[Method], dataset: type[DatasetBase]) -> Settings:
    """Return the settings that a saved model needs in order to give the same predictions."""
    if saved.get("TRAINER.NAME") != method.__name__:
        return {}  # loading the model will report the mismatch of trainers
    prefixes: tuple[str, ...] = ("TRAINER.", "MODEL.BACKBONE.", "INPUT.")
    if saved["DATASET.NAME"] == dataset.__name__:
        prefixes += ("DATASET.DESCRIPTIONS", "DATASET.PROMPT")
    return {key: value for key, value in saved.items() if key.startswith(prefixes)}


def _without_other_trainers(settings: Settings, method: type[Method]) -> Settings:
    """Drop the keys of other trainers. A file may serve several: CoOp's zero-shot script uses CoOp's recipe."""
    others = {TRAINER_REGISTRY.get(name).section for name in TRAINER_REGISTRY.names()} - {method.section}
    return _without(settings, tuple(f"TRAINER.{section}." for section in others))


def _without(settings: Settings, prefixes: tuple[str, ...]) -> Settings:
    return {key: value for key, value in settings.items() if not key.startswith(prefixes)}


def _check_mode(cfg: CfgNode, method: type[Method]) -> None:
    if not method.trainable:
        if cfg.MODEL_DIR:
            raise ConfigError(f"{method.__name__} learns nothing, so it has no model to load. Leave out --model-dir.")
        cfg.EVAL_ONLY = True
    elif cfg.EVAL_ONLY and not cfg.MODEL_DIR:
        raise ConfigError(
            f"--eval-only would score untrained {method.__name__} prompts. Pass --model-dir with a training run's "
            "output folder, or use --trainer ZeroshotCLIP."
        )
    elif not cfg.EVAL_ONLY and (cfg.MODEL_DIR or cfg.LOAD_EPOCH):
        raise ConfigError(
            "--model-dir and --load-epoch go with --eval-only. To start from a model, set MODEL.INIT_WEIGHTS."
        )
