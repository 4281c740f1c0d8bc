"""The `coopkit` command. Each subcommand is a module with a `main(argv)`, imported only when it is called."""

import argparse
import atexit
import gc
import importlib
import logging
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib.metadata import version

from coopkit.cli.importing import importing
from coopkit.utils.allocator import reusing_freed_memory
from coopkit.utils.errors import ConfigError, CoopkitError
from coopkit.utils.signals import Stopped, stopping_on_signals
from coopkit.utils.text import printable

COMMANDS = {
    "fit": "learn a classifier from a folder of images",
    "predict": "classify images with a model, or zero-shot",
    "evaluate": "measure a model on labelled images",
    "audit": "find wrong labels, copies and strays among labelled images",
    "embed": "write the features of images to a NumPy file",
    "export": "write a model as one ONNX file",
    "report": "put runs side by side on one HTML page",
    "train": "train or evaluate one model, with CoOp's flags",
    "protocol": "do all the runs behind a paper's table",
    "results": "summarise runs over seeds",
    "analyze": "make G2D's tables and plots",
    "data": "list, download or check datasets",
    "describe": "have a language model describe classes",
}
CLOSED_PIPE = 141  # the status of a program that SIGPIPE ends


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:
        atexit.register(gc.freeze)  # or Python ends by searching all of torch's and transformers' objects for cycles
    try:
        status = _main(list(sys.argv[1:] if argv is None else argv))
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        status = CLOSED_PIPE
    finally:
        failure = _flush_output()
    if failure and not status:
        print(f"error: Cannot write the output: {failure.strerror}. Free some space.", file=sys.stderr)
        return 1
    return status


def _flush_output() -> OSError | None:
    """Returns any failure but a closed pipe. What cannot be written is dropped, or Python would fail on it at exit."""
    failure = None
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError as error:
            with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), stream.fileno())
            failure = failure if isinstance(error, BrokenPipeError) else error
    return failure


def _main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="coopkit",
        description="Teach CLIP new classes from a few images, or from none.",
        epilog="commands:\n" + "\n".join(f"  {name:10} {summary}" for name, summary in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of those below; each has a --help")
    parser.add_argument("--version", action="version", version=f"coopkit {version('coopkit')}")
    command = parser.parse_args(arguments[:1]).command

    try:
        with stopping_on_signals():
            return _run(command, arguments[1:])
    except CoopkitError as error:
        print(printable(f"error: {error}", keep="\n"), file=sys.stderr)
        return 1
    except KeyboardInterrupt as stop:
        print("Stopped. The same command continues from what was saved.", file=sys.stderr)
        return 128 + (stop.number if isinstance(stop, Stopped) else signal.SIGINT)


def _run(command: str, arguments: list[str]) -> int:
    with importing():
        from coopkit.utils.logs import OF_TRAINING, Console, logging_to

        processes, module = _processes(command), importlib.import_module(f"coopkit.cli.{command}")
    console = Console(logging.INFO)
    if command in ("predict", "evaluate", "embed", "export"):
        console.addFilter(lambda record: not hasattr(record, OF_TRAINING))
    with reusing_freed_memory(), logging_to(console), processes:
        return module.main(arguments)


def _processes(command: str) -> AbstractContextManager[None]:
    """Under torchrun, `train` shares one run among the processes. Any other command would do all its work in each."""
    if not {"RANK", "LOCAL_RANK", "MASTER_ADDR"} <= os.environ.keys() or os.environ.get("WORLD_SIZE", "1") == "1":
        return nullcontext()
    if command != "train":
        fix = "Give it --devices to use several GPUs" if command == "protocol" else "Only `train` uses several"
        raise ConfigError(f"`coopkit {command}` runs as one process, so start it without torchrun. {fix}.")
    from coopkit.engine.processes import joined

    return joined()
