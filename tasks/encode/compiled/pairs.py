"""A hash table from two integers to one. It holds the edges of a trie."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.tasks.encode.compiled.kernel import SPREAD, i64, inline

MISSING = -1


class PairMap(NamedTuple):
    """An open-addressing hash table whose keys are pairs of 32-bit integers."""

    slots: NDArray[np.int64]  # key and value side by side, so that a lookup touches one cache line
    shift: np.uint64


def empty_pair_map(most: int) -> PairMap:
    """An empty table for up to `most` pairs."""
    bits = max(2 * most, 2).bit_length()  # under half full, since most lookups are for pairs that are not there
    return PairMap(np.full((2**bits, 2), MISSING, np.int64), np.uint64(64 - bits))


@inline
def _find_pair_slot(pairs: PairMap, key: int) -> int:
    slot = i64((np.uint64(key) * SPREAD) >> pairs.shift)
    # One test for both ways to stop, since no processor can guess which of them it will be.
    while min(pairs.slots[slot, 0] ^ key, pairs.slots[slot, 0] + 1) > 0:
        slot = (slot + 1) & (len(pairs.slots) - 1)
    return slot


@inline
def get_pair(pairs: PairMap, left: int, right: int) -> int:
    """The value of a pair, or MISSING."""
    return i64(pairs.slots[_find_pair_slot(pairs, i64(left) << 32 | i64(right)), 1])


@inline
def put_pair(pairs: PairMap, left: int, right: int, value: int) -> None:
    """Set the value of a pair."""
    key = i64(left) << 32 | i64(right)
    slot = _find_pair_slot(pairs, key)
    pairs.slots[slot, 0], pairs.slots[slot, 1] = key, value
