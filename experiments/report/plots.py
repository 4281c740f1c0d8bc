"""The charts of a report on runs: accuracy against shots, and training curves."""

import math
from collections.abc import Mapping, Sequence

from coopkit.report.charts import Chart, Line, line_chart, round_numbers
from coopkit.report.sections import Row
from coopkit.tables import Table

LOG_RATIO = 30  # use a log scale if the losses differ by more than this factor
TITLES = {
    "train/loss": "Loss",
    "train/acc": "Training accuracy, %",
    "val/accuracy": "Validation accuracy, %",
    "train/lr": "Learning rate",
}


def against_shots(table: Table, colours: Mapping[str, int]) -> list[Chart]:
    """Return a chart per dataset if there are several shot counts. A method without training is a horizontal line."""
    ticks = {math.log2(shots): str(shots) for shots in table.shots if shots}
    charts = []
    for group in table.groups if len(ticks) > 1 else ():
        lines = []
        for method in table.methods:
            means = {shots: cell.mean for shots, cell in table.by_shots(group, method).items()}
            label = f"{method}: {', '.join(f'{mean:.1f}' for mean in means.values())}"
            if 0 in means:
                level = means.pop(0)
                lines.append(Line(label, colours[method], [(min(ticks), level), (max(ticks), level)], dashed=True))
            if means:
                lines.append(Line(label, colours[method], [(math.log2(n), y) for n, y in means.items()], dots=True))
        if lines:
            charts.append(line_chart(group, lines, ticks, from_zero=False))
    return charts


def training(rows: Sequence[Row]) -> list[Chart]:
    return _curves(TITLES, rows)


def loss_terms(rows: Sequence[Row]) -> list[Chart]:
    """Return a chart of the terms of each loss that has several."""
    terms = ([tag for tag in row.curves if tag not in (*TITLES, "train/images_per_second")] for row in rows)
    return _curves({tag: f"Loss term {tag.removeprefix('train/')}" for own in terms if own[1:] for tag in own}, rows)


def _curves(titles: Mapping[str, str], rows: Sequence[Row]) -> list[Chart]:
    charts = []
    for tag, title in titles.items():
        curves = [(row, row.curves[tag]) for row in rows if tag in row.curves]
        if lines := [Line(f"{row.title}: ends at {curve[-1][1]:.4g}", row.colour, curve) for row, curve in curves]:
            epochs, values = zip(*(point for line in lines for point in line.points), strict=True)
            last = max(1, math.ceil(max(epochs)))
            ticks = {at: f"{at:g}" if at else "epoch" for at in round_numbers(0, last, least_step=1) if at <= last}
            log = title.startswith("Loss") and 0 < LOG_RATIO * min(values) < max(values)
            charts.append(line_chart(title + ", on a log scale" * log, lines, ticks, logarithmic=log))
    return charts
