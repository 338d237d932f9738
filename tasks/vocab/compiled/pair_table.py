"""The pairs that may be merged next, each with its count and the places where it stands.

Most pairs are too rare ever to be merged, so only those above a floor are held. That is exact: a pair's count
never grows once its newer token has been made, so one under the floor stays there. When the table is full, or its
best pair has sunk to the floor, it is filled anew from the cells.

The pairs of one token differ only in their other token, so they are tallied in a plain array by its id, with no
hashing. After a merge that is done for the new token. To fill the whole table it is done for every token.
"""

from typing import NamedTuple

import numpy as np

from tokenmill.tasks.common.arrays import Ints
from tokenmill.tasks.encode.compiled.kernel import HASH_MULTIPLIER, i64, inline, kernel, prefetch
from tokenmill.tasks.vocab.compiled.cells import BORDER, WordCells, next_token_cell, previous_token_cell, word_count_at

EMPTY = -1
KEY, COUNT, START, STOP = range(4)  # of a slot
PAIRS, PLACES, FLOOR_COUNT, FLOOR_KEY = range(4)  # of `state`
AHEAD = 16  # places, whose cells are fetched while earlier ones are worked on
LEFT, RIGHT = 0, 1
NO_ROW = -1
WEIGHT, CURSOR = 0, 1  # of a row: first how many places it has, then where the next one goes


class PairHeap(NamedTuple):
    """A binary heap of pairs, each as its count and its key."""

    entries: Ints  # rows of count and key
    size: Ints  # one number, in an array so that kernels can change it


def empty_pair_heap(most: int) -> PairHeap:
    """An empty heap for up to `most` pairs."""
    return PairHeap(np.empty((most + 1, 2), np.int64), np.zeros(1, np.int64))


@inline
def pair_outranks(count: int, key: int, other_count: int, other_key: int) -> bool:
    """Whether one pair comes before another: by a higher count, or else by a smaller key."""
    return count > other_count or (count == other_count and key < other_key)


@inline
def push_pair(heap: PairHeap, count: int, key: int) -> None:
    """Add a pair to the heap."""
    entries, at = heap.entries, heap.size[0]
    heap.size[0] += 1
    while at and pair_outranks(count, key, entries[(at - 1) >> 1, 0], entries[(at - 1) >> 1, 1]):
        entries[at, 0], entries[at, 1] = entries[(at - 1) >> 1, 0], entries[(at - 1) >> 1, 1]
        at = (at - 1) >> 1
    entries[at, 0], entries[at, 1] = count, key


@inline
def replace_best_pair(heap: PairHeap, count: int, key: int) -> None:
    """Replace the best pair with this one, and restore the heap's order."""
    entries, size, at, child = heap.entries, heap.size[0], 0, 1
    while child < size:
        child += child + 1 < size and pair_outranks(
            entries[child + 1, 0], entries[child + 1, 1], entries[child, 0], entries[child, 1]
        )
        if not pair_outranks(entries[child, 0], entries[child, 1], count, key):
            break
        entries[at, 0], entries[at, 1] = entries[child, 0], entries[child, 1]
        at, child = child, 2 * child + 1
    entries[at, 0], entries[at, 1] = count, key


@inline
def drop_best_pair(heap: PairHeap) -> None:
    """Remove the best pair."""
    heap.size[0] -= 1
    replace_best_pair(heap, heap.entries[heap.size[0], 0], heap.entries[heap.size[0], 1])


class PairTable(NamedTuple):
    """A hash table of pairs, with the places of each, and a heap that finds the best."""

    slots: Ints
    shift: np.uint64
    places: Ints  # a pair stands at places[start:stop], in order, or did so once
    heap: PairHeap  # its counts may be too high, and are corrected as they reach the top
    state: Ints


def empty_pair_table(most_pairs: int, most_places: int) -> PairTable:
    """A table for at least this many pairs and places. `refill_pair_table` must fill it before it is used."""
    bits = (3 * most_pairs // 2).bit_length()
    slots, places = np.empty((2**bits, 4), np.int64), np.empty(most_places, np.int32)
    return PairTable(slots, np.uint64(64 - bits), places, empty_pair_heap(2**bits * 2 // 3), np.zeros(4, np.int64))


@inline
def pair_key(left: int, right: int) -> int:
    """A pair of ids as one integer."""
    return i64(left) << 32 | i64(right)


@inline
def hash_to_slot(table: PairTable, key: int) -> int:
    """The first slot to try for a key."""
    return i64((np.uint64(key) * HASH_MULTIPLIER) >> table.shift)


@inline
def find_pair_slot(table: PairTable, key: int) -> int:
    """The pair's slot, or the empty one where it belongs."""
    slot = hash_to_slot(table, key)
    while table.slots[slot, KEY] != key and table.slots[slot, KEY] != EMPTY:
        slot = (slot + 1) & (len(table.slots) - 1)
    return slot


@inline
def is_above_floor(table: PairTable, count: int, key: int) -> bool:
    """Whether a pair outranks the floor, and so belongs in the table."""
    return pair_outranks(count, key, table.state[FLOOR_COUNT], table.state[FLOOR_KEY])


@inline
def has_room_for_pair(table: PairTable, places: int) -> bool:
    """Whether the table can take one more pair with this many places."""
    has_slot = i64(table.state[PAIRS]) < len(table.heap.entries) - 1
    return has_slot and i64(table.state[PLACES]) + places <= len(table.places)


@inline
def add_pair(table: PairTable, key: int, count: int, places: int) -> int:
    """Add a pair that is new, and return where the caller is to write its places."""
    slot, start = find_pair_slot(table, key), i64(table.state[PLACES])
    table.slots[slot, KEY], table.slots[slot, COUNT] = key, count
    table.slots[slot, START], table.slots[slot, STOP] = start, start + places
    table.state[PAIRS] += 1
    table.state[PLACES] += places
    push_pair(table.heap, count, key)
    return start


@inline
def pop_best_pair(table: PairTable) -> int:
    """Take the best pair off the heap, and return its slot, or EMPTY if none is above the floor."""
    heap = table.heap
    while heap.size[0]:
        key = heap.entries[0, 1]
        slot = find_pair_slot(table, key)
        count = table.slots[slot, COUNT]
        if count == heap.entries[0, 0]:
            drop_best_pair(heap)
            return slot
        if is_above_floor(table, count, key):
            replace_best_pair(heap, count, key)
        else:
            drop_best_pair(heap)
    return EMPTY


class NeighbourTally(NamedTuple):
    """Scratch space for summing the pairs of one token, with a row for each neighbour and side."""

    rows: Ints  # by 2 * the neighbour's id + its side; all zero between uses
    touched: Ints
    longest: int  # `max_token_length`


def empty_tally(tokens: int, longest: int) -> NeighbourTally:
    """An empty tally for a vocabulary of up to this many tokens."""
    return NeighbourTally(np.zeros((2 * tokens, 2), np.int64), np.empty(2 * tokens, np.int32), longest)


@inline
def tally_pair(tally: NeighbourTally, touched: int, row: int, count: int) -> int:
    """Add one place and its count to a row, and return how many rows have now been touched."""
    if row == NO_ROW:
        return touched
    if not tally.rows[row, CURSOR]:
        tally.touched[touched], touched = row, touched + 1
    tally.rows[row, WEIGHT] += count
    tally.rows[row, CURSOR] += 1
    return touched


@inline
def tallied_pair_key(row: int, left: int, right: int) -> int:
    """The key of a row's pair: its left neighbour and `left`, or `right` and its right neighbour."""
    return pair_key(right, row >> 1) if row & 1 == RIGHT else pair_key(row >> 1, left)


@inline
def clear_tally(tally: NeighbourTally, touched: int) -> None:
    """Set the rows that were touched back to zero."""
    for row in tally.touched[:touched]:
        tally.rows[row, WEIGHT] = tally.rows[row, CURSOR] = 0


@inline
def _tally_row(ids: Ints, left: int, side: int, longest: int) -> int:
    """The tally's row for the pair that starts at `left`, or NO_ROW.

    As in the reference, a pair of two characters counts whatever the limit on length.
    """
    right = next_token_cell(ids, left)
    if ids[right] == BORDER or (longest < BORDER and next_token_cell(ids, right) - left >= max(longest, 3)):
        return NO_ROW
    return 2 * i64(ids[right if side == RIGHT else left]) + side


@inline
def _left_tally_row(ids: Ints, at: int, longest: int) -> int:
    """The tally's row for the pair that ends with the token at `at`, or NO_ROW.

    If the left neighbour is the same token, the pair is left out, since that neighbour counts it on its right.
    """
    left = previous_token_cell(ids, at)
    return NO_ROW if ids[left] == BORDER or ids[left] == ids[at] else _tally_row(ids, left, LEFT, longest)


@inline
def _tally_neighbours(cells: WordCells, places: Ints, both_sides: bool, tally: NeighbourTally) -> int:
    touched = 0
    for number in range(len(places)):
        prefetch(cells.ids, places[min(number + AHEAD, len(places) - 1)])
        at = i64(places[number])
        count = word_count_at(cells, at)
        touched = tally_pair(tally, touched, _tally_row(cells.ids, at, RIGHT, tally.longest), count)
        if both_sides:
            touched = tally_pair(tally, touched, _left_tally_row(cells.ids, at, tally.longest), count)
    return touched


@kernel
def index_token_pairs(
    token: int, places: Ints, both_sides: bool, cells: WordCells, table: PairTable, tally: NeighbourTally
) -> bool:
    """Add a token's pairs that are above the floor to the table.

    `places` are all those of the token, in order. False if the table is full, and must be filled anew.
    """
    touched, fits = _tally_neighbours(cells, places, both_sides, tally), True
    for row in tally.touched[:touched]:
        if is_above_floor(table, tally.rows[row, WEIGHT], tallied_pair_key(row, token, token)):
            prefetch(table.slots, 4 * hash_to_slot(table, tallied_pair_key(row, token, token)))
    for row in tally.touched[:touched]:
        key, count, size = tallied_pair_key(row, token, token), tally.rows[row, WEIGHT], tally.rows[row, CURSOR]
        is_wanted = is_above_floor(table, count, key)
        fits = fits and (not is_wanted or has_room_for_pair(table, size))
        tally.rows[row, CURSOR] = add_pair(table, key, count, size) if is_wanted and fits else EMPTY
    for number in range(len(places)):
        prefetch(cells.ids, places[min(number + AHEAD, len(places) - 1)])
        at = i64(places[number])
        _record_place(table, tally, _tally_row(cells.ids, at, RIGHT, tally.longest), at)
        if both_sides:
            _record_place(
                table, tally, _left_tally_row(cells.ids, at, tally.longest), previous_token_cell(cells.ids, at)
            )
    clear_tally(tally, touched)
    return fits


@inline
def _record_place(table: PairTable, tally: NeighbourTally, row: int, at: int) -> None:
    if row != NO_ROW and tally.rows[row, CURSOR] != EMPTY:
        table.places[tally.rows[row, CURSOR]] = at
        tally.rows[row, CURSOR] += 1


def refill_pair_table(table: PairTable, cells: WordCells, tally: NeighbourTally, tokens: int) -> None:
    """Fill a third of the table with the best pairs, which leaves the rest for those that merges will make."""
    ends = np.zeros(tokens + 1, np.int64)
    _count_places(cells.ids, ends[1:])
    np.cumsum(ends, out=ends)
    # The table's places have room for twice the cells, and the far half serves for sorting them by token.
    by_token = table.places[len(table.places) - ends[-1] :]
    _sort_places(cells.ids, ends.copy(), by_token)
    table.slots[:, KEY], table.state[:], table.heap.size[:] = EMPTY, 0, 0
    if tokens**2 > (most := len(table.heap.entries) // 3):
        _set_floor(cells, by_token, ends, most, table, tally)
    _index_all_pairs(cells, by_token, ends, table, tally)


@kernel
def _count_places(ids: Ints, sizes: Ints) -> None:
    at = 0
    while at < len(ids) - 1:
        if ids[at] != BORDER:
            sizes[ids[at]] += 1
        at = next_token_cell(ids, at)


@kernel
def _sort_places(ids: Ints, cursors: Ints, by_token: Ints) -> None:
    at = 0
    while at < len(ids) - 1:
        if ids[at] != BORDER:
            by_token[cursors[ids[at]]] = at
            cursors[ids[at]] += 1
        at = next_token_cell(ids, at)


@kernel
def _set_floor(
    cells: WordCells, by_token: Ints, ends: Ints, most: int, table: PairTable, tally: NeighbourTally
) -> None:
    """Set the floor so that `most` pairs lie above it. With its numbers negated, the heap shows the worst of those."""
    heap = table.heap
    for token in range(len(ends) - 1):
        touched = _tally_neighbours(cells, by_token[ends[token] : ends[token + 1]], False, tally)
        for row in tally.touched[:touched]:
            count, key = tally.rows[row, WEIGHT], tallied_pair_key(row, token, token)
            if heap.size[0] <= most:
                push_pair(heap, -count, -key)
            elif pair_outranks(count, key, -heap.entries[0, 0], -heap.entries[0, 1]):
                replace_best_pair(heap, -count, -key)
        clear_tally(tally, touched)
    if heap.size[0] > most:
        table.state[FLOOR_COUNT], table.state[FLOOR_KEY] = -heap.entries[0, 0], -heap.entries[0, 1]
    heap.size[0] = 0


@kernel
def _index_all_pairs(cells: WordCells, by_token: Ints, ends: Ints, table: PairTable, tally: NeighbourTally) -> None:
    for token in range(len(ends) - 1):
        index_token_pairs(token, by_token[ends[token] : ends[token + 1]], False, cells, table, tally)
