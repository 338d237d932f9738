"""The order of a mixture's rows. It is arithmetic on the manifests, and reads no row.

A **stream** is the endless order in which one lane goes through one dataset. The row groups are put in a random order
and cut into a portion for each lane, with equal numbers of rows. In each epoch a lane reads one portion, and then moves
on to the next, so together the lanes read the dataset once an epoch. A **cursor** is the number of rows that a stream
has given.

A **lane** always takes from the stream that is furthest behind its share. A row's **time** is the number of tokens
before it in its dataset, divided by the dataset's share. The lane gives its rows in the order of their times, so by
time t it has given about t tokens, and each stream its share of them.

The manifest counts tokens by row group, so the plan takes a group's rows to be equally long. The reader makes that
nearly true of any stretch of them, by giving them in a balanced order.

`mix` writes a single lane. The loaders of release 0.1.0 had several, and `feed/migrations.py` replays those to read
their states, so this order must not change.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.tasks.common.arrays import Floats, Ints, lengths_to_offsets
from tokenmill.tasks.common.hashing import permutation
from tokenmill.tasks.mix.mixture import SourceDataset

Seeds = tuple[object, ...] | None  # None for the stored order

# The places from `start` to `end` in the order of a group's rows.
SLICE = np.dtype([(name, np.int64) for name in ("group", "start", "end", "tokens", "row_bytes")])

WINDOW_TOKENS = 2**17  # tokens that are planned at a time. They are at most as many rows, of some 50 bytes each.
SEARCHED_ROWS = 2  # on each side of an estimated cursor
FEW_TOKENS = 2**14  # in a dataset whose rows may as well count as equally long
KEPT_BREAKPOINTS = 2**20  # at 16 bytes each
MOST_SPANS = 256

# A row that a lane takes: the number of its stream, and its planned size.
PLANNED_ROW = np.dtype([("stream", np.int64), ("bytes", np.int64)])
PlannedRows = NDArray[np.void]


class StreamEpoch(NamedTuple):
    """A stream's slices of row groups in one epoch, with the rows and tokens before each and after the last."""

    number: int
    slices: NDArray[np.void]
    rows: Ints
    tokens: Ints


def split_into_streams(source: SourceDataset, lanes: int, seeds: Seeds, rows: int | None = None) -> list["RowStream"]:
    """Split a dataset's rows into a stream for each lane. With `rows`, only that many rows are used."""
    groups = source.table.groups
    order = np.arange(len(groups)) if seeds is None else permutation(len(groups), *seeds)
    group_borders = lengths_to_offsets(groups["rows"][order])
    used = int(group_borders[-1]) if rows is None else rows
    lane_borders = np.array([used * lane // lanes for lane in range(lanes + 1)])
    cuts = np.union1d(group_borders[group_borders < used], lane_borders)
    places = np.searchsorted(group_borders, cuts[:-1], "right") - 1

    slices = np.zeros(len(places), SLICE)
    slices["group"] = order[places]
    slices["start"] = cuts[:-1] - group_borders[places]
    slices["end"] = cuts[1:] - group_borders[places]
    whole = groups[slices["group"]]
    tokens = np.maximum(whole["tokens"], whole["rows"])  # an empty row counts too, so that each row takes some time
    slices["tokens"] = tokens * slices["end"] // whole["rows"] - tokens * slices["start"] // whole["rows"]
    slices["row_bytes"] = -(-whole["bytes"] // whole["rows"])
    portions = np.split(slices, np.searchsorted(cuts[:-1], lane_borders[1:-1]))
    return [RowStream(source, portions[lane:] + portions[:lane], seeds) for lane in range(lanes)]


class RowStream:
    """One lane's endless sequence of one dataset's rows. It finds the row at any cursor in constant time."""

    def __init__(self, source: SourceDataset, portions: list[NDArray[np.void]], seeds: Seeds) -> None:
        self.source = source
        self.seeds = seeds
        self._portions = portions
        self._rows = lengths_to_offsets([int((portion["end"] - portion["start"]).sum()) for portion in portions])
        self._tokens = lengths_to_offsets([int(portion["tokens"].sum()) for portion in portions])
        self._latest: StreamEpoch | None = None

    @property
    def tokens(self) -> int:
        """The planned tokens of all the portions."""
        return int(self._tokens[-1])

    @property
    def rows(self) -> int:
        """The rows of all the portions."""
        return int(self._rows[-1])

    def rows_before_epoch(self, number: int) -> int:
        """The cursor at which an epoch starts."""
        return int(self._plan_epoch(number).rows[0])

    def slices_from(self, cursor: int) -> Iterator[tuple[int, int, range]]:
        """Yield what comes from a cursor on: an epoch, a row group, and places in the order of that group's rows."""
        for number in count(self._epoch_at(cursor).number):
            epoch = self._plan_epoch(number)
            first = max(int(np.searchsorted(epoch.rows, cursor, "right")) - 1, 0)
            for piece, before in zip(epoch.slices[first:], epoch.rows[first:], strict=False):
                yield number, int(piece["group"]), range(piece["start"] + max(cursor - before, 0), piece["end"])

    def row_bytes(self, start: int, end: int) -> Ints:
        """The planned size of each row between two cursors."""
        sizes = [np.empty(0, np.int64)]
        for epoch in self._epochs_between(start, end):
            sizes.append(np.repeat(epoch.slices["row_bytes"], np.diff(epoch.rows.clip(start, end))))
        return np.concatenate(sizes)

    def token_breakpoints(self, start: int, end: int) -> tuple[Ints, Ints]:
        """The rows and the tokens before each slice of a row group, in the epochs between two cursors."""
        epochs = list(self._epochs_between(start, end))
        return np.concatenate([epoch.rows for epoch in epochs]), np.concatenate([epoch.tokens for epoch in epochs])

    def _epochs_between(self, start: int, end: int) -> Iterator[StreamEpoch]:
        while start < end:
            yield (epoch := self._epoch_at(start))
            start = int(epoch.rows[-1])

    def _epoch_at(self, cursor: int) -> StreamEpoch:
        cycles, rest = divmod(cursor, self.rows)
        return self._plan_epoch(cycles * len(self._portions) + int(np.searchsorted(self._rows, rest, "right")) - 1)

    def _plan_epoch(self, number: int) -> StreamEpoch:
        epoch = self._latest
        if epoch is None or epoch.number != number:
            cycles, portion = divmod(number, len(self._portions))
            slices = self._portions[portion]
            if self.seeds is not None and len(slices) > 1:
                slices = slices[permutation(len(slices), *self.seeds, number)]
            rows = cycles * self._rows[-1] + self._rows[portion] + lengths_to_offsets(slices["end"] - slices["start"])
            tokens = cycles * self._tokens[-1] + self._tokens[portion] + lengths_to_offsets(slices["tokens"])
            epoch = self._latest = StreamEpoch(number, slices, rows, tokens)
        return epoch


class TokenClock:
    """Converts between a cursor and the tokens that one dataset has given before it, averaged over the lanes.

    If each lane counted its own tokens, one whose rows are long would run through every dataset ahead of the others,
    and repeat rows that they have not reached. With one clock for all, their cursors stay within a row of each other.

    The tokens grow in straight lines between breakpoints, where some stream comes to another row group. Those are
    worked out for a span of about one epoch's rows at a time.
    """

    def __init__(self, streams: Sequence[RowStream]) -> None:
        self._streams = streams
        groups, first = streams[0].source.table.groups, streams[0]
        self._row_tokens = first.tokens / first.rows
        self._is_even = first.tokens <= FEW_TOKENS or not np.ptp(groups["tokens"] / np.maximum(groups["rows"], 1))
        self._span_rows = -(-first.rows // len(streams))
        kept_spans = min(max(KEPT_BREAKPOINTS // len(groups), 2), MOST_SPANS)
        self._breakpoints = lru_cache(kept_spans)(self._find_breakpoints)

    def tokens_before(self, start: int, end: int, phase: float = 0) -> Floats:
        """For each row between two cursors: the tokens before it, with `phase` of its own."""
        places = np.arange(start, end) + float(phase)
        if self._is_even:
            return places * self._row_tokens
        tokens = np.empty(len(places))
        for span in range(start // self._span_rows, -(-end // self._span_rows)):
            within = slice(max(span * self._span_rows - start, 0), (span + 1) * self._span_rows - start)
            tokens[within] = np.interp(places[within], *self._breakpoints(span))
        return tokens

    def cursor_near(self, tokens: float) -> int:
        """The cursor before which about this many tokens come. Rounding can put it one row off."""
        if self._is_even:
            return int(tokens / self._row_tokens)
        span = int(tokens / self._row_tokens) // self._span_rows
        while span and tokens < self._breakpoints(span)[1][0]:
            span -= 1
        while tokens > self._breakpoints(span)[1][-1]:
            span += 1
        rows, tokens_before = self._breakpoints(span)
        return int(np.interp(tokens, tokens_before, rows))

    def _find_breakpoints(self, span: int) -> tuple[Floats, Floats]:
        start, end = span * self._span_rows, (span + 1) * self._span_rows
        each = [stream.token_breakpoints(start, end) for stream in self._streams]
        rows = np.unique(np.concatenate([own_rows for own_rows, _ in each]).clip(start, end)).astype(np.float64)
        tokens = np.zeros(len(rows))
        for points in each:
            tokens += np.interp(rows, *points)
        return rows, tokens / len(each)


class Lane:
    """A virtual shard of a mixture, which interleaves one stream of each dataset from `start_cursors` on.

    Lanes differ in their `phase`, from 0 to 1, so that they do not all turn to a rare dataset at the same step.
    """

    def __init__(
        self,
        streams: Sequence[RowStream],
        shares: Sequence[float],
        start_cursors: Sequence[int] = (),
        phase: float = 0,
        clocks: Sequence[TokenClock] = (),
    ) -> None:
        self._clocks = clocks or [TokenClock([stream]) for stream in streams]
        self.streams = streams
        self._shares = shares
        self._start_cursors = list(start_cursors) or [0] * len(streams)
        self._phase = phase
        starts = zip(self._clocks, self._start_cursors, strict=True)
        self._start_tokens = [float(clock.tokens_before(cursor, cursor + 1)[0]) for clock, cursor in starts]
        # A full window would be thousands of epochs of a tiny dataset.
        self._window_tokens = min(
            WINDOW_TOKENS, *(stream.tokens / share for stream, share in zip(streams, shares, strict=True) if share)
        )

    def cursors_at(self, time: float) -> list[int]:
        """Each stream's cursor, once the rows before a time have been given."""
        return [self._cursor_at(number, time) for number in range(len(self.streams))]

    def plan_rows_between(self, starts: Sequence[int], ends: Sequence[int]) -> PlannedRows:
        """Plan the rows between two lists of cursors, in the lane's order."""
        times = list(map(self._row_due_times, count(), starts, ends))
        sizes = list(map(RowStream.row_bytes, self.streams, starts, ends))
        picks = np.empty(sum(map(len, times)), PLANNED_ROW)
        picks["stream"] = np.repeat(np.arange(len(times)), list(map(len, times)))
        picks["bytes"] = np.concatenate(sizes)
        return picks[np.argsort(np.concatenate(times), kind="stable")]

    def cursors_after(self, rows: int) -> list[int]:
        """Each stream's cursor after the lane has given some rows, in a time that is logarithmic in their number."""

        def rows_before(window: int) -> int:
            return sum(self.cursors_at(window * self._window_tokens)) - sum(self._start_cursors)

        beyond = next(2**power for power in count() if rows_before(2**power) > rows)
        window = bisect_right(range(beyond), rows, lo=beyond // 2, key=rows_before) - 1
        starts = self.cursors_at(window * self._window_tokens)
        picks = self.plan_rows_between(starts, self.cursors_at((window + 1) * self._window_tokens))
        given = picks["stream"][: rows - rows_before(window)]
        return list((starts + np.bincount(given, minlength=len(starts))).tolist())

    def _row_due_times(self, number: int, start: int, end: int) -> Floats:
        tokens = self._clocks[number].tokens_before(start, end, self._phase)
        return (tokens - self._start_tokens[number]) / self._shares[number]

    def _cursor_at(self, number: int, time: float) -> int:
        share, start = self._shares[number], self._start_cursors[number]
        if not share:
            return start
        near = self._clocks[number].cursor_near(self._start_tokens[number] + time * share)
        low = max(near - SEARCHED_ROWS, start)
        times = self._row_due_times(number, low, near + SEARCHED_ROWS + 1)
        return low + int(np.searchsorted(times, time))
