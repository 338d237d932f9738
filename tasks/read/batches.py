"""Arrow batches of any size as rows of bounded bytes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.tasks.arrays import Ints, cell_sizes, cut_by_weight
from tokenmill.tasks.read.objects import arrow_columns
from tokenmill.tasks.read.partition import BATCH_BYTES, BATCH_ROWS, LONGEST_RECORD_BYTES, TOO_LONG, Cells, Rows
from tokenmill.tasks.read.request import Request


def rows_of_batches(
    batches: Iterable[pa.RecordBatch], request: Request, first: int, done_bytes: Callable[[int], int]
) -> Iterator[Rows]:
    """`first` rows came before these. `done_bytes` turns the rows read so far into progress."""
    count = 0
    for batch in batches:
        for start in range(0, len(batch), BATCH_ROWS):
            part = batch.slice(start, BATCH_ROWS)
            yield from bounded(arrow_columns(part, request.columns), first + count, done_bytes(count + len(part)))
            count += len(part)


def bounded(columns: Mapping[str, Cells], first: int, done_bytes: int) -> Iterator[Rows]:
    """The cuts follow from the cells alone, not from how Arrow has chunked them."""
    sizes = np.sum([_sizes_of(cells) for cells in columns.values()], axis=0)
    for start, end in cut_by_weight(sizes, 2 * BATCH_BYTES):
        positions = np.arange(first + start, first + end) + 1
        if sizes[start] > LONGEST_RECORD_BYTES:
            yield Rows({name: [None] for name in columns}, positions, done_bytes, {0: TOO_LONG}, "row")
        else:
            yield Rows(
                {name: _joined(cells[start:end]) for name, cells in columns.items()}, positions, done_bytes, {}, "row"
            )


def _joined(cells: Cells) -> Cells:
    return pa.concat_arrays(cells.chunks) if isinstance(cells, pa.ChunkedArray) else cells


def _sizes_of(cells: Cells) -> Ints:
    if isinstance(cells, list):
        return np.array([size_of(cell) for cell in cells], np.int64)
    return np.concatenate([cell_sizes(chunk) for chunk in getattr(cells, "chunks", [cells]) if len(chunk)])


def size_of(cell: Any) -> int:
    """About how many bytes a Python value holds."""
    if isinstance(cell, str | bytes):
        return len(cell) + 4
    if isinstance(cell, list | tuple | dict):
        return 4 + sum(map(size_of, cell.values() if isinstance(cell, dict) else cell))
    return cell.nbytes if isinstance(cell, np.ndarray) else 8
