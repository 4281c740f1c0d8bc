"""Summarising the seeds in one folder, in the format of CoOp's parse_test_res.py."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from statistics import fmean

from coopkit.tables.gather import COOP_SEEDS, expected_seeds
from coopkit.tables.naming import differing
from coopkit.tables.records import RunRecord, differing_inputs, is_run, read_record
from coopkit.tables.table import spread_of
from coopkit.utils.errors import DataError
from coopkit.utils.text import printable


def subfolders(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if path.is_dir() and not path.name.startswith("."))
    except OSError as error:
        raise DataError(f"Cannot list {folder}: {error.strerror}. Give a folder that holds runs.") from error


def summarize(
    folder: Path, keyword: str, test_log: bool = False, ci95: bool = False, seeds: Collection[int] = ()
) -> tuple[str, float]:
    """Return the summary text and the mean. If `folder` is itself a run, it counts as one seed."""
    inside = subfolders(folder)
    records = [
        read_record(run, test_log) for run in ([folder] if is_run(folder) and not any(map(is_run, inside)) else inside)
    ]
    records = [record for record in records if not seeds or record.seed in seeds]
    figures = {record.folder: value for record in records if (value := record.figure(keyword)) is not None}
    done, values = [record for record in records if record.folder in figures], list(figures.values())
    if not done:
        raise DataError(
            f"No finished run in {folder} reports {keyword!r}. Check the folder and --keyword; "
            "a log of an evaluation may need --test-log."
        )
    settings, inputs = [record.settings for record in done], [record.inputs for record in done]
    for stated, keys in ((settings, differing(settings)), (inputs, differing_inputs(inputs))):
        if keys:
            other = next(n for n, each in enumerate(stated) if each.get(keys[0]) != stated[0].get(keys[0]))
            raise DataError(
                f"{done[0].folder} and {done[other].folder} differ in {keys[0]} ({stated[0].get(keys[0])} and "
                f"{stated[other].get(keys[0])}), so they are not seeds of one experiment. "
                "--format text gives each setting its own row."
            )
    lines = [f"Parsing files in {folder}"]
    lines += [f"file: {record.file}. {keyword}: {value:.2f}%. " for record, value in zip(done, values, strict=True)]
    lines += ["===", f"Summary of directory: {folder}"]
    lines.append(f"* {keyword}: {fmean(values):.2f}% +- {spread_of(values, ci95):.2f}%")
    lines += [f"Unfinished, and left out: {record.folder}" for record in records if record.folder not in figures]
    lines += [note for record in done for note in record.notes]
    if [record.folder for record in records] != [folder]:
        lines += _about_seeds(records, done, seeds)
    return "\n".join(map(printable, [*lines, "==="])), fmean(values)


def _about_seeds(records: Sequence[RunRecord], done: Sequence[RunRecord], stated: Collection[int]) -> Iterator[str]:
    """Yield notes on missing or repeated seeds. There are none for exactly the stated seeds, by default 1, 2, 3."""
    found, counted = [record.seed for record in records], [record.seed for record in done if record.seed is not None]
    wanted = sorted(stated or COOP_SEEDS)
    expected = wanted if set(found) <= COOP_SEEDS and len(found) > 1 else expected_seeds(found, stated)
    yield from (f"Missing: seed {seed}" for seed in expected if seed not in found)
    yield from (f"Counted more than once: seed {seed}" for seed in sorted(set(counted)) if counted.count(seed) > 1)
    if counted and sorted(counted) != wanted:
        runs = "1 run, with seed" if len(done) == 1 else f"{len(done)} runs, with seeds"
        yield f"This is the mean of {runs} {', '.join(map(str, sorted(counted)))}"
