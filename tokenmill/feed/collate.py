"""From Arrow rows to the padded NumPy arrays that a model takes."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.tasks.arrays import Flags, Ints, offsets_of, tokens_of
from tokenmill.tasks.errors import InputError
from tokenmill.tasks.shape.columns import ATTENTION_MASK, LABELS, LENGTH, Column, Role, causal_labels
from tokenmill.tasks.units import format_bytes

Batch = dict[str, Any]

POSITION_IDS = "position_ids"
MOST_CELLS = 2**26  # of a batch that is mostly padding


@dataclass(frozen=True)
class Collate:
    """Turns rows into a batch, going by the declaration of each column."""

    columns: tuple[Column, ...]  # those to read
    emit: tuple[str, ...]  # those to make, where they are not stored
    pad_id: int
    is_single: bool  # each batch is one row, without the axis of rows

    @cached_property
    def schema(self) -> pa.Schema:
        """The schema of the rows that it takes."""
        return pa.schema(column.field for column in self.columns)

    def __call__(self, rows: pa.RecordBatch | None) -> Batch:
        """None stands for no rows."""
        if rows is None:
            rows = pa.RecordBatch.from_pylist([], self.schema)
        batch: Batch = {}
        for ids in (column for column in self.columns if column.role is Role.IDS):
            batch |= {ids.prefix + kind: array for kind, array in self._text(ids, rows).items()}
        for column in self.columns:
            if column.role in (Role.LENGTH, Role.RECORD):
                batch[column.name] = _plain(rows[column.name])
        return {name: array[0] for name, array in batch.items()} if self.is_single and len(rows) else batch

    def _text(self, ids: Column, rows: pa.RecordBatch) -> Batch:
        """The padded arrays that go with one column of ids, by their kinds."""
        filled = _filled_cells(tokens_of(rows[ids.name]).lengths)
        batch: Batch = {}
        for column in (column for column in self.columns if column.prefix == ids.prefix):
            if column.is_per_token:
                padding = self.pad_id if column is ids else column.padding
                batch[column.kind] = _padded(tokens_of(rows[column.name]).ids, filled, padding)
            elif column.role is Role.DOCUMENTS:
                batch[POSITION_IDS] = _padded(_positions(tokens_of(rows[column.name]).ids), filled, 0)
        # By position, since the pad token may be the EOS, which is to be learnt.
        if ATTENTION_MASK.kind not in batch:
            batch[ATTENTION_MASK.kind] = filled.astype(np.int64)
        if LABELS.kind in self.emit and LABELS.kind not in batch:
            batch[LABELS.kind] = causal_labels(batch[ids.kind], batch[ATTENTION_MASK.kind] == 0, np.int64)
        if LENGTH.kind in self.emit:
            batch[LENGTH.kind] = batch[ATTENTION_MASK.kind].sum(axis=1)
        return batch


def pad_id_of(pad_id: int | None, eos_id: int | None) -> int:
    """The id to pad with: the pad token's, else the EOS, else 0. Any id serves, since the mask hides it."""
    return next(choice for choice in (pad_id, eos_id, 0) if choice is not None)


def _filled_cells(lengths: Ints) -> Flags:
    """Which cells of the padded matrix hold a token."""
    longest = int(lengths.max(initial=0))
    cells = len(lengths) * longest
    if cells > MOST_CELLS and cells > 2 * lengths.sum():
        raise InputError(
            f"A row of {longest:,} tokens would pad a batch to {format_bytes(8 * cells)} a column. "
            "Cut the rows with max_length, pack them, or lower batch_size."
        )
    return np.arange(longest, dtype=np.int32) < lengths[:, None]


def _positions(document_lengths: Ints) -> Ints:
    """Each token's place in its document."""
    starts = offsets_of(document_lengths).astype(np.int32)
    positions = np.arange(starts[-1], dtype=np.int32)
    positions -= np.repeat(starts[:-1], document_lengths)
    return positions


def _padded(values: Ints, filled: Flags, padding: int) -> Ints:
    if len(values) == filled.size:
        return values.astype(np.int64).reshape(filled.shape)
    array = np.full(filled.shape, padding, np.int64)
    array[filled] = values
    return array


def _plain(cells: pa.Array) -> Any:
    if pa.types.is_integer(cells.type) and not cells.null_count:
        return cells.to_numpy().astype(np.uint64 if cells.type == pa.uint64() else np.int64)
    if pa.types.is_floating(cells.type) or (pa.types.is_boolean(cells.type) and not cells.null_count):
        return cells.to_numpy(zero_copy_only=False, writable=True)
    return np.fromiter(cells.to_pylist(), object, len(cells))
