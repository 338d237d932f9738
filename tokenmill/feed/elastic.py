"""Global batches that are the same for any number of ranks.

Each lane, or virtual shard, gives an equal part of every global batch. A rank reads only the lanes of its own part.
"""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.feed.blocks import ROW_BYTES, Batch, BatchSlice, Block, prefetch_one, slice_batches
from tokenmill.feed.epoch_state import LoaderPosition, LoaderWorker
from tokenmill.feed.from_dataset import DatasetLoader
from tokenmill.feed.settings import FeedSettings
from tokenmill.tasks.common.arrays import split_by_weight
from tokenmill.tasks.common.units import MiB
from tokenmill.tasks.mix.lane import Lane, PlannedRows
from tokenmill.tasks.mix.reader import PlannedRowReader
from tokenmill.tasks.mix.stream import split_into_streams

MOST_LANES, MOST_LANES_IF_LARGE = 8, 16
LARGE_GROUPS = 128  # with fewer, the groups that two lanes share would be too large a part of all
HELD_BYTES = 192 * MiB  # of rows that are read and not yet in a block
BLOCK_BYTES = 8 * MiB
PLANNED_ROWS = 2**15  # at a time
NO_ROW = -1


class ElasticLoader(DatasetLoader):
    """The loader for `global_batch_size`. It splits the rows into lanes again for each epoch, and reads each once."""

    def _ordering_settings(self, settings: FeedSettings) -> dict[str, Any]:
        order = settings.model_dump(include={"shuffle", "seed", "drop_last"})
        return {"global_batch_size": settings.global_batch_size, **order}

    def _batches_for(self, start: LoaderPosition, worker: LoaderWorker) -> Iterator[tuple[Batch, tuple[int, ...]]]:
        if start.batches >= self._steps:
            return
        settings = self._settings
        count = choose_lane_count(settings.global_batch_size, len(self._source.table.groups))
        seeds = (settings.seed, start.epoch) if settings.shuffle else None
        streams = split_into_streams(self._source, count, seeds, self._used)
        lanes = [Lane([stream], [1.0]) for stream in streams]
        part = RankReader(lanes, settings, self._collate.schema, [stream.first_epoch_rows for stream in streams])
        yield from map(self._collate_slice, part.batch_slices(start.batches, self._steps, worker))


def choose_lane_count(global_batch_size: int, groups: int) -> int:
    """The number of lanes for data that has this many row groups. Saved states depend on it."""
    most = MOST_LANES_IF_LARGE if groups >= LARGE_GROUPS else MOST_LANES
    return max(lanes for lanes in range(1, most + 1) if global_batch_size % lanes == 0)


@dataclass(frozen=True)
class RankReader:
    """Reads one rank's part of the global batches that some lanes make."""

    lanes: Sequence[Lane]
    settings: FeedSettings
    schema: pa.Schema
    lane_rows: Sequence[int] | None = None  # if the lanes end

    @property
    def _rows_per_lane(self) -> int:
        """The rows that each lane gives in a step."""
        return self.settings.global_batch_size // len(self.lanes)

    @property
    def _batch_indices(self) -> range:
        """The rank's places in a global batch."""
        size = self.settings.rows_per_step
        return range(self.settings.rank * size, (self.settings.rank + 1) * size)

    @property
    def _own_lanes(self) -> range:
        """The numbers of the rank's lanes."""
        return range(self._batch_indices[0] // self._rows_per_lane, self._batch_indices[-1] // self._rows_per_lane + 1)

    def batch_slices(self, start: int, end: int | None, worker: LoaderWorker) -> Iterator[BatchSlice]:
        """Yield a worker's batches between two steps. Each worker reads all the rank's rows, as in a plain loader."""
        steps = count(start) if end is None else range(start, end)
        every = slice_batches(prefetch_one(self._blocks(start, end)), map(self._batch_size_at, steps))
        return islice(every, worker.number, None, worker.shard_count)

    def _batch_size_at(self, step: int) -> int:
        if self.lane_rows is None or (step + 1) * self._rows_per_lane <= min(self.lane_rows):
            return len(self._batch_indices)
        places = (divmod(place, self._rows_per_lane) for place in self._batch_indices)
        return sum(step * self._rows_per_lane + row < self.lane_rows[lane] for lane, row in places)

    def _blocks(self, step: int, end: int | None) -> Generator[Block, None, None]:
        lanes, width = [self.lanes[number] for number in self._own_lanes], self._rows_per_lane
        places = [lane.position_after(step * width) for lane in lanes]
        streams = [stream for lane in lanes for stream in lane.streams]
        reader = PlannedRowReader(
            streams, [cursor for place in places for cursor in place.cursors], self.schema, HELD_BYTES
        )
        plans = [
            lane.plan_rows_from(place, (steps * width for steps in self._planned_steps()))
            for lane, place in zip(lanes, places, strict=True)
        ]
        while end is None or step < end:
            picks = np.stack([next(plan).reshape(-1, width) for plan in plans], axis=1)  # by step, lane and row
            picks["stream"] += len(lanes[0].streams) * np.arange(len(lanes))[:, None]
            picks = picks[: None if end is None else end - step]
            for first, last in split_by_weight((picks["bytes"] + ROW_BYTES).sum(axis=(1, 2)), BLOCK_BYTES):
                yield self._read_block(reader, picks[first:last], step + first)
            step += len(picks)

    def _planned_steps(self) -> Iterator[int]:
        """How many steps to plan at a time. At first they are few, so that the first batch comes soon."""
        steps, most = 1, max(PLANNED_ROWS // (self._rows_per_lane * len(self._own_lanes)), 1)
        while True:
            yield steps
            steps = min(4 * steps, most)

    def _read_block(self, reader: PlannedRowReader, picks: PlannedRows, step: int) -> Block:
        is_there = np.ones(picks.shape, np.bool_)
        if self.lane_rows is not None:
            rows_before = np.arange(step * self._rows_per_lane, (step + len(picks)) * self._rows_per_lane).reshape(
                -1, 1, self._rows_per_lane
            )
            is_there = rows_before < np.take(self.lane_rows, self._own_lanes)[:, None]
        order = np.full(picks.shape, NO_ROW)
        rows, order[is_there] = reader.read_rows(picks[is_there])
        first = self._batch_indices[0] - self._own_lanes[0] * self._rows_per_lane
        own = order.reshape(len(picks), -1)[:, first : first + len(self._batch_indices)]
        return Block(rows, own[own != NO_ROW])
