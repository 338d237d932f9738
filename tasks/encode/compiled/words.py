"""Number the distinct words of a text: the first new word gets 0, the next 1, and so on."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.tasks.common.arrays import Bytes, Ints
from tokenmill.tasks.encode.compiled.kernel import (
    HASH_MULTIPLIER,
    SECOND_HASH_MULTIPLIER,
    VECTOR_BYTES,
    copy_vector,
    i64,
    inline,
    kernel,
    kernel_callable,
    load_u64,
    prefetch,
)
from tokenmill.tasks.encode.compiled.spans import SLACK, Spans, spans_from_bytes

# A slot is two machine words: a word's first 8 bytes; then, from the low end, its next 4, its length up to 13, and
# its number + 1. Most words are therefore compared without leaving the slot's cache line.
INLINE_BYTES = 12
LONG = INLINE_BYTES + 1
NUMBER_SHIFT, KEY_MASK = np.uint64(40), np.uint64(2**40 - 1)
# By length: which bits of the two halves belong to the word.
FIRST_BYTES = np.array([2 ** (8 * min(count, 8)) - 1 for count in range(LONG + 1)], np.uint64)
NEXT_BYTES = np.array([2 ** (8 * min(max(count - 8, 0), 4)) - 1 for count in range(LONG + 1)], np.uint64)
BLOCK_WORDS = 256  # words


class WordTable(NamedTuple):
    """A hash table of a fixed size from words to their numbers, which also stores each word's bytes."""

    slots: NDArray[np.uint64]
    shift: np.uint64
    text: Bytes  # word n is text[offsets[n] : offsets[n + 1]]
    offsets: Ints


class WordKeyScratch(NamedTuple):
    """Scratch space for the hash keys of up to BLOCK_WORDS words."""

    heads: NDArray[np.uint64]
    tails: NDArray[np.uint64]
    unresolved: Ints  # the words that the first slot has not settled


def empty_word_table(most_words: int, most_bytes: int) -> WordTable:
    """An empty table for up to this many words and bytes."""
    bits = (3 * most_words // 2).bit_length()
    text, offsets = np.empty(most_bytes + SLACK, np.uint8), np.zeros(most_words + 1, np.int32)
    return WordTable(np.zeros((2**bits, 2), np.uint64), np.uint64(64 - bits), text, offsets)


def build_word_table(distinct: Sequence[bytes], more_words: int = 0, more_bytes: int = 0) -> WordTable:
    """A table that numbers these words in order, with room for `more_words` and `more_bytes`."""
    words = spans_from_bytes(distinct)
    table = empty_word_table(len(distinct) + more_words + 1, len(words.text) + more_bytes)
    intern_words(table, 0, words, np.empty(len(distinct), np.int32))
    return table


@kernel_callable
def has_room(table: WordTable, known: int, words: int, size: int) -> bool:
    """Whether a table that holds `known` words can take `words` more, of `size` bytes in all."""
    return known + words < len(table.offsets) and int(table.offsets[known]) + size + SLACK <= len(table.text)


def intern_words(table: WordTable, known: int, words: Spans, numbers: Ints) -> int:
    """Fill `numbers`, and return how many words the table now knows. The caller has checked that they fit.

    A span that is no word keeps its mark as its number.
    """
    keys = WordKeyScratch(
        np.empty(BLOCK_WORDS, np.uint64), np.empty(BLOCK_WORDS, np.uint64), np.empty(BLOCK_WORDS, np.int32)
    )
    return _intern_words(table, known, words, numbers, keys)


@kernel
def _intern_words(table: WordTable, known: int, words: Spans, numbers: Ints, keys: WordKeyScratch) -> int:
    """Number the words. Most are short and in the first slot that they try, which takes no branch."""
    for first in range(0, len(words.starts), BLOCK_WORDS):
        count, left = min(BLOCK_WORDS, len(words.starts) - first), 0
        for at in range(count):
            start = i64(words.starts[first + at])
            head, tail = _make_word_key(
                words.text, max(start, 0), words.ends[first + at] - start if start >= 0 else LONG
            )
            keys.heads[at], keys.tails[at], numbers[first + at] = head, tail, _hash_word_key(head, tail) >> table.shift
            prefetch(table.slots, 2 * i64(numbers[first + at]))
        for at in range(count):
            slot, tail = numbers[first + at], keys.tails[at]
            rest = table.slots[slot, 1]
            numbers[first + at], keys.unresolved[left] = i64(rest >> NUMBER_SHIFT) - 1, first + at
            differs = (table.slots[slot, 0] ^ keys.heads[at]) | (rest & KEY_MASK ^ tail)
            left += (differs != 0) | (i64(tail) >= LONG << 32)
        for word in keys.unresolved[:left]:
            start = numbers[word] = words.starts[word]
            if start >= 0:
                numbers[word] = _find_home_slot(table, words.text, start, words.ends[word] - start)
                prefetch(table.slots, 2 * numbers[word])
        _prefetch_stored_words(table, numbers, keys.unresolved[:left])
        for word in keys.unresolved[:left]:
            start = i64(words.starts[word])
            if start >= 0:
                numbers[word] = _find_or_add_word(
                    table, known, i64(numbers[word]), words.text, start, words.ends[word] - start
                )
                known += numbers[word] == known
    return known


@inline
def _prefetch_stored_words(table: WordTable, slots: Ints, words: Ints) -> None:
    """Fetch the bytes of the word that each of these has in its slot. A long one is about to be compared with them."""
    for word in words:
        prefetch(table.offsets, i64(table.slots[max(slots[word], 0), 1] >> NUMBER_SHIFT) - 1)
    for word in words:
        number = i64(table.slots[max(slots[word], 0), 1] >> NUMBER_SHIFT) - 1
        prefetch(table.text, table.offsets[max(number, 0)] + INLINE_BYTES)


@inline
def intern_word(table: WordTable, known: int, text: Bytes, start: int, length: int) -> int:
    """The word's number. A new word is added, and gets the number `known`."""
    return _find_or_add_word(table, known, _find_home_slot(table, text, start, length), text, start, length)


@inline
def find_word_number(table: WordTable, text: Bytes, start: int, length: int) -> int:
    """The word's number, or -1."""
    slot = _find_word_slot(table, _find_home_slot(table, text, start, length), text, start, length)
    return i64(table.slots[slot, 1] >> NUMBER_SHIFT) - 1


@inline
def _find_or_add_word(table: WordTable, known: int, home: int, text: Bytes, start: int, length: int) -> int:
    slot = _find_word_slot(table, home, text, start, length)
    if not table.slots[slot, 1]:
        head, tail = _make_word_key(text, start, length)
        table.slots[slot, 0], table.slots[slot, 1] = head, tail | np.uint64(known + 1) << NUMBER_SHIFT
        _store_word_bytes(table, known, text, start, length)
    return i64(table.slots[slot, 1] >> NUMBER_SHIFT) - 1


@inline
def _find_word_slot(table: WordTable, slot: int, text: Bytes, start: int, length: int) -> int:
    """Probe from `slot` on for the word's own slot, or the empty one where it belongs."""
    head, tail = _make_word_key(text, start, length)
    while table.slots[slot, 1]:
        rest = table.slots[slot, 1]
        alike = table.slots[slot, 0] == head and rest & KEY_MASK == tail
        if alike and (
            length <= INLINE_BYTES or _equals_stored_word(table, i64(rest >> NUMBER_SHIFT) - 1, text, start, length)
        ):
            break
        slot = (slot + 1) & (len(table.slots) - 1)
    return slot


@inline
def _make_word_key(text: Bytes, start: int, length: int) -> tuple[np.uint64, np.uint64]:
    length = min(length, LONG)
    tail = load_u64(text, start + 8) & NEXT_BYTES[length] | np.uint64(length << 32)
    return load_u64(text, start) & FIRST_BYTES[length], tail


@inline
def _hash_word_key(head: np.uint64, tail: np.uint64) -> np.uint64:
    return (head ^ tail * SECOND_HASH_MULTIPLIER) * HASH_MULTIPLIER


@inline
def _find_home_slot(table: WordTable, text: Bytes, start: int, length: int) -> int:
    head, tail = _make_word_key(text, start, length)
    mixed = _hash_word_key(head, tail)
    for at in range(INLINE_BYTES, length, 8):
        mixed = _hash_word_key(mixed ^ mixed >> np.uint64(32), load_u64(text, start + min(at, length - 8)))
    return i64(mixed >> table.shift)


@inline
def _equals_stored_word(table: WordTable, number: int, text: Bytes, start: int, length: int) -> bool:
    stored = i64(table.offsets[number])
    if table.offsets[number + 1] - stored != length:
        return False
    for at in range(INLINE_BYTES, length, 8):
        last = min(at, length - 8)  # the last load overlaps the one before, so none reads past the word
        if load_u64(table.text, stored + last) != load_u64(text, start + last):
            return False
    return True


@inline
def _store_word_bytes(table: WordTable, number: int, text: Bytes, start: int, length: int) -> None:
    stored = table.offsets[number]
    for at in range(0, length, VECTOR_BYTES):
        copy_vector(text, start + at, table.text, stored + at)
    table.offsets[number + 1] = stored + length
