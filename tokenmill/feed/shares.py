"""How a mixture divides its rows among its datasets: by shares of the tokens, which may change with the step.

The next row always comes from the dataset that is furthest behind its share. **Time** is counted in tokens, and by
time t a dataset is owed t times its share. A row is due once half of its tokens are owed.
"""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral
from typing import Any, NamedTuple, Self

import numpy as np

from tokenmill.feed.order import DatasetOrder
from tokenmill.tasks.common.arrays import Floats, Ints
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.config.groups import MixSettings
from tokenmill.tasks.mix.mixture import token_shares

RAMP_STAIRS = 64  # a ramp has at most so many, so that a far step is found soon
SEARCHED_ROWS = 2  # on each side of an estimated cursor
SLACK_ROWS = 1024  # by which a search for the time of a row may miss it


@dataclass(frozen=True)
class ShareSchedule:
    """The shares at every step, as stretches of steps in which they stay the same. The last never ends."""

    keys: list[int]  # the steps that the user named
    starts: list[int]  # of the stretches
    shares: list[list[float]]  # by stretch and dataset

    @classmethod
    def parse(cls, share: Any, tokens: Mapping[str, int], *, ramp: bool) -> Self:
        """Read `share=`, which is a dict of shares or a dict of those by step. `tokens` is the size of each dataset."""
        if not isinstance(share, Mapping) or not any(isinstance(value, Mapping) for value in share.values()):
            if ramp:
                raise InputError("ramp=True moves between the steps of a schedule.", f"Pass one, as in {EXAMPLE}.")
            return cls([0], [0], [_parse_shares(share, tokens, "share")])
        by_step = {}
        for key, shares in share.items():
            is_step = str(key).isdecimal() and isinstance(key, Integral | str)  # JSON makes strings of keys
            if not is_step or not isinstance(shares, Mapping) or int(key) in by_step:
                cause = "a schedule has one dict of shares for each of some steps."
                raise InputError(cause, f"Write it as in {EXAMPLE}.", place=f"share {key!r}")
            by_step[int(key)] = _parse_shares(shares, tokens, f"share at step {key}", may_leave_nothing=True)
        keys = sorted(by_step)
        if keys[0]:
            raise InputError(f"The schedule starts at step {keys[0]:,}.", "Give the shares of step 0 too.")
        stretches = [stair for pair in pairwise(keys) for stair in _stairs(*pair, by_step, ramp=ramp)]
        starts, shares = zip(*stretches, (keys[-1], by_step[keys[-1]]), strict=True)
        return cls(keys, list(starts), list(shares))

    def at(self, step: int) -> list[float]:
        """The shares of a step."""
        return self.shares[bisect_right(self.starts, step) - 1]

    def next_change(self, step: int) -> int | None:
        """The first step of the next stretch, or None if this is the last."""
        return _first_above(self.starts, step)

    def next_key(self, step: int) -> int | None:
        """The next step that the user named, or None if there is none."""
        return _first_above(self.keys, step)


EXAMPLE = "share={0: {'web': 0.8, 'code': 0.2}, 9000: {'web': 0.4, 'code': 0.6}}"
ONE_DATASET = ShareSchedule([0], [0], [[1.0]])


def _parse_shares(share: Any, tokens: Mapping[str, int], place: str, *, may_leave_nothing: bool = False) -> list[float]:
    asked = dict(MixSettings.pick({"share": share}, spell=lambda _: place).share)
    if may_leave_nothing and np.isclose(sum(asked.values()), 1):  # a dataset that joins later, or has left
        asked = dict.fromkeys(tokens, 0.0) | asked
    return list(token_shares(asked, tokens, place).values())


def _stairs(
    start: int, end: int, by_step: Mapping[int, list[float]], *, ramp: bool
) -> Iterator[tuple[int, list[float]]]:
    """The stretches between two keys. A stair has the shares that the straight line has at its middle."""
    first, last = np.array(by_step[start]), np.array(by_step[end])
    if not ramp or by_step[start] == by_step[end]:
        yield start, by_step[start]
        return
    count = min(end - start, RAMP_STAIRS)
    for low, high in pairwise((end - start) * number // count for number in range(count + 1)):
        yield start + low, (first + (last - first) * (low + high - 1) / 2 / (end - start)).tolist()


def _first_above(steps: Sequence[int], step: int) -> int | None:
    index = bisect_right(steps, step)
    return steps[index] if index < len(steps) else None


class MixPosition(NamedTuple):
    """For each dataset: its cursor, and the tokens that it lacks of its share. That debt outlasts new shares."""

    cursors: list[int]
    debts: list[float]


class Interleaving:
    """The order in which datasets take turns from some position on, while their shares stay the same."""

    def __init__(self, orders: Sequence[DatasetOrder], shares: Sequence[float], start: MixPosition) -> None:
        self._orders, self._shares, self._start = orders, shares, start
        self._active = [number for number, share in enumerate(shares) if share]
        datasets = [(shares[number], orders[number].dataset) for number in self._active]
        self.rows_per_token = sum(share * dataset.rows / max(dataset.tokens, 1) for share, dataset in datasets)
        self._owed_at_start = {
            number: float(orders[number].tokens_before(np.array([start.cursors[number]]))[0]) + start.debts[number]
            for number in (self._active if len(self._active) > 1 else ())
        }

    def rows_between(self, first: int, end: int) -> tuple[Ints, Ints]:
        """The number of each row's dataset, and its cursor in that."""
        if len(self._active) == 1:
            [number] = self._active
            return np.full(end - first, number), self._start.cursors[number] + np.arange(first, end)
        before, numbers, cursors, _ = self._merge(first, end)
        wanted = slice(first - sum(before) + sum(self._start.cursors), None)
        return numbers[wanted][: end - first], cursors[wanted][: end - first]

    def position_after(self, rows: int) -> MixPosition:
        """The position once this many rows have been given, in a time that hardly grows with their number."""
        cursors, debts = list(self._start.cursors), list(self._start.debts)
        if len(self._active) == 1 or not rows:
            cursors[self._active[0]] += rows
            return MixPosition(cursors, debts)
        before, numbers, _, times = self._merge(rows - 1, rows)
        taken = rows - sum(before) + sum(cursors)
        cursors = (before + np.bincount(numbers[:taken], minlength=len(before))).tolist()
        time = max(float(times[taken - 1]), 0)
        for number, owed in self._owed_at_start.items():
            [given] = self._orders[number].tokens_before(np.array([cursors[number]]))
            debts[number] = float(owed + time * self._shares[number] - given)
        return MixPosition(cursors, debts)

    def _merge(self, first: int, end: int) -> tuple[list[int], Ints, Ints, Floats]:
        """Order a few more rows than these. Returns the cursors before them, and their datasets, cursors and times."""
        before, after = self._cursors_around(first)[0], self._cursors_around(end)[1]
        cursors = [np.arange(before[number], after[number]) for number in self._active]
        times = np.concatenate(list(map(self._due_times, self._active, cursors)))
        order = np.argsort(times, kind="stable")
        numbers = np.repeat(self._active, list(map(len, cursors)))
        return before, numbers[order], np.concatenate(cursors)[order], times[order]

    def _cursors_around(self, rows: int) -> tuple[list[int], list[int]]:
        """The cursors at two close times, by which at most and at least this many rows have been given."""
        wanted, reach = sum(self._start.cursors) + rows, SLACK_ROWS / 4 / self.rows_per_token
        early, late = rows / self.rows_per_token - reach, rows / self.rows_per_token + reach
        before, after = self._cursors_at(early), self._cursors_at(late)
        while sum(before) > wanted:
            late, after, reach = early, before, 2 * reach
            before = self._cursors_at(early := early - reach)
        while sum(after) < wanted:
            early, before, reach = late, after, 2 * reach
            after = self._cursors_at(late := late + reach)
        while sum(after) - sum(before) > SLACK_ROWS + len(before) and early < (middle := (early + late) / 2) < late:
            if sum(cursors := self._cursors_at(middle)) <= wanted:
                early, before = middle, cursors
            else:
                late, after = middle, cursors
        return before, after

    def _cursors_at(self, time: float) -> list[int]:
        cursors = list(self._start.cursors)
        for number, owed in self._owed_at_start.items():
            near = self._orders[number].cursor_near(owed + time * self._shares[number])
            searched = np.arange(low := max(near - SEARCHED_ROWS, cursors[number]), near + SEARCHED_ROWS + 1)
            cursors[number] = low + int(np.searchsorted(self._due_times(number, searched), time))
        return cursors

    def _due_times(self, number: int, cursors: Ints) -> Floats:
        return (self._orders[number].tokens_before(cursors, 0.5) - self._owed_at_start[number]) / self._shares[number]
