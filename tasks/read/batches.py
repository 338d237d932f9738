"""Arrow batches of any size as rows of bounded bytes."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
import pyarrow as pa

from tokenmill.tasks.arrays import Ints, cell_sizes, cut_by_weight
from tokenmill.tasks.read.objects import arrow_columns
from tokenmill.tasks.read.partition import BATCH_BYTES, BATCH_ROWS, LONGEST_RECORD_BYTES, TOO_LONG, Cells, Rows
from tokenmill.tasks.read.request import Request


def rows_of_batches(
    batches: Iterable[pa.RecordBatch], request: Request, first: int, done_bytes: Callable[[int], int]
) -> Iterator[Rows]:
    """Positions count rows from `first`. `done_bytes` turns the rows read so far into progress."""
    count = 0
    for batch in batches:
        for start in range(0, len(batch), BATCH_ROWS):
            part = batch.slice(start, BATCH_ROWS)
            yield from bounded(arrow_columns(part, request.columns), first + count, done_bytes(count + len(part)))
            count += len(part)


def bounded(columns: Mapping[str, Cells], first: int, done_bytes: int) -> Iterator[Rows]:
    sizes = np.sum([_sizes_of(cells) for cells in columns.values()], axis=0)
    for start, end in cut_by_weight(sizes, 2 * BATCH_BYTES):
        positions = np.arange(first + start, first + end)
        if sizes[start] > LONGEST_RECORD_BYTES:
            yield Rows({name: [None] for name in columns}, positions, done_bytes, {0: TOO_LONG})
        else:
            yield Rows({name: cells[start:end] for name, cells in columns.items()}, positions, done_bytes)


def _sizes_of(cells: Cells) -> Ints:
    if isinstance(cells, list):
        return np.array([len(cell) + 4 if isinstance(cell, str | bytes | list) else 8 for cell in cells], np.int64)
    return cell_sizes(cells)
