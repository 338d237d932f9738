"""All the words as one array, with a cell for each character that they started with.

A token stands in the first of its cells. If it has more, the second and the last hold minus their number, so both
of its neighbours are one step away, and a merge is a few writes however long the word is.

    BORDER  t  h  e  BORDER        BORDER  th  -2  e  BORDER        BORDER  the  -3  -3  BORDER
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.tasks.common.arrays import Ints, Tokens
from tokenmill.tasks.encode.compiled.kernel import i64, inline, kernel
from tokenmill.tasks.encode.compiled.spans import Spans, read_byte_or_char
from tokenmill.tasks.vocab.bpe import LAST, LEFT_OUT, NOT_FIRST, PLACES
from tokenmill.tasks.vocab.compiled.word_counts import word_spans
from tokenmill.tasks.vocab.word_files import unpack_token_ids

BORDER = 2**31 - 1  # before and after each word
BLOCK_BITS = 8


class WordCells(NamedTuple):
    """The cells of all the words, and each word's count."""

    ids: Ints
    # Neighbouring words mostly share their count, so that is kept once for a run of them.
    run_ends: Ints
    run_counts: Ints
    first_runs: Ints  # by block of cells


def lay_out_words(batches: Iterable[pa.RecordBatch], most_cells: int, char_ids: Ints, *, as_bytes: bool) -> WordCells:
    """Lay out batches of words and counts as cells, with each character's id from `char_ids`."""
    return _build_cells(
        lambda batch, *out: _write_word_ids(word_spans(batch), char_ids, as_bytes, *out), batches, most_cells
    )


def lay_out_token_ids(batches: Iterable[pa.RecordBatch], most_cells: int, lengths: Ints) -> WordCells:
    """Lay out words that are spelled in token ids as cells. Each token takes as many cells as `lengths` says."""
    return _build_cells(
        lambda batch, *out: _lay_out_tokens(unpack_token_ids(batch), lengths, *out), batches, most_cells
    )


def words_to_char_ids(batch: pa.RecordBatch, char_ids: Ints, *, as_bytes: bool) -> Tokens:
    """Turn each word into the ids of its characters."""
    words = word_spans(batch)
    ids, ends = np.empty(len(words.text) + len(batch), np.int32), np.empty(len(batch), np.int32)
    ids = ids[: _write_word_ids(words, char_ids, as_bytes, ids, 0, ends)]
    return Tokens(ids[ids != BORDER], np.append(0, ends - np.arange(1, len(ends) + 1)))


def _build_cells(lay_out: Callable[..., int], batches: Iterable[pa.RecordBatch], most_cells: int) -> WordCells:
    ids, size = np.empty(most_cells + 1, np.int32), 1
    ids[0], run_ends, run_counts = BORDER, [np.ones(1, np.int32)], [np.zeros(1, np.int64)]
    for batch in filter(len, batches):
        ends, counts = np.empty(len(batch), np.int32), batch["count"].to_numpy()
        size = lay_out(batch, ids, size, ends)
        last = np.flatnonzero(np.diff(counts, append=-1))
        run_ends.append(ends[last])
        run_counts.append(counts[last])
    ends = np.concatenate(run_ends)
    first_runs = np.searchsorted(ends, np.arange(0, size, 2**BLOCK_BITS, dtype=np.int32), "right").astype(np.int32)
    return WordCells(ids[:size], ends, np.concatenate(run_counts), first_runs)


@kernel
def _write_word_ids(words: Spans, char_ids: Ints, as_bytes: bool, ids: Ints, size: int, ends: Ints) -> int:
    for word in range(len(ends)):
        at, end, place = i64(words.starts[word]), i64(words.ends[word]), 0
        while at < end:
            char, at = read_byte_or_char(words.text, at, as_bytes)
            ids[size] = char_ids[char * PLACES + place + LAST * (at == end)]
            size, place = size + (ids[size] != LEFT_OUT), NOT_FIRST
        ids[size], size = BORDER, size + 1
        ends[word] = size
    return size


@kernel
def _lay_out_tokens(words: Tokens, lengths: Ints, ids: Ints, size: int, ends: Ints) -> int:
    for word in range(len(ends)):
        for at in range(words.offsets[word], words.offsets[word + 1]):
            token = words.ids[at]
            for cell in range(size, size + lengths[token]):
                ids[cell] = token if cell == size else -lengths[token]
            size += lengths[token]
        ids[size], size = BORDER, size + 1
        ends[word] = size
    return size


@inline
def next_token_cell(ids: Ints, at: int) -> int:
    """The first cell of the token after the one that starts at `at`."""
    return at + max(-i64(ids[at + 1]), 1)


@inline
def previous_token_cell(ids: Ints, at: int) -> int:
    """The first cell of the token before the one that starts at `at`."""
    return at - max(-i64(ids[at - 1]), 1)


@inline
def merge_cells(ids: Ints, left: int, right: int, end: int, token: int) -> None:
    """Merge the tokens that start at `left` and `right`, and end before `end`, into `token`."""
    ids[left] = token
    ids[left + 1] = ids[right] = ids[end - 1] = left - end


@inline
def word_count_at(cells: WordCells, at: int) -> int:
    """The count of the word that this cell belongs to."""
    run = i64(cells.first_runs[at >> BLOCK_BITS])
    while cells.run_ends[run] <= at:
        run += 1
    return i64(cells.run_counts[run])
