"""BPE: start from a word's bytes or characters, and keep merging the pair of lowest rank, leftmost first."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tokenmill.tasks.arrays import Bytes, Ints, Tokens
from tokenmill.tasks.encode.compiled.heap import heap_pop, heap_push
from tokenmill.tasks.encode.compiled.kernel import i64, inline, kernel
from tokenmill.tasks.encode.compiled.pairs import MISSING, PairMap, empty_pair_map, get_pair, put_pairs
from tokenmill.tasks.encode.compiled.trie import Trie, build_trie, longest_match
from tokenmill.tasks.encode.compiled.unicode import CODE_POINTS
from tokenmill.tasks.encode.compiled.utf8 import read_unit
from tokenmill.tasks.encode.config import BYTE_ALPHABET, BYTE_TOKENS, bytes_of

NO_MERGE = 2**63 - 1
LOW = 2**32 - 1
SHORT_WORD = 48  # up to here, searching the word for each merge is faster than a heap


class Bpe(NamedTuple):
    is_byte_level: bool
    unit_ids: Ints  # by byte or by code point, or MISSING
    fallback_ids: Ints  # by byte, for the characters that have no id
    unknown_id: int  # if MISSING, what has no id is left out
    fuses_unknown: bool
    merges: PairMap  # (id, id) -> rank << 32 | merged id
    whole_words: Trie  # under `ignore_merges`, the vocabulary


class Scratch(NamedTuple):
    merges: Ints  # by position: what the symbol there and the next would merge to
    before: Ints
    after: Ints
    heap: Ints  # rank << 32 | position


def build_bpe(model: Mapping[str, Any], *, is_byte_level: bool) -> Bpe:
    vocab = model["vocab"]
    ids = np.array([(vocab[a], vocab[b], vocab[a + b]) for a, b in model["merges"]], np.int64).reshape(-1, 3)
    lefts, rights, merged = ids.T.copy()
    merges = empty_pair_map(len(ids))
    put_pairs(merges, lefts, rights, np.arange(len(ids)) << 32 | merged)
    if is_byte_level:
        unit_ids = np.array([vocab.get(char, MISSING) for char in BYTE_ALPHABET], np.int32)
    else:
        unit_ids = np.full(CODE_POINTS, MISSING, np.int32)
        chars = [token for token in vocab if len(token) == 1]
        unit_ids[list(map(ord, chars))] = [vocab[char] for char in chars]
    spell = bytes_of if is_byte_level else str.encode
    return Bpe(
        is_byte_level=is_byte_level,
        unit_ids=unit_ids,
        fallback_ids=np.array(
            [vocab.get(token, MISSING) if model["byte_fallback"] else MISSING for token in BYTE_TOKENS]
        ),
        unknown_id=vocab.get(model["unk_token"], MISSING),
        fuses_unknown=model["fuse_unk"],
        merges=merges,
        whole_words=build_trie({spell(token): vocab[token] for token in (vocab if model["ignore_merges"] else ())}),
    )


def encode_bpe(bpe: Bpe, text: Bytes, offsets: Ints, out: Tokens) -> None:
    longest = int(np.diff(offsets).max(initial=0))
    links = np.empty(longest, np.int32), np.empty(longest, np.int32)
    # The heap starts with a pair a byte, and each merge takes one and adds at most two.
    _encode(bpe, text, offsets, Scratch(np.empty(longest, np.int64), *links, np.empty(2 * longest, np.int64)), out)


@kernel
def _encode(bpe: Bpe, text: Bytes, offsets: Ints, scratch: Scratch, out: Tokens) -> None:
    for word in range(len(offsets) - 1):
        symbols, start, end = out.ids[out.offsets[word] :], i64(offsets[word]), i64(offsets[word + 1])
        token, stop = longest_match(bpe.whole_words, text, start, end)
        if stop == end:
            symbols[0], count = token, 1
        else:
            count = _spell(bpe, text, start, end, symbols)
        for at in range(count - 1):
            scratch.merges[at] = _merge_of(bpe, symbols[at], symbols[at + 1])
        if count <= SHORT_WORD:
            count = _merge_by_search(bpe, symbols, count, scratch.merges)
        else:
            count = _merge_by_heap(bpe, symbols, count, scratch)
        out.offsets[word + 1] = out.offsets[word] + count


@inline
def _spell(bpe: Bpe, text: Bytes, at: int, end: int, symbols: Ints) -> int:
    """Write the symbols that merging starts from. An unknown one waits for the next known one, as in the reference."""
    count, is_waiting = 0, False
    while at < end:
        unit, after = read_unit(text, at, bpe.is_byte_level)
        if bpe.unit_ids[unit] != MISSING:
            if is_waiting:
                symbols[count], count, is_waiting = bpe.unknown_id, count + 1, False
            symbols[count], count = bpe.unit_ids[unit], count + 1
        elif _can_fall_back(bpe, text, at, after):
            for byte in range(at, after):
                symbols[count], count = bpe.fallback_ids[text[byte]], count + 1
        elif bpe.unknown_id != MISSING:
            if is_waiting and not bpe.fuses_unknown:
                symbols[count], count = bpe.unknown_id, count + 1
            is_waiting = True
        at = after
    if is_waiting:
        symbols[count], count = bpe.unknown_id, count + 1
    return count


@inline
def _can_fall_back(bpe: Bpe, text: Bytes, at: int, end: int) -> bool:
    while at < end and bpe.fallback_ids[text[at]] != MISSING:
        at += 1
    return at == end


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
        size = heap_pop(heap, size)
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
    return size if merge == NO_MERGE else heap_push(heap, size, merge & ~LOW | position)
