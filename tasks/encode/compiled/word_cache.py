"""Remember each word's ids, so that the model sees a word once. When the cache is full it starts over."""

from collections.abc import Callable

import numpy as np

from tokenmill.tasks.arrays import Bytes, Ints, Tokens
from tokenmill.tasks.encode.compiled.kernel import i64, kernel
from tokenmill.tasks.encode.compiled.machine import COPIED_BYTES, copy_vector
from tokenmill.tasks.encode.compiled.spans import END, TOKEN, Spans
from tokenmill.tasks.encode.compiled.words import empty_word_table, has_room, number_words
from tokenmill.tasks.units import MiB

# 16 MiB of slots, 5 of offsets, 6 of text, and at most one id of 4 bytes for each byte of that: 51 MiB.
CACHE_WORDS, CACHE_TEXT_BYTES = 690_000, 6 * MiB

# Given words as a buffer and its offsets, a model writes their ids to `ids`, from `offsets[0]` on.
Model = Callable[[Bytes, Ints, Tokens], None]

NO_OFFSETS: Ints = np.empty(0, np.int32)


class WordCache:
    """A model behind a cache of a fixed size, from words to their ids."""

    def __init__(
        self, model: Model, dtype: str, most_words: int = CACHE_WORDS, most_bytes: int = CACHE_TEXT_BYTES
    ) -> None:
        self._model, self._dtype = model, dtype
        self._most_words, self._most_bytes = most_words, most_bytes
        self._table = empty_word_table(most_words, most_bytes)
        self._tokens = Tokens(np.empty(most_bytes + COPIED_BYTES, dtype), np.zeros(most_words + 1, np.int32))
        self._known = 0
        self._is_whole = True  # not while words lack their ids, which is how Ctrl-C could leave them

    def encode(self, words: Spans, texts: int, span_offsets: Ints = NO_OFFSETS) -> Tokens:
        """The ids of the `texts` texts that these words make up. Only new words go to the model.

        If `span_offsets` is given, it is filled with where the ids of each span start, but for the first's 0.
        """
        count, size = len(words.starts), len(words.text)
        if count > self._most_words or size > self._most_bytes:
            return WordCache(self._model, self._dtype, max(count, 1), size).encode(words, texts, span_offsets)
        if not self._is_whole or not has_room(self._table, self._known, count, size):
            self._table.slots.fill(0)
            self._known = 0

        numbers, old, self._is_whole = np.empty(count, np.int32), self._known, False
        self._known = number_words(self._table, old, words, numbers)
        new = slice(old, self._known + 1)
        self._model(self._table.text, self._table.offsets[new], Tokens(self._tokens.ids, self._tokens.offsets[new]))
        self._is_whole = True

        out = Tokens(np.empty(size + count, self._dtype), np.empty(texts + 1, np.int64))
        _gather(self._tokens, words, numbers, COPIED_BYTES // out.ids.itemsize, out, span_offsets)
        return Tokens(out.ids[: out.offsets[-1]], out.offsets)


@kernel
def _gather(known: Tokens, words: Spans, numbers: Ints, copied: int, out: Tokens, span_offsets: Ints) -> None:
    size = texts = out.offsets[0] = 0
    for word in range(len(numbers)):
        number = i64(numbers[word])
        if number >= 0:
            start, end = i64(known.offsets[number]), i64(known.offsets[number + 1])
            copy_vector(known.ids, start, out.ids, size)
            while end - start > copied:
                start, size = start + copied, size + copied
                copy_vector(known.ids, start, out.ids, size)
            size += end - start
        elif number == TOKEN:
            out.ids[size], size = words.ends[word], size + 1
        elif number == END:
            texts += 1
            out.offsets[texts] = size
        if len(span_offsets):
            span_offsets[word + 1] = size
