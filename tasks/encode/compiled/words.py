"""Number the distinct words of a text: the first new word gets 0, the next 1, and so on."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.tasks.arrays import Bytes, Ints
from tokenmill.tasks.encode.compiled.kernel import SPREAD, i64, inline, kernel, load_u64, portable, prefetch
from tokenmill.tasks.encode.compiled.spans import SLACK, Spans

# A slot is two machine words: a word's first 8 bytes; then its next 4, its length up to 255, and its number + 1.
# Most words are therefore compared without leaving the slot's cache line.
INLINE_BYTES = 12
NUMBER_BITS = np.uint64(24)
NUMBER_MASK = np.uint64(2**24 - 1)
FIRST_BYTES = np.array([2 ** (8 * count) - 1 for count in range(9)], np.uint64)
STRETCH = 64  # words


class WordTable(NamedTuple):
    slots: NDArray[np.uint64]
    shift: np.uint64
    text: Bytes  # word n is text[offsets[n] : offsets[n + 1]]
    offsets: Ints


def empty_word_table(most_words: int, most_bytes: int) -> WordTable:
    bits = (3 * most_words // 2).bit_length()
    text, offsets = np.empty(most_bytes + SLACK, np.uint8), np.zeros(most_words + 1, np.int32)
    return WordTable(np.zeros((2**bits, 2), np.uint64), np.uint64(64 - bits), text, offsets)


@portable
def has_room(table: WordTable, known: int, words: int, size: int) -> bool:
    return known + words < len(table.offsets) and int(table.offsets[known]) + size + SLACK <= len(table.text)


@kernel
def number_words(table: WordTable, known: int, words: Spans, numbers: Ints) -> int:
    """Fill `numbers`, and return how many words the table now knows. The caller has checked that they fit.

    A span that is no word keeps its mark as its number.
    """
    # A slot is rarely in the processor's cache, so all of a stretch are asked for before any is read.
    for stretch in range(0, len(words.starts), STRETCH):
        stop = min(stretch + STRETCH, len(words.starts))
        for word in range(stretch, stop):
            start = numbers[word] = words.starts[word]
            if start >= 0:
                numbers[word] = hash_word(words.text, start, words.ends[word] - start) >> table.shift
                prefetch(table.slots, 2 * numbers[word])
        for word in range(stretch, stop):
            start = i64(words.starts[word])
            if start >= 0:
                numbers[word] = _find(table, known, i64(numbers[word]), words.text, start, words.ends[word] - start)
                known += numbers[word] == known
    return known


@inline
def number_word(table: WordTable, known: int, text: Bytes, start: int, length: int) -> int:
    """A new word is added, and gets the number `known`."""
    return _find(table, known, i64(hash_word(text, start, length) >> table.shift), text, start, length)


@inline
def _find(table: WordTable, known: int, slot: int, text: Bytes, start: int, length: int) -> int:
    head, tail = _key(text, start, length)
    while table.slots[slot, 1]:
        rest = table.slots[slot, 1]
        number = i64(rest & NUMBER_MASK) - 1
        alike = table.slots[slot, 0] == head and rest >> NUMBER_BITS == tail
        if alike and (length <= INLINE_BYTES or _equal(table, number, text, start, length)):
            return number
        slot = (slot + 1) & (len(table.slots) - 1)
    table.slots[slot, 0], table.slots[slot, 1] = head, tail << NUMBER_BITS | np.uint64(known + 1)
    _append(table, known, text, start, length)
    return known


@inline
def _key(text: Bytes, start: int, length: int) -> tuple[np.uint64, np.uint64]:
    head = load_u64(text, start) & FIRST_BYTES[min(length, 8)]
    tail = load_u64(text, start + 8) & FIRST_BYTES[min(max(length - 8, 0), 4)]
    return head, tail << np.uint64(8) | np.uint64(min(length, 255))


@inline
def hash_word(text: Bytes, start: int, length: int) -> np.uint64:
    head, tail = _key(text, start, length)
    mixed = _mix(head, tail)
    for at in range(INLINE_BYTES, length, 8):
        mixed = _mix(mixed, load_u64(text, start + min(at, length - 8)))
    return mixed


@inline
def _mix(state: np.uint64, more: np.uint64) -> np.uint64:
    state = state * SPREAD
    return (state ^ state >> np.uint64(32) ^ more) * SPREAD


@inline
def _equal(table: WordTable, number: int, text: Bytes, start: int, length: int) -> bool:
    stored = i64(table.offsets[number])
    if table.offsets[number + 1] - stored != length:
        return False
    for at in range(INLINE_BYTES, length, 8):
        last = min(at, length - 8)  # the last load overlaps the one before, so none reads past the word
        if load_u64(table.text, stored + last) != load_u64(text, start + last):
            return False
    return True


@inline
def _append(table: WordTable, number: int, text: Bytes, start: int, length: int) -> None:
    stored = table.offsets[number]
    for at in range(length):
        table.text[stored + at] = text[start + at]
    table.offsets[number + 1] = stored + length
