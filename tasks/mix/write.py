"""The task of `mix`: read the rows that a lane plans for a stretch of the mixture, and write them."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter

import numpy as np
import pyarrow as pa
from cachetools import LRUCache, cached

from tokenmill.tasks.common.arrays import Ints, split_by_weight
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.hashing import length_balanced_order
from tokenmill.tasks.common.memory import ReportProgress, TaskMemory, thread_cached
from tokenmill.tasks.common.units import MiB
from tokenmill.tasks.dataset.lineage import ENTRY, LINEAGE
from tokenmill.tasks.dataset.locate import output_root
from tokenmill.tasks.dataset.receipts import Receipt
from tokenmill.tasks.dataset.stored import require_read_memory
from tokenmill.tasks.derive.spec import DeriveSpec, take_in_batches
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.mix.lane import WINDOW_TOKENS, Lane, PlannedRows, RowStream, split_into_streams
from tokenmill.tasks.mix.mixture import SourceDataset

GATHERED_BYTES = 4 * MiB

HELD_BYTES = 24 * MiB  # of coming rows. If that is less than a row group for each stream, a group is read again.
CACHED_BYTES = 24 * MiB  # of row groups, since a small dataset repeats
READER_BYTES = HELD_BYTES + CACHED_BYTES  # beside the row group that is being read

ReadGroup = Callable[[SourceDataset, int], pa.RecordBatch]


@dataclass(frozen=True)
class MixSpec:
    """All that decides the order of a stored mixture. A worker reads the manifests itself, as they can be large."""

    folders: Mapping[str, Folder]
    identities: Mapping[str, str]
    shares: Mapping[str, float]
    seed: int

    @property
    def key_fields(self) -> tuple[object, ...]:
        """The values that a receipt's key depends on."""
        return list(self.identities.items()), list(self.shares.values()), self.seed

    def build_lane(self) -> Lane:
        """Open the datasets, and build the mixture's one lane."""
        streams = []
        for name, identity in self.identities.items():
            source = SourceDataset.open(self.folders[name], name)
            if source.table.identity != identity:
                raise InputError(f"{output_root(self.folders[name])} has changed during the run.", "Rerun the command.")
            streams += split_into_streams(source, 1, (self.seed, name))
        return Lane(streams, list(self.shares.values()))


@dataclass(frozen=True)
class TokenRange:
    """A partition of a mixture: the rows from about one count of tokens to another."""

    index: int
    start: int
    end: float
    size: int  # about the bytes of the files that hold its rows

    def key(self, spec: DeriveSpec) -> str:
        """The key of its receipt."""
        return spec.key(self.start, self.end)

    def __str__(self) -> str:
        return f"partition {self.index} (from token {self.start:,})"


def dataset_count_key(dataset: str, count: str) -> str:
    """The key under which a receipt counts the "rows" or the "tokens" of one dataset."""
    return f"{count} of {dataset}"


def mix_rows(
    spec: DeriveSpec, mix: MixSpec, partition: TokenRange, memory: TaskMemory, report: ReportProgress
) -> Receipt:
    """Write a partition's rows, and count them by dataset."""
    lane = thread_cached(("lane", mix.key_fields, [folder.url for folder in mix.folders.values()]), mix.build_lane)
    counts = Counter[str]()

    def mixed() -> Iterator[pa.RecordBatch]:
        cursors, schema = lane.cursors_at(partition.start), spec.source.schema
        reader = PlannedRowReader(
            lane.streams, cursors, schema.append(LINEAGE) if spec.source.has_lineage else schema, memory
        )
        for time in range(partition.start, int(np.ceil(partition.end)), WINDOW_TOKENS):
            later = lane.cursors_at(min(time + WINDOW_TOKENS, partition.end))
            picks, cursors = lane.plan_rows_between(cursors, later), later
            for start, end in split_by_weight(picks["bytes"] + ENTRY.itemsize, GATHERED_BYTES):
                report(int(partition.size * (time - partition.start) / (partition.end - partition.start)), 0)
                rows, order = reader.read_rows(picks[start:end])
                lengths = spec.source.lengths_in(rows)[order]
                for number, name in enumerate(mix.identities):
                    own = lengths[picks["stream"][start:end] == number]
                    counts.update(
                        {dataset_count_key(name, "rows"): len(own), dataset_count_key(name, "tokens"): int(own.sum())}
                    )
                yield from take_in_batches(rows, order)

    written = spec.write(partition.index, spec.source.schema, mixed())
    return spec.receipt(partition.key(spec), partition.size, written._replace(counts={**written.counts, **counts}))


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
