"""The geometry of a line chart, which the macro `chart` of widgets.html draws as SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

LEFT, RIGHT, TOP, BOTTOM = 46, 348, 10, 172  # the plot area, in a 360 by 196 SVG

Point = tuple[float, float]


@dataclass(frozen=True)
class Line:
    label: str  # the tooltip
    colour: int
    points: Sequence[Point]
    dashed: bool = False  # for a reference line, which has no dots
    dots: bool = False  # on every point, and not only on the last


@dataclass(frozen=True)
class Chart:
    """A chart in SVG coordinates."""

    title: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]  # position and text
    y_ticks: list[tuple[float, str]]


def line_chart(
    title: str,
    lines: Sequence[Line],
    x_ticks: Mapping[float, str],
    from_zero: bool = True,
    logarithmic: bool = False,
) -> Chart:
    """Lay out a chart whose axes span the points and `x_ticks`. The last two arguments apply to the y axis."""
    across, values = zip(*(point for line in lines for point in line.points), strict=True)
    left, right = min(*across, *x_ticks), max(*across, *x_ticks)
    scale = math.log10 if logarithmic else float
    if logarithmic:
        up = [10.0**power for power in round_numbers(scale(min(values)), scale(max(values)), least_step=1)]
    else:
        up = round_numbers(min(0, *values) if from_zero else min(values), max(values))
    low, high = scale(up[0]), scale(up[-1])

    def x(value: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * ((value - left) / (right - left) if right > left else 0.5), 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (scale(value) - low) / (high - low), 1)

    placed = [replace(line, points=[(x(a), y(b)) for a, b in line.points]) for line in lines]
    return Chart(title, placed, [(x(at), text) for at, text in x_ticks.items()], [(y(at), f"{at:.6g}") for at in up])


def round_numbers(low: float, high: float, least_step: float = 0) -> list[float]:
    """Return up to about six round tick values that span the range."""
    rough = max((high - low) / 5, least_step) or 1
    power = 10 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough * (1 - 1e-6))
    first = math.floor(low / step)
    return [n * step for n in range(first, max(first + 1, math.ceil(high / step - 1e-6)) + 1)]
