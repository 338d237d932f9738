"""From Arrow rows to the padded NumPy arrays that a model takes."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.tasks.arrays import Flags, Ints, offsets_of, tokens_of
from tokenmill.tasks.errors import InputError
from tokenmill.tasks.shape.rows import IGNORED_LABEL
from tokenmill.tasks.store.stored import DOCUMENT_LENGTHS
from tokenmill.tasks.units import format_bytes

Batch = dict[str, Any]

MOST_CELLS = 2**26  # of a batch that is mostly padding


@dataclass(frozen=True)
class Collate:
    schema: pa.Schema  # of the columns to read
    kept: tuple[str, ...]
    emit: tuple[str, ...]  # to make, where they are not stored
    pad_id: int
    is_single: bool  # each batch is one row, without the axis of rows

    @cached_property
    def _prefixes(self) -> list[str]:
        names = (name for name in self.schema.names if name not in self.kept)
        return [name.removesuffix("input_ids") for name in names if name.endswith("input_ids")]

    def __call__(self, rows: pa.RecordBatch | None) -> Batch:
        if rows is None:
            rows = pa.RecordBatch.from_pylist([], self.schema)
        stored, batch = dict(zip(rows.schema.names, rows.columns, strict=True)), Batch()
        kept = {name: stored.pop(name) for name in self.kept}
        for prefix in self._prefixes:
            batch |= {prefix + name: array for name, array in self._text(prefix, stored).items()}
        batch |= {name: _plain(cells) for name, cells in (stored | kept).items()}
        return {name: array[0] for name, array in batch.items()} if self.is_single and len(rows) else batch

    def _text(self, prefix: str, stored: dict[str, pa.Array]) -> Batch:
        """Takes its columns out of `stored`."""
        tokens = tokens_of(stored.pop(f"{prefix}input_ids"))
        lengths = tokens.lengths
        if (cells := len(lengths) * int(lengths.max(initial=0))) > MOST_CELLS and cells > 2 * len(tokens.ids):
            raise InputError(
                f"A row of {lengths.max():,} tokens would pad a batch to {format_bytes(8 * cells)} a column. "
                "Cut the rows with max_length, pack them, or lower batch_size."
            )
        filled = np.arange(lengths.max(initial=0), dtype=np.int32) < lengths[:, None]
        batch = {"input_ids": _padded(tokens.ids, filled, self.pad_id)}
        for name, padding in (("attention_mask", 0), ("token_type_ids", 0), ("labels", IGNORED_LABEL)):
            if isinstance(stored.get(prefix + name), pa.ListArray):
                batch[name] = _padded(tokens_of(stored.pop(prefix + name)).ids, filled, padding)
        # By position, since the pad token may be the EOS, which is to be learnt.
        if "attention_mask" not in batch:
            batch["attention_mask"] = filled.astype(np.int64)
        if "labels" in self.emit and "labels" not in batch:
            batch["labels"] = np.where(batch["attention_mask"], batch["input_ids"], IGNORED_LABEL)
        if "length" in self.emit:
            batch["length"] = batch["attention_mask"].sum(axis=1)
        if DOCUMENT_LENGTHS in stored:
            documents = tokens_of(stored.pop(DOCUMENT_LENGTHS)).ids
            positions = np.arange(len(tokens.ids)) - np.repeat(offsets_of(documents)[:-1], documents)
            batch["position_ids"] = _padded(positions, filled, 0)
        return batch


def pad_id_of(pad_id: int | None, eos_id: int | None) -> int:
    """Any id serves, since the mask hides it."""
    return next(choice for choice in (pad_id, eos_id, 0) if choice is not None)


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
