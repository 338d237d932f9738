"""The sampler of `load`: which rows each rank gets at each step, from some progress on.

The datasets' rows form one sequence, and a step is the next rows of it, whatever the number of ranks. The rows of a
step are dealt to the ranks by lane, so that a rank reads few row groups beside its own.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.feed.order import DatasetOrder, SampledDataset
from tokenmill.feed.settings import LoadSettings
from tokenmill.feed.shares import Interleaving, MixPosition, ShareSchedule
from tokenmill.feed.state import DatasetProgress, PoolStart, Progress
from tokenmill.tasks.common.arrays import Ints, lengths_to_offsets, split_by_weight
from tokenmill.tasks.common.units import MiB

LANES = 16  # of one dataset
MIXTURE_LANES = 32  # for all its datasets together, though each has at least one
BLOCK_BYTES = 8 * MiB  # of rows that are read at a time
PLANNED_ROWS = 2**16  # at a time, for all ranks

# A planned row. Its epoch counts from the sampler's origin, and `bytes` is about what it takes in memory.
PICK = np.dtype([(name, np.int64) for name in ("dataset", "epoch", "group", "place", "bytes")])
Picks = NDArray[np.void]


def group_picks(picks: Picks, *more_keys: Ints) -> Iterator[tuple[int, int, int, Ints]]:
    """For each row group in each epoch that has picks: its dataset, the epoch, the group, and which picks."""
    keys = [picks["dataset"], picks["epoch"], picks["group"], *more_keys]
    order = np.lexsort([key for key in reversed(keys) if len(key) and key.min() < key.max()] or keys[:1])
    is_first = np.any([np.diff(key[order], prepend=-1) for key in keys], axis=0)
    for own in np.split(order, np.flatnonzero(is_first))[1:]:
        number, epoch, group, *_ = picks[own[0]].tolist()
        yield number, epoch, group, own


class PlannedBatches(NamedTuple):
    """Batches whose rows are read together. Batch i has `picks[borders[i] : borders[i + 1]]`."""

    picks: Picks
    borders: Ints


class Sampler(ABC):
    """Plans the steps that follow `origin`, and counts them from there: for one epoch, or endlessly for a mixture."""

    def __init__(
        self, datasets: Mapping[str, SampledDataset], schedule: ShareSchedule, settings: LoadSettings, origin: Progress
    ) -> None:
        self.origin = origin
        self._names, self._schedule, self._settings = list(datasets), schedule, settings
        seed = settings.seed if settings.shuffle else None
        lanes = zip(datasets.items(), _count_lanes(schedule, settings), strict=True)
        self.orders = [DatasetOrder(dataset, origin.datasets[name], count, seed) for (name, dataset), count in lanes]
        self._start = MixPosition([0] * len(datasets), [origin.datasets[name].debt for name in datasets])
        self._rows = None if settings.is_mixture else self.orders[0].epoch(0).rows

    @abstractmethod
    def has_step(self, step: int) -> bool:
        """Whether the epoch is long enough to have this step."""

    @abstractmethod
    def count_steps(self) -> int:
        """The number of steps. Only one dataset by itself has an end."""

    @abstractmethod
    def plan(self, steps: range, parts: range) -> Iterator[PlannedBatches]:
        """Plan some of the `settings.parts` batches of each of these steps, as far as the epoch goes."""

    @abstractmethod
    def progress_after(self, steps: int) -> dict[str, DatasetProgress]:
        """The progress in each dataset once this many steps have been taken."""

    def pool_at(self, step: int) -> PoolStart | None:
        """What another sampler of the same origin can be told, so that it finds this step soon."""
        return None

    def remember_pool(self, pool: PoolStart) -> None:  # noqa: B027
        """Take note of what `pool_at` has returned."""

    @property
    def open_lanes(self) -> int:
        """About how many lanes a process reads from at a time."""
        lanes = sum(order.lanes for order in self.orders)
        return max(lanes // self._settings.world_size, 1) if self._settings.has_lanes_by_rank else lanes

    def _to_progress(self, position: MixPosition, extra_cursors: Mapping[int, Ints] = {}) -> dict[str, DatasetProgress]:
        return {
            name: order.progress_at(position.cursors[number], position.debts[number], extra_cursors.get(number, ()))
            for number, (name, order) in enumerate(zip(self._names, self.orders, strict=True))
        }

    def _sort_by_lane(self, numbers: Ints, cursors: Ints, steps: Ints | int = 0) -> Ints:
        """An order of rows by step, and then by how far their lane lies through the lanes of their dataset."""
        keys = np.empty(len(numbers))
        for number in np.flatnonzero(np.bincount(numbers)).tolist():
            order, is_own = self.orders[number], numbers == number
            lanes = order.locate(cursors[is_own])[1] % order.lanes
            keys[is_own] = (lanes + (number + 0.5) / len(self.orders)) / order.lanes
        return np.argsort(steps + keys, kind="stable")

    def _pick(self, numbers: Ints, cursors: Ints) -> Picks:
        """Find the rows at these cursors of these datasets."""
        picks = np.empty(len(numbers), PICK)
        picks["dataset"] = numbers
        for number in np.flatnonzero(np.bincount(numbers)).tolist():
            order, own = self.orders[number], np.flatnonzero(numbers == number)
            own = own[np.argsort(cursors[own])]
            for epoch, chosen, within in order.by_epoch(cursors[own]):
                rows, (groups, places) = own[chosen], order.epoch(epoch).find(within)
                picks["epoch"][rows], picks["group"][rows], picks["place"][rows] = epoch, groups, places
                sizes = order.dataset.table.groups
                picks["bytes"][rows] = sizes["bytes"][groups] // sizes["rows"][groups] + PICK.itemsize
        return picks


def _count_lanes(schedule: ShareSchedule, settings: LoadSettings) -> list[int]:
    """The lanes of each dataset. In a mixture they are powers of two, so that they go evenly into the ranks."""
    if settings.has_lanes_by_rank:
        return [settings.parts * (LANES if settings.shuffle else 1)]
    if not settings.shuffle and settings.batch_tokens:
        return [settings.parts]
    weights = np.max(schedule.shares, axis=0)
    return [1 << int(np.log2(np.clip(MIXTURE_LANES * weight, 1, LANES))) for weight in weights / weights.sum()]


class RowSampler(Sampler):
    """The sampler of batches that have a fixed number of rows."""

    def has_step(self, step: int) -> bool:
        """Whether the epoch is long enough to have this step."""
        return self._rows is None or step < self.count_steps()

    def count_steps(self) -> int:
        """The number of steps in what is left of the epoch."""
        assert self._rows is not None
        return -(-(self._rows - self._settings.count_left_over(self._rows)) // self._settings.global_batch_size)

    def plan(self, steps: range, parts: range) -> Iterator[PlannedBatches]:
        """Plan few steps at first, so that the first batch comes soon, and then more at a time."""
        steps = steps if self._rows is None else range(steps.start, min(steps.stop, self.count_steps()), steps.step)
        count, most = 1, max(PLANNED_ROWS // self._settings.global_batch_size // steps.step, 1)
        while steps:
            start, end, interleaving = self._stretch_at(steps[0])
            now = steps[: min(count, len(range(steps[0], end or steps.stop, steps.step)))]
            picks, borders = self._plan_steps(now, parts, start, interleaving)
            sizes = np.diff(lengths_to_offsets(picks["bytes"])[borders])
            for first, last in split_by_weight(sizes, BLOCK_BYTES):
                yield PlannedBatches(picks[borders[first] : borders[last]], borders[first : last + 1] - borders[first])
            steps, count = steps[len(now) :], min(4 * count, most)

    def progress_after(self, steps: int) -> dict[str, DatasetProgress]:
        """The progress in each dataset once this many steps have been taken."""
        start, _, interleaving = self._stretch_at(steps)
        first, last = self._rows_before(np.array([start, steps])).tolist()
        return self._to_progress(interleaving.position_after(last - first))

    def _plan_steps(self, steps: range, parts: range, start: int, interleaving: Interleaving) -> PlannedBatches:
        rows = self._rows_before(np.arange(steps[0], steps[-1] + 2)) - start * self._settings.global_batch_size
        numbers, cursors = interleaving.rows_between(int(rows[0]), int(rows[-1]))
        sizes = np.diff(rows)
        order = self._sort_by_lane(numbers, cursors, np.repeat(np.arange(len(sizes)), sizes))
        cuts = sizes[:, None] * np.arange(parts.start, parts.stop + 1) // self._settings.parts
        cuts = (cuts + rows[:-1, None] - rows[0])[:: steps.step]
        borders = lengths_to_offsets(np.diff(cuts).ravel())
        own = order[np.arange(borders[-1]) + np.repeat(cuts[:, :-1].ravel() - borders[:-1], np.diff(borders))]
        return PlannedBatches(self._pick(numbers[own], cursors[own]), borders)

    def _rows_before(self, steps: Ints) -> Ints:
        """Where steps start in the sequence of rows. The last ones shrink, if need be, so that no batch is empty."""
        size, least = self._settings.global_batch_size, self._settings.least_step_rows
        if self._rows is None:
            return steps * size
        count = self.count_steps()
        steps, used = np.minimum(steps, count), min(count * size, self._rows)
        rows: Ints = np.maximum(
            np.minimum(steps * size, used - (count - steps) * least), np.minimum(steps * least, used)
        )
        return rows

    @cached_property
    def _stretches(self) -> dict[int, Interleaving]:
        """By their first steps, as far as they have been needed."""
        return {0: Interleaving(self.orders, self._schedule.at(self.origin.step), self._start)}

    def _stretch_at(self, step: int) -> tuple[int, int | None, Interleaving]:
        """The stretch of equal shares that a step lies in: its first step, its end if it has one, and its rows."""
        start = max(known for known in list(self._stretches) if known <= step)
        while (change := self._schedule.next_change(self.origin.step + start)) is not None:
            if (end := change - self.origin.step) > step:
                return start, end, self._stretches[start]
            position = self._stretches[start].position_after((end - start) * self._settings.global_batch_size)
            self._stretches[start := end] = Interleaving(self.orders, self._schedule.at(change), position)
        return start, None, self._stretches[start]
