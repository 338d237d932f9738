"""Count words in a hash table of a fixed size, spill it to bucket files, and sum the counts of those files."""

from typing import Self

import numpy as np
import pyarrow as pa

from tokenmill.tasks.common.arrays import Ints, Tokens, string_buffers
from tokenmill.tasks.common.hashing import splitmix64
from tokenmill.tasks.common.units import MiB
from tokenmill.tasks.dataset.parts import Part
from tokenmill.tasks.encode.compiled.kernel import HASH_MULTIPLIER, i64, kernel, load_u64, prefetch
from tokenmill.tasks.encode.compiled.spans import (
    END,
    Spans,
    count_span_bytes,
    pad_for_vector_loads,
    read_byte_or_char,
    spans_from_words,
)
from tokenmill.tasks.encode.compiled.trie import MISSING, PairMap, add_to_pair, empty_pair_map, prefetch_pair_ahead
from tokenmill.tasks.encode.compiled.words import FIRST_BYTES, empty_word_table, has_room, intern_words
from tokenmill.tasks.encode.unicode import CODE_POINTS
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.sort import QUICK_CODEC, write_bucket_file
from tokenmill.tasks.vocab.bpe import LAST, NOT_FIRST, PLACES
from tokenmill.tasks.vocab.word_files import ID_BYTES, SCHEMA, pack_token_ids

# 16 MiB of slots, 16 of text, and 8 of offsets and counts.
TABLE_WORDS, TABLE_BYTES = 690_000, 16 * MiB
TABLE_PAIRS = 2**20 - 1  # in 32 MiB of slots
PREFETCHED_COUNTS = 32


class WordCounts:
    """Counts up to `most_words` distinct words, of `most_bytes` in all."""

    def __init__(self, most_words: int, most_bytes: int) -> None:
        self._table, self._counts = empty_word_table(most_words, most_bytes), np.zeros(most_words, np.int64)
        self._size = 0

    @classmethod
    def with_room_for(cls, words: Spans, most_words: int, most_bytes: int) -> Self:
        """A table of this size, or a larger one if these words alone need it."""
        return cls(max(most_words, len(words.starts)), max(most_bytes, count_span_bytes(words)))

    def has_room(self, words: Spans) -> bool:
        """Whether these words fit, even if all of them are new."""
        return has_room(self._table, self._size, len(words.starts), count_span_bytes(words))

    def add(self, words: Spans, weights: Ints, *, by_word: bool = False) -> None:
        """Count words. There is a weight for each word under `by_word`, and else for the words up to each END."""
        numbers = np.empty(len(words.starts), np.int32)
        self._size = intern_words(self._table, self._size, words, numbers)
        _add(self._counts, numbers, weights.astype(np.int64), by_word)

    def as_batch(self) -> pa.RecordBatch:
        """The words whose counts are not zero, with those counts. The batch may share this table's memory."""
        table, counts = self._table, self._counts[: self._size]
        words = pa.Array.from_buffers(pa.binary(), self._size, [None, *map(pa.py_buffer, (table.offsets, table.text))])
        batch = pa.record_batch([words, counts], schema=SCHEMA)
        return batch if counts.all() else batch.filter(counts != 0)


@kernel
def _add(counts: Ints, numbers: Ints, weights: Ints, by_word: bool) -> None:
    at = 0
    for word, number in enumerate(numbers):
        prefetch(counts, numbers[min(word + PREFETCHED_COUNTS, len(numbers) - 1)])
        if number >= 0:
            counts[number] += weights[at]
        at += by_word or number == END


class BucketedCounter:
    """Counts in a bounded table, which is written out as a bucket file whenever it is full."""

    def __init__(self, folder: Folder, depth: int, codec: str = "zstd") -> None:
        self._folder, self._depth, self._codec = folder, depth, codec
        self._table: WordCounts | None = None
        self._bucket_files: list[Part] = []

    def add(self, words: Spans, weights: Ints, *, by_word: bool = False) -> None:
        """Count words, as `WordCounts.add` does. The table is written out first if they do not fit."""
        if self._table and not self._table.has_room(words):
            self.flush()
        self._table = self._table or WordCounts.with_room_for(words, TABLE_WORDS, TABLE_BYTES)
        self._table.add(words, weights, by_word=by_word)

    def flush(self) -> list[Part]:
        """Write out the table, and return all the bucket files so far."""
        if self._table:
            batch, self._table = self._table.as_batch(), None
            self._bucket_files.append(
                write_bucket_file(self._folder, batch, hash_words(batch), self._depth, self._codec)
            )
        return self._bucket_files


class PairCounter:
    """Counts the pairs of neighbouring tokens in words. Its bucket files hold each as a word of two ids.

    A pair whose tokens have `too_long` cells together is left out. `lengths` has each token's cells.
    """

    def __init__(self, folder: Folder, lengths: Ints, too_long: int) -> None:
        self._folder, self._lengths, self._too_long = folder, lengths, too_long
        self._pairs: PairMap | None = None
        self._size = 0
        self._bucket_files: list[Part] = []

    def add(self, words: Tokens, counts: Ints) -> None:
        """Count the pairs of a batch of words. The table is written out first if they may not fit."""
        if self._size + len(words.ids) > TABLE_PAIRS:
            self.flush()
        self._pairs = self._pairs or empty_pair_map(max(TABLE_PAIRS, len(words.ids)))
        self._size += count_pairs_into(self._pairs, words, counts.copy(), self._lengths, self._too_long)

    def flush(self) -> list[Part]:
        """Write out the table, and return all the bucket files so far."""
        if self._pairs:
            found, self._pairs, self._size = self._pairs.slots[self._pairs.slots[:, 0] != MISSING], None, 0
            ids = np.ascontiguousarray(found.view(np.int32)[:, 1::-1]).ravel()  # a key has the left id in its high half
            batch = pack_token_ids(Tokens(ids, np.arange(0, len(ids) + 1, 2)), found[:, 1])
            self._bucket_files.append(write_bucket_file(self._folder, batch, hash_words(batch), 0, QUICK_CODEC))
        return self._bucket_files


@kernel
def count_pairs_into(pairs: PairMap, words: Tokens, counts: Ints, lengths: Ints, too_long: int) -> int:
    """Add each word's count to its pairs, and return how many of those are new."""
    new, ids = 0, words.ids
    for word in range(len(counts)):
        for at in range(words.offsets[word], words.offsets[word + 1] - 1):
            prefetch_pair_ahead(pairs, ids, at)
            if lengths[ids[at]] + lengths[ids[at + 1]] < too_long:
                new += add_to_pair(pairs, ids[at], ids[at + 1], counts[word])
    return new


def word_spans(batch: pa.RecordBatch) -> Spans:
    """A batch's column `word` as spans."""
    return spans_from_words(*string_buffers(batch["word"]))


def token_id_spans(ids: Ints, starts: Ints, ends: Ints) -> Spans:
    """Stretches of token ids as spans of their bytes, so that they can be counted like words."""
    return Spans(
        pad_for_vector_loads(ids.view(np.uint8)), *((places * ID_BYTES).astype(np.int32) for places in (starts, ends))
    )


def hash_words(batch: pa.RecordBatch) -> Ints:
    """A hash of each word. Stored counts are in its buckets, and it decides which rare words are sampled."""
    keys = np.empty(len(batch), np.uint64)
    _hash(word_spans(batch), keys)
    return splitmix64(keys)


@kernel
def _hash(words: Spans, keys: Ints) -> None:
    for word in range(len(keys)):
        start, end = i64(words.starts[word]), i64(words.ends[word])
        key = np.uint64(end - start) * HASH_MULTIPLIER
        for at in range(start, end, 8):
            key = (
                key ^ key >> np.uint64(32) ^ load_u64(words.text, at) & FIRST_BYTES[min(end - at, 8)]
            ) * HASH_MULTIPLIER
        keys[word] = key


def count_chars(batch: pa.RecordBatch, *, as_bytes: bool) -> tuple[Ints, Ints]:
    """Count the characters of a batch of words. Returns each as code point or byte * PLACES + place, and the counts."""
    char_counts = np.zeros((256 if as_bytes else CODE_POINTS) * PLACES, np.int64)
    _count_chars(word_spans(batch), batch["count"].to_numpy().copy(), as_bytes, char_counts)
    chars = np.flatnonzero(char_counts)
    return chars, char_counts[chars]


@kernel
def _count_chars(words: Spans, counts: Ints, as_bytes: bool, char_counts: Ints) -> None:
    for word in range(len(counts)):
        at, end, place = i64(words.starts[word]), i64(words.ends[word]), 0
        while at < end:
            char, at = read_byte_or_char(words.text, at, as_bytes)
            char_counts[char * PLACES + place + LAST * (at == end)] += counts[word]
            place = NOT_FIRST
