"""Number the distinct words of a text: the first new word gets 0, the next 1, and so on."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.tasks.arrays import Bytes, Ints
from tokenmill.tasks.encode.compiled.kernel import SPREAD, i64, inline, kernel, load_u64
from tokenmill.tasks.encode.compiled.spans import SLACK, TOKEN, Spans

# A slot is two machine words: a word's first 8 bytes; then its next 4, its length up to 255, and its number + 1.
# Most words are therefore compared without leaving the slot's cache line.
INLINE_BYTES = 12
NUMBER_BITS = np.uint64(24)
NUMBER_MASK = np.uint64(2**24 - 1)
FIRST_BYTES = np.array([2 ** (8 * count) - 1 for count in range(9)], np.uint64)


class WordTable(NamedTuple):
    slots: NDArray[np.uint64]
    shift: np.uint64
    text: Bytes  # word n is text[offsets[n] : offsets[n + 1]]
    offsets: Ints


def empty_word_table(most_words: int, most_bytes: int) -> WordTable:
    bits = (2 * most_words - 1).bit_length()
    text, offsets = np.empty(most_bytes + SLACK, np.uint8), np.zeros(most_words + 1, np.int32)
    return WordTable(np.zeros((2**bits, 2), np.uint64), np.uint64(64 - bits), text, offsets)


@kernel
def number_words(table: WordTable, known: int, words: Spans, numbers: Ints) -> int:
    """Fill `numbers`, and return how many words the table now knows. The caller has checked that they fit."""
    for word in range(len(words.starts)):
        start = i64(words.starts[word])
        if start == TOKEN:
            numbers[word] = -1 - words.ends[word]  # an added token passes through, below zero
            continue
        length = words.ends[word] - start
        head = load_u64(words.text, start) & FIRST_BYTES[min(length, 8)]
        tail = load_u64(words.text, start + 8) & FIRST_BYTES[min(max(length - 8, 0), 4)]
        tail = tail << np.uint64(8) | np.uint64(min(length, 255))
        slot = i64(_hash(words.text, start, length, head, tail) >> table.shift)
        while True:
            rest = table.slots[slot, 1]
            number = i64(rest & NUMBER_MASK) - 1
            if number < 0:
                number, known = known, known + 1
                table.slots[slot, 0], table.slots[slot, 1] = head, tail << NUMBER_BITS | np.uint64(known)
                _append(table, number, words.text, start, length)
                break
            alike = table.slots[slot, 0] == head and rest >> NUMBER_BITS == tail
            if alike and (length <= INLINE_BYTES or _equal(table, number, words.text, start, length)):
                break
            slot = (slot + 1) & (len(table.slots) - 1)
        numbers[word] = number
    return known


@inline
def _hash(text: Bytes, start: int, length: int, head: np.uint64, tail: np.uint64) -> np.uint64:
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
