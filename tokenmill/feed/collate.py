"""From Arrow rows to the padded NumPy arrays that a model takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from tokenmill.feed.blocks import Batch
from tokenmill.feed.settings import ColumnSettings, FeedSettings
from tokenmill.tasks.common.arrays import Bools, Ints, lengths_to_offsets, tokens_from_arrow, unwrap_array
from tokenmill.tasks.common.errors import InputError, TokenmillError, did_you_mean, quote_names
from tokenmill.tasks.common.units import format_bytes
from tokenmill.tasks.dataset.manifest import Manifest
from tokenmill.tasks.dataset.stored import StoredDataset
from tokenmill.tasks.shape.columns import (
    ATTENTION_MASK,
    DOCUMENT_LENGTHS,
    INPUT_IDS,
    LABELS,
    LENGTH,
    Column,
    ColumnRole,
    Objective,
    emitted_column_kind,
    make_causal_labels,
)

POSITION_IDS = "position_ids"
MOST_CELLS = 2**26  # of a batch that is mostly padding

if TYPE_CHECKING:
    import datasets

Row = Mapping[str, Any]

SEQ_LENGTHS = "seq_lengths"  # TRL's name for `document_lengths`
NO_BORDERS = (
    "The packed rows came with neither `position_ids` nor `document_lengths`, so their documents cannot be kept apart.",
    "Pass the rows of to_hf(). If the model takes no `position_ids`, train it on the unpacked dataset.",
)
OPTIONAL = (ColumnRole.MASK, ColumnRole.SEGMENTS)
MAPPED_TOKENS = 2**22  # at a time, while `position_ids` are added


@dataclass(frozen=True)
class Collate:
    """Turns rows into a batch, going by the declaration of each column."""

    columns: tuple[Column, ...]  # those to read
    emit: tuple[str, ...]  # those to make, where they are not stored
    pad_id: int
    is_single: bool = False  # each batch is one row, without the axis of rows
    pads_left: bool = False
    is_flat: bool = False  # each batch is one long row with no padding, whose documents are kept apart

    @cached_property
    def schema(self) -> pa.Schema:
        """The schema of the rows that it takes."""
        return pa.schema(column.field for column in self.columns)

    def __call__(self, rows: pa.RecordBatch | None) -> Batch:
        """Collate rows into a batch. None stands for no rows."""
        if rows is None:
            rows = pa.RecordBatch.from_pylist([], self.schema)
        batch: Batch = {}
        for ids in (column for column in self.columns if column.role is ColumnRole.IDS):
            arrays = self._flatten_rows(ids, rows) if self.is_flat else self._pad_rows(ids, rows)
            batch |= {ids.name if kind == ids.kind else ids.prefix + kind: array for kind, array in arrays.items()}
        for column in self.columns:
            if column.role is ColumnRole.TARGET:
                target = tokens_from_arrow(rows[column.name])
                batch[column.name] = _pad(target.ids, _token_mask(target.lengths), column.padding)
            elif column.role in (ColumnRole.LENGTH, ColumnRole.RECORD):
                batch[column.name] = _to_numpy(rows[column.name])
        return {name: array[0] for name, array in batch.items()} if self.is_single and len(rows) else batch

    def _pad_rows(self, ids: Column, rows: pa.RecordBatch) -> Batch:
        """Pad the arrays that go with one column of ids, and return them by their kinds."""
        filled = _token_mask(_list_lengths(rows[ids.name]))
        filled = filled[:, ::-1] if self.pads_left else filled
        batch: Batch = {}
        for column in (column for column in self.columns if column.prefix == ids.prefix):
            if column.is_per_token and column.role is not ColumnRole.TARGET:
                padding = self.pad_id if column is ids else column.padding
                batch[column.kind] = _pad(_flat_values(rows[column.name], padding), filled, padding)
            elif column.role is ColumnRole.DOCUMENTS:
                batch[POSITION_IDS] = _pad(position_ids_for(tokens_from_arrow(rows[column.name]).ids), filled, 0)
        # By position, since the pad token may be the EOS, which is to be learnt.
        if ATTENTION_MASK.kind not in batch:
            batch[ATTENTION_MASK.kind] = filled.astype(np.int64)
        if LABELS.kind in self.emit and LABELS.kind not in batch:
            batch[LABELS.kind] = make_causal_labels(batch[ids.kind], batch[ATTENTION_MASK.kind] == 0, np.int64)
        if LENGTH.kind in self.emit:
            batch[LENGTH.kind] = batch[ATTENTION_MASK.kind].sum(axis=1)
        return batch

    def _flatten_rows(self, ids: Column, rows: pa.RecordBatch) -> Batch:
        """Join the rows into one, with no padding.

        With no attention mask and no cache, transformers finds the documents by `position_ids` under SDPA.
        FlashAttention takes their borders from the four keys that are named after its arguments.
        """
        is_packed = DOCUMENT_LENGTHS.name in self.schema.names
        lengths = tokens_from_arrow(rows[DOCUMENT_LENGTHS.name]).ids if is_packed else _list_lengths(rows[ids.name])
        columns = (column for column in self.columns if column.is_per_token and column.role is not ColumnRole.MASK)
        batch: Batch = {
            column.kind: _flat_values(rows[column.name], column.padding).astype(np.int64)[None] for column in columns
        }
        batch[POSITION_IDS] = position_ids_for(lengths).astype(np.int64)[None]
        if LABELS.kind in (*self.emit, *batch):  # no document's first token is to be predicted from the one before
            labels = batch[LABELS.kind if LABELS.kind in batch else ids.kind]
            batch[LABELS.kind] = make_causal_labels(labels, batch[POSITION_IDS] == 0, np.int64)
        borders, longest = lengths_to_offsets(lengths).astype(np.int32), int(lengths.max(initial=0))
        attention = {
            "cu_seq_lens_q": borders,
            "cu_seq_lens_k": borders,
            "max_length_q": longest,
            "max_length_k": longest,
        }
        return batch | attention | {"use_cache": False}


def build_collate(
    stored: StoredDataset, manifest: Manifest, columns: ColumnSettings, settings: FeedSettings, place: str
) -> Collate:
    """Choose the columns to read and to make. Raises InputError, naming `place`, if one that is asked for is absent."""
    for name in (name for name in columns.keep if name not in stored.kept):
        remedy = did_you_mean(name, stored.kept) or " Keep it when you tokenize."
        raise InputError(f"{place} has no kept column {name!r}. It has: {quote_names(stored.kept)}.", remedy)
    for kind in {*map(emitted_column_kind, columns.emit)} - {ATTENTION_MASK.kind, LABELS.kind, LENGTH.kind}:
        if all(column.kind != kind for column in stored.columns):
            raise InputError(f"{place} has no {kind}.", "Emit them when you tokenize.")
    is_one_text = stored.id_columns == [INPUT_IDS.name] and stored.objective in (None, Objective.MASKED)
    if columns.padding_free and (stored.is_padded or not is_one_text or settings.batch_size is None):
        raise InputError(
            "padding_free takes batches of rows for a language model, with one text and no padding.", "Drop it."
        )
    has_classes = "labels" in stored.schema.names and not pa.types.is_list(stored.schema.field("labels").type)
    if has_classes and "labels" in columns.emit:
        raise InputError(f"{place} has a class or a score as its `labels`.", "Drop emit='labels'.")
    wanted = tuple(column for column in stored.columns if column.name in columns.keep or column.name not in stored.kept)
    emit = tuple(name for name in columns.emit if all(column.name != name for column in wanted))
    pad_id = choose_pad_id(manifest["pad_id"], manifest["eos_id"])
    return Collate(
        wanted,
        emit,
        pad_id,
        is_single=settings.batch_size is None,
        pads_left=stored.pads_left,
        is_flat=columns.padding_free,
    )


def choose_pad_id(pad_id: int | None, eos_id: int | None) -> int:
    """The id to pad with: the pad token's, else the EOS, else 0. Any id serves, since the mask hides it."""
    return next(choice for choice in (pad_id, eos_id, 0) if choice is not None)


def _token_mask(lengths: Ints) -> Bools:
    """Which cells of the padded matrix hold a token."""
    longest = int(lengths.max(initial=0))
    cells = len(lengths) * longest
    if cells > MOST_CELLS and cells > 2 * lengths.sum():
        raise InputError(
            f"A row of {longest:,} tokens would pad a batch to {format_bytes(8 * cells)} a column.",
            "Cut the rows with max_length, pack them, or lower batch_size.",
        )
    if cells == lengths.sum():
        return np.ones((len(lengths), longest), np.bool_)
    narrow = np.min_scalar_type(longest)  # which is several times as quick to compare
    return np.arange(longest, dtype=narrow) < lengths.astype(narrow)[:, None]


def _list_lengths(lists: pa.ListArray) -> Ints:
    offsets = unwrap_array(lists.offsets) if len(lists) else np.zeros(1, np.int32)
    return np.subtract(offsets[1:], offsets[:-1], dtype=np.int64)


def _flat_values(lists: pa.ListArray, null: int) -> Ints:
    """A value for each token, or for `offset_mapping` a pair."""
    if pa.types.is_list(lists.type.value_type):
        return np.asarray(lists.flatten().flatten()).reshape(-1, 2)
    return np.asarray(lists.flatten().fill_null(null)) if lists.values.null_count else tokens_from_arrow(lists).ids


def position_ids_for(document_lengths: Ints) -> Ints:
    """Each token's place in its document."""
    starts = lengths_to_offsets(document_lengths).astype(np.int32)
    positions = np.arange(starts[-1], dtype=np.int32)
    positions -= np.repeat(starts[:-1], document_lengths)
    return positions


def _pad(values: Ints, filled: Bools, padding: int) -> Ints:
    shape = filled.shape + values.shape[1:]
    if len(values) == filled.size:
        return values.astype(np.int64).reshape(shape)
    array = np.full(shape, padding, np.int64)
    array[filled] = values
    return array


def _to_numpy(cells: pa.Array) -> Any:
    if pa.types.is_integer(cells.type) and not cells.null_count:
        return cells.to_numpy().astype(np.uint64 if cells.type == pa.uint64() else np.int64)
    if pa.types.is_floating(cells.type) or (pa.types.is_boolean(cells.type) and not cells.null_count):
        return cells.to_numpy(zero_copy_only=False, writable=True)
    return np.fromiter(cells.to_pylist(), object, len(cells))


def add_document_borders(packed: "datasets.Dataset", row_tokens: int) -> "datasets.Dataset":
    """Add the columns by which trainers keep a packed row's documents apart.

    `Trainer` drops each column that a model has no argument for, so a collator gets the borders only as `position_ids`.
    """
    rows = max(MAPPED_TOKENS // row_tokens, 1)
    bordered = packed.with_format("arrow").map(_with_borders, batched=True, batch_size=rows, writer_batch_size=rows)
    return bordered.with_format(None)


def _with_borders(rows: pa.Table) -> pa.Table:
    lengths, ids = (rows[column.name].combine_chunks() for column in (DOCUMENT_LENGTHS, INPUT_IDS))
    positions = pa.ListArray.from_arrays(
        tokens_from_arrow(ids).offsets, position_ids_for(tokens_from_arrow(lengths).ids)
    )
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
        others = (ColumnRole.LENGTH, ColumnRole.ALIGNMENT)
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

        is_packed = any(column.role is ColumnRole.DOCUMENTS for column in self.columns)
        rows = list(map(_with_document_lengths, rows)) if is_packed else rows
        # A model that has no use for a mask or for segments gets its rows without them.
        columns = tuple(column for column in self.columns if column.name in rows[0] or column.role not in OPTIONAL)
        if missing := [column.name for column in columns if column.name not in rows[0]]:
            raise InputError(
                f"The rows lack {quote_names(missing)}.", "Pass to_hf(), or set remove_unused_columns=False."
            )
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
