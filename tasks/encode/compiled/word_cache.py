"""Remember each word's ids, so that the model sees a word once. When the cache is full it starts over."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.tasks.common.arrays import Bytes, Ints, Tokens
from tokenmill.tasks.common.units import MiB
from tokenmill.tasks.encode.compiled.kernel import (
    HASH_MULTIPLIER,
    VECTOR_BYTES,
    copy_vector,
    i64,
    inline,
    kernel,
    load_u64,
    prefetch,
    prefetch_all,
)
from tokenmill.tasks.encode.compiled.spans import (
    END,
    SLACK,
    TOKEN,
    Spans,
    allocate_spans,
    count_span_bytes,
    truncate_spans,
)
from tokenmill.tasks.encode.compiled.words import empty_word_table, has_room, intern_words

# A slot has VECTOR_BYTES. Its first half holds a word's ids. The second holds, from the low end, the word's first 15
# bytes, its length in 4 bits, and the count of its ids in 4.
SLOT_BITS = 13
HOT_WORD_LIMIT = 16
LENGTH_SHIFT, COUNT_SHIFT = np.uint64(56), np.uint64(60)
# By length: which bits of the key's two halves belong to the word.
KEY_MASKS = np.array(
    [[2 ** (8 * min(count, 8)) - 1, 2 ** (8 * max(count - 8, 0)) - 1] for count in range(HOT_WORD_LIMIT)], np.uint64
)

# The most words, and the most bytes both of their text and of their ids.
LARGE_CACHE = 690_000, 10 * MiB  # with 16 MiB of slots and 5 of offsets, 41 MiB
SMALL_CACHE = 170_000, 5 * MiB // 2  # a quarter of that
# Of the words that are not hot. So a common word soon becomes hot, and a rare one seldom takes its slot.
ADMITTED_ONE_IN = 16
PREFETCHED_WORDS = 16  # words, whose ids are fetched while those before them are copied

# Given words as a buffer and its offsets, a model writes their ids to `ids`, from `offsets[0]` on.
WordModel = Callable[[Bytes, Ints, Tokens], None]

NO_OFFSETS: Ints = np.empty(0, np.int32)


class HotWordTable(NamedTuple):
    """The commonest words with their ids, in a table so small that it stays in the processor's own cache.

    Most words are found here, with one load and no branch, where any other costs several trips to memory. Each word has
    one slot that it can be in. The two fields are views of the same memory.
    """

    keys: NDArray[np.uint64]  # four to a slot
    ids: Ints  # a row to a slot


class HotLookup(NamedTuple):
    """The ids of the words that the hot table has, and the spans that it lacks."""

    ids: Ints
    missed: Spans
    miss_places: Ints  # for each of those, how many of the ids come before it


def allocate_hot_word_table(dtype: str) -> HotWordTable:
    """An empty table for ids of this type."""
    size = VECTOR_BYTES << SLOT_BITS
    memory = np.zeros(size + VECTOR_BYTES, np.uint8)
    aligned = memory[-memory.ctypes.data % VECTOR_BYTES :][:size]  # so that no slot lies in two cache lines
    hot = HotWordTable(aligned.view(np.uint64), aligned.view(dtype).reshape(2**SLOT_BITS, -1))
    hot.keys[2::4] = 1  # no key, not even the one of all zeros that stands for what cannot be hot
    return hot


def look_up_hot_words(hot: HotWordTable, words: Spans) -> HotLookup:
    """Look up each word in the hot table."""
    count = len(words.starts)
    ids = np.empty(len(words.text), hot.ids.dtype)
    out = HotLookup(ids, allocate_spans(words, count), np.empty(count, np.int32))
    return out._replace(missed=truncate_spans(out.missed, _look_up_hot_words(hot.keys, words, out)))


@kernel
def _look_up_hot_words(keys: NDArray[np.uint64], words: Spans, out: HotLookup) -> int:
    prefetch_all(keys)
    size = cold = 0
    for word in range(len(words.starts)):
        start = i64(words.starts[word])
        length = words.ends[word] - start
        slot, head, tail = _hash_hot_word(
            words.text, max(start, 0), length if (start >= 0) & (length < HOT_WORD_LIMIT) else 0
        )
        rest = keys[4 * slot + 3] ^ tail
        is_cold = (keys[4 * slot + 2] ^ head) | rest << np.uint64(4) != 0
        copy_vector(keys, 4 * slot, out.ids, size)
        out.missed.starts[cold], out.miss_places[cold] = word, size
        size += i64(rest >> COUNT_SHIFT) & (is_cold - 1)
        cold += is_cold
    for number in range(cold):
        word = out.missed.starts[number]
        out.missed.starts[number], out.missed.ends[number] = words.starts[word], words.ends[word]
    return cold


@inline
def add_hot_word(hot: HotWordTable, text: Bytes, start: int, length: int, ids: Ints) -> None:
    """Put a word in its slot, in place of any other, unless it or its ids are too long."""
    if 0 < length < HOT_WORD_LIMIT and len(ids) <= hot.ids.shape[1] // 2:
        slot, head, tail = _hash_hot_word(text, start, length)
        for number in range(len(ids)):
            hot.ids[slot, number] = ids[number]
        hot.keys[4 * slot + 2], hot.keys[4 * slot + 3] = head, tail | np.uint64(len(ids)) << COUNT_SHIFT


@inline
def _hash_hot_word(text: Bytes, start: int, length: int) -> tuple[int, np.uint64, np.uint64]:
    """A word's slot, and the two halves of its key."""
    head = load_u64(text, start) & KEY_MASKS[length, 0]
    tail = load_u64(text, start + 8) & KEY_MASKS[length, 1] | np.uint64(length) << LENGTH_SHIFT
    return i64((head + tail + tail) * HASH_MULTIPLIER >> np.uint64(64 - SLOT_BITS)), head, tail


class WordCache:
    """A model behind a cache of a fixed size, from words to their ids."""

    def __init__(self, model: WordModel, dtype: str, most_words: int, most_bytes: int) -> None:
        self._model, self._dtype = model, dtype
        self._most_words, self._most_ids = most_words, most_bytes // np.dtype(dtype).itemsize
        self._table = empty_word_table(most_words, most_bytes)
        self._tokens = Tokens(np.empty(self._most_ids + VECTOR_BYTES, dtype), np.zeros(most_words + 1, np.int32))
        self._hot = allocate_hot_word_table(dtype)
        self._word_count = 0
        self._is_consistent = True  # not while words lack their ids, which is how Ctrl-C could leave them

    def encode(self, words: Spans, texts: int, span_offsets: Ints = NO_OFFSETS) -> Tokens:
        """The ids of the `texts` texts that these words make up. Only new words go to the model.

        If `span_offsets` is given, it is filled with where the ids of each span start, but for the first's 0.
        """
        if len(span_offsets):
            sifted = HotLookup(np.empty(SLACK, self._dtype), words, np.zeros(len(words.starts), np.int32))
        else:
            sifted = look_up_hot_words(self._hot, words)
        known, numbers = self._encode_missed_words(sifted.missed)
        out = Tokens(np.empty(len(words.text) + len(words.starts), self._dtype), np.empty(texts + 1, np.int64))
        _assemble_ids(known, numbers, sifted, self._hot, out, span_offsets)
        return Tokens(out.ids[: out.offsets[-1]], out.offsets)

    def _encode_missed_words(self, words: Spans) -> tuple[Tokens, Ints]:
        """Encode the new ones among these words. Return the ids of all cached words, and each word's number there."""
        count, size = len(words.starts), count_span_bytes(words)
        if count > self._most_words or size > self._most_ids:
            return WordCache(
                self._model, self._dtype, max(count, 1), size * self._tokens.ids.itemsize
            )._encode_missed_words(words)
        has_room_for_ids = self._tokens.offsets[self._word_count] + size <= self._most_ids  # a byte gives at most one
        if not (self._is_consistent and has_room_for_ids and has_room(self._table, self._word_count, count, size)):
            self._table.slots.fill(0)
            self._word_count = 0

        numbers, old, self._is_consistent = np.empty(count, np.int32), self._word_count, False
        self._word_count = intern_words(self._table, old, words, numbers)
        new = slice(old, self._word_count + 1)
        self._model(self._table.text, self._table.offsets[new], Tokens(self._tokens.ids, self._tokens.offsets[new]))
        self._is_consistent = True
        return self._tokens, numbers


@kernel
def _assemble_ids(
    known: Tokens, numbers: Ints, sifted: HotLookup, hot: HotWordTable, out: Tokens, span_offsets: Ints
) -> None:
    """Put the ids of the missed spans between those of the hot words. The last span is an END, which is missed."""
    size = texts = taken = out.offsets[0] = 0
    cold, last = sifted.missed, len(numbers) - 1
    for word in range(len(numbers)):
        prefetch(known.offsets, numbers[min(word + 2 * PREFETCHED_WORDS, last)])
        prefetch(known.ids, known.offsets[max(numbers[min(word + PREFETCHED_WORDS, last)], 0)])
        place = i64(sifted.miss_places[word])
        size, taken = _append_ids(sifted.ids, taken, place, out.ids, size, 2), place
        number = i64(numbers[word])
        if number >= 0:
            start, end = i64(known.offsets[number]), i64(known.offsets[number + 1])
            size = _append_ids(known.ids, start, end, out.ids, size, 1)
            if word % ADMITTED_ONE_IN == 0:
                add_hot_word(
                    hot, cold.text, i64(cold.starts[word]), cold.ends[word] - cold.starts[word], known.ids[start:end]
                )
        elif number == TOKEN:
            out.ids[size], size = cold.ends[word], size + 1
        elif number == END:
            texts += 1
            out.offsets[texts] = size
        if len(span_offsets):
            span_offsets[word + 1] = size


@inline
def _append_ids(ids: Ints, start: int, end: int, out: Ints, size: int, vectors: int) -> int:
    """Copy several `vectors` at a time, needed or not, so that the number of rounds is easy to guess."""
    step = VECTOR_BYTES // out.itemsize
    while True:
        for vector in range(vectors):
            copy_vector(ids, start + vector * step, out, size + vector * step)
        if end - start <= vectors * step:
            return size + end - start
        start, size = start + vectors * step, size + vectors * step
