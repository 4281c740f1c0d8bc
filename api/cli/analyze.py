"""`coopkit analyze`: make G2D's tables and plots from finished runs, optionally running a study first."""

import argparse
import os
from pathlib import Path

from coopkit.analysis.report import report
from coopkit.analysis.runs import find_runs
from coopkit.analysis.tables import ANALYSES
from coopkit.utils.errors import ConfigError, RunError, unknown_name
from coopkit.utils.text import show


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="coopkit analyze",
        usage="%(prog)s RUN... [options]\n       %(prog)s --study NAME [DATASET...] [KEY VALUE...] [options]",
        description="Analyse finished G2D runs, without calling a model. With --study, do the missing runs first.",
    )
    add, env = parser.add_argument, os.environ.get
    add("words", nargs="*", default=[], metavar="RUN", help="a run's output folder, or a folder above several")
    add("--only", action="append", choices=ANALYSES, help="run only this analysis; may be repeated")
    add("-o", "--tables", type=Path, metavar="FOLDER", help="write g2d-NAME.md, .csv and .png to this folder")
    add = parser.add_argument_group("studies").add_argument
    add("--study", metavar="NAME", help="main, priors, backbones, generators or ablation")
    add("--values", default="", metavar="A,B", help="priors, backbones or generators to use instead of the paper's")
    add(
        "--prior-files",
        type=Path,
        default=env("PRIOR_FILES"),
        help="a folder with one subfolder per prior (default: $PRIOR_FILES)",
    )
    add("--root", default=env("DATA", ""), help="the datasets' folder (default: $DATA; without one, the digits)")
    add("--output", default=env("OUTPUT") or "output", help="where runs and tables go (default: $OUTPUT, or output)")
    add("--list", "--dry-run", action="store_true", help="list the runs and their state without running them")
    args = parser.parse_intermixed_args(argv)
    if args.study:
        _study(args)
    elif args.words:
        report(find_runs(args.words), args.only or ANALYSES, args.tables)
    else:
        raise ConfigError("No run was given. Give the output folder of a G2D run, or use --study to start runs.")
    return 0


def _study(args: argparse.Namespace) -> None:
    from coopkit.analysis.studies import STUDIES, plan
    from coopkit.cli.protocol import chosen_datasets, split_words
    from coopkit.protocols import Experiment, execute, listing
    from coopkit.protocols.catalog import Protocol
    from coopkit.protocols.names import short_name

    if args.study not in STUDIES:
        raise unknown_name("study", args.study, STUDIES)
    study, (names, overrides) = STUDIES[args.study], split_words(args.words)
    root, output = overrides.pop("DATASET.ROOT", args.root), overrides.pop("OUTPUT_DIR", args.output)
    experiment = Experiment("G2D", root, Path(output).expanduser().absolute(), overrides=overrides)
    datasets = chosen_datasets(Protocol(args.study, plan, "default", study.datasets), names, bool(root), args.list)
    values = [value.strip() for value in args.values.split(",") if value.strip()]
    runs = plan(study, experiment, datasets, values, args.prior_files)
    if args.list:
        show(listing(runs))
        return
    failed = execute(runs).failed
    if finished := [run.folder for run in runs if run.folder not in failed]:
        folder = experiment.output / "tables" / f"g2d_{args.study}" / experiment.name("default")
        report(find_runs(finished), args.only or ANALYSES, args.tables or folder / short_name([*datasets, *values]))
    if failed:
        first, reason = next(iter(failed.items()))
        raise RunError(
            f"{len(failed)} of the runs failed and are left out of the tables. The first is {first}: {reason}"
        )
