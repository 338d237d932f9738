"""What transformers' `Trainer` takes: a `datasets.Dataset`, and a function from some of its rows to a batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from tokenmill.feed.collate import POSITION_IDS, Batch, Collate, position_ids_for
from tokenmill.tasks.common.arrays import tokens_of
from tokenmill.tasks.common.errors import InputError, TokenmillError, listing
from tokenmill.tasks.dataset.stored import StoredDataset
from tokenmill.tasks.shape.columns import DOCUMENT_LENGTHS, INPUT_IDS, LABELS, Column, Role

if TYPE_CHECKING:
    import datasets

Row = Mapping[str, Any]

SEQ_LENGTHS = "seq_lengths"  # TRL's name for `document_lengths`
NO_BORDERS = (
    "The packed rows came with neither `position_ids` nor `document_lengths`, so their documents cannot be kept apart.",
    "Pass the rows of to_hf(). If the model takes no `position_ids`, train it on the unpacked dataset.",
)
OPTIONAL = (Role.MASK, Role.SEGMENTS)
MAPPED_TOKENS = 2**22  # at a time, while `position_ids` are added


def with_borders(packed: "datasets.Dataset", row_tokens: int) -> "datasets.Dataset":
    """Add the columns by which trainers keep a packed row's documents apart.

    `Trainer` drops each column that a model has no argument for, so a collator gets the borders only as `position_ids`.
    """
    rows = max(MAPPED_TOKENS // row_tokens, 1)
    bordered = packed.with_format("arrow").map(_with_borders, batched=True, batch_size=rows, writer_batch_size=rows)
    return bordered.with_format(None)


def _with_borders(rows: pa.Table) -> pa.Table:
    lengths, ids = (rows[column.name].combine_chunks() for column in (DOCUMENT_LENGTHS, INPUT_IDS))
    positions = pa.ListArray.from_arrays(tokens_of(ids).offsets, position_ids_for(tokens_of(lengths).ids))
    return rows.append_column(SEQ_LENGTHS, lengths).append_column(POSITION_IDS, positions)


@dataclass(frozen=True)
class Collator:
    """What `Dataset.collator` returns. It turns a list of rows into the tensors that a model takes."""

    columns: tuple[Column, ...]
    pad_id: int
    pads_left: bool

    @classmethod
    def of(cls, dataset: StoredDataset, pad_id: int) -> "Collator":
        """The collator of those of a dataset's columns that are meant for a model."""
        others = (Role.LENGTH, Role.ALIGNMENT)
        columns = (
            column for column in dataset.columns if column.role not in others and column.name not in dataset.kept
        )
        return cls(tuple(columns), pad_id, dataset.pads_left)

    def __call__(self, rows: Sequence[Row]) -> Batch:
        """The batch of these rows."""
        try:
            from tokenmill.feed.tensors import to_tensors
        except ImportError:
            raise TokenmillError("collator() makes PyTorch tensors.", "Run: pip install torch") from None

        is_packed = any(column.role is Role.DOCUMENTS for column in self.columns)
        rows = list(map(_with_document_lengths, rows)) if is_packed else rows
        # A model that has no use for a mask or for segments gets its rows without them.
        columns = tuple(column for column in self.columns if column.name in rows[0] or column.role not in OPTIONAL)
        if missing := [column.name for column in columns if column.name not in rows[0]]:
            raise InputError(f"The rows lack {listing(missing)}.", "Pass to_hf(), or set remove_unused_columns=False.")
        cells = [pa.array([_to_python(row[column.name]) for row in rows], column.type) for column in columns]
        is_language_model = INPUT_IDS.name in rows[0] and all(column.name != LABELS.name for column in columns)
        emit = (LABELS.kind,) if is_language_model else ()
        collate = Collate(columns, emit, self.pad_id, pads_left=self.pads_left, is_flat=is_packed)
        return to_tensors(collate(pa.record_batch(cells, schema=collate.schema)))


def _with_document_lengths(row: Row) -> Row:
    if DOCUMENT_LENGTHS.name in row:
        return row
    if POSITION_IDS not in row:
        raise InputError(*NO_BORDERS)
    positions = np.asarray(row[POSITION_IDS])
    return {**row, DOCUMENT_LENGTHS.name: np.diff(np.flatnonzero(positions == 0), append=len(positions))}


def _to_python(value: Any) -> Any:
    """Convert a tensor or an array, which a formatted dataset gives, to a list."""
    return value.tolist() if hasattr(value, "tolist") else value
