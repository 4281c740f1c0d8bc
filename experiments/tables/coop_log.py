"""Reading results and settings from the log of CoOp or another Dassl-based program."""

import re
from collections.abc import Iterable
from pathlib import Path

from coopkit.utils.errors import DataError

PERCENT = re.compile(r"\* ([^:*]+): (\d+(?:\.\d+)?(?:[eE][+-]?\d+)?)%")
COUNT = re.compile(r"\* (total|correct): (\d[\d,]*)$")
SETTING = re.compile(r"( *)(\w+):(?: (.*))?")
PROGRESS = re.compile(r"epoch \[\d+/\d+\]")
FINISHED = ("Finish training", "Finished training")  # older versions print the second
ARGUMENTS = {"eval_only": "EVAL_ONLY", "model_dir": "MODEL_DIR", "load_epoch": "LOAD_EPOCH"}


def logs_in(folder: Path) -> list[Path]:
    """Return the logs, oldest first. Dassl logs a restarted run to log.txt-<time>."""
    return sorted(file for file in [*folder.glob("log.txt"), *folder.glob("log.txt-*")] if file.is_file())


def read_log(file: Path, test_log: bool) -> tuple[dict[str, float], dict[str, str]]:
    """Return the final metrics, which are empty for an unfinished run, and the config."""
    try:
        lines = file.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except OSError as error:
        raise DataError(f"Cannot read the log {file}: {error.strerror}. Check its permissions.") from error
    arguments, config = _section(lines, "** Arguments **"), _section(lines, "** Config **")
    if config:
        config |= {key: arguments[name] for name, key in ARGUMENTS.items() if name in arguments}
        if config.get("EVAL_ONLY") == "False":
            config |= {"MODEL_DIR": "", "LOAD_EPOCH": "0"}
        elif config.get("LOAD_EPOCH") == "None":
            config["LOAD_EPOCH"] = "0"
        config = {"TEST.MAX_IMAGES": "0", "DATASET.SUBSAMPLE_CLASSES": "all"} | config

    # Results that a training run logs before it finishes are validation results.
    stated = arguments.get("eval_only")
    evaluates = stated == "True" if stated else test_log and not any(map(PROGRESS.match, lines))
    marks = ("=> result",) if evaluates else FINISHED
    start = next((n for n, line in enumerate(lines) if line.strip() in marks), len(lines))
    return _figures(lines[start:]), config


def _figures(lines: Iterable[str]) -> dict[str, float]:
    figures: dict[str, float] = {}
    counts: dict[str, int] = {}
    for line in map(str.strip, lines):
        if count := COUNT.search(line):
            counts[count[1]] = int(count[2].replace(",", ""))
        elif percent := PERCENT.search(line):
            figures[percent[1]] = float(percent[2])
    # The logged percentages are rounded to one decimal, so use the counts.
    if counts.get("total") and "correct" in counts:
        accuracy = 100 * counts["correct"] / counts["total"]
        exact = {"accuracy": accuracy, "error": 100 - accuracy}
        figures |= {key: value for key, value in exact.items() if key in figures and abs(figures[key] - value) < 0.051}
    return figures


def _section(lines: list[str], title: str) -> dict[str, str]:
    """Parse the indented `KEY: value` lines under a title. They look like YAML, but strings are not quoted."""
    start = next((n + 2 for n, line in enumerate(lines) if line.strip() == title), len(lines))
    settings: dict[str, str] = {}
    path: list[str] = []
    for line in lines[start:]:
        if not (match := SETTING.fullmatch(line)):
            break
        path = [*path[: len(match[1]) // 2], match[2]]
        settings.pop(".".join(path[:-1]), None)  # the parent was a section heading, not a setting
        settings[".".join(path)] = (match[3] or "").strip()
    return settings
