"""Read the rows that lanes have planned."""

from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter

import numpy as np
import pyarrow as pa
from cachetools import LRUCache, cached

from tokenmill.tasks.common.arrays import Ints
from tokenmill.tasks.common.hashing import length_balanced_order
from tokenmill.tasks.common.units import MiB
from tokenmill.tasks.mix.lane import PlannedRows
from tokenmill.tasks.mix.mixture import SourceDataset
from tokenmill.tasks.mix.stream import RowStream

CACHED_BYTES = 24 * MiB  # of row groups, since lanes share those at their borders, and a small dataset repeats

ReadGroup = Callable[[SourceDataset, int], pa.RecordBatch]


class PlannedRowReader:
    """Reads some streams from their cursors on. Between calls it holds about `held_bytes` of their coming rows.

    If that is less than a row group for each stream, a group is read several times.
    """

    def __init__(
        self,
        streams: Sequence[RowStream],
        cursors: Sequence[int],
        schema: pa.Schema,
        held_bytes: int,
        before_reading: Callable[[int], None] = lambda group_bytes: None,
    ) -> None:
        @cached(LRUCache(CACHED_BYTES, attrgetter("nbytes")), key=lambda source, group: (source.name, group))
        def read(source: SourceDataset, group: int) -> pa.RecordBatch:
            entry = source.table.groups[group]
            before_reading(int(entry["bytes"]))
            return source.table.read(entry, source.stored_columns(schema))

        piece_bytes = held_bytes // len(streams)
        starts = zip(streams, cursors, strict=True)
        self._pieces = [_read_stream_slices(stream, cursor, schema, piece_bytes, read) for stream, cursor in starts]
        self._no_rows = pa.RecordBatch.from_pylist([], schema)
        self._held = [self._no_rows] * len(streams)

    def read_rows(self, picks: PlannedRows) -> tuple[pa.RecordBatch, Ints]:
        """Read planned rows. Returns them grouped by stream, and the index among those of each planned row."""
        counts = np.bincount(picks["stream"]).tolist()
        parts = [part for number, count in enumerate(counts) for part in self._next_rows(number, count)]
        places = np.empty(len(picks), np.int64)
        places[np.argsort(picks["stream"], kind="stable")] = np.arange(len(picks))
        return parts[0] if len(parts) == 1 else pa.concat_batches([self._no_rows, *parts]), places

    def _next_rows(self, number: int, count: int) -> Iterator[pa.RecordBatch]:
        while count:
            held = self._held[number] if len(self._held[number]) else next(self._pieces[number])
            taken = held[:count]
            # Even an empty slice would keep the piece in memory.
            self._held[number] = held[count:] if count < len(held) else self._no_rows
            count -= len(taken)
            yield taken


def _read_stream_slices(
    stream: RowStream, cursor: int, schema: pa.Schema, piece_bytes: int, read: ReadGroup
) -> Iterator[pa.RecordBatch]:
    """A stream's rows in order. Only the piece is kept while it is in use, and not its row group."""
    source = stream.source

    def piece(epoch: int, group: int, places: range) -> pa.RecordBatch:
        rows = read(source, group)
        if len(rows) == 1:  # it may be very long, so it is not copied
            chosen = rows
        elif stream.seeds is None:
            chosen = rows.take(np.arange(places.start, places.stop))
        else:
            order = length_balanced_order(source.stored.lengths_in(rows), *stream.seeds, epoch, group)
            chosen = rows.take(order[places.start : places.stop])
        return source.conform_rows(chosen, schema)

    for epoch, group, places in stream.slices_from(cursor):
        entry = source.table.groups[group]
        size = max(int(piece_bytes * entry["rows"] // entry["bytes"]), 1)
        for start in range(0, len(places), size):
            yield piece(epoch, group, places[start : start + size])
