"""Checking a list of runs, and executing each one once its model is trained."""

import gc
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from tabulate import tabulate

from coopkit.engine import TRAINER_REGISTRY, build_trainer
from coopkit.protocols.checks import check
from coopkit.protocols.listings import dataset_for, forget_listings
from coopkit.protocols.run import Run
from coopkit.protocols.workers import Here, Worker, first_done, stop, workers_for
from coopkit.tables import Entry, RunRecord, Table, View, read_record
from coopkit.utils.errors import CoopkitError, RunError
from coopkit.utils.logs import clock, log, progress_bar
from coopkit.utils.run_files import IDENTITY, RESULTS


@dataclass
class Outcome:
    """The folders of the runs without a result, each with the reason."""

    failed: dict[Path, str] = field(default_factory=dict)
    impossible: dict[Path, str] = field(default_factory=dict)


def in_order(runs: Iterable[Run]) -> list[Run]:
    """Order the runs so that each occurs once, and after the run whose model it needs."""
    return list({each.folder: each for run in runs for each in (run.model, run) if each}.values())


def listing(runs: Sequence[Run]) -> str:
    """Describe what `execute` would do. This checks the settings, but needs neither data nor weights."""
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


def execute(runs: Sequence[Run], devices: Sequence[str | int] = (), plugins: Sequence[str] = ()) -> Outcome:
    """Check every run, then execute the unfinished ones. A failed run stops only the runs that need its model.

    With `devices`, each device gets a process that loads the `plugins` and then executes one run at a time.
    """
    runs, workers = in_order(runs), workers_for(devices, plugins)
    try:
        log.info("Checking the settings, data and folders of %d runs", len(runs))
        workers[0].start(partial(check, runs))  # in a worker, because checking loads the backbone
        finished, impossible = workers[0].result()
        for reason in dict.fromkeys(impossible.values()):
            log.warning(reason)
        waiting = [run for run in runs if run.folder not in finished and run.folder not in impossible]
        log.info("%d finished already, %d to do", len(finished), len(waiting))
        outcome = Outcome(impossible=impossible)
        with progress_bar("all runs", len(runs) - len(impossible), len(finished), "run") as bar:
            for run, reason in _hand_out(waiting, workers):
                if reason:
                    outcome.failed[run.folder] = reason
                bar.update()
        return outcome
    finally:
        stop(workers)
        forget_listings()


def _hand_out(runs: Sequence[Run], workers: Sequence[Here | Worker]) -> Iterator[tuple[Run, str]]:
    """Yield each run as it ends, with the reason if it failed.

    A free worker takes the first run whose model is ready.
    """
    waiting, started = list(runs), time.monotonic()
    unfinished, failed = {run.folder for run in runs}, set()
    busy: dict[Here | Worker, Run] = {}
    while waiting or busy:
        free = next((worker for worker in workers if worker not in busy), None)
        run = next((run for run in waiting if not (run.model and run.model.folder in unfinished)), None)
        if free and run:
            waiting.remove(run)
            number, elapsed = len(runs) - len(waiting), clock(time.monotonic() - started)
            log.info("\n=== Run %d of %d%s, after %s: %s", number, len(runs), free.place, elapsed, run.folder)
            if not (run.model and run.model.folder in failed):
                free.start(partial(attempt, run))
                busy[free] = run
                continue
            reason = "Its model was not trained."
        else:
            worker = first_done(list(busy))
            run = busy.pop(worker)
            try:
                reason = worker.result()
            except RunError as error:
                reason = str(error)
            if reason:
                log.error("error: %s%s", f"{run.folder}: " if worker.place else "", reason)
        unfinished.remove(run.folder)
        if reason:
            failed.add(run.folder)
        yield run, reason


def attempt(run: Run) -> str:
    """Execute one run, whose model must be trained. Return the error message, or "" on success."""
    trainer, method, reason = None, None, ""
    try:
        cfg = run.cfg()
        trainer = build_trainer(cfg, dataset_for(cfg))
        method = weakref.ref(trainer.method)
        trainer.run(wait=True)
    except CoopkitError as error:
        reason = str(error)
    trainer = None
    if method and method() is not None:  # a reference cycle would keep it in memory during the next run
        gc.collect()
    return reason


def table_of(runs: Sequence[Run], outcome: Outcome | None = None, title: str = "", view: View | None = None) -> Table:
    """Build the table from the runs' folders. A failed run's folder is not read, as it may hold another run."""
    outcome, view = outcome or Outcome(), view or View()
    placed = {(run.place, run.folder): run for run in runs if run.place}
    entries, notes = [], []
    for (place, folder), run in placed.items():
        record = RunRecord(folder) if folder in outcome.failed else read_record(folder)
        seed = run.settings.get("SEED") if TRAINER_REGISTRY.get(run.trainer).trainable else None
        notes += record.notes
        entries.append(Entry(place, seed, record.figure(view.keyword), outcome.impossible.get(folder, ""), record))
    return Table(entries, title, view, notes=notes)
