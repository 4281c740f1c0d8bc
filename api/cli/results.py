"""`coopkit results`, also known as parse_test_res.py."""

import argparse
from pathlib import Path
from statistics import fmean

from coopkit.cli.table_options import add_table_options, columns_to_show, names_in, values_by_key, whole_numbers
from coopkit.tables import FORMATS, JOINT, Table, View, render
from coopkit.tables.filters import select
from coopkit.tables.gather import gather, main_split
from coopkit.tables.plot import plot_shots
from coopkit.tables.records import is_run, read_records
from coopkit.tables.summary import subfolders, summarize
from coopkit.utils.errors import DataError, unknown_name
from coopkit.utils.text import show

FOR_TABLES = ("format", "plot", "against", "show", "trainer", "dataset", "shots", "where", "split")


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="coopkit results",
        description="Summarise coopkit or CoOp runs over seeds. For a folder of seeds, print CoOp's summary. For any "
        "other folder, or with --format, print tables of all the runs below it.",
    )
    add = parser.add_argument
    add("folders", nargs="+", type=lambda text: Path(text).expanduser(), metavar="FOLDER")
    add("--multi-exp", action="store_true", help="summarise each subfolder of seeds, then average the results")
    add("--ci95", action="store_true", help="show CoOp's 95%% interval over seeds instead of the standard deviation")
    add("--test-log", action="store_true", help="treat a log as evaluation-only if it does not say whether it trained")
    add("--keyword", default="accuracy", help="accuracy (default), error, macro_f1, ece, or average (over classes)")
    add("--seeds", default="", help="use only these seeds, such as 1,2,3, and report any that are missing")
    add("--format", choices=FORMATS, help="print tables: base to new, few-shot and transfer")
    add("--plot", type=Path, metavar="FILE", help="draw the few-shot table into a .png, .pdf or .svg file")
    add_table_options(parser, "the first row's method")
    add = parser.add_argument_group("which runs").add_argument
    add("--trainer", default="", metavar="A,B", help="only these methods")
    add("--dataset", default="", metavar="A,B", help="only runs that were tested on these datasets")
    add("--shots", default="", metavar="1,2", help="only these numbers of shots")
    add("--where", action="append", default=[], metavar="KEY=A,B", help="only these values of a key; may be repeated")
    add("--split", choices=("test", "val"), help="default: test, or val if there are only validation results")
    args = parser.parse_intermixed_args(argv)
    args.seeds = whole_numbers(args.seeds, "seeds")

    inside = [path for folder in args.folders for path in subfolders(folder)]
    of_seeds = all(is_run(folder) or any(map(is_run, subfolders(folder))) for folder in args.folders)
    if any(getattr(args, name) for name in FOR_TABLES) or not (args.multi_exp or of_seeds):
        _print_tables(args)
        return 0
    folders = inside if args.multi_exp and inside else args.folders
    summaries = [summarize(folder, args.keyword, args.test_log, args.ci95, args.seeds) for folder in folders]
    show("\n".join(text for text, _ in summaries))
    if args.multi_exp:
        show(f"Average performance\n* {args.keyword}: {fmean(mean for _, mean in summaries):.2f}%")
    return 0


def _print_tables(args: argparse.Namespace) -> None:
    tables = _tables(args)
    where = ", ".join(map(str, args.folders))
    if not any(table.cells for table in tables):
        raise DataError(f"No finished run under {where} reports {args.keyword!r}. Check --keyword and the filters.")
    if args.plot:
        few_shot = next((table for table in tables if table.shots), None)
        if not few_shot:
            raise DataError(f"{where} holds no few-shot runs on all classes to plot. The fewshot protocol makes them.")
        plot_shots(few_shot, args.plot)
    show(render(*tables, form=args.format or "text"))


def _tables(args: argparse.Namespace) -> list[Table]:
    filters = names_in(args.trainer), names_in(args.dataset), whole_numbers(args.shots, "shots")
    records = select(read_records(args.folders, args.test_log), *filters, values_by_key(args.where, "--where"))
    view = View(args.keyword, args.against, columns_to_show(args.show), args.ci95)
    tables = gather(records, view, args.seeds, args.split or main_split(records))
    if tables and view.against and not any(table.rows_named(view.against) for table in tables):
        raise unknown_name("method for --against", view.against, {name for table in tables for name in table.methods})
    if "joint" in view.show and not any(JOINT in table.columns for table in tables):
        raise DataError("No run tested base and new classes together. Repeat the protocol with --show joint.")
    return tables
