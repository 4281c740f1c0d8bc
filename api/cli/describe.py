"""`coopkit describe`: write class descriptions with a language model, in the format of DATASET.DESCRIPTIONS."""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path

from coopkit.datasets import build_dataset
from coopkit.datasets.class_lists import read_class_list
from coopkit.engine import setup_cfg
from coopkit.engine.classes import read_descriptions
from coopkit.engine.device import DTYPES, pick_device, pick_precision
from coopkit.utils.errors import DataError, ModelError, RunError
from coopkit.utils.files import write_json
from coopkit.utils.logs import log, progress_bar
from coopkit.vlm import GeneratorSettings, generator_dtype, open_generator
from coopkit.vlm.describing import describe
from coopkit.vlm.settings import DEFAULT_MODEL, KEY_VARIABLE

SAVES = 1000  # the file is saved after each class, but with many classes only about this many times in all


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    settings = GeneratorSettings(args.model, args.server, concurrency=args.concurrency, timeout=args.timeout)
    names, output = _names(args), args.output.expanduser()
    if output.exists() and not (args.resume or args.overwrite):
        raise RunError(f"{output} exists. Add --resume to describe the classes that it lacks, or --overwrite.")
    done = read_descriptions(output) if args.resume and output.exists() else {}

    if missing := [name for name in names if not done.get(name)]:
        device = pick_device()
        dtype = generator_dtype(device, DTYPES[pick_precision(args.precision, device)], args.precision)
        generator = open_generator(settings, device, dtype, images=False)
        _save_as_they_come(describe(generator, missing, args.context), done, names, output)
    if silent := [name for name in names if not done.get(name)]:
        raise ModelError(f"{args.model} wrote nothing usable for {', '.join(silent[:20])}. Try another with --resume.")
    log.info("%s describes %d classes. The text is model-written: read it before you rely on it.", output, len(done))
    return 0


def _save_as_they_come(
    results: Iterator[tuple[str, list[str]]], done: dict[str, list[str]], names: Sequence[str], output: Path
) -> None:
    def save() -> None:
        write_json(output, {name: done[name] for name in names if name in done} | done)

    changed, every = 0, max(1, len(names) // SAVES)
    try:
        with progress_bar("describing", len(names), sum(bool(done.get(name)) for name in names), "class") as bar:
            for name, texts in results:
                if texts:
                    done[name] = texts
                    if changed % every == 0:
                        save()
                    changed += 1
                bar.update()
    except BaseException:
        if changed:
            log.warning("Saving the classes described so far to %s. Add --resume to continue.", output)
        raise
    finally:
        if changed:
            save()


def _names(args: argparse.Namespace) -> list[str]:
    if args.dataset:
        cfg = setup_cfg({"TRAINER.NAME": "ZeroshotCLIP", "DATASET.NAME": args.dataset, "DATASET.ROOT": args.root})
        names = build_dataset(cfg).classnames
    else:
        names = (
            read_class_list(args.classes_file) if args.classes_file else list(map(str.strip, args.classes.split(",")))
        )
    if not any(names):
        raise DataError("No class was given. List the classes, as in --classes cat,dog.")
    return list(dict.fromkeys(filter(None, names)))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="coopkit describe",
        description='Have a language model describe classes. Each description continues "a photo of {class}, ...".',
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--classes", metavar="A,B,C")
    source.add_argument("--classes-file", type=Path, metavar="FILE", help="a file with one name per line")
    source.add_argument("--dataset", help="the classes of this dataset, under --root")
    parser.add_argument("--root", default="", help="the folder that holds the datasets")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE.json")
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="keep the existing descriptions, and add the rest")
    existing.add_argument("--overwrite", action="store_true", help="replace the output")
    parser.add_argument("--context", default="", help='the kind of images, such as "satellite images"')
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a chat model, with or without vision (%(default)s)")
    parser.add_argument(
        "--server",
        default="",
        help=f"a server's URL, such as http://localhost:8000/v1; the API key is read from ${KEY_VARIABLE}",
    )
    parser.add_argument(
        "--concurrency", type=int, default=GeneratorSettings.concurrency, help="the number of simultaneous requests"
    )
    parser.add_argument(
        "--timeout", type=float, default=GeneratorSettings.timeout, help="the timeout of one request, in seconds"
    )
    parser.add_argument("--precision", default="auto", choices=["auto", *DTYPES], help="the precision of a local model")
    return parser
