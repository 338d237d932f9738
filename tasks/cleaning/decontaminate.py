"""Find the records that quote a test item, by Tülu 3's rule: shared 8-grams cover over half of the item's words.

Case and punctuation do not count, and in a script without spaces each character is a word. Punctuation may have become
a space or nothing, as in "well known" and "wellknown". So each text is read in both ways, and an n-gram's hash is that
of its letters alone.
"""

import sys
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from tokenmill.tasks.common.arrays import Bools, Bytes, Hashes, Ints, gather_ranges, lengths_to_offsets, split_by_weight
from tokenmill.tasks.common.hashing import splitmix64
from tokenmill.tasks.common.memory import UNLIMITED, TaskMemory
from tokenmill.tasks.common.units import MiB
from tokenmill.tasks.encode.unicode import UNSPACED_SCRIPTS, load_or_build_table, to_code_points

NGRAM_WORDS = 8
IGNORED, PUNCTUATION, SPACE, DIGIT, LETTER, UNSPACED = range(6)
DOT_ABOVE = 0x307  # what is left of İ beside an i, once its case is folded
CHUNK_CHARS = 2**17  # at a time
CHAR_COST, MATCH_COST = 150, 80  # in bytes, for each character and for each entry of the index that a record has
OVERLAP_CHARS = 1000  # of the chunks of a long record, so that no n-gram is lost at a cut
BASE = 0xD6E8FEB86659FD93  # of the polynomial hash. It is odd, and so has an inverse.

# An entry of the index is one number, so that it is sorted in place: a hash, and the words that the n-gram covers.
ENTRY = np.dtype([("hash", ">u8"), ("first_word", ">u4"), ("words", "u1")])
BLOOM_BYTES = 16 * MiB  # of one bit for each hash, which spares nearly every n-gram of a record its search


class Ngrams(NamedTuple):
    """The n-grams of some texts. Words are numbered through all the texts, with punctuation as a space."""

    hashes: Hashes
    first_words: Ints
    end_words: Ints
    has_letter: Bools
    word_offsets: Ints  # the first word of each text, and then the number of words


def find_ngrams(texts: Sequence[str], memory: TaskMemory = UNLIMITED) -> Ngrams:
    """Hash the n-grams of some texts. One that both readings of the punctuation have comes once."""
    # Turkish has two kinds of i, which a change of case mixes up.
    folded = [f" {unicodedata.normalize('NFKC', text).casefold()}".replace("ı", "i") for text in texts]
    memory.require(sum(map(len, folded)) * CHAR_COST, "the n-grams of a text")  # one character can fold to 18
    chars = to_code_points(folded)
    kinds = _load_char_kinds().take(chars)
    places = np.flatnonzero(kinds >= DIGIT)
    borders = np.searchsorted(places, lengths_to_offsets(list(map(len, folded))))
    chars, own_kinds = chars[places], kinds[places]
    sums = np.append(np.uint64(0), np.cumsum(chars * _powers(BASE, len(chars))))
    inverses, letters = _powers(pow(BASE, -1, 2**64), len(chars)), np.append(0, np.cumsum(own_kinds >= LETTER))

    def find_word_starts(is_gap: Bools) -> Ints:
        is_start = (np.diff(np.cumsum(is_gap, dtype=np.int32)[places], prepend=0) > 0) | (own_kinds == UNSPACED)
        is_start[1:] |= own_kinds[:-1] == UNSPACED
        return np.append(np.flatnonzero(is_start), len(places))

    def find_first_words(starts: Ints) -> Ints:
        offsets = np.searchsorted(starts, borders)
        return np.flatnonzero(np.arange(offsets[-1]) + NGRAM_WORDS <= np.repeat(offsets[1:], np.diff(offsets)))

    starts = find_word_starts((kinds == SPACE) | (kinds == PUNCTUATION))
    joined = np.searchsorted(starts, joined_starts := find_word_starts(kinds == SPACE))
    apart, together = find_first_words(starts), find_first_words(joined_starts)
    together = together[joined[together + NGRAM_WORDS] - joined[together] > NGRAM_WORDS]
    first_words = np.concatenate([apart, joined[together]])
    end_words = np.concatenate([apart + NGRAM_WORDS, joined[together + NGRAM_WORDS]])
    first, end = starts[first_words], starts[end_words]
    hashes = splitmix64((sums[end] - sums[first]) * inverses[first])
    return Ngrams(hashes, first_words, end_words, letters[end] > letters[first], np.searchsorted(starts, borders))


def count_test_items(batches: Iterable[Sequence[str]]) -> Counter[str]:
    """Count the items, the n-grams of their index, and what that leaves out."""
    counts = Counter[str]()
    for ngrams in _find_item_ngrams(batches):
        lengths, lettered = np.diff(ngrams.word_offsets), int(ngrams.has_letter.sum())
        counts.update(items=len(lengths), short_items=int(np.count_nonzero(lengths < NGRAM_WORDS)))
        counts.update(ngrams=lettered, letterless_ngrams=len(ngrams.hashes) - lettered)
    return counts


def estimate_index_bytes(ngrams: int) -> int:
    """The memory of an index of this many n-grams."""
    return ngrams * ENTRY.itemsize + BLOOM_BYTES


class NgramIndex:
    """The n-grams of some test items, sorted by their hashes."""

    def __init__(self, batches: Iterable[Sequence[str]], ngram_count: int) -> None:
        self._entries, self._bloom = np.empty(ngram_count, ENTRY), np.zeros(BLOOM_BYTES, np.uint8)
        lengths, filled, words = [], 0, 0
        for hashes, first_words, end_words, has_letter, offsets in _find_item_ngrams(batches):
            entries = self._entries[filled : (filled := filled + int(has_letter.sum()))]
            entries["hash"], entries["first_word"] = hashes[has_letter], words + first_words[has_letter]
            entries["words"] = np.minimum(end_words - first_words, 255)[has_letter]
            np.bitwise_or.at(self._bloom, *_bloom_places(hashes[has_letter]))
            lengths.append(np.diff(offsets))
            words += int(offsets[-1])
        self._keys = self._entries.view(f"S{ENTRY.itemsize}")  # as bytes they sort ten times as fast
        self._keys.sort()
        self._item_offsets = lengths_to_offsets(np.concatenate(lengths))

    def find_contaminated(self, texts: Sequence[str], memory: TaskMemory = UNLIMITED) -> list[int]:
        """The numbers of the texts that quote an item."""
        shared: dict[int, Hashes] = {}
        pieces = [(number, start) for number, text in enumerate(texts) for start in range(0, len(text), CHUNK_CHARS)]
        sizes = np.array([min(len(texts[number]) - start, CHUNK_CHARS) for number, start in pieces], np.int64)
        for first, end in split_by_weight(sizes, CHUNK_CHARS):
            own = pieces[first:end]
            ngrams = find_ngrams(
                [texts[number][start : start + CHUNK_CHARS + OVERLAP_CHARS] for number, start in own], memory
            )
            places, bits = _bloom_places(ngrams.hashes)
            found = np.flatnonzero(self._bloom[places] & bits)
            found = found[np.subtract(*self._find_entries(ngrams.hashes[found])) != 0]
            owners = np.searchsorted(ngrams.word_offsets, ngrams.first_words[found], "right") - 1
            for owner in np.unique(owners).tolist():
                number, hashes = own[owner][0], ngrams.hashes[found[owners == owner]]
                shared[number] = np.union1d(shared.get(number, hashes), hashes)
        return [number for number, hashes in shared.items() if self._covers_an_item(hashes, memory)]

    def _find_entries(self, hashes: Hashes) -> tuple[Ints, Ints]:
        """Where the entries with each hash start and end."""
        least = np.zeros(len(hashes), ENTRY)
        least["hash"] = hashes
        most = least.copy()
        most["first_word"] = 2**32 - 1
        starts, ends = (self._keys.searchsorted(bound.view(self._keys.dtype)) for bound in (least, most))
        return starts, ends

    def _covers_an_item(self, hashes: Hashes, memory: TaskMemory) -> bool:
        starts, ends = self._find_entries(hashes)
        memory.require(int((ends - starts).sum()) * MATCH_COST, "the test items that a record quotes from")
        raw = gather_ranges(self._keys.view(np.uint8), starts * ENTRY.itemsize, (ends - starts) * ENTRY.itemsize)
        entries = raw.view(ENTRY)
        entries = entries[np.argsort(entries["first_word"])]
        firsts = entries["first_word"].astype(np.int64)
        reach = np.maximum.accumulate(firsts + entries["words"])
        new_words = reach - np.maximum(firsts, np.append(0, reach[:-1]))
        items, at = np.unique(np.searchsorted(self._item_offsets, firsts, "right"), return_index=True)
        lengths = self._item_offsets[items] - self._item_offsets[items - 1]
        return bool(np.any(2 * np.add.reduceat(new_words, at) > lengths))


def _find_item_ngrams(batches: Iterable[Sequence[str]]) -> Iterator[Ngrams]:
    for items in batches:
        for first, end in split_by_weight(np.array(list(map(len, items)), np.int64), CHUNK_CHARS):
            yield find_ngrams(items[first:end])


def _bloom_places(hashes: Hashes) -> tuple[Ints, Ints]:
    """The byte and the bit of each hash in the Bloom filter."""
    return (hashes >> np.uint64(3)).astype(np.int64) & BLOOM_BYTES - 1, np.uint8(1) << (hashes.astype(np.uint8) & 7)


def _powers(base: int, count: int) -> Hashes:
    return np.full(count, base, np.uint64).cumprod(dtype=np.uint64)


@cache
def _load_char_kinds() -> Bytes:
    return load_or_build_table("n-gram kinds", _classify_chars)


def _classify_chars() -> Bytes:
    # A vowel sign is part of its word, and a soft hyphen or a zero-width joiner is nothing.
    by_category = {"L": LETTER, "M": LETTER, "N": DIGIT, "C": IGNORED}
    chars = map(chr, range(sys.maxunicode + 1))
    found = (SPACE if char.isspace() else by_category.get(unicodedata.category(char)[0], PUNCTUATION) for char in chars)
    kinds = np.fromiter(found, np.uint8)
    kinds[DOT_ABOVE] = IGNORED
    for first, last in UNSPACED_SCRIPTS:
        script = kinds[first : last + 1]
        script[script == LETTER] = UNSPACED
    return kinds
