"""Batches from one dataset, with a global batch that does not depend on the number of ranks."""

from collections.abc import Iterator
from typing import Any

from tokenmill.feed.collate import Batch
from tokenmill.feed.from_dataset import DatasetLoader
from tokenmill.feed.lanes import RankPart, lane_count
from tokenmill.feed.passes import Position, Worker
from tokenmill.feed.settings import FeedSettings
from tokenmill.tasks.mix.lane import Lane
from tokenmill.tasks.mix.stream import streams_of


class ElasticLoader(DatasetLoader):
    """The loader for `global_batch_size`. Each epoch deals the rows into lanes anew, and is one lap of them."""

    def _order_of(self, settings: FeedSettings) -> dict[str, Any]:
        order = settings.model_dump(include={"shuffle", "seed", "drop_last"})
        return {"global_batch_size": settings.global_batch_size, **order}

    def _batches_for(self, start: Position, worker: Worker) -> Iterator[tuple[Batch, tuple[int, ...]]]:
        if start.batches >= self._steps:
            return
        settings = self._settings
        count = lane_count(settings.global_batch_size, len(self._source.table.groups))
        seeds = (settings.seed, start.epoch) if settings.shuffle else None
        streams = streams_of(self._source, count, seeds, self._used)
        lanes = [Lane([stream], [1.0]) for stream in streams]
        part = RankPart(lanes, settings, self._collate.schema, [stream.first_lap_rows for stream in streams])
        yield from map(self._batch_of, part.cuts(start.batches, self._steps, worker))
