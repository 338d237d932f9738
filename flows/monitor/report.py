"""An output as HTML: the page of `tokenmill report`, and a dataset's view in a notebook."""

import math
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.flows.monitor.pages import render
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.units import format_bytes, format_count, format_seconds
from tokenmill.tasks.config.settings import describe_settings
from tokenmill.tasks.dataset.check import read_summary
from tokenmill.tasks.dataset.decode import Passage, RowDecoder, load_decoder, load_saved_tokenizer, read_batches
from tokenmill.tasks.dataset.history import current_folder
from tokenmill.tasks.dataset.manifest import MEMORY_USE, NO_DATASET, DuplicateSample, Manifest, read_manifest
from tokenmill.tasks.dataset.profile import counts_by_input, make_excerpts, sample_dataset
from tokenmill.tasks.dataset.stored import StoredDataset
from tokenmill.tasks.io.files import absolute_url, is_within, redact_credentials
from tokenmill.tasks.io.folder import Folder

PERCENTILES = {"least": 0, "median": 0.5, "90%": 0.9, "99%": 0.99, "most": 1}
MOST_BARS = 40
SKEW = 8  # once the longest row is this many times the median, each bar covers more lengths than the last

SHOWN_ROWS, SHOWN_ITEMS, DECODED_TOKENS, SHOWN_CHARS = 5, 8, 40, 120


def write_report(folder: Folder, output: str | None) -> str:
    """Write the report on a folder to `output`, or else to the working folder, and return its path or URL."""
    url = absolute_url(output or f"{str(folder).rpartition('/')[2]}-report.html")
    if is_within(url, folder.url):
        raise InputError(
            f"Readers of {folder} would take a report in it for data.", "Name another place with --output."
        )
    if not redact_credentials(url).lower().endswith((".html", ".htm")):
        raise InputError(
            "the report is one file, whose name must end in .html.", place=f"--output {redact_credentials(url)}"
        )
    page, (parent, _, name) = _render_report(current_folder(folder)), url.rpartition("/")
    with Folder(parent, folder.options).writing(name) as handle:
        handle.write(page.encode())
    return redact_credentials(url)


def _render_report(folder: Folder) -> str:
    manifest = read_manifest(folder, any_kind=True)
    kind = manifest["kind"]
    summary = read_summary(folder, manifest)
    sample = None if kind in NO_DATASET or not summary["rows"] else sample_dataset(folder, manifest)
    lengths = [
        (column, length_histogram(found), {name: percentile(found, at) for name, at in PERCENTILES.items()})
        for column, found in (sample.lengths.items() if sample else ())
    ]
    return render(
        "report",
        kind=kind,
        summary=summary,
        settings=describe_settings(manifest["settings"]),
        versions=manifest["versions"],
        sample=sample,
        lengths=lengths,
        inputs=counts_by_input(folder) if kind == "tokenize" else {},
        pairs=_decoded_pairs(folder, manifest.get("sample_pairs", [])),
        memory=_memory_section(folder.read_json(MEMORY_USE)),
    )


def _decoded_pairs(folder: Folder, pairs: list[DuplicateSample]) -> list[tuple[DuplicateSample, str, str]]:
    """Each pair of `dedup`, with the text of the removed record and of the one that it duplicates."""
    if not pairs:
        return []
    decode = partial(load_saved_tokenizer(folder).decode, skip_special_tokens=False)
    return [(pair, decode(pair["ids"]), decode(pair["duplicate_of_ids"])) for pair in pairs]


def _memory_section(history: dict[str, Any] | None) -> dict[str, Any] | None:
    if not history or not history["seconds"]:
        return None
    names = [name for name in ("local", "cluster") if name == "local" or any(history[name])]
    chart = memory_chart(history, names, ceiling := history.get("ceiling"))
    return {"chart": chart, "ceiling": ceiling, "peaks": {name: max(history[name]) for name in names}}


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


def length_histogram(lengths: Counter[int]) -> Chart:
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
        chart.bars.append(Bar(chart.x(at) + 1, y, chart.x(at + 1) - chart.x(at) - 2, f"{span} tokens: {held:,} rows"))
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


class Cell(NamedTuple):
    """One value of the preview's table, with its decoded text if it holds ids."""

    value: str
    decoded: Sequence[Passage] = ()


def make_preview(folder: Folder, manifest: Manifest) -> str:
    """Render a dataset as a fragment of HTML, in which all of its text is escaped."""
    decoder = load_decoder(StoredDataset.of(folder, manifest), manifest)
    rows = (batch.slice(row, 1) for batch in read_batches(folder) for row in range(len(batch)))
    table = [_row_cells(row, decoder) for row in islice(rows, SHOWN_ROWS)]
    return render("preview", place=str(folder), manifest=manifest, rows=table)


def _row_cells(row: pa.RecordBatch, decoder: RowDecoder) -> list[Cell]:
    decoded = {
        excerpt.column: excerpt.passages + [Passage("…", False)] * excerpt.is_cut
        for excerpt in make_excerpts(decoder, row, 0, DECODED_TOKENS)
    }
    return [Cell(_format_cell(row[name][0]), decoded.get(name, ())) for name in row.schema.names]


def _format_cell(scalar: pa.Scalar) -> str:
    if not isinstance(scalar, pa.ListScalar) or not scalar.is_valid:
        return _truncate(scalar.as_py())
    items = ", ".join(map(_truncate, scalar.values[:SHOWN_ITEMS].to_pylist()))
    return f"[{items}, …] ({len(scalar):,})" if len(scalar) > SHOWN_ITEMS else f"[{items}]"


def _truncate(value: Any) -> str:
    text = str(value)
    return text if len(text) <= SHOWN_CHARS else f"{text[:SHOWN_CHARS]}…"
