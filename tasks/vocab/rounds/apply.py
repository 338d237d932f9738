"""Look up the pairs of words, and apply one round's merges to them as the trainer did."""

import numpy as np

from tokenmill.tasks.arrays import Flags, Ints, Tokens
from tokenmill.tasks.encode.compiled.kernel import i64, inline, kernel
from tokenmill.tasks.encode.compiled.pairs import MISSING, PairMap, empty_pair_map, get_pair, put_pair

NO_RANK = 2**31 - 1
STALE = -2  # the rank of a pair whose token has just changed


def ranks_of(keys: Ints) -> PairMap:
    """A table from each pair to its place among these keys."""
    ranks = empty_pair_map(len(keys) + 1)
    _put_all(ranks, np.array(keys, np.int64))
    return ranks


def has_pair(words: Tokens) -> Flags:
    """For each token, whether another follows it in its word."""
    flags = np.ones(len(words.ids), np.bool_)
    flags[words.offsets[1:] - 1] = False
    return flags


def has_pair_in(ranks: PairMap, words: Tokens) -> Flags:
    """For each token, whether the table has the pair that starts with it."""
    flags = has_pair(words)
    _keep_known(ranks, words.ids, flags)
    return flags


def merged(words: Tokens, ranks: PairMap, tokens: Ints) -> Tokens:
    """The words after the merges of `ranks`, in their order. `tokens` has the id that each of them makes."""
    ids, offsets = words.ids.copy(), words.offsets.copy()
    _merge_all(ranks, tokens, ids, offsets, np.empty(words.lengths.max(initial=0), np.int32))
    return Tokens(ids[: offsets[-1]], offsets)


@kernel
def _put_all(ranks: PairMap, keys: Ints) -> None:
    for rank in range(len(keys)):
        put_pair(ranks, keys[rank] >> 32, keys[rank] & 0xFFFFFFFF, rank)


@kernel
def _keep_known(ranks: PairMap, ids: Ints, flags: Flags) -> None:
    for at in range(len(ids)):
        flags[at] = flags[at] and get_pair(ranks, i64(ids[at]), i64(ids[at + 1])) != MISSING


@kernel
def _merge_all(ranks: PairMap, tokens: Ints, ids: Ints, offsets: Ints, pair_ranks: Ints) -> None:
    start = 0
    for word in range(len(offsets) - 1):
        size, own = offsets[word + 1] - start, ids[offsets[word] :]
        for at in range(size):
            own[at], pair_ranks[at] = ids[start + at], STALE
        start += size
        rank = _next_rank(ranks, own, pair_ranks, size, -1)
        while rank != NO_RANK:
            size = _join(own, pair_ranks, size, rank, tokens[rank])
            rank = _next_rank(ranks, own, pair_ranks, size, rank)
        offsets[word + 1] = offsets[word] + size


@inline
def _next_rank(ranks: PairMap, ids: Ints, pair_ranks: Ints, size: int, last: int) -> int:
    """The first merge after `last` that applies to the word. A pair that arises after its turn waits a round."""
    best = NO_RANK
    for at in range(size - 1):
        if pair_ranks[at] == STALE:
            rank = get_pair(ranks, i64(ids[at]), i64(ids[at + 1]))
            pair_ranks[at] = rank if rank != MISSING and rank > last else NO_RANK
        best = min(best, i64(pair_ranks[at]))
    return best


@inline
def _join(ids: Ints, pair_ranks: Ints, size: int, rank: int, token: int) -> int:
    """Merge the pairs of one rank from left to right, and return the word's new size."""
    kept = at = 0
    while at < size:
        if at + 1 < size and pair_ranks[at] == rank:
            ids[kept], pair_ranks[kept], pair_ranks[max(kept - 1, 0)] = token, STALE, STALE
            at += 1
        else:
            ids[kept], pair_ranks[kept] = ids[at], pair_ranks[at]
        kept, at = kept + 1, at + 1
    return kept
