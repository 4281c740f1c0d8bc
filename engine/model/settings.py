"""A model's settings: dotted config keys with their values."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from coopkit.clip.sources import is_local
from coopkit.engine.defaults import check_values, get_cfg_default
from coopkit.engine.method import TRAINER_REGISTRY, Method
from coopkit.utils.config import Settings, flatten, merge
from coopkit.utils.errors import ConfigError, unknown_name

MODEL_KEYS = ("SEED", "TRAINER.", "MODEL.BACKBONE.", "INPUT.")  # the prefixes of the keys that predictions depend on
PATH_KEYS = ("MODEL_DIR", "DATASET.ROOT", "DATASET.IMAGES", "DATASET.DESCRIPTIONS", "MODEL.INIT_WEIGHTS")
LOCAL_KEYS = ("OUTPUT_DIR", "RESUME", *PATH_KEYS)  # local paths, which are cleared when a model is saved to a file


def method_named(settings: Mapping[str, Any]) -> type[Method]:
    if not (trainer := settings.get("TRAINER.NAME")):
        raise ConfigError(f"No trainer is named. Pass --trainer with one of: {', '.join(TRAINER_REGISTRY.names())}.")
    return TRAINER_REGISTRY.get(str(trainer))


def method_defaults(method: type[Method]) -> CfgNode:
    cfg = get_cfg_default()
    method.extend_cfg(cfg)
    return cfg


def completed(settings: Mapping[str, Any]) -> tuple[Settings, Any]:
    """Fill in defaults for missing keys and validate the result. Return all settings and the method's options."""
    method = method_named(settings)
    of_dataset = {key: value for key, value in settings.items() if key.startswith("DATASET.") and key.count(".") > 1}
    cfg = method_defaults(method)
    merge(cfg, {key: value for key, value in settings.items() if key not in of_dataset})
    options = settle(cfg, method)
    return flatten(cfg) | of_dataset, options


def settle(cfg: CfgNode, method: type[Method]) -> Any:
    """Validate the config, make its paths absolute, and return the method's options."""
    settings = flatten(cfg)
    keys = [*PATH_KEYS, "MODEL.BACKBONE.NAME"] if is_local(cfg.MODEL.BACKBONE.NAME) else PATH_KEYS
    merge(cfg, {key: Path(settings[key]).expanduser().absolute() for key in keys if settings[key]})
    check_values(cfg)
    return method.options_from(cfg)


def model_settings(settings: Mapping[str, Any]) -> Settings:
    return {key: value for key, value in settings.items() if key.startswith(MODEL_KEYS)}


def section(settings: Mapping[str, Any], name: str) -> CfgNode:
    """Return the keys directly under `name`, such as OPTIM, as a config node."""
    keys = ((*key.rpartition("."), value) for key, value in flatten(settings).items())
    return CfgNode({key: value for parent, _, key, value in keys if parent == name})


def wanted_precision(settings: Settings, method: type[Method]) -> str:
    coop = settings.get(key := f"TRAINER.{method.section}.PREC", "amp")
    if coop not in ("fp16", "fp32", "amp"):
        raise unknown_name(key, coop, ("fp16", "fp32", "amp"))
    return "fp32" if settings["PRECISION"] == "auto" and coop == "fp32" else settings["PRECISION"]
