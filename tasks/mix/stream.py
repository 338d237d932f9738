"""The endless order in which one lane goes through one dataset.

The row groups are put in a random order and cut into a portion for each lane, with equal numbers of rows. In each
epoch a lane reads one portion, and then moves on to the next, so together the lanes read the dataset once an epoch.
A **cursor** is the number of rows that a stream has given.

The manifest counts tokens by row group, so the plan takes a group's rows to be equally long. The reader makes that
nearly true of any stretch of them, by giving them in a balanced order.
"""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.tasks.common.arrays import Ints, lengths_to_offsets
from tokenmill.tasks.common.hashing import permutation
from tokenmill.tasks.mix.mixture import SourceDataset

Seeds = tuple[object, ...] | None  # None for the stored order

# The places from `start` to `end` in the order of a group's rows.
SLICE = np.dtype([(name, np.int64) for name in ("group", "start", "end", "tokens", "row_bytes")])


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
