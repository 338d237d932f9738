"""From texts to the hashes of their word 5-grams, which MinHash calls shingles.

A word is what lies between whitespace, with its case folded. In a script without spaces, each character is a word.
"""

import sys
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from tokenmill.tasks.arrays import Bytes, Ints, Tokens, offsets_of, scrambled

SHINGLE_WORDS = 5
SPACE, LETTER, UNSPACED = range(3)
UNSPACED_SCRIPTS = (
    (0x0E00, 0x109F),  # Thai, Lao, Tibetan, Myanmar
    (0x1780, 0x17FF),  # Khmer
    (0x2E80, 0x312F),  # radicals, CJK punctuation, kana, Bopomofo
    (0x3190, 0x9FFF),  # Han
    (0xA000, 0xA4CF),  # Yi
    (0xF900, 0xFAFF),  # Han, compatibility forms
    (0xFF01, 0xFF9F),  # full-width forms, half-width kana
    (0x20000, 0x3FFFF),  # Han, rare
)
LAST_SPACE = 0x3000
HASHED_PLACES = 1024  # a character's factor follows from its place in its word, and repeats after this many


def shingles_of(texts: Sequence[str]) -> Tokens:
    """A 64-bit hash for each 5-gram of each text. A text of one to four words is a single shingle."""
    words = _words_of(texts)
    counts = np.where(words.lengths > 0, np.maximum(words.lengths - SHINGLE_WORDS + 1, 1), 0)
    offsets = offsets_of(counts)
    # Zeros go after each text, so that a short one's shingle takes no word of the next.
    padded = np.insert(words.ids, np.repeat(words.offsets[1:], SHINGLE_WORDS - 1), 0)
    text_starts = words.offsets[:-1] + (SHINGLE_WORDS - 1) * np.arange(len(texts))
    starts = np.arange(offsets[-1]) + np.repeat(text_starts - offsets[:-1], counts)
    hashes = np.zeros(len(starts), np.uint64)
    for place, factor in enumerate(_factors()[:SHINGLE_WORDS]):
        hashes += padded[place:][starts] * factor
    return Tokens(scrambled(hashes), offsets)


def _words_of(texts: Sequence[str]) -> Tokens:
    """A 64-bit hash for each word of each text."""
    folded = [f" {text.casefold()}" for text in texts]
    chars = np.frombuffer("".join(folded).encode("utf-32-le"), np.uint32)
    kinds = _kinds().take(chars)
    is_start = (kinds[1:] == UNSPACED) | ((kinds[1:] == LETTER) & (kinds[:-1] != LETTER))
    starts = np.flatnonzero(is_start) + 1
    offsets = np.searchsorted(starts, offsets_of(list(map(len, folded))))
    if not len(starts):
        return Tokens(np.zeros(0, np.uint64), offsets)
    first = starts[0]
    places: Ints = np.arange(first, len(chars)) - np.repeat(starts, np.diff(starts, append=len(chars)))
    terms = _factors().take(places & (HASHED_PLACES - 1))
    terms *= (chars[first:] + 1) * (kinds[first:] != SPACE)
    return Tokens(scrambled(np.add.reduceat(terms, starts - first)), offsets)


@cache
def _factors() -> NDArray[np.uint64]:
    return scrambled(np.arange(HASHED_PLACES)) | np.uint64(1)


@cache
def _kinds() -> Bytes:
    kinds = np.full(sys.maxunicode + 1, LETTER, np.uint8)
    for first, last in UNSPACED_SCRIPTS:
        kinds[first : last + 1] = UNSPACED
    kinds[[point for point in range(LAST_SPACE + 1) if chr(point).isspace()]] = SPACE
    return kinds
