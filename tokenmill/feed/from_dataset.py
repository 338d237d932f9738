"""Batches from one dataset, for a fixed number of ranks.

An epoch puts the row groups in an order, and each rank takes an equal range of the rows in that order. A rank
reads a window of groups at a time, and shuffles the rows within it. So the place of any batch is arithmetic on the
sizes of the groups, which the manifest has.
"""

from collections.abc import Generator, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.feed.blocks import ROW_BYTES, Batch, Block, prefetch_one, slice_batches
from tokenmill.feed.collate import build_collate
from tokenmill.feed.epoch_state import LoaderPosition, LoaderWorker
from tokenmill.feed.loader import Loader, check_state, log
from tokenmill.feed.settings import ColumnSettings, FeedSettings
from tokenmill.tasks.common.arrays import lengths_to_offsets, split_by_weight
from tokenmill.tasks.common.hashing import permutation
from tokenmill.tasks.common.units import MiB, plural
from tokenmill.tasks.dataset.history import read_history
from tokenmill.tasks.dataset.locate import output_root
from tokenmill.tasks.dataset.row_groups import find_identical_version
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.mix.mixture import SourceDataset

WINDOW_BYTES = 64 * MiB  # one is in use while the next is read and then joined, so three at the peak


class DatasetLoader(Loader):
    """The loader that `tokenmill.load` returns. Its length is the number of batches in an epoch, on each rank."""

    def __init__(
        self, folder: Folder, settings: FeedSettings, columns: ColumnSettings, *, is_pinned: bool = False
    ) -> None:
        super().__init__(settings, {"dataset": None, **self._ordering_settings(settings)})
        self._columns = columns
        self._is_pinned = is_pinned  # to the version that the user named
        self._open(folder)

    def _restore(self, state: Mapping[str, Any], worker: LoaderWorker) -> LoaderPosition:
        saved = state.get("dataset")
        # A worker's change of version would not reach the other copies of the loader.
        is_other = saved and saved != self._identity["dataset"] and not (self._is_pinned or worker.num_workers)
        if is_other and (folder := find_identical_version(self._source.table.folder, state["dataset"])):
            check_state(state, self._identity | {"dataset": saved})
            self._open(folder)
        return super()._restore(state, worker)

    def _ordering_settings(self, settings: FeedSettings) -> dict[str, Any]:
        """The settings that decide the batches."""
        return settings.model_dump(exclude={"rank", "steps"})

    def _open(self, folder: Folder) -> None:
        settings = self._settings
        self._source = source = SourceDataset.open(folder)
        self.version = read_history(folder).version  #: of the dataset, which this loader stays on
        self._identity["dataset"] = source.table.identity
        self._collate = build_collate(source.stored, source.manifest, self._columns, settings, str(folder))

        rows, step = source.table.total("rows"), settings.global_batch_size
        self._steps = rows // step if settings.drop_last else -(-rows // step)
        self._used = min(self._steps * step, rows)
        self.rows_left_over = rows - self._used  #: in each epoch, over all ranks, under `drop_last`
        if self.rows_left_over and settings.rank == 0:
            log.warning(
                f"Each epoch leaves out {self.rows_left_over:,} of {rows:,} rows, which do not fill a step. "
                "Pass drop_last=False to get them all."
            )

    def __len__(self) -> int:
        return self._steps

    def __repr__(self) -> str:
        return f"<tokenmill loader of {output_root(self._source.table.folder)}: {plural(self._steps, 'step')} an epoch>"

    def _batches_for(self, start: LoaderPosition, worker: LoaderWorker) -> Iterator[tuple[Batch, tuple[int, ...]]]:
        """Yield a worker's batches. Each reads every window, which makes the order the same for any number of them."""
        settings, steps = self._settings, range(start.batches, self._steps)
        first, last = (self._used * rank // settings.world_size for rank in (settings.rank, settings.rank + 1))

        def row_at(step: int) -> int:
            """The last batches shrink, if need be, so that each step has a row."""
            return max(min(first + step * settings.rows_per_step, last - (self._steps - step)), min(first + step, last))

        blocks = prefetch_one(self._blocks(start.epoch, first, row_at(start.batches), last))
        sizes = (row_at(step + 1) - row_at(step) for step in steps)
        # A loop's variable would keep the last batch's window alive while the next one is read.
        yield from map(
            self._collate_slice, islice(slice_batches(blocks, sizes), worker.number, None, worker.shard_count)
        )

    def _blocks(self, epoch: int, first: int, resume: int, last: int) -> Generator[Block, None, None]:
        """Read the epoch's rows from `first` to `last`, less the windows that end before `resume`."""
        shuffle, seed = self._settings.shuffle, self._settings.seed
        groups = self._source.table.groups
        groups = groups[permutation(len(groups), seed, epoch)] if shuffle else groups
        bounds = lengths_to_offsets(groups["rows"])
        low, high = np.searchsorted(bounds, first, "right") - 1, np.searchsorted(bounds, last)
        groups, bounds = groups[low:high], bounds[low : high + 1]
        for start, end in split_by_weight(groups["bytes"] + ROW_BYTES * groups["rows"], WINDOW_BYTES if shuffle else 0):
            if resume < min(bounds[end], last):
                parts = (self._read(groups[n], epoch, first - bounds[n], last - bounds[n]) for n in range(start, end))
                rows, at = pa.concat_batches(list(parts)), int(max(bounds[start], first))
                order = permutation(len(rows), seed, epoch, at) if shuffle else np.arange(len(rows))
                yield Block(rows, order, max(resume - at, 0))
                del rows, order

    def _read(self, group: Any, epoch: int, start: int, end: int) -> pa.RecordBatch:
        rows = self._source.table.read(group, self._collate.schema.names)
        if start <= 0 and len(rows) <= end:
            return rows
        # At a border. Which rows go to which rank, or are left over, changes with the epoch too.
        seeds = self._settings.seed, epoch, group[["shard", "number", "rows", "bytes"]].tolist()
        order = permutation(len(rows), *seeds) if self._settings.shuffle else np.arange(len(rows))
        return rows.take(order[max(start, 0) : end])
