"""A dataset's view in a notebook: its totals, its columns, and its first rows with their ids decoded."""

from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa

from tokenmill.flows.monitor.pages import render
from tokenmill.tasks.dataset.decode import Passage, RowDecoder, load_decoder, read_batches
from tokenmill.tasks.dataset.manifest import Manifest
from tokenmill.tasks.dataset.profile import make_excerpts
from tokenmill.tasks.dataset.stored import StoredDataset
from tokenmill.tasks.io.folder import Folder

SHOWN_ROWS, SHOWN_ITEMS, DECODED_TOKENS, SHOWN_CHARS = 5, 8, 40, 120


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
