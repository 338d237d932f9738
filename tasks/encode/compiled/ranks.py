"""A BPE's merges, in a cuckoo table: a pair is in one of two slots, so a lookup has no branch to guess wrong."""

from typing import NamedTuple

import numpy as np

from tokenmill.tasks.arrays import Ints
from tokenmill.tasks.encode.compiled.kernel import OTHER_SPREAD, SPREAD, i64, inline, kernel
from tokenmill.tasks.encode.compiled.recipe import BPE_BITS

NO_RANK = NO_SYMBOL = 2**BPE_BITS - 1
EMPTY = 2**63 - 1
MOST_EVICTIONS = 500


class Ranks(NamedTuple):
    """The rank of each pair that a BPE merges, and the id that each merge gives."""

    slots: Ints  # the left id, the right id and the rank, in BPE_BITS each
    shift: np.uint64
    merged: Ints  # the new id, by rank


def build_ranks(lefts: Ints, rights: Ints, merged: Ints) -> Ranks:
    """Build the table from each merge's left, right and merged id, in the order of their ranks."""
    entries = (((lefts << BPE_BITS) | rights) << BPE_BITS) | np.arange(len(merged))
    bits = (9 * len(merged) // 4 + 1).bit_length()  # such a table must be under half full
    while True:
        ranks = Ranks(np.full(2**bits, EMPTY), np.uint64(64 - bits), merged.astype(np.int32))
        if _insert(ranks, entries):
            return ranks
        bits += 1


@inline
def _slots_of(ranks: Ranks, pair: int) -> tuple[int, int]:
    return i64(np.uint64(pair) * SPREAD >> ranks.shift), i64(np.uint64(pair) * OTHER_SPREAD >> ranks.shift)


@inline
def rank_of(ranks: Ranks, left: int, right: int) -> int:
    """The rank of the merge of two ids, or NO_RANK."""
    pair = i64(left) << BPE_BITS | i64(right)
    first, second = _slots_of(ranks, pair)
    # Only the pair's own slot is left with nothing but a rank.
    return min(i64(ranks.slots[first]) ^ pair << BPE_BITS, i64(ranks.slots[second]) ^ pair << BPE_BITS, NO_RANK)


@kernel
def _insert(ranks: Ranks, entries: Ints) -> bool:
    """False if the table is too tight. Of two merges of one pair, the later counts."""
    for entry in entries[::-1]:
        pair, slot, evictions = entry >> BPE_BITS, -1, 0
        is_placed = rank_of(ranks, pair >> BPE_BITS, pair & NO_SYMBOL) != NO_RANK
        while not is_placed:
            first, second = _slots_of(ranks, entry >> BPE_BITS)
            slot, evictions = second if first == slot else first, evictions + 1
            entry, ranks.slots[slot] = ranks.slots[slot], entry
            is_placed = entry == EMPTY
            if evictions > MOST_EVICTIONS:
                return False
    return True
