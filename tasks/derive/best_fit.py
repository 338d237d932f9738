"""Which row each document goes to, when those that fit a row are to stay whole."""

from bisect import bisect_left, insort
from typing import NamedTuple

import numpy as np

from tokenmill.tasks.arrays import Ints, offsets_of

# Waste of up to SPARE_SHARE plus SPARE_ROWS is not worth further cuts, nor is a gap under LEAST_GAP of a row.
SPARE_SHARE, SPARE_ROWS, LEAST_GAP = 0.002, 16, 1 / 32


class Pieces(NamedTuple):
    """Documents, or parts of them: where each starts among the tokens, its length, and the row that it goes to."""

    starts: Ints
    lengths: Ints
    rows: Ints


def place(offsets: Ints, capacity: int) -> Pieces:
    """Assign documents to rows of `capacity` tokens, cutting those that are longer than a row.

    Such a document gives full rows and a rest. Some of those full rows are then cut up to fill the gaps of others.
    """
    counts = -(-np.diff(offsets) // capacity)
    documents = np.repeat(np.arange(len(counts)), counts)
    starts = offsets[documents] + (np.arange(len(documents)) - offsets_of(counts)[documents]) * capacity
    lengths = np.minimum(offsets[documents + 1] - starts, capacity)
    loose = np.flatnonzero((lengths == capacity) & (counts[documents] > 1))
    return _poured(Pieces(starts, lengths, best_fit(lengths, capacity)), loose, capacity)


def _poured(pieces: Pieces, loose: Ints, capacity: int) -> Pieces:
    """Cut up `loose` pieces to fill the largest gaps.

    Documents of about half a row leave many gaps that no whole piece fits.
    """
    gaps = capacity - np.bincount(pieces.rows, pieces.lengths).astype(np.int64)
    widest = np.argsort(-gaps, kind="stable")[: np.count_nonzero(gaps >= capacity * LEAST_GAP)]
    excess = int(gaps.sum() / capacity - SPARE_SHARE * len(gaps)) - SPARE_ROWS
    count = max(min(excess, int(gaps[widest].sum()) // capacity, len(loose)), 0)
    loose, ends = loose[np.arange(count) * len(loose) // max(count, 1)], np.cumsum(gaps[widest])
    # Along the poured tokens, a new piece starts with each gap and with each old piece.
    cuts = np.union1d(ends[ends < count * capacity], np.arange(count) * capacity)
    new = (
        pieces.starts[loose[cuts // capacity]] + cuts % capacity,
        np.diff(cuts, append=count * capacity),
        widest[np.searchsorted(ends, cuts, "right")],
    )
    return Pieces(*(np.concatenate([np.delete(old, loose), more]) for old, more in zip(pieces, new, strict=True)))


def best_fit(lengths: Ints, capacity: int) -> Ints:
    """Each piece's row: the longest goes first, to the fullest row that has room. Lengths are from 1 to `capacity`."""
    order = np.argsort(-lengths, kind="stable")
    sizes, counts = np.unique(lengths, return_counts=True)
    rooms: list[int] = []  # the free spaces that some row has, in order
    rows_by_room: dict[int, list[int]] = {}
    rows, taken, opened = list[int](), list[int](), 0
    for size, left in zip(sizes[::-1].tolist(), counts[::-1].tolist(), strict=True):
        while left:
            if (at := bisect_left(rooms, size)) == len(rooms):
                row, room, opened = opened, capacity, opened + 1
            else:
                room = rooms[at]
                row = rows_by_room[room].pop()
                if not rows_by_room[room]:
                    del rooms[at], rows_by_room[room]
            # The row that is best for one piece is best for the next of its size, so they go in together.
            count = min(left, room // size)
            rows.append(row)
            taken.append(count)
            left, room = left - count, room - count * size
            if room not in rows_by_room:
                insort(rooms, room)
            rows_by_room.setdefault(room, []).append(row)
    placed = np.empty(len(lengths), np.int64)
    placed[order] = np.repeat(rows, taken)
    return placed
