"""Plots of tables, with one panel per dataset. pyplot is not used, so a notebook's figures are unaffected."""

import textwrap
from collections.abc import Callable, Mapping
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any

from coopkit.tables.table import Table
from coopkit.utils.errors import ConfigError
from coopkit.utils.files import atomic_write
from coopkit.utils.text import printable

ACROSS = 4


def save_panels(panels: Mapping[str, Callable[[Any], None]], file: Path, title: str = "", height: float = 3.6) -> None:
    """Save a figure in which each function draws one panel. The panels share a legend. `height` is in inches."""
    import matplotlib
    from matplotlib.figure import Figure

    form = file.suffix.removeprefix(".").lower()
    if form not in ("png", "pdf", "svg"):
        raise ConfigError(f"Cannot draw into {file}. Give a file name that ends in .png, .pdf or .svg.")
    across, down = min(len(panels), ACROSS), ceil(len(panels) / ACROSS)
    width = max(8 if title else 0, 5 * across)
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):  # a $ in a name stays text
        figure = Figure(figsize=(width, height * down + 1), layout="constrained")
        if title:
            figure.suptitle(title)
        legend: dict[str, Any] = {}
        for number, (name, draw) in enumerate(panels.items(), start=1):
            axes = figure.add_subplot(down, across, number, title=textwrap.fill(printable(name), 50))
            draw(axes)
            handles, labels = axes.get_legend_handles_labels()
            legend |= dict(zip(map(printable, labels), handles, strict=True))
        if legend:
            columns = max(1, min(len(legend), 12 * width // (8 + max(map(len, legend)))))
            figure.set_figheight(height * down + 0.5 + 0.2 * ceil(len(legend) / columns))
            figure.legend(legend.values(), legend, loc="outside lower center", ncols=columns, frameon=False)
        with atomic_write(file) as opened:
            figure.savefig(opened, format=form, dpi=120)


def plot_shots(table: Table, file: Path) -> None:
    """Plot a line for each method against the shots. Methods without training are dashed horizontal lines."""
    save_panels({group: partial(_against_shots, table, group) for group in table.groups}, file)


def _against_shots(table: Table, group: str, axes: Any) -> None:
    axes.set(xlabel="shots per class", ylabel=f"{table.view.keyword} (%)")
    axes.set_xscale("log", base=2)
    ticks = [shots for shots in table.shots if shots]
    axes.set_xticks(ticks, map(str, ticks))
    axes.set_xticks([], minor=True)
    for n, method in enumerate(table.methods):
        cells, style = table.by_shots(group, method), {"color": f"C{n}", "label": method}
        if level := cells.pop(0, None):
            axes.axhline(level.mean, linestyle="--", **style)
        if cells:
            means, spreads = [c.mean for c in cells.values()], [c.spread or 0 for c in cells.values()]
            axes.errorbar(list(cells), means, spreads, marker="o", capsize=3, **style)
