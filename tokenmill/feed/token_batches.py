"""The sampler for `batch_tokens`: batches of rows of like length, up to a budget of padded tokens.

The sequence of rows is taken a **pool** at a time. A pool is dealt to the ranks as one large step would be, and each
rank's rows are sorted by length and cut into batches. Every rank plans all of them, so all take equally many steps.
"""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tokenmill.feed.order import SampledDataset, order_in_group
from tokenmill.feed.sampler import Picks, PlannedBatches, Sampler, group_picks
from tokenmill.feed.settings import LoadSettings
from tokenmill.feed.shares import Interleaving, MixPosition, ShareSchedule
from tokenmill.feed.state import DatasetProgress, PoolStart, Progress
from tokenmill.tasks.common.arrays import Ints, lengths_to_offsets
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.hashing import permutation
from tokenmill.tasks.common.units import MiB
from tokenmill.tasks.dataset.locate import output_root
from tokenmill.tasks.io.prefetch import map_concurrently

POOL_STEPS = 256  # about. The more batches a pool gives, the more alike the rows of each are.
POOL_BYTES = 32 * MiB  # of one process's rows
POOL_ROWS = 2**19  # for all ranks, at some 100 bytes each while they are planned
KEPT_LENGTHS_BYTES = 16 * MiB
MOST_PADDING = 0.1  # of the budget, in any one batch


def check_rows_fit(dataset: SampledDataset, budget: int) -> None:
    """Raise InputError if the dataset is padded, or has a row that is over the budget by itself."""
    table, place = dataset.table, str(output_root(dataset.table.folder))
    if dataset.stored.is_padded:
        raise InputError(
            f"{place} is padded, so all its rows have one length.", "Use batch_size, or tokenize without pad."
        )

    def find_longest(group: int) -> tuple[int, int]:
        lengths = dataset.read_row_lengths(group).sum(axis=1)
        if group in dataset.excluded:
            lengths[dataset.excluded[group].rows] = 0
        return int(lengths.max()), int(table.borders[group] + lengths.argmax())

    groups = np.flatnonzero(table.groups["bytes"] > budget).tolist()  # a token takes more than a byte
    found = map_concurrently(find_longest, groups, distant=table.folder.is_distant, weigh=table.groups["bytes"].item)
    longest, row = max(found, default=(0, 0))
    if longest > budget:
        raise InputError(
            f"it has {longest:,} tokens, and batch_tokens is {budget:,}.",
            f"Raise batch_tokens to {longest:,}, or cut the rows with max_length when you tokenize.",
            place=f"{place}, row {row:,}",
        )


def cut_into_batches(lengths: Ints, budget: int) -> list[int]:
    """The borders of batches of rows that are sorted from the longest down. `lengths` has a column for each text."""
    totals, borders = lengths.sum(axis=1), [0]
    while (start := borders[-1]) < len(lengths):
        rows = slice(start, start + budget // max(int(totals[start]), 1))
        counts = np.arange(1, len(totals[rows]) + 1)
        fits = counts * np.maximum.accumulate(lengths[rows]).sum(axis=1) <= budget
        fits &= counts * totals[start] - np.cumsum(totals[rows]) <= MOST_PADDING * budget
        borders.append(start + max(int(np.count_nonzero(fits)), 1))
    return borders


def split_largest(borders: list[int], count: int) -> list[int]:
    """Halve the batches that have the most rows until there are `count`. If the rows are too few, some stay empty."""
    batches = [(start - end, start) for start, end in pairwise(borders)]
    heapq.heapify(batches)
    while batches and len(batches) < count and batches[0][0] < -1:
        negated, start = heapq.heappop(batches)
        half = -negated // 2
        heapq.heappush(batches, (-half, start))
        heapq.heappush(batches, (negated + half, start + half))
    starts = sorted(start for _, start in batches)
    return [*starts, *[borders[-1]] * (count + 1 - len(starts))]


class Pool(NamedTuple):
    """The rows of some steps, in the order of their batches, each as the number of its dataset and its cursor there."""

    steps: range
    numbers: Ints
    cursors: Ints
    borders: Ints  # of the batches, by step and then by rank


class TokenSampler(Sampler):
    """The sampler of batches that have a budget of tokens. To find a step, it plans the pools before that."""

    def __init__(
        self, datasets: Mapping[str, SampledDataset], schedule: ShareSchedule, settings: LoadSettings, origin: Progress
    ) -> None:
        super().__init__(datasets, schedule, settings, origin)
        self._pool_starts = {0: self._start}  # by their first steps, as far as they are known
        self._pool = lru_cache(3)(self._plan_pool)
        largest = max(int(dataset.table.groups["rows"].max(initial=1)) for dataset in datasets.values())
        self._lengths_by_place = lru_cache(KEPT_LENGTHS_BYTES // (12 * largest + 500))(self._read_lengths_by_place)

    def has_step(self, step: int) -> bool:
        """Whether the epoch is long enough to have this step."""
        return self._rows is None or step in self._find_pool(step).steps

    def count_steps(self) -> int:
        """The number of steps in what is left of the epoch."""
        return self._find_pool(2**62).steps.stop

    def plan(self, steps: range, parts: range) -> Iterator[PlannedBatches]:
        """Plan a pool at a time."""
        while steps and steps[0] in (pool := self._find_pool(steps[0])).steps:
            now = np.arange(steps[0], min(pool.steps.stop, steps.stop), steps.step) - pool.steps.start
            batches = (now[:, None] * self._settings.parts + parts).ravel()
            own = np.concatenate([np.arange(*pool.borders[batch : batch + 2]) for batch in batches])
            borders = lengths_to_offsets(np.diff(pool.borders)[batches])
            yield PlannedBatches(self._pick(pool.numbers[own], pool.cursors[own]), borders)
            steps = steps[len(now) :]

    def progress_after(self, steps: int) -> dict[str, DatasetProgress]:
        """The progress in each dataset once this many steps have been taken."""
        pool = self._find_pool(steps)
        given = pool.borders[min(steps - pool.steps.start, len(pool.steps)) * self._settings.parts]
        numbers, cursors = pool.numbers[:given], pool.cursors[:given]
        extra_cursors = {number: np.sort(cursors[numbers == number]) for number in np.unique(numbers).tolist()}
        return self._to_progress(self._pool_starts[pool.steps.start], extra_cursors)

    def pool_at(self, step: int) -> PoolStart:
        """The start of the pool that a step lies in."""
        start = self._find_pool(step).steps.start
        return PoolStart(step=start, **self._pool_starts[start]._asdict())

    def remember_pool(self, pool: PoolStart) -> None:
        """Take note of the start of a pool, so that those before it need not be planned."""
        self._pool_starts[pool.step] = MixPosition(pool.cursors, pool.debts)

    def _find_pool(self, step: int) -> Pool:
        """The pool that a step lies in. Beyond the end of the epoch, that is one with no steps."""
        pool = self._pool(max(start for start in list(self._pool_starts) if start <= step))
        while pool.steps and step >= pool.steps.stop:
            pool = self._pool(pool.steps.stop)
        return pool

    def _plan_pool(self, start: int) -> Pool:
        settings, position, step = self._settings, self._pool_starts[start], self.origin.step + start
        # The shares are to change at the very step that the user named, so no pool reaches over that.
        key = self._schedule.next_key(step)
        steps = POOL_STEPS if key is None else min(POOL_STEPS, key - step)
        ramp = self._schedule.next_change(step)
        if key is not None and ramp != key:  # a pool has one set of shares, so a ramp needs several pools
            steps = min(steps, max((key - max(one for one in self._schedule.keys if one <= step)) // 8, 16))
        interleaving = Interleaving(self.orders, shares := self._schedule.at(step + steps // 2), position)
        rows = min(
            int(steps * settings.token_budget * interleaving.rows_per_token) + 1, POOL_ROWS // settings.parts + 1
        )
        while True:
            numbers, cursors = interleaving.rows_between(0, self._even_pool_rows(rows * settings.parts, position))
            end = self._rows_in_one_epoch(numbers, cursors, shares)
            by_lane = self._sort_by_lane(numbers[:end], cursors[:end])
            picks = self._pick(numbers := numbers[by_lane], cursors := cursors[by_lane])
            if rows > 1 and (fullness := picks["bytes"].sum() / POOL_BYTES / settings.world_size) > 1:
                rows = max(int(0.9 * min(rows, len(picks) / settings.parts) / fullness), 1)
                continue
            batches = self._cut_pool(picks, step)
            if key is None or step + len(batches) <= key:
                break
            rows = max(end // settings.parts * (key - step) // len(batches), 1)
        own = [batch for of_step in batches for batch in of_step]
        order = np.concatenate([np.empty(0, np.int64), *own])
        if batches:
            self._pool_starts[start + len(batches)] = interleaving.position_after(len(picks))
        borders = lengths_to_offsets(list(map(len, own)))
        return Pool(range(start, start + len(batches)), numbers[order], cursors[order], borders)

    def _even_pool_rows(self, most: int, position: MixPosition) -> int:
        """Divide the rest of an epoch evenly, since a small last pool would have rows of unlike lengths."""
        if self._rows is None:
            return most
        left, parts = self._rows - position.cursors[0], self._settings.parts
        return left if left <= most else -(-left // (parts * -(-left // most))) * parts

    def _rows_in_one_epoch(self, numbers: Ints, cursors: Ints, shares: Sequence[float]) -> int:
        """End a pool where a dataset's epoch does, or sorting would bring a row again before others had come once."""
        end, parts = len(numbers), self._settings.parts
        for number in np.unique(numbers).tolist():
            # A dataset that is too small to fill its share of one step repeats within a step anyway.
            if self.orders[number].dataset.tokens >= shares[number] * self._settings.token_budget * parts:
                own = np.flatnonzero(numbers == number)
                epochs = self.orders[number].locate(cursors[own])[0]
                end = min([end, *own[epochs > epochs[0]][:1].tolist()])
        return end if end == len(numbers) else max(end // parts, 1) * parts

    def _cut_pool(self, picks: Picks, first_step: int) -> list[list[Ints]]:
        """The batches of a pool by step and by rank, each as indices into the picks."""
        settings, lengths = self._settings, self._lengths_of(picks)
        rows_by_rank = np.split(np.arange(len(picks)), len(picks) * np.arange(1, settings.parts) // settings.parts)
        rows_by_rank = [own[np.argsort(-lengths[own].sum(axis=1), kind="stable")] for own in rows_by_rank]
        cuts = [cut_into_batches(lengths[own], settings.token_budget) for own in rows_by_rank]
        count = max(map(len, cuts)) - 1
        batches_by_rank = [
            np.split(own, split_largest(cut, count)[1:-1]) for own, cut in zip(rows_by_rank, cuts, strict=True)
        ]
        if settings.drop_last or settings.is_for_trainer:
            count = min(count, *map(len, rows_by_rank))
        steps = permutation(count, settings.seed, self.origin.epoch, first_step) if settings.shuffle else range(count)
        return [[batches[step] for batches in batches_by_rank] for step in steps]

    def _lengths_of(self, picks: Picks) -> Ints:
        lengths = np.empty((len(picks), len(self.orders[0].dataset.text_columns)), np.int64)
        for number, epoch, group, own in group_picks(picks):
            places = picks["place"][own] - self.orders[number].dataset.table.borders[group]
            lengths[own] = self._lengths_by_place(number, epoch, group)[places]
        return lengths

    def _read_lengths_by_place(self, number: int, epoch: int, group: int) -> Ints:
        lengths = self.orders[number].dataset.read_row_lengths(group)
        return lengths[order_in_group(lengths[:, 0], self.orders[number].epoch(epoch).seed_of(group))]
