"""From blocks of rows to batches of rows."""

from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from tokenmill.tasks.common.arrays import Ints

T = TypeVar("T")

ROW_BYTES = 24  # what shuffling a row costs, beside its own bytes

Batch = dict[str, Any]


class Block(NamedTuple):
    """Rows that are in memory together, and the order in which to give them out."""

    rows: pa.RecordBatch
    order: Ints
    start: int = 0  # how many of them have been given out before
    place: tuple[int, ...] = ()  # from where it can be made again


class BatchSlice(NamedTuple):
    """The rows of one batch, as indices into blocks. They are not copied yet, since another worker may give them."""

    parts: list[tuple[pa.RecordBatch, Ints]]
    cursor: tuple[int, ...]  # its last block's place, and how many of that block's rows are then out

    @property
    def size(self) -> int:
        """The number of rows."""
        return sum(len(chosen) for _, chosen in self.parts)

    def rows(self) -> pa.RecordBatch:
        """Gather the rows into one Arrow batch."""
        taken = [rows.take(chosen) for rows, chosen in self.parts]
        return taken[0] if len(taken) == 1 else pa.concat_batches(taken)


def slice_batches(blocks: Iterator[Block], sizes: Iterable[int]) -> Iterator[BatchSlice]:
    """Cut the blocks' rows into batches of these sizes. The last is short if the blocks run out."""
    block, at = None, 0
    for size in sizes:
        parts: list[tuple[pa.RecordBatch, Ints]] = []
        while size:
            if block is None or at == len(block.order):
                # Copy this block's share, so that it can go before the one after the next is made.
                parts = [(rows.take(chosen), np.arange(len(chosen))) for rows, chosen in parts]
                cursor, block = (*block.place, at) if block else (), None
                if (block := next(blocks, None)) is None:
                    yield from [BatchSlice(parts, cursor)] if parts else []
                    return
                at = block.start
                continue
            end = min(at + size, len(block.order))
            parts.append((block.rows, block.order[at:end]))
            size, at = size - (end - at), end
        yield BatchSlice(parts, (*block.place, at) if block else ())


def prefetch_one(items: Generator[T, None, None]) -> Iterator[T]:
    """Make each item in a thread, while the one before it is in use. No item may be None."""
    pool = ThreadPoolExecutor(1, "tokenmill-feed")
    try:
        coming = pool.submit(next, items, None)

        def take() -> T | None:
            nonlocal coming
            item, coming = coming.result(), pool.submit(next, items, None)
            return item

        yield from iter(take, None)  # unlike a loop, this holds no item once it is handed on
    finally:
        with suppress(RuntimeError):  # the interpreter is leaving
            pool.submit(items.close)
        pool.shutdown(wait=False)
