"""Best fit decreasing: place the longest piece first, each in the fullest row that still has room for it."""

from bisect import bisect_left, insort

import numpy as np

from tokenmill.tasks.arrays import Ints


def best_fit(lengths: Ints, capacity: int) -> Ints:
    """Each piece's row. Lengths are from 1 to `capacity`."""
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
