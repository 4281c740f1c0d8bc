"""Building tables from any folder of runs. Runs are placed by their settings, never by their folder names."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from coopkit.tables.naming import differing, grouped, row_name
from coopkit.tables.records import (
    CLASSES,
    NAME,
    PROGRAM,
    SHOTS,
    SOURCE_CLASSES,
    SOURCE_NAME,
    VAL_SHOTS,
    RunRecord,
    differing_inputs,
)
from coopkit.tables.table import BASE, BASELINE, JOINT, SOURCE, Entry, Place, Table, View, shots_column
from coopkit.utils.run_files import CODE

BY_DATASET = ("OPTIM.", "DATASET.PROMPT")  # recipes vary these with the dataset and the shots
ACROSS_METHODS = ("MODEL.BACKBONE.NAME", "TEST.MAX_IMAGES", "TEST.INT8")
ALL_IMAGES = "all images"
COOP_SEEDS = {1, 2, 3}


@dataclass(frozen=True)
class Placed:
    record: RunRecord
    group: str
    column: str
    settings: Mapping[str, str]  # except those that the group and column already show

    @property
    def trainer(self) -> str:
        return f"{self.record.trainer} on Dassl" if PROGRAM in self.settings else self.record.trainer


def expected_seeds(found: Iterable[int | None], stated: Collection[int] = ()) -> list[int]:
    """Return the stated seeds, or else the seeds found plus any gaps in CoOp's 1, 2, 3."""
    seeds = {seed for seed in found if seed is not None}
    gaps = range(1, max(seeds)) if seeds and seeds <= COOP_SEEDS else ()
    return sorted(stated or {*seeds, *gaps})


def main_split(records: Iterable[RunRecord]) -> str:
    """Return "test", or "val" if all results are on validation images."""
    return "val" if {record.split for record in records if record.figures} == {"val"} else "test"


def gather(records: Sequence[RunRecord], view: View, seeds: Collection[int] = (), split: str = "test") -> list[Table]:
    """Build the base-to-new, few-shot, transfer and domain generalisation tables for which `split` has runs."""
    halves: list[Placed] = []
    wholes: list[Placed] = []
    transfers: list[Placed] = []
    for record in _counted(records, seeds, split):
        settings = record.settings | dict.fromkeys(record.swept, "swept")
        dataset, classes = record.dataset, settings.pop(CLASSES, "all")
        settings.pop(NAME, None)
        if code := record.digests.get(CODE):
            settings["code"] = code[:8]
        known = settings.pop(SOURCE_NAME, None) or not record.trained or not record.config or classes != "all"
        source = (record.model or record).dataset if known else "unknown"
        if classes == "all" and settings.get(SOURCE_CLASSES) == BASE and source == dataset:
            classes = JOINT
        if settings.get(SOURCE_CLASSES) == ("all" if classes == "all" else BASE):
            del settings[SOURCE_CLASSES]
        if classes != "all":
            halves.append(
                Placed(record, dataset, classes, settings | ({SOURCE_NAME: source} if source != dataset else {}))
            )
        elif source != dataset:
            transfers.append(Placed(record, source, dataset, settings))
        else:
            wholes.append(Placed(record, dataset, SOURCE, settings))

    with_joint = {run.group for run in halves if run.column == JOINT}
    joint = [replace(run, column=JOINT) for run in wholes if not run.record.trained and run.group in with_joint]
    by_kind = grouped(transfers, lambda run: run.group == "ImageNet" and run.column.startswith("ImageNet"))
    across, shifted = (_with_sources(by_kind[variant], wholes) for variant in (False, True))
    used = {run.record.folder for run in (*across, *shifted, *joint)}
    with_shots = {run.group for run in wholes if run.record.trained and run.record.folder not in used}
    few = [
        _by_shots(run)
        for run in wholes
        if run.record.folder not in used or (not run.record.trained and run.group in with_shots)
    ]

    halves = sorted([*halves, *joint], key=lambda run: (run.column == JOINT, run.column))
    few.sort(key=lambda run: (len(run.column), run.column))
    kinds = {
        "base to new": (halves, _group),
        "all classes": (few, lambda run: (run.group, run.column)),
        "transfer": (across, _group),
        "domain generalisation": (shifted, _group),
    }
    measure = f"{'validation ' * (split == 'val')}{view.keyword}{' in %' * view.in_percent}"
    return [_table(runs, scope, f"{kind}: {measure}", view, seeds) for kind, (runs, scope) in kinds.items() if runs]


def _counted(records: Sequence[RunRecord], seeds: Collection[int], split: str) -> list[RunRecord]:
    """Return the runs to include. A score on the whole validation split replaces one on the validation shots."""
    records = [record for record in records if record.split == split]
    rescored = {_scored(record) for record in records if record.model}
    return [
        record
        for record in records
        if (record.figures or record.config.get("TEST.NO_TEST") != "True")
        and (not seeds or not record.trained or record.seed in seeds)
        and (record.settings.get(VAL_SHOTS, "-1") == "-1" or record.model or _scored(record) not in rescored)
    ]


def _scored(record: RunRecord) -> Hashable:
    """Return a key for the model that the run evaluated, and the data it was evaluated on."""
    return (record.model or record).folder.resolve(), record.dataset, record.config.get(CLASSES)


def _with_sources(transfers: Sequence[Placed], wholes: Sequence[Placed]) -> list[Placed]:
    """Return the transfer runs, their models' results on the source, and untrained baselines on the same datasets."""
    models = {run.record.model.folder.resolve() for run in transfers if run.record.model}
    sources = [run for run in wholes if (run.record.model or run.record).folder.resolve() in models]
    datasets = {source: {source, *(run.column for run in runs)} for source, runs in grouped(transfers, _group).items()}
    baselines = [
        replace(run, group=source, column=SOURCE if run.group == source else run.group)
        for source, wanted in datasets.items()
        for run in wholes
        if not run.record.trained and run.group in wanted
    ]
    return [*sources, *transfers, *baselines]


def _group(run: Placed) -> str:
    return run.group


def _by_shots(run: Placed) -> Placed:
    settings = dict(run.settings)
    shots = settings.pop(SHOTS, "")
    column = shots_column(int(shots)) if shots.isdecimal() and int(shots) else ALL_IMAGES if shots else "result"
    return replace(run, column=column if run.record.trained else shots_column(0), settings=settings)


def _table(
    runs: Sequence[Placed], scope: Callable[[Placed], Hashable], title: str, view: View, seeds: Collection[int]
) -> Table:
    """Build one table. Within a `scope`, runs that differ in any setting get different rows."""
    general = [key for key in differing([run.settings for run in runs if run.settings]) if key in ACROSS_METHODS]
    entries, notes = [], [note for run in runs for note in run.record.notes]
    for trainer, own in grouped(runs, lambda run: run.trainer).items():
        clashing = {key for near in grouped(own, scope).values() for key in differing([run.settings for run in near])}
        varying = differing([run.settings for run in own])
        keys = [*general, *(key for key in varying if key in clashing or not key.startswith(BY_DATASET))]
        if rest := [key for key in varying if key not in keys]:
            notes.append(f"{trainer}: {', '.join(rest)} varies with the dataset or the shots")
        for values, row in grouped(own, lambda run: tuple((k, run.settings.get(k)) for k in keys)).items():  # noqa: B023
            label = row_name(trainer, dict(values))
            if swept := row[0].record.swept:
                notes.append(f"{label}: a sweep chose {', '.join(swept)} on validation images")
            wanted = expected_seeds((run.record.seed for run in row), seeds) if row[0].record.trained else []
            for (group, column), cell in grouped(row, lambda run: (run.group, run.column)).items():
                entries += _entries(Place(group, label, column), [run.record for run in cell], view, wanted, notes)
    # Zero-shot CLIP comes first, and so is the default reference. The other untrained methods follow it.
    ranks = {run.trainer: 2 if run.record.trained else int(run.trainer != BASELINE) for run in runs}
    columns = list(dict.fromkeys(run.column for run in runs))
    entries.sort(key=lambda e: (e.place.group, ranks.get(e.place.method.split(" (")[0], 2), e.place.method))
    return Table(entries, title, view, columns, notes)


def _entries(
    place: Place, records: Sequence[RunRecord], view: View, wanted: Sequence[int], notes: list[str]
) -> list[Entry]:
    """Return a cell's entries. Runs are split into rows if they read different files or a sweep chose other values."""
    facts = {run.folder: run.inputs | {key: run.settings.get(key, "") for key in run.swept} for run in records}
    keys = differing_inputs(list(facts.values()))
    entries: list[Entry] = []
    for same in grouped(records, lambda record: tuple(map(facts[record.folder].get, keys))).values():
        here = place
        if keys:
            here = place._replace(method=f"{place.method}, as in {same[0].folder}")
            notes.append(f"{place.group}, {place.method}: rows differ in the {keys[0]}")
        by_seed: dict[object, Entry] = {seed: Entry(here, seed, None) for seed in wanted}
        for record in same:
            seed = None if not record.trained else record.folder if record.seed is None else record.seed
            value = record.figure(view.keyword)
            if seed not in by_seed or by_seed[seed].value is None:
                by_seed[seed] = Entry(here, seed, value, record=record)
            elif value not in (None, by_seed[seed].value):
                notes.append(f"{record.folder} is left out: it has another run's seed and settings, but not its result")
        entries += by_seed.values()
    return entries
