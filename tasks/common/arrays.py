"""Small tools for the NumPy and Arrow arrays that the stages pass to each other."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Ints = NDArray[np.integer[Any]]
Bools = NDArray[np.bool_]
Floats = NDArray[np.float64]
Hashes = NDArray[np.uint64]

LONG_RANGE = 100  # values, from which on copying a range is quicker than taking each
_NUMPY_TYPES = {pa.from_numpy_dtype(kind).id: kind for kind in map(np.dtype, np.typecodes["AllInteger"])}


def lengths_to_offsets(lengths: Ints | Sequence[int]) -> Ints:
    """The running sums of some lengths, starting with 0, as in an Arrow list array."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


class Tokens(NamedTuple):
    """The ids of several texts, back to back. The ids of text i are `ids[offsets[i] : offsets[i + 1]]`."""

    ids: Ints
    offsets: Ints

    @property
    def lengths(self) -> Ints:
        """The number of ids of each text."""
        return self.offsets[1:] - self.offsets[:-1]

    def where(self, is_kept: Bools) -> "Tokens":
        """The same texts with only some of their ids."""
        dropped = np.flatnonzero(~is_kept)
        return Tokens(self.ids[is_kept], self.offsets - np.searchsorted(dropped, self.offsets))


class TokenValues(NamedTuple):
    """The ids of several texts, and by name any other arrays that have a value for each id."""

    tokens: Tokens
    values: Mapping[str, Ints] = {}

    def sliced(self, starts: Ints, lengths: Ints) -> "TokenValues":
        """Some of each text's tokens. `starts` count from the text's own start."""
        starts = self.tokens.offsets[:-1] + starts
        values = {name: gather_ranges(array, starts, lengths) for name, array in self.values.items()}
        return TokenValues(Tokens(gather_ranges(self.tokens.ids, starts, lengths), lengths_to_offsets(lengths)), values)


def wrap_array(values: Ints) -> pa.Array:
    """Numbers as an Arrow array over the same memory. `pa.array` would import pandas, to ask whether they are its."""
    assert values.dtype.kind in "iuf"  # Arrow's booleans are bits
    return pa.Array.from_buffers(
        pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(np.ascontiguousarray(values))]
    )


def unwrap_array(array: pa.Array) -> Ints:
    """`array.to_numpy()`, which for integers with no nulls does without the import of pandas."""
    if not len(array) or array.null_count or not pa.types.is_integer(kind := array.type):
        return cast(Ints, array.to_numpy())
    values = np.frombuffer(array.buffers()[1], _NUMPY_TYPES[kind.id], len(array), array.offset * kind.byte_width)
    values.flags.writeable = False
    return values


def tokens_to_arrow(tokens: Tokens, kind: pa.ListType) -> pa.ListArray:
    """The list array of this type that has these values and offsets."""
    return pa.ListArray.from_arrays(wrap_array(tokens.offsets.astype(np.int32)), wrap_array(tokens.ids), kind)


def gather_ranges(values: Ints, starts: Ints, lengths: Ints) -> Ints:
    """Ranges of an array, back to back. The result keeps little alive but itself."""
    starts, lengths = starts.astype(np.int64, copy=False), lengths.astype(np.int64, copy=False)
    flat = unwrap_array(pa.LargeListViewArray.from_arrays(*map(wrap_array, (starts, lengths, values))).flatten())
    # Arrow gives adjacent ranges as a view, which would keep all that was truncated or dropped in memory.
    is_small_view = 2 * len(flat) < len(values) and np.may_share_memory(flat, values)
    return flat.copy() if is_small_view else flat


def tokens_from_arrow(lists: pa.ListArray) -> Tokens:
    """The values and offsets of an Arrow list array. Nothing is copied but the offsets."""
    offsets = unwrap_array(lists.offsets) if len(lists) else np.zeros(1, np.int32)
    return Tokens(unwrap_array(lists.values[offsets[0] : offsets[-1]]), offsets - offsets[0])


def take_rows(rows: pa.RecordBatch, indices: Ints) -> pa.RecordBatch:
    """`rows.take(indices)`, but a slice if they follow each other, since even one row may be too long to copy."""
    is_run = len(indices) and (np.diff(indices) == 1).all()
    return rows.slice(indices[0], len(indices)) if is_run else copy_rows(rows, indices)


def copy_rows(rows: pa.RecordBatch, indices: Ints) -> pa.RecordBatch:
    """`rows.take(indices)`. Arrow takes a list's values one by one, so long lists are copied as ranges instead."""
    is_border = np.ones(len(indices) + 1, np.bool_)  # of a run of rows that follow each other
    is_border[1:-1] = indices[1:] != indices[:-1] + 1
    firsts, ends = indices[is_border[:-1]], indices[is_border[1:]] + 1

    def take(column: pa.Array) -> pa.Array:
        is_flat = pa.types.is_list(column.type) and pa.types.is_integer(column.type.value_type)
        if not is_flat or column.null_count or column.values.null_count:
            return column.take(wrap_array(indices))
        values, offsets = tokens_from_arrow(column)
        if (lengths := offsets[ends] - offsets[firsts]).sum() <= LONG_RANGE * len(lengths):
            return column.take(wrap_array(indices))
        taken_offsets = lengths_to_offsets(offsets[indices + 1] - offsets[indices])
        return tokens_to_arrow(Tokens(gather_ranges(values, offsets[firsts], lengths), taken_offsets), column.type)

    return pa.RecordBatch.from_arrays(list(map(take, rows.columns)), schema=rows.schema)


def string_buffers(texts: pa.StringArray) -> tuple[Bytes, Ints]:
    """The UTF-8 bytes of an array with no nulls, and where in them each text starts. Nothing is copied."""
    _, offsets, data = texts.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(texts) + 1, texts.offset * 4)
    return np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]], bounds - bounds[0]


def drop_null_bitmap(array: pa.Array) -> pa.Array:
    """An array with no nulls, less its bitmap of them. That would count in the bytes by which batches are cut."""
    return pa.Array.from_buffers(array.type, len(array), [None, *array.buffers()[1:]], 0, array.offset)


def split_by_weight(weights: Ints, budget: int) -> list[tuple[int, int]]:
    """Consecutive ranges that weigh at most `budget` each. An item over the budget gets a range to itself."""
    totals = lengths_to_offsets(weights)
    ranges, start = [], 0
    while start < len(weights):
        end = max(int(np.searchsorted(totals, totals[start] + budget, "right")) - 1, start + 1)
        ranges.append((start, end))
        start = end
    return ranges


def cell_sizes(array: pa.Array) -> Ints:
    """About how many bytes each cell of an array holds."""
    kind = array.type
    if pa.types.is_dictionary(kind):
        sizes = np.append(cell_sizes(array.dictionary), 0)
        return cast(Ints, sizes[array.indices.cast(pa.int64()).fill_null(-1).to_numpy()])
    if pa.types.is_struct(kind):
        return sum((cell_sizes(field) for field in array.flatten()), np.ones(len(array), np.int64))
    if kind in (pa.string_view(), pa.binary_view()):  # a view is 16 bytes, and starts with its length
        return np.frombuffer(array.buffers()[1], np.int32, 4 * len(array), 16 * array.offset)[::4].astype(np.int64) + 16
    if kind in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()):
        return cast(Ints, pc.binary_length(array).fill_null(0).to_numpy().astype(np.int64) + 4)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        ends = lengths_to_offsets(pc.list_value_length(array).fill_null(0).to_numpy())
        if pa.types.is_integer(kind.value_type):
            return cast(Ints, np.diff(ends) * kind.value_type.byte_width + 4)
        return np.diff(lengths_to_offsets(cell_sizes(array.flatten()))[ends]) + 4
    if pa.types.is_primitive(kind):
        return np.full(len(array), 8)
    return np.full(len(array), array.nbytes // max(len(array), 1) + 1)


def coalesce_batches(batches: Iterable[pa.RecordBatch], budget_bytes: int) -> Iterator[pa.RecordBatch]:
    """Join small batches until they reach the budget. No reference to a batch is kept once it is handed on."""
    held: list[pa.RecordBatch] = []
    size = 0

    def release() -> pa.RecordBatch:
        joined = held[0] if len(held) == 1 else pa.concat_batches(held)
        held.clear()
        return joined

    for batch in batches:
        held.append(batch)
        size += batch.nbytes
        del batch
        if size >= budget_bytes:
            size = 0
            yield release()
    if held:
        yield release()
