"""Checking a list of runs, and doing them one after the other in this process."""

import gc
import time
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tabulate import tabulate

from coopkit.engine import build_trainer
from coopkit.protocols.checks import check
from coopkit.protocols.run import Run
from coopkit.tables import Entry, Table, read_record
from coopkit.utils.errors import CoopkitError
from coopkit.utils.logs import clock, log, progress_bar
from coopkit.utils.run_files import IDENTITY, RESULTS


@dataclass
class Outcome:
    """The folders of the runs without a result, each with the reason."""

    failed: dict[Path, str] = field(default_factory=dict)
    impossible: dict[Path, str] = field(default_factory=dict)


def in_order(runs: Iterable[Run]) -> list[Run]:
    """Each run once, and after the run whose model it needs."""
    return list({each.folder: each for run in runs for each in (run.model, run) if each}.values())


def listing(runs: Sequence[Run]) -> str:
    """What `execute` would do. It checks the settings, and needs neither data nor weights."""
    rows = []
    for run in in_order(runs):
        job = "evaluate" if run.model or run.cfg().EVAL_ONLY else "train"
        state = (
            "finished"
            if (run.folder / RESULTS).is_file()
            else "started"
            if (run.folder / IDENTITY).is_file()
            else "new"
        )
        rows.append([state, job, run.folder])
    waiting = sum(row[0] != "finished" for row in rows)
    return f"{tabulate(rows, ['state', 'job', 'folder'])}\n{len(rows)} runs, {waiting} to do"


def execute(runs: Sequence[Run]) -> Outcome:
    """Check every run, then do those that are not finished. One that fails stops only those that need its model."""
    runs = in_order(runs)
    log.info("Checking the settings, data and folders of %d runs", len(runs))
    finished, impossible = check(runs)
    outcome = Outcome(impossible=impossible)
    for reason in dict.fromkeys(impossible.values()):
        log.warning(reason)
    waiting = [run for run in runs if run.folder not in finished and run.folder not in impossible]
    log.info("%d finished already, %d to do", len(finished), len(waiting))
    started = time.monotonic()
    with progress_bar("all runs", len(runs) - len(impossible), len(finished), "run") as bar:
        for number, run in enumerate(waiting, start=1):
            elapsed = clock(time.monotonic() - started)
            log.info("\n=== Run %d of %d, after %s: %s", number, len(waiting), elapsed, run.folder)
            if run.model and run.model.folder in outcome.failed:
                outcome.failed[run.folder] = "Its model was not trained."
            elif reason := attempt(run):
                outcome.failed[run.folder] = reason
            bar.update()
    return outcome


def attempt(run: Run) -> str:
    """Do one run, whose model must be finished. Returns why it failed, or nothing."""
    trainer, model, reason = None, None, ""
    try:
        trainer = build_trainer(run.cfg())
        model = weakref.ref(trainer.model)
        trainer.run()
    except CoopkitError as error:
        log.error("error: %s", error)
        reason = str(error)
    trainer = None
    if model and model() is not None:  # in a reference cycle, it would stay in memory beside the next model
        gc.collect()
    return reason


def table_of(runs: Sequence[Run], outcome: Outcome | None = None, title: str = "") -> Table:
    """The results that the runs' folders hold, each in its run's place. A failed run's folder may hold another's."""
    outcome = outcome or Outcome()
    placed = {(run.place, run.folder): run for run in runs if run.place}
    entries = []
    for (place, folder), run in placed.items():
        value = None if folder in outcome.failed else read_record(folder).figure("accuracy")
        entries.append(Entry(place, run.settings.get("SEED"), value, outcome.impossible.get(folder, "")))
    return Table(entries, title)
