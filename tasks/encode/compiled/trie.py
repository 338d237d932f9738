"""A byte trie that finds the longest token starting at a position."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tokenmill.tasks.common.arrays import Bytes, Ints
from tokenmill.tasks.encode.compiled.kernel import i64, inline, kernel
from tokenmill.tasks.encode.compiled.pairs import MISSING, PairMap, empty_pair_map, get_pair, put_pair
from tokenmill.tasks.encode.compiled.spans import Spans, from_bytes


class Trie(NamedTuple):
    """A trie over bytes, with an integer value for each token."""

    edges: PairMap  # (node, byte) -> node, from the root 0
    values: Ints  # by node, or MISSING where no token ends


def build_trie(values: Mapping[bytes, int]) -> Trie:
    """Build a trie from each token's bytes and value."""
    words, numbers = from_bytes(list(values)), np.array(list(values.values()), np.int64)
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
def child_of(trie: Trie, node: int, byte: int) -> int:
    """The node that this byte leads to, or MISSING."""
    return get_pair(trie.edges, node, byte)


@inline
def value_of(trie: Trie, node: int) -> int:
    """The value of the token that ends at this node, or MISSING."""
    return i64(trie.values[node])


@inline
def find_longest_token(trie: Trie, text: Bytes, start: int, end: int) -> tuple[int, int]:
    """The value of the longest token at `start`, or MISSING, and where that token ends."""
    node, value, stop = 0, i64(MISSING), start
    for at in range(start, end):
        node = child_of(trie, node, text[at])
        if node == MISSING:
            break
        if value_of(trie, node) != MISSING:
            value, stop = value_of(trie, node), at + 1
    return value, stop
