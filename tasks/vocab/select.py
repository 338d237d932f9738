"""Sum each word's counts, and choose the words to train on if they do not all fit.

At threshold T a word of count T or more is kept as it is. A rarer one is kept with probability count / T, decided
by its hash, and then counts T. So each pair's count is unbiased. Dropping rare words instead would wipe out the
scripts that have no spaces, where nearly every word is rare.
"""

from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from tokenmill.tasks.common.arrays import Ints, string_buffers
from tokenmill.tasks.common.memory import ReportProgress, TaskMemory
from tokenmill.tasks.dataset.receipts import Receipt, write_receipt
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.sort import BucketRange, read_buckets
from tokenmill.tasks.vocab.word_files import SCHEMA, WordFile, write_words

JOINED_BATCHES = 32  # of a bucket range, which may have a few words each. All are in memory anyway.
# Every integer to 1,024, then steps of at most 0.2%, so that a histogram over them stays small.
THRESHOLDS = np.array([*range(1, 512), *(top << shift for shift in range(53) for top in range(512, 1024))])


class WordSelection(NamedTuple):
    """The sampling threshold, with the number and the bytes of all distinct words and of those that it keeps."""

    threshold: int
    words: int
    word_bytes: int
    kept_words: int
    kept_bytes: int


@dataclass(frozen=True)
class WordHistogram:
    """How many words and bytes each threshold keeps, and the characters' counts. Those of bucket ranges add up."""

    # By the highest of THRESHOLDS at which a word is kept.
    words: Ints = field(default_factory=lambda: np.zeros(len(THRESHOLDS), np.int64))
    sizes: Ints = field(default_factory=lambda: np.zeros(len(THRESHOLDS), np.int64))
    # The count of each character that occurs, by code point or byte * PLACES + place.
    chars: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    char_counts: Ints = field(default_factory=lambda: np.zeros(0, np.int64))

    def __add__(self, other: Self) -> "WordHistogram":
        chars, places = np.unique(np.concatenate([self.chars, other.chars]), return_inverse=True)
        counts = np.zeros(len(chars), np.int64)
        np.add.at(counts, places, np.concatenate([self.char_counts, other.char_counts]))
        return WordHistogram(self.words + other.words, self.sizes + other.sizes, chars, counts)

    def choose_threshold(self, table_bytes: int) -> WordSelection:
        """Find the least threshold whose words fit in this many bytes."""
        sizes = np.cumsum(self.sizes[::-1])[::-1]
        step = min(int(np.count_nonzero(sizes > table_bytes)), len(THRESHOLDS) - 1)
        return WordSelection(
            threshold=int(THRESHOLDS[step]),
            words=int(self.words.sum()),
            word_bytes=int(sizes[0]),
            kept_words=int(self.words[step:].sum()),
            kept_bytes=int(sizes[step]),
        )


def rebucket_words(folder: Folder, buckets: BucketRange, memory: TaskMemory, report: ReportProgress) -> Receipt:
    """Count a bucket range that is too large for one task into new bucket files, by the next byte of the hashes."""
    from tokenmill.tasks.vocab.compiled.word_counts import BucketedCounter, word_spans

    counter = BucketedCounter(folder, buckets.depth + 1)
    for batch in read_buckets(folder, buckets, report):
        counter.add(word_spans(batch), batch["count"].to_numpy(), by_word=True)
    return write_receipt(folder, buckets.key, (), 0, parts=counter.flush())


def sum_word_counts(folder: Folder, buckets: BucketRange, report: ReportProgress) -> pa.Table:
    """List each of a bucket range's words once, with the sum of its counts. Dask knows the size of a table."""
    from tokenmill.tasks.vocab.compiled.word_counts import WordCounts, word_spans

    small = read_buckets(folder, buckets, report)
    batches = [pa.concat_batches(some) for some in iter(lambda: list(islice(small, JOINED_BATCHES)), [])]
    table = WordCounts(sum(map(len, batches)) + 1, sum(batch["word"].nbytes for batch in batches))
    while batches:
        batch = batches.pop()
        table.add(word_spans(batch), batch["count"].to_numpy(), by_word=True)
    return pa.Table.from_batches([pa.concat_batches([table.as_batch()])])


def sum_counts_to_file(folder: Folder, buckets: BucketRange, memory: TaskMemory, report: ReportProgress) -> WordFile:
    """Write each of a bucket range's words once, with the sum of its counts, to a temporary file."""
    return write_words(folder, buckets.index, sum_word_counts(folder, buckets, report).to_batches())


def count_histogram(as_bytes: bool, table: pa.Table) -> WordHistogram:
    """Make the histogram of one bucket range's words and summed counts."""
    from tokenmill.tasks.vocab.compiled.word_counts import count_chars

    batch = _as_batch(table)
    steps = np.searchsorted(THRESHOLDS, _highest_thresholds(batch), "right") - 1
    sizes = np.bincount(steps, np.diff(string_buffers(batch["word"])[1]), len(THRESHOLDS)).astype(np.int64)
    return WordHistogram(np.bincount(steps, minlength=len(THRESHOLDS)), sizes, *count_chars(batch, as_bytes=as_bytes))


def select_words(threshold: int, table: pa.Table) -> pa.RecordBatch:
    """The words that this threshold keeps, with the counts to train on.

    They come in order of count, since the merge step stores a count once for a run of words that share it.
    """
    batch = _as_batch(table)
    kept = np.flatnonzero(_highest_thresholds(batch) >= threshold)
    counts = np.maximum(batch["count"].to_numpy()[kept], threshold)
    order = np.argsort(counts, kind="stable")
    return pa.record_batch([batch["word"].take(kept[order]), counts[order]], schema=SCHEMA)


def _as_batch(table: pa.Table) -> pa.RecordBatch:
    return pa.record_batch(
        [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns],
        schema=SCHEMA,
    )


def _highest_thresholds(batch: pa.RecordBatch) -> Ints:
    """The highest threshold at which each word is kept."""
    from tokenmill.tasks.vocab.compiled.word_counts import hash_words

    counts = batch["count"].to_numpy()
    chance = (hash_words(batch).astype(np.uint32) + 1.0) / 2**32  # the high bits are alike within a bucket range
    highest: Ints = np.maximum(counts, np.minimum(counts / chance, THRESHOLDS[-2]).astype(np.int64))
    return highest
