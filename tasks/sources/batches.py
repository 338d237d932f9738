"""Give raw batches an even size: cut the large ones, join those of small files, and gather a cursor's rows."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.tasks.common.arrays import Ints, cell_sizes, split_by_weight
from tokenmill.tasks.common.errors import RecordFault
from tokenmill.tasks.common.units import KiB
from tokenmill.tasks.sources.cells import python_types, widen_dictionaries
from tokenmill.tasks.sources.objects import is_nested, select_arrow_columns
from tokenmill.tasks.sources.partition import (
    BATCH_BYTES,
    BATCH_ROWS,
    LONGEST_RECORD_BYTES,
    TOO_LONG,
    Cells,
    Columns,
    RawBatch,
    row_count,
)
from tokenmill.tasks.sources.request import ReadRequest

CELL_OVERHEAD_BYTES = 4  # its offset in an Arrow array

SMALL_ROWS, SMALL_BYTES = 256, 64 * KiB
JOINED_BYTES = 512 * KiB
BATCH_OVERHEAD_BYTES, ROW_OVERHEAD_BYTES = 1 * KiB, 100  # of Python objects

FETCHED_BYTES = 4 * BATCH_BYTES
BUFFERED_ROWS = 256  # the most that a server sends at a time, if nobody knows how long they are

Row = Sequence[Any] | Mapping[str, Any]


def arrow_to_raw_batches(
    batches: Iterable[pa.RecordBatch], request: ReadRequest, first: int, done_bytes: Callable[[int], int]
) -> Iterator[RawBatch]:
    """The wanted columns of Arrow batches. `first` rows came before them, and `done_bytes` turns rows into progress."""
    count = 0
    for batch in batches:
        names = request.wanted(dict(zip(batch.schema.names, batch.columns, strict=True)))
        for start in range(0, len(batch), BATCH_ROWS):
            part = batch.slice(start, BATCH_ROWS)
            yield from columns_to_raw_batches(
                select_arrow_columns(part, names), request, first + count, done_bytes(count + len(part))
            )
            count += len(part)


def columns_to_raw_batches(columns: Columns, request: ReadRequest, first: int, done_bytes: int) -> Iterator[RawBatch]:
    """Columns of any size as raw batches, with rows that are numbered from `first + 1`."""
    positions = np.arange(first, first + row_count(columns)) + 1
    has_filled_nulls = request.reads_objects and any(map(is_nested, columns.values()))
    return split_large_batch(RawBatch(columns, positions, done_bytes, {}, "row", has_filled_nulls=has_filled_nulls))


def split_large_batch(batch: RawBatch) -> Iterator[RawBatch]:
    """Parts of a batch of any size. The cuts follow from the cells alone, not from how Arrow has chunked them."""
    for first in range(0, batch.size, BATCH_ROWS):
        rows = batch.slice(first, first + BATCH_ROWS)
        sizes = np.sum([estimate_cell_sizes(cells) for cells in rows.columns.values()], axis=0)
        for start, end in split_by_weight(sizes, 2 * BATCH_BYTES):
            part = rows.slice(start, end)
            if sizes[start] > LONGEST_RECORD_BYTES:
                yield replace(part, columns={name: [None] for name in part.columns}, faults={0: TOO_LONG})
            else:
                yield replace(part, columns={name: _combine_chunks(cells) for name, cells in part.columns.items()})


def batch_bytes(batch: RawBatch) -> int:
    """About how many bytes the batch's cells hold."""
    return sum(int(estimate_cell_sizes(cells).sum()) for cells in batch.columns.values())


def _combine_chunks(cells: Cells) -> Cells:
    if not isinstance(cells, pa.ChunkedArray):
        return cells
    return pa.concat_arrays(cells.cast(widen_dictionaries(cells.type)).chunks)


def estimate_cell_sizes(cells: Cells) -> Ints:
    """About how many bytes each cell holds."""
    if isinstance(cells, list) and python_types(cells) <= {str, bytes}:
        return estimate_text_sizes(cells)
    if isinstance(cells, list):
        return np.array([estimate_size(cell) for cell in cells], np.int64)
    return np.concatenate([cell_sizes(chunk) for chunk in getattr(cells, "chunks", [cells]) if len(chunk)])


def estimate_text_sizes(texts: list[str] | list[bytes]) -> Ints:
    """About how many bytes each of some texts holds."""
    return np.fromiter(map(len, texts), np.int64, len(texts)) + CELL_OVERHEAD_BYTES


def estimate_size(cell: Any) -> int:
    """About how many bytes a Python value holds."""
    if isinstance(cell, (str, bytes, bytearray)):  # a union would be built anew for each cell
        return len(cell) + CELL_OVERHEAD_BYTES
    if isinstance(cell, (list, tuple, dict)):
        return CELL_OVERHEAD_BYTES + sum(map(estimate_size, cell.values() if isinstance(cell, dict) else cell))
    return cell.nbytes if isinstance(cell, np.ndarray) else 8


class PieceBatch(NamedTuple):
    """A raw batch, and the number of the piece that it was read from."""

    piece: int
    batch: RawBatch


class JoinedBatch(NamedTuple):
    """A raw batch, and the number of the piece that each of its records was read from."""

    pieces: Ints
    batch: RawBatch


def join_small_batches(batches: Iterable[PieceBatch]) -> Iterator[JoinedBatch]:
    """Join small batches that follow each other and have the same form. No batch is kept once it is handed on."""
    held: list[PieceBatch] = []
    held_form, held_bytes = None, 0

    def release() -> JoinedBatch:
        joined = _join_batches(held) if len(held) > 1 else as_joined_batch(held[0])
        held.clear()
        return joined

    for part in batches:
        form, size = _batch_form(part.batch), _join_weight(part.batch)
        if held and (form != held_form or size == JOINED_BYTES):
            yield release()
        held_form, held_bytes = form, size + (held_bytes if held else 0)
        held.append(part)
        del part
        if held_bytes >= JOINED_BYTES:
            yield release()
    if held:
        yield release()


def as_joined_batch(part: PieceBatch) -> JoinedBatch:
    """A batch that is joined with no other."""
    return JoinedBatch(np.full(part.batch.size, part.piece, np.int32), part.batch)


def _join_batches(parts: list[PieceBatch]) -> JoinedBatch:
    pieces: list[int] = []
    faults: dict[int, RecordFault] = {}
    for piece, batch in parts:
        faults |= {len(pieces) + row: cause for row, cause in batch.faults.items()}
        pieces += [piece] * batch.size
    batches = [part.batch for part in parts]
    columns = {name: _concat_cells([batch.columns[name] for batch in batches]) for name in batches[0].columns}
    positions = np.concatenate([batch.positions for batch in batches])
    joined = replace(batches[-1], columns=columns, positions=positions, faults=faults)
    return JoinedBatch(np.array(pieces, np.int32), joined)


def _batch_form(batch: RawBatch) -> Hashable:
    """All that converting goes by, beside the cells."""
    types = tuple((name, getattr(cells, "type", None)) for name, cells in batch.columns.items())
    return types, batch.unit, batch.text_type, batch.has_filled_nulls, batch.is_converted


def _join_weight(batch: RawBatch) -> int:
    """About how many bytes a small batch holds. One that is to stay alone weighs JOINED_BYTES."""
    if batch.size > SMALL_ROWS or batch.made_by:  # the checks of a function's result go by its own batch
        return JOINED_BYTES
    size = sum(estimate_size(cells) if isinstance(cells, list) else cells.nbytes for cells in batch.columns.values())
    return JOINED_BYTES if size > SMALL_BYTES else size + BATCH_OVERHEAD_BYTES + ROW_OVERHEAD_BYTES * batch.size


def _concat_cells(columns: list[Cells]) -> Cells:
    return list(chain.from_iterable(columns)) if isinstance(columns[0], list) else pa.concat_arrays(columns)


def fetch_rows(
    fetch: Callable[[int], Sequence[Row]], first: Sequence[Row] = (), most: int = BUFFERED_ROWS
) -> Iterator[Row]:
    """A cursor's rows, after the `first` ones. It asks for few at first, and then for as many as the longest allows."""
    rows, step, longest = first or fetch(1), 1, 1
    while rows:
        yield from rows
        if most > 1:
            longest = max(longest, *(estimate_size(_as_tuple(row)) for row in rows))
            step = min(2 * step, FETCHED_BYTES // longest + 1, most)
        rows = fetch(step)


def _as_tuple(row: Row) -> tuple[Any, ...]:
    return row if type(row) is tuple else tuple(row.values() if isinstance(row, Mapping) else row)


def rows_to_columns(names: list[str], rows: Iterable[Row]) -> Iterator[Columns]:
    """The rows, a batch at a time. The last may be empty, so that a result with no rows still has its columns."""
    part: list[tuple[Any, ...]] = []
    size = 0
    for row in rows:
        cells = _as_tuple(row)
        part.append(cells)
        size += estimate_size(cells)
        if size >= BATCH_BYTES or len(part) == BATCH_ROWS:
            yield _as_columns(names, part)
            part, size = [], 0
    yield _as_columns(names, part)


def _as_columns(names: list[str], rows: list[tuple[Any, ...]]) -> Columns:
    return {name: [row[place] for row in rows] for place, name in enumerate(names)}
