"""A byte trie that finds the longest token at a position, and the hash table of pairs that holds its edges."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.tasks.common.arrays import Bytes, Ints
from tokenmill.tasks.encode.compiled.kernel import HASH_MULTIPLIER, i64, inline, kernel, prefetch
from tokenmill.tasks.encode.compiled.spans import Spans, spans_from_bytes

MISSING = -1
PREFETCHED_PAIRS = 24


class PairMap(NamedTuple):
    """An open-addressing hash table whose keys are pairs of 32-bit integers."""

    slots: NDArray[np.int64]  # key and value side by side, so that a lookup touches one cache line
    shift: np.uint64


def empty_pair_map(most: int) -> PairMap:
    """An empty table for up to `most` pairs."""
    bits = max(2 * most, 2).bit_length()  # under half full, since most lookups are for pairs that are not there
    return PairMap(np.full((2**bits, 2), MISSING, np.int64), np.uint64(64 - bits))


@inline
def _find_home_slot(pairs: PairMap, key: int) -> int:
    return i64((np.uint64(key) * HASH_MULTIPLIER) >> pairs.shift)


@inline
def prefetch_pair_ahead(pairs: PairMap, ids: Ints, at: int) -> None:
    """Start to fetch the slot of a pair that comes a little after `at`, in a pass over neighbouring ids."""
    if at + PREFETCHED_PAIRS + 1 < len(ids):
        key = i64(ids[at + PREFETCHED_PAIRS]) << 32 | i64(ids[at + PREFETCHED_PAIRS + 1])
        prefetch(pairs.slots, 2 * _find_home_slot(pairs, key))


@inline
def _find_pair_slot(pairs: PairMap, key: int) -> int:
    slot = _find_home_slot(pairs, key)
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


@inline
def add_to_pair(pairs: PairMap, left: int, right: int, amount: int) -> bool:
    """Add to the value of a pair, which starts at 0. Returns whether the pair is new."""
    key = i64(left) << 32 | i64(right)
    slot = _find_pair_slot(pairs, key)
    is_new: bool = pairs.slots[slot, 0] == MISSING
    pairs.slots[slot, 0], pairs.slots[slot, 1] = key, (0 if is_new else pairs.slots[slot, 1]) + amount
    return is_new


class Trie(NamedTuple):
    """A trie over bytes, with an integer value for each token."""

    edges: PairMap  # (node, byte) -> node, from the root 0
    values: Ints  # by node, or MISSING where no token ends


def build_trie(values: Mapping[bytes, int]) -> Trie:
    """Build a trie from each token's bytes and value."""
    words, numbers = spans_from_bytes(list(values)), np.array(list(values.values()), np.int64)
    # A first build with a node for every byte tells how few nodes the shared prefixes leave.
    nodes = len(words.text)
    for _ in range(2):
        trie = Trie(empty_pair_map(nodes), np.full(nodes, MISSING, np.int32))
        nodes = _insert_tokens(trie, words, numbers)
    return trie


@kernel
def _insert_tokens(trie: Trie, words: Spans, values: Ints) -> int:
    nodes = 1
    for word in range(len(values)):
        node = 0
        for at in range(words.starts[word], words.ends[word]):
            child = get_pair(trie.edges, node, words.text[at])
            if child == MISSING:
                child, nodes = nodes, nodes + 1
                put_pair(trie.edges, node, words.text[at], child)
            node = child
        trie.values[node] = values[word]
    return nodes


@inline
def get_trie_child(trie: Trie, node: int, byte: int) -> int:
    """The node that this byte leads to, or MISSING."""
    return get_pair(trie.edges, node, byte)


@inline
def get_trie_value(trie: Trie, node: int) -> int:
    """The value of the token that ends at this node, or MISSING."""
    return i64(trie.values[node])


@inline
def find_longest_token(trie: Trie, text: Bytes, start: int, end: int) -> tuple[int, int]:
    """The value of the longest token at `start`, or MISSING, and where that token ends."""
    node, value, stop = 0, i64(MISSING), start
    for at in range(start, end):
        node = get_trie_child(trie, node, text[at])
        if node == MISSING:
            break
        if get_trie_value(trie, node) != MISSING:
            value, stop = get_trie_value(trie, node), at + 1
    return value, stop
