"""Byte-level BPE: start from a word's bytes, and keep merging the pair of lowest rank, leftmost first."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tokenmill.tasks.arrays import Bytes, Ints, Tokens
from tokenmill.tasks.encode.compiled.kernel import i64, inline, kernel
from tokenmill.tasks.encode.compiled.pairs import MISSING, PairMap, empty_pair_map, get_pair, put_pairs

NO_MERGE = 2**63 - 1
LOW = 2**32 - 1
SHORT_WORD = 48  # up to here, searching the word for each merge is faster than a heap


class Bpe(NamedTuple):
    byte_ids: Ints  # MISSING for a byte that the vocabulary lacks, which is left out
    merges: PairMap  # (id, id) -> rank << 32 | merged id


class Scratch(NamedTuple):
    merges: Ints  # by position: what the symbol there and the next would merge to
    before: Ints
    after: Ints
    heap: Ints  # rank << 32 | position


def byte_alphabet() -> list[str]:
    """The character that stands for each byte: itself if it is printable, else the next one from U+0100."""
    spare = iter(range(0x100, 0x200))
    return [chr(b if 0x21 <= b <= 0x7E or (b >= 0xA1 and b != 0xAD) else next(spare)) for b in range(256)]


def build_bpe(model: Mapping[str, Any]) -> Bpe:
    vocab = model["vocab"]
    ids = np.array([(vocab[a], vocab[b], vocab[a + b]) for a, b in model["merges"]], np.int64).reshape(-1, 3)
    lefts, rights, merged = ids.T.copy()
    merges = empty_pair_map(len(ids))
    put_pairs(merges, lefts, rights, np.arange(len(ids)) << 32 | merged)
    return Bpe(np.array([vocab.get(char, MISSING) for char in byte_alphabet()], np.int64), merges)


def encode_bpe(bpe: Bpe, text: Bytes, offsets: Ints, out: Tokens) -> None:
    longest = int(np.diff(offsets).max(initial=0))
    links = np.empty(longest, np.int32), np.empty(longest, np.int32)
    # The heap starts with a pair a byte, and each merge takes one and adds at most two.
    _encode(bpe, text, offsets, Scratch(np.empty(longest, np.int64), *links, np.empty(2 * longest, np.int64)), out)


@kernel
def _encode(bpe: Bpe, text: Bytes, offsets: Ints, scratch: Scratch, out: Tokens) -> None:
    for word in range(len(offsets) - 1):
        symbols, count = out.ids[out.offsets[word] :], 0
        for at in range(offsets[word], offsets[word + 1]):
            if bpe.byte_ids[text[at]] != MISSING:
                symbols[count] = bpe.byte_ids[text[at]]
                count += 1
        for at in range(count - 1):
            scratch.merges[at] = _merge_of(bpe, symbols[at], symbols[at + 1])
        if count <= SHORT_WORD:
            count = _merge_by_search(bpe, symbols, count, scratch.merges)
        else:
            count = _merge_by_heap(bpe, symbols, count, scratch)
        out.offsets[word + 1] = out.offsets[word] + count


@inline
def _merge_of(bpe: Bpe, left: int, right: int) -> int:
    merge = get_pair(bpe.merges, left, right)
    return NO_MERGE if merge == MISSING else merge


@inline
def _merge_by_search(bpe: Bpe, symbols: Ints, count: int, merges: Ints) -> int:
    while True:
        best, at = NO_MERGE, 0
        for position in range(count - 1):
            if merges[position] < best:
                best, at = merges[position], position
        if best == NO_MERGE:
            return count
        count -= 1
        for position in range(at + 1, count):
            symbols[position], merges[position] = symbols[position + 1], merges[position + 1]
        symbols[at] = best & LOW
        if at > 0:
            merges[at - 1] = _merge_of(bpe, symbols[at - 1], symbols[at])
        if at + 1 < count:
            merges[at] = _merge_of(bpe, symbols[at], symbols[at + 1])


@inline
def _merge_by_heap(bpe: Bpe, symbols: Ints, count: int, scratch: Scratch) -> int:
    """The same merges in O(n log n), over a linked list."""
    merges, before, after, heap = scratch
    merges[count - 1], size = NO_MERGE, 0
    for at in range(count):
        before[at], after[at] = at - 1, at + 1
        size = _offer(heap, size, merges[at], at)
    while size:
        rank, at = heap[0] >> 32, heap[0] & LOW
        size = _pop(heap, size)
        if merges[at] >> 32 != rank:
            continue  # a neighbour has merged since this pair was offered
        gone = after[at]
        symbols[at], after[at] = merges[at] & LOW, after[gone]
        merges[at] = merges[gone] = NO_MERGE
        if after[at] < count:
            before[after[at]] = at
            merges[at] = _merge_of(bpe, symbols[at], symbols[after[at]])
            size = _offer(heap, size, merges[at], at)
        if before[at] >= 0:
            merges[before[at]] = _merge_of(bpe, symbols[before[at]], symbols[at])
            size = _offer(heap, size, merges[before[at]], before[at])
    kept = at = 0
    while at < count:
        symbols[kept] = symbols[at]
        kept, at = kept + 1, i64(after[at])
    return kept


@inline
def _offer(heap: Ints, size: int, merge: int, position: int) -> int:
    if merge == NO_MERGE:
        return size
    entry, at = merge & ~LOW | position, size
    while at and heap[(at - 1) >> 1] > entry:
        heap[at], at = heap[(at - 1) >> 1], (at - 1) >> 1
    heap[at] = entry
    return size + 1


@inline
def _pop(heap: Ints, size: int) -> int:
    size -= 1
    entry, at, child = heap[size], 0, 1
    while child < size:
        if child + 1 < size and heap[child + 1] < heap[child]:
            child += 1
        if entry <= heap[child]:
            break
        heap[at], at, child = heap[child], child, 2 * child + 1
    heap[at] = entry
    return size
