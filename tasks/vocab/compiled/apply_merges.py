"""Look up the pairs of words, and apply one round's merges to them as the trainer did."""

import numpy as np

from tokenmill.tasks.common.arrays import Bools, Ints, Tokens
from tokenmill.tasks.encode.compiled.kernel import heap_pop, heap_push, i64, inline, kernel
from tokenmill.tasks.encode.compiled.trie import (
    MISSING,
    PairMap,
    empty_pair_map,
    get_pair,
    prefetch_pair_ahead,
    put_pair,
)
from tokenmill.tasks.vocab.word_files import has_next_token

NO_RANK = 2**31 - 1
LONGEST_SCANNED = 48  # tokens; scanning a longer word for each merge would take quadratic time
BEFORE, AFTER = 0, 1  # of a token's links
GONE = -1  # in place of a token that has been merged into the one before
STALE = -2  # the rank of a pair whose token has just changed


def build_pair_ranks(keys: Ints) -> PairMap:
    """Build a table from each pair to its place among these keys."""
    ranks = empty_pair_map(len(keys) + 1)
    _put_merge_ranks(ranks, np.array(keys, np.int64))
    return ranks


def starts_ranked_pair(ranks: PairMap, words: Tokens) -> Bools:
    """For each token, whether the table has the pair that starts with it."""
    flags = has_next_token(words)
    _flag_mergeable_places(ranks, words.ids, flags)
    return flags


def apply_merges(words: Tokens, ranks: PairMap, tokens: Ints) -> Tokens:
    """Apply the merges of `ranks` to words, in their order. `tokens` has the id that each merge makes."""
    ids, offsets = words.ids.copy(), words.offsets.copy()
    longest = words.lengths.max(initial=0)
    links = np.empty((longest + 1, 2), np.int32)
    _merge_all(ranks, tokens, ids, offsets, np.empty(longest, np.int32), links, np.empty(3 * longest, np.int64))
    return Tokens(ids[: offsets[-1]], offsets)


@kernel
def _put_merge_ranks(ranks: PairMap, keys: Ints) -> None:
    for rank in range(len(keys)):
        put_pair(ranks, keys[rank] >> 32, keys[rank] & 0xFFFFFFFF, rank)


@kernel
def _flag_mergeable_places(ranks: PairMap, ids: Ints, flags: Bools) -> None:
    for at in range(len(ids)):
        prefetch_pair_ahead(ranks, ids, at)
        flags[at] = flags[at] and get_pair(ranks, i64(ids[at]), i64(ids[at + 1])) != MISSING


@kernel
def _merge_all(
    ranks: PairMap, tokens: Ints, ids: Ints, offsets: Ints, pair_ranks: Ints, links: Ints, heap: Ints
) -> None:
    start = 0
    for word in range(len(offsets) - 1):
        size, own = offsets[word + 1] - start, ids[offsets[word] :]
        for at in range(size):
            prefetch_pair_ahead(ranks, ids, start + at)
            own[at], pair_ranks[at] = ids[start + at], STALE
        start += size
        if size > LONGEST_SCANNED:
            offsets[word + 1] = offsets[word] + _merge_by_heap(ranks, tokens, own, size, links, heap)
            continue
        rank = _next_rank(ranks, own, pair_ranks, size, -1)
        while rank != NO_RANK:
            size = _merge_rank_in_word(own, pair_ranks, size, rank, tokens[rank])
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
def _merge_rank_in_word(ids: Ints, pair_ranks: Ints, size: int, rank: int, token: int) -> int:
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


@inline
def _merge_by_heap(ranks: PairMap, tokens: Ints, ids: Ints, size: int, links: Ints, heap: Ints) -> int:
    """Merge a long word from a heap of each pair's rank and place, and return the word's new size."""
    count = 0
    for at in range(size):
        links[at, BEFORE], links[at, AFTER] = at - 1, at + 1
        count = _push_if_ranked(ranks, ids, at, at + 1, size, -1, heap, count)
    while count:
        rank, left = heap[0] >> 32, heap[0] & 0xFFFFFFFF
        count, right = heap_pop(heap, count), i64(links[left, AFTER])
        if ids[left] == GONE or right == size or get_pair(ranks, i64(ids[left]), i64(ids[right])) != rank:
            continue
        following = i64(links[right, AFTER])
        ids[left], ids[right], links[left, AFTER], links[following, BEFORE] = tokens[rank], GONE, following, left
        count = _push_if_ranked(ranks, ids, i64(links[left, BEFORE]), left, size, rank, heap, count)
        count = _push_if_ranked(ranks, ids, left, following, size, rank, heap, count)
    kept = 0
    for at in range(size):
        if ids[at] != GONE:
            ids[kept], kept = ids[at], kept + 1
    return kept


@inline
def _push_if_ranked(
    ranks: PairMap, ids: Ints, left: int, right: int, size: int, last: int, heap: Ints, count: int
) -> int:
    """Put the pair of two places on the heap, if a merge after `last` applies to it."""
    rank = get_pair(ranks, i64(ids[left]), i64(ids[right])) if left >= 0 and right < size else MISSING
    return heap_push(heap, count, i64(rank) << 32 | left) if rank != MISSING and rank > last else count
