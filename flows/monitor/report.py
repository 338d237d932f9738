"""An output as HTML: the page of `tokenmill report`, and a dataset's view in a notebook."""

import math
import posixpath
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.flows.monitor.pages import render
from tokenmill.tasks.common.errors import InputError, quote_names
from tokenmill.tasks.common.units import format_bytes, format_count, format_seconds
from tokenmill.tasks.config.settings import describe_settings
from tokenmill.tasks.dataset.check import read_summary
from tokenmill.tasks.dataset.decode import Passage, RowDecoder, load_decoder, load_saved_tokenizer, read_batches
from tokenmill.tasks.dataset.history import current_folder
from tokenmill.tasks.dataset.manifest import (
    MEMORY_USE,
    NO_DATASET,
    Manifest,
    find_manifest,
    is_text_dataset,
    read_manifest,
)
from tokenmill.tasks.dataset.profile import break_down, counts_by_input, make_excerpts, sample_dataset
from tokenmill.tasks.dataset.stored import StoredDataset
from tokenmill.tasks.dataset.summary import FunnelStep, Summary
from tokenmill.tasks.io.files import absolute_url, is_within, redact_credentials
from tokenmill.tasks.io.folder import Folder

PERCENTILES = {"least": 0, "median": 0.5, "90%": 0.9, "99%": 0.99, "most": 1}
SHOWN_ROWS, SHOWN_ITEMS, DECODED_TOKENS, SHOWN_CHARS = 5, 8, 40, 120
MOST_BARS = 40
SKEW = 8  # once the longest row is this many times the median, each bar covers more lengths than the last

Facts = dict[str, Any]  # what `--json` prints


class JobOutput(NamedTuple):
    """A folder that a step of a job writes."""

    step: int
    command: str
    folder: Folder


def write_report(folder: Folder, output: str | None, by: str | None = None) -> Facts:
    """Write the report on a folder to `output`, or else to the working folder. Returns its place and its facts."""
    url, current = _choose_report_url(str(folder).rpartition("/")[2], output, [folder]), current_folder(folder)
    facts = _gather_facts(current, manifest := read_manifest(current, any_kind=True), by)
    if by and "by" not in facts:
        raise _no_such_column_error(str(folder), by, [manifest])
    return facts | {"report": _write_page(url, folder.options, _render_report(current, manifest, facts))}


def write_job_report(job: str, outputs: Sequence[JobOutput], output: str | None, by: str | None) -> Facts:
    """Write one report on all the outputs of a job, and return its facts. `by` applies to those with that column."""
    url = _choose_report_url(posixpath.splitext(posixpath.basename(job))[0], output, [one.folder for one in outputs])
    steps, manifests = [], []
    for step, command, folder in outputs:
        steps.append({"step": step, "command": command, "output": str(folder), "complete": False})
        if manifest := find_manifest(current := current_folder(folder)):
            steps[-1] |= _gather_facts(current, manifest, by) | {"complete": True}
            manifests.append(manifest)
    if not manifests:
        raise InputError(f"No step of {job} has finished.", "Run it first, with the same variables and working folder.")
    if by and not any("by" in step for step in steps):
        raise _no_such_column_error(f"The output of {job}", by, manifests)
    place = _write_page(url, outputs[0].folder.options, render("job", job=job, steps=steps))
    return {"job": job, "steps": steps, "report": place}


def _choose_report_url(name: str, output: str | None, folders: Iterable[Folder]) -> str:
    url = absolute_url(output or f"{name}-report.html")
    for folder in (folder for folder in folders if is_within(url, folder.url)):
        raise InputError(
            f"Readers of {folder} would take a report in it for data.", "Name another place with --output."
        )
    if not redact_credentials(url).lower().endswith((".html", ".htm")):
        raise InputError(
            "the report is one file, whose name must end in .html.", place=f"--output {redact_credentials(url)}"
        )
    return url


def _write_page(url: str, options: Mapping[str, Any], page: str) -> str:
    parent, _, name = url.rpartition("/")
    with Folder(parent, options).writing(name) as handle:
        handle.write(page.encode())
    return redact_credentials(url)


def _no_such_column_error(place: str, column: str, manifests: Iterable[Manifest]) -> InputError:
    names = dict.fromkeys(name for manifest in manifests for name in manifest.get("columns", ()))
    return InputError(
        f"{place} has no column {column!r} for --by. Its columns are: {quote_names(names)}.",
        "Name one of them, or write the dataset with --keep.",
    )


def _gather_facts(folder: Folder, manifest: Manifest, by: str | None) -> Facts:
    """The summary, with a funnel whatever the command, samples of the duplicates, and the counts by a column."""
    facts: Facts = dict(summary := read_summary(folder, manifest))
    records, skipped = summary["records"], summary["skipped"]
    left = records + summary.get("added_by_map", 0) - sum(skipped.values())
    facts.setdefault(
        "funnel", [FunnelStep(step=manifest["kind"], records=records, left=left, skipped=skipped, samples={})]
    )
    if manifest.get("sample_pairs"):
        facts["duplicates"] = _decode_pairs(folder, manifest)
    if by and by in manifest.get("columns", ()):
        dropped = _find_dropped(folder, summary, by)
        facts["by"] = break_down(folder, by, dropped)
    return facts


def _find_dropped(folder: Folder, summary: Summary, column: str) -> Folder | None:
    """The dataset of `--dropped`, if it is still there and still holds what this output has dropped."""
    if "dropped" not in summary:
        return None
    dropped = current_folder(Folder(summary["dropped"], folder.options))
    manifest = find_manifest(dropped) or {}
    is_own = manifest.get("source") == summary["output"] and column in manifest["columns"]
    return dropped if is_own else None


def _render_report(folder: Folder, manifest: Manifest, facts: Facts) -> str:
    kind, unit = manifest["kind"], "byte" if is_text_dataset(manifest) else "token"
    sample = None if kind in NO_DATASET or not facts["rows"] else sample_dataset(folder, manifest)
    lengths = [
        (column, length_histogram(found, unit), {name: percentile(found, at) for name, at in PERCENTILES.items()})
        for column, found in (sample.lengths.items() if sample else ())
    ]
    return render(
        "report",
        kind=kind,
        unit=unit,
        summary=facts,
        has_funnel="funnel" in manifest["totals"],
        settings=describe_settings(manifest["settings"]),
        versions=manifest["versions"],
        sample=sample,
        lengths=lengths,
        inputs=counts_by_input(folder) if kind == "tokenize" else {},
        memory=_memory_section(folder.read_json(MEMORY_USE)),
    )


def _decode_pairs(folder: Folder, manifest: Manifest) -> list[Facts]:
    """Each pair of `dedup`, with the text of the removed record and of the one that it duplicates."""
    tokenizer = None if is_text_dataset(manifest) else load_saved_tokenizer(folder)

    def decode(ids: list[int]) -> str:
        return tokenizer.decode(ids, skip_special_tokens=False) if tokenizer else bytes(ids).decode(errors="ignore")

    return [
        {"row": pair["row"], "duplicate_of": pair["duplicate_of"], "against": pair["against"]}
        | {"text": decode(pair["ids"]), "duplicate_of_text": decode(pair["duplicate_of_ids"])}
        for pair in manifest["sample_pairs"]
    ]


def _memory_section(history: dict[str, Any] | None) -> dict[str, Any] | None:
    if not history or not history["seconds"]:
        return None
    names = [name for name in ("local", "cluster") if name == "local" or any(history[name])]
    chart = memory_chart(history, names, ceiling := history.get("ceiling"))
    return {"chart": chart, "ceiling": ceiling, "peaks": {name: max(history[name]) for name in names}}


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
