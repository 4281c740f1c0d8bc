"""The analyses. Each turns one run into rows; a figure is None where the run did not ask what it needs."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from coopkit.analysis.runs import NO_CLASS, NOT_ASKED, G2DRun

Row = dict[str, Any]
THRESHOLDS = [n / 10 for n in range(1, 10)]
PRIOR_WEIGHTS = (0, 0.5, 1, 2, 4, 8)
CONFUSION_PAIRS = 20
CALIBRATED = "G2D, two thresholds (calibrated with labels)"


def accuracies(run: G2DRun) -> list[Row]:
    """Table 1 of the paper."""
    pairs = [row["accuracy"] for row in grid(run)]
    figures = {
        "prior only": run.accuracy(run.clip),
        "generator only": run.accuracy(run.generator),
        "verifier only": run.accuracy(run.routed(np.inf)),
        "G2D, one threshold": run.accuracy(run.routed(run.settings["THETA_HIGH"])),
        CALIBRATED: None if None in pairs else max(pairs),
        "as run": run.results["accuracy"],
    }
    if run.settings["MODE"] == "g2d" and not run.settings["THETA_LOW"]:
        del figures["as run"]
    return [{"method": method, "accuracy": accuracy} for method, accuracy in figures.items()]


def sweep(run: G2DRun) -> list[Row]:
    """Table 3 and figure 4b: what G2D adds to each prior, backbone or generator."""
    prior, generator, verifier, g2d, calibrated = (row["accuracy"] for row in accuracies(run)[:5])
    row = {"prior": prior, "generator": generator, "verifier": verifier, "G2D": g2d, "calibrated": calibrated}
    gains = {"G2D - prior": (g2d, prior), "G2D - generator": (g2d, generator)}
    gains |= {"verifier - generator": (verifier, generator)}
    return [row | {name: None if None in pair else pair[0] - pair[1] for name, pair in gains.items()}]


def routes(run: G2DRun) -> list[Row]:
    summary = run.results["g2d"]
    shares = {route: 100 * count / len(run.records) for route, count in summary["routes"].items()}
    return [{"images": len(run.records), **shares, "rescued": summary["rescued"], "broken": summary["broken"]}]


def coverage(run: G2DRun) -> list[Row]:
    ranks = np.array([record["prior"]["rank"] for record in run.records])
    sizes = np.array([len(record["candidates"]) for record in run.records])
    groups = {"all": np.arange(len(ranks)), "unsure": np.flatnonzero(run.confidence < run.settings["THETA_HIGH"])}
    return [
        {"images": name}
        | {f"top {k}": _share(ranks[rows] <= k) for k in (1, 3, 5, 10)}
        | {"shortlist": _share(ranks[rows] <= sizes[rows]), "mean K": float(sizes[rows].mean())}
        for name, rows in groups.items()
        if len(rows)
    ]


def complementarity(run: G2DRun) -> list[Row]:
    """Section 4.4.2, between the prior and the generator alone."""
    row: Row = {"prior": run.accuracy(run.clip), "generator": run.accuracy(run.generator)}
    if row["generator"] is None:
        return [row | dict.fromkeys(("oracle", "CI", "overlap"))]
    clip, generator = run.clip == run.truth, run.generator == run.truth
    ours, theirs = (_confusions(run.truth, predictions) for predictions in (run.clip, run.generator))
    overlap = 100 * len(ours & theirs) / max(len(ours), len(theirs)) if ours or theirs else None
    index = _share((clip ^ generator)[~(clip & generator)])
    return [row | {"oracle": _share(clip | generator), "CI": index, "overlap": overlap}]


def quintiles(run: G2DRun) -> list[Row]:
    experts = {"prior": run.clip, "verifier": run.routed(np.inf), "generator": run.generator}
    return [
        {"quintile": number, "mean confidence": float(run.confidence[rows].mean())}
        | {name: run.accuracy(predictions, rows) for name, predictions in experts.items()}
        for number, rows in enumerate(np.array_split(np.argsort(run.confidence, kind="stable"), 5), 1)
        if len(rows)
    ]


def thresholds(run: G2DRun) -> list[Row]:
    return [
        {"theta_high": high, "accuracy": run.accuracy(run.routed(high)), "routed": _share(run.confidence < high)}
        for high in (0.0, *THRESHOLDS)
    ]


def grid(run: G2DRun) -> list[Row]:
    pairs = [(high, low) for high in THRESHOLDS for low in (0.0, *THRESHOLDS) if low < high]
    return [
        {"theta_high": high, "theta_low": low, "accuracy": run.accuracy(run.routed(high, low))} for high, low in pairs
    ]


def drift(run: G2DRun) -> list[Row]:
    rows = []
    for role in ("verifier", "generator"):
        if free := [answer for answer in run.answers(role) if answer["text"] is not None]:
            stages = {name: _share([a["stage"] == name for a in free]) for name in ("exact", "fuzzy", "trie", "none")}
            rows.append(
                {"role": role, "answers": len(free), "no class": _share([not a["is_class"] for a in free])} | stages
            )
    return rows


def score(run: G2DRun) -> list[Row]:
    rows, was_right = [], run.clip == run.truth
    for weight in PRIOR_WEIGHTS:
        predictions = run.rescored(weight)
        right, known = predictions == run.truth, NOT_ASKED not in predictions
        counts = {"rescued": right & ~was_right, "broken": was_right & ~right}
        row = {"prior_weight": weight, "accuracy": run.accuracy(predictions), "prior": run.accuracy(run.clip)}
        rows.append(row | {name: int(images.sum()) if known else None for name, images in counts.items()})
    return rows


@dataclass(frozen=True)
class Analysis:
    """The plot has a panel for each dataset. It shows the columns `y` against `x`, or as bars if there is no `x`."""

    rows: Callable[[G2DRun], list[Row]]
    title: str
    y: tuple[str, ...]
    x: str = ""


ANALYSES = {
    "main": Analysis(accuracies, "Accuracy (%)", ("accuracy",)),
    "sweep": Analysis(
        sweep,
        "Accuracy and gains (%); `calibrated` has two thresholds, calibrated with labels",
        ("prior", "generator", "verifier", "G2D"),
    ),
    "routes": Analysis(routes, "Share of each route (%)", ("clip", "verifier", "generator", "fallback")),
    "coverage": Analysis(
        coverage, "How often the true class is listed (%)", ("top 1", "top 3", "top 5", "top 10", "shortlist")
    ),
    "complementarity": Analysis(
        complementarity,
        "Oracle accuracy, Complementarity Index and overlap of confusion pairs (%)",
        ("prior", "generator", "oracle", "CI", "overlap"),
    ),
    "quintiles": Analysis(
        quintiles,
        "Accuracy (%) by the prior's confidence, lowest first",
        ("prior", "verifier", "generator"),
        "quintile",
    ),
    "thresholds": Analysis(thresholds, "Accuracy (%) by the high threshold", ("accuracy",), "theta_high"),
    "grid": Analysis(grid, "Accuracy (%) by both thresholds: calibrated with labels, not zero-shot", ("accuracy",)),
    "drift": Analysis(
        drift, "Free answers that name no class, and the stage that decided them (%)", ("no class", "trie")
    ),
    "score": Analysis(score, "Accuracy (%) of the decoding `score`", ("accuracy", "prior"), "prior_weight"),
}


def table(name: str, runs: Sequence[G2DRun]) -> list[Row]:
    return [{"setting": run.setting, "dataset": run.dataset} | row for run in runs for row in ANALYSES[name].rows(run)]


def side_by_side(rows: Sequence[Row], key: str, across: str, average: bool = False) -> list[Row]:
    """Pivot the accuracies into a column for each value of `across`. An average needs every column."""
    columns = list(dict.fromkeys(row[across] for row in rows))
    kept = [name for name in ("setting", "dataset", key) if name != across]
    wide: dict[tuple[Any, ...], Row] = {}
    for row in rows:
        wide.setdefault(tuple(row[name] for name in kept), dict.fromkeys(columns))[row[across]] = row["accuracy"]
    if average:
        for cells in wide.values():
            cells["average"] = None if None in cells.values() else fmean(cells.values())
    return [dict(zip(kept, head, strict=True)) | cells for head, cells in wide.items()]


def _share(flags: Any) -> float | None:
    return 100 * float(np.mean(flags)) if len(flags) else None


def _confusions(truth: np.ndarray, predictions: np.ndarray) -> set[tuple[int, int]]:
    """Return the most frequent pairs of a true class and a wrong prediction."""
    wrong = (predictions != truth) & (predictions != NO_CLASS)
    pairs = Counter(sorted(zip(truth[wrong].tolist(), predictions[wrong].tolist(), strict=True)))
    return {pair for pair, _ in pairs.most_common(CONFUSION_PAIRS)}
