"""The order in which a lane takes rows from its streams: always from the one that is furthest behind its share.

A row's **time** is the tokens before it by its dataset's clock, divided by the share. The lane gives its rows in the
order of their times, so by time t it has given about t tokens, and each stream its share of them.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, pairwise, starmap
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.tasks.mix.clock import Clock
from tokenmill.tasks.mix.stream import Floats, Stream

TICK = 2**17  # tokens that are planned at a time. They are at most as many rows, of some 50 bytes each.
SEARCHED_ROWS = 2  # on each side of an estimated cursor

# A row that a lane takes: the number of its stream, and its planned size.
PICK = np.dtype([("stream", np.int64), ("bytes", np.int64)])
Picks = NDArray[np.void]


class Place(NamedTuple):
    """A place in a lane: a cursor for each stream, and the rows that are left of the tick that it lies in."""

    cursors: list[int]
    tick: int
    rest: Picks


class Lane:
    """Merges one stream of each dataset. Time starts at the cursors of `origin`.

    Lanes differ in their `phase`, from 0 to 1, so that they do not all turn to a rare dataset at the same step.
    """

    def __init__(
        self,
        streams: Sequence[Stream],
        shares: Sequence[float],
        origin: Sequence[int] = (),
        phase: float = 0,
        clocks: Sequence[Clock] = (),
    ) -> None:
        self._clocks = clocks or [Clock([stream]) for stream in streams]
        self.streams = streams
        self._shares = shares
        self._origin = list(origin) or [0] * len(streams)
        self._phase = phase
        starts = zip(self._clocks, self._origin, strict=True)
        self._origin_tokens = [float(clock.tokens_before(cursor, cursor + 1)[0]) for clock, cursor in starts]
        # A whole TICK would be thousands of laps of a tiny dataset.
        self._tick = min(TICK, *(stream.tokens / share for stream, share in zip(streams, shares, strict=True) if share))

    def cursors_at(self, time: float) -> list[int]:
        """Each stream's cursor, once the rows before a time have been given."""
        return [self._cursor_at(number, time) for number in range(len(self.streams))]

    def picks_between(self, starts: Sequence[int], ends: Sequence[int]) -> Picks:
        """The rows between the cursors of two times, in the lane's order."""
        times = list(map(self._times, count(), starts, ends))
        sizes = list(map(Stream.row_bytes, self.streams, starts, ends))
        picks = np.empty(sum(map(len, times)), PICK)
        picks["stream"] = np.repeat(np.arange(len(times)), list(map(len, times)))
        picks["bytes"] = np.concatenate(sizes)
        return picks[np.argsort(np.concatenate(times), kind="stable")]

    def place_after(self, rows: int) -> Place:
        """Where the lane is after it has given some rows. It takes a time that is logarithmic in their number."""

        def rows_before(tick: int) -> int:
            return sum(self.cursors_at(tick * self._tick)) - sum(self._origin)

        beyond = next(2**power for power in count() if rows_before(2**power) > rows)
        tick = bisect_right(range(beyond), rows, lo=beyond // 2, key=rows_before) - 1
        starts = self.cursors_at(tick * self._tick)
        picks = self.picks_between(starts, self.cursors_at((tick + 1) * self._tick))
        given, rest = np.split(picks, [rows - rows_before(tick)])
        cursors = starts + np.bincount(given["stream"], minlength=len(starts))
        return Place(cursors.tolist(), tick, rest)

    def picks_from(self, place: Place, sizes: Iterable[int]) -> Iterator[Picks]:
        """The lane's rows from a place on, so many at a time."""
        borders = (self.cursors_at(tick * self._tick) for tick in count(place.tick + 1))
        ticks, held = starmap(self.picks_between, pairwise(borders)), place.rest
        for size in sizes:
            while len(held) < size:
                held = np.concatenate([held, next(ticks)])
            yield held[:size]
            held = held[size:]

    def _times(self, number: int, start: int, end: int) -> Floats:
        tokens = self._clocks[number].tokens_before(start, end, self._phase)
        return (tokens - self._origin_tokens[number]) / self._shares[number]

    def _cursor_at(self, number: int, time: float) -> int:
        share, origin = self._shares[number], self._origin[number]
        if not share:
            return origin
        near = self._clocks[number].cursor_near(self._origin_tokens[number] + time * share)
        low = max(near - SEARCHED_ROWS, origin)
        times = self._times(number, low, near + SEARCHED_ROWS + 1)
        return low + int(np.searchsorted(times, time))
