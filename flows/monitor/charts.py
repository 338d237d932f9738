"""The report's charts, as the coordinates in which its template draws them."""

import math
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tokenmill.tasks.common.units import format_bytes, format_count, format_seconds

MOST_BARS = 40
SKEW = 8  # once the longest row is this many times the median, each bar covers more lengths than the last


class Bar(NamedTuple):
    """One bar of a histogram, in SVG coordinates, with its tooltip."""

    x: float
    y: float
    width: float
    title: str


@dataclass
class Chart:
    """The ticks, bars and lines of one chart, in the coordinates in which the template draws it as SVG."""

    most_x: float
    most_y: float
    x_ticks: list[tuple[float, str]] = field(default_factory=list)
    y_ticks: list[tuple[float, str]] = field(default_factory=list)
    bars: list[Bar] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    left, right, top, bottom = 70, 980, 10, 190

    def x(self, value: float) -> float:
        """The horizontal SVG coordinate of a value."""
        return round(self.left + (self.right - self.left) * value / self.most_x, 1)

    def y(self, value: float) -> float:
        """The vertical SVG coordinate of a value."""
        return round(self.bottom - (self.bottom - self.top) * value / self.most_y, 1)

    def set_y_ticks(self, show: Callable[[float], str]) -> None:
        """Put ticks at round values on the vertical axis, labelled by `show`."""
        self.y_ticks = [(self.y(value), show(value)) for value in _tick_values(self.most_y, 4)]


def _tick_values(most: float, wanted: int, unit: int = 1) -> Iterable[int]:
    power = 10 ** max(math.floor(math.log10(most / unit / wanted)), 0)
    step = unit * next(power * times for times in (1, 2, 5, 10) if most / unit / (power * times) <= wanted)
    return range(0, int(most) + 1, step)


def percentile(lengths: Counter[int], share: float) -> int:
    """The smallest length that at least this share of the rows do not exceed. `share` is from 0 to 1."""
    values = sorted(lengths)
    return values[int(np.searchsorted(np.cumsum([lengths[value] for value in values]), share * lengths.total()))]


def length_histogram(lengths: Counter[int], unit: str = "token") -> Chart:
    """A bar chart of row lengths, from the number of rows of each length."""
    edges = _bin_edges(min(lengths), percentile(lengths, 0.5), max(lengths))
    rows = np.histogram(list(lengths), edges, weights=list(lengths.values()))[0].tolist()
    chart = Chart(len(rows), max(rows))
    chart.set_y_ticks(format_count)
    every = -(-len(edges) // 14)
    chart.x_ticks = [(chart.x(at), f"{edge:,}") for at, edge in enumerate(edges) if not at % every]
    for at, ((low, high), held) in enumerate(zip(pairwise(edges), rows, strict=True)):
        span = f"{low:,}" if high == low + 1 else f"{low:,} to {high - 1:,}"
        y = min(chart.y(held), chart.bottom - bool(held))  # so that one row among millions shows
        chart.bars.append(Bar(chart.x(at) + 1, y, chart.x(at + 1) - chart.x(at) - 2, f"{span} {unit}s: {held:,} rows"))
    return chart


def _bin_edges(least: int, median: int, most: int) -> list[int]:
    if most <= max(SKEW * median, MOST_BARS):
        width = 2 ** math.ceil(math.log2(max((most + 1) / MOST_BARS, 1)))
        return list(range(0, most + width + 1, width))
    growing = sorted({0, *(round(2 ** (step / 2)) for step in range(2 * most.bit_length() + 1))})
    return growing[bisect(growing, least) - 1 : bisect(growing, most) + 1]


def memory_chart(history: Mapping[str, Sequence[float]], names: Sequence[str], ceiling: int | None) -> Chart:
    """A line chart of memory over time, with a line for each of the history's series in `names`."""
    seconds, peak = history["seconds"], max(max(history[name]) for name in names)
    # A ceiling that is far above would flatten the line.
    chart = Chart(max(seconds[-1], 1), max(ceiling if ceiling and ceiling < 4 * peak else 0, peak, 1) * 1.05)
    chart.set_y_ticks(format_bytes)
    unit = 3600 if chart.most_x > 4 * 3600 else 60 if chart.most_x > 100 else 1
    chart.x_ticks = [(chart.x(at), format_seconds(at)) for at in _tick_values(chart.most_x, 8, unit)]
    for name in names:
        points = list(zip(seconds, history[name], strict=True))
        if seconds[-1] < chart.most_x:  # a short run may have one sample, which would draw no line
            points.append((chart.most_x, history[name][-1]))
        chart.lines.append(" ".join(f"{chart.x(x)},{chart.y(y)}" for x, y in points))
    return chart
