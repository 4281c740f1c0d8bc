"""The `coopkit` command. Each subcommand is a module with a `main(argv)`, imported only when it is called."""

import argparse
import ctypes
import importlib
import logging
import platform
import sys
from collections.abc import Sequence

from coopkit.utils.errors import CoopkitError
from coopkit.utils.text import printable

COMMANDS = {
    "fit": "learn a classifier from a folder of images",
    "predict": "classify images with a model, or zero-shot",
    "report": "put runs side by side on one HTML page",
    "train": "train or evaluate one model, with CoOp's flags",
    "protocol": "run all the runs of a paper's table",
    "results": "summarise runs over seeds",
    "analyze": "G2D's studies, tables and plots",
    "data": "list, download or check datasets",
    "describe": "have a language model describe classes",
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="coopkit",
        description="Teach CLIP new classes from a few images, or from none.",
        epilog="commands:\n" + "\n".join(f"  {name:10} {summary}" for name, summary in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of those below; each has a --help")
    arguments = list(sys.argv[1:] if argv is None else argv)
    command = parser.parse_args(arguments[:1]).command

    from coopkit.utils.logs import Console, logging_to

    _reuse_freed_memory()
    try:
        with logging_to(Console(logging.INFO)):
            return importlib.import_module(f"coopkit.cli.{command}").main(arguments[1:])
    except CoopkitError as error:
        print(printable(f"error: {error}", keep="\n"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Stopped. The same command continues from what was saved.", file=sys.stderr)
        return 130


def _reuse_freed_memory() -> None:
    """glibc would hand each step's activations back to the system, and fault them in again page by page.

    This holds for the whole process, so the command does it and the Python API does not.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
        mallopt(trim_threshold, 1 << 30)
        mallopt(mmap_threshold, 32 << 20)
