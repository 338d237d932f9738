"""Read the rows that a lane has planned."""

from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter

import numpy as np
import pyarrow as pa
from cachetools import LRUCache, cached

from tokenmill.tasks.common.arrays import Ints
from tokenmill.tasks.common.hashing import length_balanced_order
from tokenmill.tasks.common.memory import TaskMemory
from tokenmill.tasks.common.units import MiB
from tokenmill.tasks.dataset.lineage import ENTRY, LINEAGE
from tokenmill.tasks.dataset.stored import require_read_memory
from tokenmill.tasks.mix.lane import PlannedRows
from tokenmill.tasks.mix.mixture import SourceDataset
from tokenmill.tasks.mix.stream import RowStream

HELD_BYTES = 24 * MiB  # of coming rows. If that is less than a row group for each stream, a group is read again.
CACHED_BYTES = 24 * MiB  # of row groups, since a small dataset repeats
READER_BYTES = HELD_BYTES + CACHED_BYTES  # beside the row group that is being read

ReadGroup = Callable[[SourceDataset, int], pa.RecordBatch]


class PlannedRowReader:
    """Reads some streams from their cursors on."""

    def __init__(
        self, streams: Sequence[RowStream], cursors: Sequence[int], schema: pa.Schema, memory: TaskMemory
    ) -> None:
        @cached(LRUCache(CACHED_BYTES, attrgetter("nbytes")), key=lambda source, group: (source.name, group))
        def read(source: SourceDataset, group: int) -> pa.RecordBatch:
            entry = source.table.groups[group]
            require_read_memory(memory, int(entry["bytes"]))
            rows = source.table.read(entry, source.stored_columns(schema))
            if LINEAGE.name in schema.names:
                return rows.append_column(LINEAGE, source.table.read_lineage(group).to_arrow())
            return rows

        piece_bytes = HELD_BYTES // len(streams)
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
            return source.conform_rows(rows, schema)
        order = length_balanced_order(source.stored.lengths_in(rows), *(stream.seeds or ()), epoch, group)
        return source.conform_rows(rows.take(order[places.start : places.stop]), schema)

    for epoch, group, places in stream.slices_from(cursor):
        entry = source.table.groups[group]
        size = max(int(piece_bytes * entry["rows"] // (entry["bytes"] + ENTRY.itemsize * entry["rows"])), 1)
        for start in range(0, len(places), size):
            yield piece(epoch, group, places[start : start + size])
