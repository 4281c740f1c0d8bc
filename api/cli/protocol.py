"""`coopkit protocol`: run all the experiments for one table, then print it. The shell scripts call this."""

import argparse
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from coopkit.cli.table_options import add_table_options, columns_to_show, names_in, values_by_key, whole_numbers
from coopkit.cli.train import parse_pairs
from coopkit.datasets import dataset_class
from coopkit.datasets.published import PublishedDataset
from coopkit.engine.defaults import DEFAULTS
from coopkit.protocols import Comparison, Experiment, listing
from coopkit.protocols.catalog import PROTOCOLS, Protocol
from coopkit.protocols.experiment import BASELINE
from coopkit.protocols.names import config_name, setting_words, short_name
from coopkit.protocols.sweeps import CHOOSE_ON, Plan
from coopkit.tables import View, render, save
from coopkit.utils.errors import ConfigError, RunError, unknown_name
from coopkit.utils.logs import log
from coopkit.utils.registry import load_plugin
from coopkit.utils.text import show


def main(argv: list[str]) -> int:
    args = _parser().parse_intermixed_args(argv)
    for plugin in args.plugin:
        load_plugin(plugin)
    protocol = PROTOCOLS[args.protocol]
    names, overrides = split_words(args.words)
    trainers, grid = names_in(args.trainer), values_by_key(args.sweep, "--sweep")
    if not trainers:
        raise ConfigError("No trainer was given. Pass one or more to --trainer, such as CoOp,GPE.")
    if args.backbone and overrides.setdefault("MODEL.BACKBONE.NAME", args.backbone) != args.backbone:
        raise ConfigError("--backbone and MODEL.BACKBONE.NAME name different backbones. Give only one of them.")
    shots = whole_numbers(overrides.pop("DATASET.NUM_SHOTS", args.shots), "shots", least=1)
    experiment = Experiment(
        trainers[0],
        root=overrides.pop("DATASET.ROOT", args.root),
        output=Path(overrides.pop("OUTPUT_DIR", args.output)).expanduser().absolute(),
        seeds=whole_numbers(overrides.pop("SEED", args.seeds), "seeds") or Experiment.seeds,
        shots=shots or protocol.shots,
        overrides=overrides,
        config_file=args.config_file,
        recipe=args.recipe,
    )
    datasets = chosen_datasets(
        protocol, names, bool(experiment.root or experiment.given.get("DATASET.ROOT")), args.list
    )
    view = View(
        against=args.against or (trainers[0] if args.protocol == "ablation" else ""), show=columns_to_show(args.show)
    )
    comparison = Comparison(experiment, trainers, _plan(args, datasets, view), grid, args.choose_on or "base")
    known = {BASELINE, *trainers, *(run.place.method for run in comparison.runs if run.place)}
    if view.against and view.against not in known:
        raise unknown_name("method for --against", view.against, known)
    if args.list:
        show(listing([*comparison.runs, *comparison.trials]))
        if grid and not experiment.validates:
            show("After these runs, the sweep's best settings are evaluated on the test set.")
        return 0

    outcome = comparison.execute(args.devices.lower().replace(",", " ").split(), args.plugin)
    _print_and_save(args, comparison, datasets, view)
    if outcome.failed:
        folder, reason = next(iter(outcome.failed.items()))
        raise RunError(f"{len(outcome.failed)} of the runs failed. The first is {folder}: {reason}")
    return 0


def _plan(args: argparse.Namespace, datasets: Sequence[str], view: View) -> Plan:
    """Bind the protocol's plan to these datasets, and to the options that only some protocols take."""
    protocol = PROTOCOLS[args.protocol]
    if args.ablations and args.protocol != "ablation":
        raise ConfigError("--ablations applies only to the ablation protocol. Leave it out here.")
    if args.protocol == "ablation" and (args.sweep or names_in(args.trainer)[1:]):
        raise ConfigError("The ablation protocol takes one trainer and no sweep. Use base2new to compare or to sweep.")
    if args.choose_on and not (args.sweep and args.protocol == "base2new"):
        raise ConfigError("--choose-on applies only to --sweep in the base2new protocol. Leave it out here.")
    if "joint" in view.show and protocol.recipe != "base2new":
        raise ConfigError("--show joint needs base and new classes, which only base2new and ablation have.")
    options = {"file": args.ablations, "joint": "joint" in view.show}
    return partial(protocol.plan, datasets=datasets, **{name: value for name, value in options.items() if value})


def _print_and_save(args: argparse.Namespace, comparison: Comparison, datasets: Sequence[str], view: View) -> None:
    experiments, first = comparison.experiments, comparison.experiments[0]
    trained = [each for each in experiments if each.method.trainable]
    recipe = "+".join(dict.fromkeys(each.stem(PROTOCOLS[args.protocol].recipe) for each in trained or experiments))
    settings = {key: value for each in experiments for key, value in each.effective_overrides.items()}
    swept = {key: "+".join(values) for key, values in values_by_key(args.sweep, "--sweep").items()}
    name = config_name(recipe, settings | swept)
    repeats = {"shots": first.shots, "seeds": first.seeds} if trained else {}
    counts = [f"{what} {' '.join(map(str, values))}" for what, values in repeats.items()]
    counts += [f"chosen on {args.choose_on}"] if args.choose_on else []
    folder = first.output / "tables" / args.protocol / short_name(each.trainer for each in experiments) / name
    words = [*([args.ablations.stem] if args.ablations else []), *datasets, *counts]
    stem = short_name(word.replace(" ", "_") for word in words)

    def title(split: str) -> str:
        return "; ".join(
            [f"{args.protocol}: {split} accuracy in %", ", ".join([recipe, *setting_words(settings)]), *counts]
        )

    tables = {folder / stem: comparison.table(title("validation" if first.validates else "test"), view)}
    if comparison.sweeps and not first.validates:
        tables = {folder / "validation" / stem: comparison.validation_table(title("validation"))} | tables
    for path, table in tables.items():
        show(f"\n{render(table)}")
        files = save(table, path)
        log.info("\nSaved as %s, and also as %s", files[0], ", ".join(file.suffix for file in files[1:]))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="coopkit protocol",
        description="Run all the experiments for one table. Finished runs are skipped, and unfinished ones resume.",
        epilog="protocols:\n" + "\n".join(f"  {name:24} {protocol.summary}" for name, protocol in PROTOCOLS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, env = parser.add_argument, os.environ.get
    add("protocol", choices=PROTOCOLS, metavar="PROTOCOL", help="one of the protocols listed below")
    add(
        "words",
        nargs="*",
        default=[],
        metavar="DATASET... KEY VALUE",
        help="the datasets (default: the paper's), and then config overrides",
    )
    add("--trainer", required=True, metavar="A,B", help="one or several methods, such as GPE or CoOp,GPE")
    add("--backbone", default="", metavar="NAME", help="the pretrained model, such as ViT-B/32 (default: the recipe's)")
    add(
        "--sweep",
        action="append",
        default=[],
        metavar="KEY=A,B",
        help="try these values on validation images, and test only the best; repeat it for a grid",
    )
    add("--choose-on", choices=CHOOSE_ON, help="what a base2new sweep maximises (default: base)")
    add("--root", default=env("DATA", ""), help="the datasets' folder (default: $DATA; without one, the digits)")
    add("--output", default=env("OUTPUT") or "output", help="where runs and tables go (default: $OUTPUT, or output)")
    add("--seeds", default=env("SEEDS", ""), help="the random seeds (default: $SEEDS, or 1,2,3)")
    add("--shots", default=env("SHOTS", ""), help="images per class (default: $SHOTS, or 16; for fewshot 1,2,4,8,16)")
    add("--devices", default=env("DEVICES", ""), help="GPUs to spread the runs over: 0,1 or all (default: $DEVICES)")
    add("--recipe", default="", metavar="NAME", help="a built-in recipe to use instead of the protocol's")
    add("--config-file", type=Path, metavar="YAML", help="a config file that replaces the trainer's recipe")
    add("--ablations", type=Path, metavar="YAML", help="a file that replaces the trainer's ablation table")
    add("--plugin", action="append", default=[], metavar="FILE", help="a file with trainers or datasets")
    add("--list", "--dry-run", action="store_true", help="list the runs and their state without running them")
    add_table_options(parser, "the first of several trainers, or else zero-shot CLIP")
    return parser


def split_words(words: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Split the arguments into datasets and config overrides, which start at the first config key.

    Upper case alone does not mark a key, because UCF101 is a dataset.
    """
    first = next((n for n, word in enumerate(words) if "." in word or word in DEFAULTS), len(words))
    return list(words[:first]), parse_pairs(words[first:])


def chosen_datasets(protocol: Protocol, names: Sequence[str], has_root: bool, only_listing: bool) -> list[str]:
    if not names and not has_root:
        log.info("No data was given, so this runs on scikit-learn's digits. For other data, set DATA to its folder.")
        return ["digits"]
    if not names and not protocol.datasets:
        raise ConfigError("Name the source dataset and then its targets, such as: eurosat caltech101")
    classes = [dataset_class(name) for name in (protocol.source, *(names or protocol.datasets)) if name]
    published = [cls for cls in classes if issubclass(cls, PublishedDataset)]
    if published and not has_root and not only_listing:
        raise ConfigError(
            f"No data folder was given. Set DATA (or --root) to the folder that holds {published[0].folder}/."
        )
    return list(dict.fromkeys(cls.config_name for cls in classes))
