"""`coopkit train`, also known as train.py."""

import argparse
from collections.abc import Sequence
from typing import Any

from coopkit.cli.importing import importing
from coopkit.utils.errors import ConfigError
from coopkit.utils.logs import log
from coopkit.utils.registry import load_plugin

FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
    "--trainer": ("TRAINER.NAME", {"help": "the method, such as DZGCoOp, GPE or ZeroshotCLIP"}),
    "--dataset": ("DATASET.NAME", {"help": "the dataset, such as EuroSAT (default: scikit-learn's digits)"}),
    "--root": ("DATASET.ROOT", {"help": "the folder that holds the datasets"}),
    "--output-dir": ("OUTPUT_DIR", {"help": "the output folder; an interrupted run resumes from it"}),
    "--seed": ("SEED", {"type": int, "help": "the random seed; by default one is drawn and recorded"}),
    "--backbone": ("MODEL.BACKBONE.NAME", {"help": "such as ViT-B/16, a local file or folder, or a repository id"}),
    "--eval-only": ("EVAL_ONLY", {"action": "store_true", "default": None, "help": "evaluate without training"}),
    "--model-dir": ("MODEL_DIR", {"help": "with --eval-only: a training run's output folder"}),
    "--load-epoch": ("LOAD_EPOCH", {"type": int, "help": "load this epoch instead of the final model"}),
    "--resume": ("RESUME", {"help": "resume the interrupted run in this other folder"}),
    "--transforms": ("INPUT.TRANSFORMS", {"nargs": "+", "help": "training augmentations"}),
    "--head": ("MODEL.HEAD.NAME", {"help": "has no effect, as in CoOp"}),
    "--source-domains": ("DATASET.SOURCE_DOMAINS", {"nargs": "+", "help": "has no effect, as in CoOp"}),
    "--target-domains": ("DATASET.TARGET_DOMAINS", {"nargs": "+", "help": "has no effect, as in CoOp"}),
}


def parse_pairs(words: Sequence[str]) -> dict[str, str]:
    """Parse trailing `KEY VALUE ...` overrides."""
    if len(words) % 2:
        raise ConfigError(f"Config overrides come in pairs, KEY VALUE, but one is incomplete in: {' '.join(words)}")
    return dict(zip(words[::2], words[1::2], strict=True))


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="coopkit train", description="Train or evaluate one model.")
    for flag, (key, settings) in FLAGS.items():
        named: dict[str, Any] = {} if "action" in settings else {"metavar": key}
        parser.add_argument(flag, dest=key, **named, **settings)
    parser.add_argument("--config-file", metavar="YAML", help="a config file that replaces the trainer's recipe")
    parser.add_argument("--recipe", default="base2new", help="base2new (the default), fewshot, transfer or quick")
    parser.add_argument("--dataset-config-file", metavar="YAML", help="a file that replaces the dataset's config")
    parser.add_argument(
        "--plugin", action="append", default=[], metavar="FILE", help="a file with trainers or datasets"
    )
    parser.add_argument("--no-train", action="store_true", help="build the data and the model, then stop")
    parser.add_argument("opts", nargs="*", metavar="KEY VALUE", help="config overrides")
    args = parser.parse_intermixed_args(argv)
    flags = {key: value for key, _ in FLAGS.values() if (value := getattr(args, key)) not in (None, "", -1)}
    overrides = flags | parse_pairs(args.opts)

    with importing():
        from coopkit.engine import build_trainer, setup_cfg

    for plugin in args.plugin:
        load_plugin(plugin)
    cfg = setup_cfg(
        overrides, config_file=args.config_file, dataset_config_file=args.dataset_config_file, recipe=args.recipe
    )
    if cfg.DATASET.NAME == "Digits" and "DATASET.NAME" not in overrides:
        log.info("This run uses scikit-learn's digits. For other data, pass --dataset and --root.")
    trainer = build_trainer(cfg)
    if args.no_train and not args.EVAL_ONLY:
        log.info("%s has %d parameters", cfg.TRAINER.NAME, trainer.model.learned_values)
    else:
        trainer.run()
    return 0
