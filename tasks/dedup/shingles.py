"""From ids to the hashes of their text's word 5-grams, which MinHash calls shingles.

A word is what lies between whitespace, with its case folded. In a script without spaces, each character is a word.
A segment is what lies between two marks of SEGMENT_END, or if lines count too, between any of those and line feeds.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from tokenmill.tasks.common.arrays import Bools, Bytes, Hashes, Ints, Tokens
from tokenmill.tasks.common.hashing import splitmix64
from tokenmill.tasks.dedup.detokenize import SEGMENT_END, FastDetokenizer
from tokenmill.tasks.dedup.records import SHINGLE_WORDS
from tokenmill.tasks.encode.compiled.kernel import (
    HASH_MULTIPLIER,
    SECOND_HASH_MULTIPLIER,
    VECTOR_BYTES,
    copy_vector,
    i64,
    inline,
    kernel,
)
from tokenmill.tasks.encode.compiled.spans import pad_for_vector_loads, read_char
from tokenmill.tasks.encode.unicode import CODE_POINTS, UNSPACED_SCRIPTS

SPACE, LETTER, UNSPACED = range(3)
LAST_SPACE, LAST_CASED = 0x3000, 0x1FFFF
CHAR_BITS = 21
REPLACEMENT_CHAR = 0xFFFD
NO_WORD = np.uint64(0)  # the hash so far, between two words
SEGMENT_END_BYTE, LINE_FEED = ord(SEGMENT_END), ord("\n")


class CharTables(NamedTuple):
    """What is known of each code point."""

    kinds: Bytes
    # What it folds to: up to three code points, each plus one, with the first in the lowest bits. Whitespace has none.
    folds: Hashes


class Words(NamedTuple):
    """The words of some texts."""

    hashes: Hashes
    segments: Ints  # the number of the segment that each lies in
    offsets: Ints  # by text


class Shingler:
    """Hashes the shingles of texts that are given as a tokenizer's ids."""

    def __init__(self, detokenizer: FastDetokenizer) -> None:
        self.find_special, self._spellings = detokenizer.find_special, None
        if table := detokenizer.spellings:
            # An id outside the vocabulary counts as the one after its last, which spells nothing.
            self._spellings = Tokens(
                pad_for_vector_loads(table.ids.view(np.uint8)), np.append(table.offsets, table.offsets[-1])
            )

    def hash_shingles(self, texts: Tokens, has_segments: Bools, *, splits_lines: bool) -> tuple[Tokens, Hashes]:
        """A 64-bit hash for each 5-gram of each text, and one for the segment that each of them starts in.

        A text of one to four words is a single shingle. A segment's hash is odd, and is 0 in a text with no segments.
        """
        data, offsets = self._spell(texts)
        most = len(data) + 1  # pages that the kernel never writes cost no memory
        words = Words(np.empty(most, np.uint64), np.empty(most, np.int32), np.zeros_like(offsets))
        _hash_words(
            data.view(np.uint8), offsets, _build_char_tables(), LINE_FEED if splits_lines else SEGMENT_END_BYTE, words
        )
        count = words.offsets[-1]
        shingles = Tokens(np.empty(count, np.uint64), np.zeros_like(offsets))
        _combine_words(words, shingles)
        hashes, lengths = shingles.ids[: shingles.offsets[-1]], shingles.lengths
        segments = np.zeros(len(hashes), np.uint64)
        if has_segments.any() and count:
            first_words = np.arange(len(hashes)) + np.repeat(words.offsets[:-1] - shingles.offsets[:-1], lengths)
            segments = _hash_segments(words.hashes[:count], words.segments[:count])[first_words]
            segments *= np.repeat(has_segments, lengths)
        return Tokens(hashes, shingles.offsets), segments

    def _spell(self, texts: Tokens) -> Tokens:
        offsets = texts.offsets.astype(np.int64)
        if not self._spellings:
            return Tokens(texts.ids.copy(), offsets)
        ids = Tokens(texts.ids.astype(np.uint32), offsets)
        size = _count_spelled_bytes(self._spellings, ids.ids)
        spelled = Tokens(np.empty(size + VECTOR_BYTES, np.uint8), np.zeros_like(offsets))
        _copy_spellings(self._spellings, ids, spelled)
        return spelled


@inline
def _find_spelling(spellings: Tokens, token: int) -> tuple[int, int]:
    token = min(i64(token), len(spellings.offsets) - 2)
    return i64(spellings.offsets[token]), i64(spellings.offsets[token + 1])


@kernel
def _count_spelled_bytes(spellings: Tokens, ids: Ints) -> int:
    size = 0
    for at in range(len(ids)):
        start, end = _find_spelling(spellings, ids[at])
        size += end - start
    return size


@kernel
def _copy_spellings(spellings: Tokens, texts: Tokens, spelled: Tokens) -> None:
    size = 0
    for text in range(len(texts.offsets) - 1):
        for at in range(texts.offsets[text], texts.offsets[text + 1]):
            start, end = _find_spelling(spellings, texts.ids[at])
            while start + VECTOR_BYTES < end:
                copy_vector(spellings.ids, start, spelled.ids, size)
                start, size = start + VECTOR_BYTES, size + VECTOR_BYTES
            copy_vector(spellings.ids, start, spelled.ids, size)
            size += end - start
        spelled.offsets[text + 1] = size


@kernel
def _hash_words(data: Bytes, offsets: Ints, chars: CharTables, line_end: int, words: Words) -> None:
    """Each step writes the word so far, and counts it only if it has ended, so that ASCII takes no branch."""
    count = segment = 0
    for text in range(len(offsets) - 1):
        at, end, word = offsets[text], offsets[text + 1], NO_WORD
        while at < end:
            words.hashes[count], words.segments[count] = word, segment
            byte = data[at]
            if byte < 0x80:
                folded = chars.folds[byte]
                count += (folded == 0) & (word != NO_WORD)
                word = (word ^ folded) * HASH_MULTIPLIER if folded else NO_WORD
                segment += (byte == SEGMENT_END_BYTE) | (byte == line_end)
                at += 1
                continue
            char, at = _read_any_char(data, at, end)
            if chars.kinds[char] == LETTER:
                word = _append_char(chars, word, char)
                continue
            count, word = count + (word != NO_WORD), NO_WORD
            if chars.kinds[char] == UNSPACED:
                words.hashes[count], words.segments[count] = _append_char(chars, word, char), segment
                count += 1
        words.hashes[count], words.segments[count] = word, segment
        count, segment = count + (word != NO_WORD), segment + 1
        words.offsets[text + 1] = count


@inline
def _read_any_char(data: Bytes, at: int, end: int) -> tuple[int, int]:
    """Read a character that is not ASCII. Ids need not spell valid UTF-8, as when a text is cut between them."""
    first = i64(data[at])
    size = 2 + (first >= 0xE0) + (first >= 0xF0)
    if first < 0xC0 or at + size > end or data[at + 1] & data[at + size - 1] & 0x80 == 0:
        return REPLACEMENT_CHAR, at + 1
    return min(read_char(data, at)[0], CODE_POINTS - 1), at + size


@inline
def _append_char(chars: CharTables, word: np.uint64, char: int) -> np.uint64:
    folded = i64(chars.folds[char]) if char < len(chars.folds) else char + 1
    while folded:
        word = (word ^ np.uint64(folded & (2**CHAR_BITS - 1))) * HASH_MULTIPLIER
        folded >>= CHAR_BITS
    return word


@kernel
def _combine_words(words: Words, shingles: Tokens) -> None:
    count = 0
    for text in range(len(words.offsets) - 1):
        first, end = words.offsets[text], words.offsets[text + 1]
        for start in range(first, min(max(end - SHINGLE_WORDS + 1, first + 1), end)):
            shingle = NO_WORD
            for at in range(start, min(start + SHINGLE_WORDS, end)):
                shingle = _mix(shingle + words.hashes[at])
            shingles.ids[count], count = _mix(shingle), count + 1
        shingles.offsets[text + 1] = count


@inline
def _mix(value: np.uint64) -> np.uint64:
    return (value ^ value >> np.uint64(32)) * SECOND_HASH_MULTIPLIER


def _hash_segments(words: Hashes, segment_numbers: Ints) -> Hashes:
    """For each word, a hash of all the words of its segment, in their order."""
    starts = np.flatnonzero(np.diff(segment_numbers, prepend=-1))
    lengths = np.diff(starts, append=len(words))
    places = np.arange(len(words)) - np.repeat(starts, lengths)
    terms = splitmix64(splitmix64(words) + places.astype(np.uint64))
    return np.repeat(np.add.reduceat(terms, starts) | np.uint64(1), lengths)


@cache
def _build_char_tables() -> CharTables:
    kinds, folds = np.full(CODE_POINTS, LETTER, np.uint8), np.arange(1, LAST_CASED + 2, dtype=np.uint64)
    for first, last in UNSPACED_SCRIPTS:
        kinds[first : last + 1] = UNSPACED
    for char in map(chr, range(LAST_CASED + 1)):
        if (folded := char.casefold()) != char:
            folds[ord(char)] = sum(ord(part) + 1 << CHAR_BITS * place for place, part in enumerate(folded))
    spaces = [point for point in range(LAST_SPACE + 1) if chr(point).isspace()]
    kinds[spaces], folds[spaces] = SPACE, 0
    return CharTables(kinds, folds)
