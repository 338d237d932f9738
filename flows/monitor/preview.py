"""A dataset's view in a notebook: its totals, its columns, and its first rows with their ids decoded."""

from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa
from tokenizers import Tokenizer

from tokenmill.flows.monitor.pages import render
from tokenmill.tasks.dataset.manifest import Manifest
from tokenmill.tasks.dataset.rows import batches_of, tokenizer_of
from tokenmill.tasks.dataset.stored import StoredDataset
from tokenmill.tasks.io.folder import Folder

SHOWN_ROWS, SHOWN_ITEMS, DECODED_TOKENS, SHOWN_CHARS = 5, 8, 40, 120


class Cell(NamedTuple):
    """One value of the table."""

    value: str
    decoded: str = ""


def preview_of(folder: Folder, manifest: Manifest) -> str:
    """A fragment of HTML, in which all of the dataset's text is escaped."""
    dataset = StoredDataset.of(folder, manifest)
    tokenizer = tokenizer_of(folder)
    rows = (batch.slice(row, 1) for batch in batches_of(folder) for row in range(len(batch)))
    table = [
        [_cell(row[name][0], tokenizer if name in dataset.id_columns else None) for name in row.schema.names]
        for row in islice(rows, SHOWN_ROWS)
    ]
    return render("preview", place=str(folder), manifest=manifest, rows=table)


def _cell(scalar: pa.Scalar, tokenizer: Tokenizer | None) -> Cell:
    if not isinstance(scalar, pa.ListScalar) or not scalar.is_valid:
        return Cell(_short(scalar.as_py()))
    items = ", ".join(map(_short, scalar.values[:SHOWN_ITEMS].to_pylist()))
    value = f"[{items}, …] ({len(scalar):,})" if len(scalar) > SHOWN_ITEMS else f"[{items}]"
    if tokenizer is None:
        return Cell(value)
    text = tokenizer.decode(scalar.values[:DECODED_TOKENS].to_pylist(), skip_special_tokens=False)
    return Cell(value, f"{text}…" if len(scalar) > DECODED_TOKENS else text)


def _short(value: Any) -> str:
    text = str(value)
    return text if len(text) <= SHOWN_CHARS else f"{text[:SHOWN_CHARS]}…"
