"""Count a partition's words into bucket files, and add up the counts of a range of buckets."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from decimal import Decimal
from functools import partial

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.tasks.arrays import Ints, string_buffers
from tokenmill.tasks.dataset.parts import Part, write_part
from tokenmill.tasks.dataset.receipts import Receipt, write_receipt
from tokenmill.tasks.encode.cache import is_compiled
from tokenmill.tasks.encode.compiled.spans import Spans, size_of
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.memory import ReportProgress, TaskMemory
from tokenmill.tasks.pipeline.convert import kept_column
from tokenmill.tasks.pipeline.provenance import hashing
from tokenmill.tasks.pipeline.reader import PIECE, RENDERED, RecordReader
from tokenmill.tasks.resident import resident
from tokenmill.tasks.setting_groups import CountSettings
from tokenmill.tasks.sort.buckets import BucketRange, read_buckets, write_bucket_file
from tokenmill.tasks.sources.partition import Partition
from tokenmill.tasks.units import MiB
from tokenmill.tasks.vocab.excerpts import TextSample
from tokenmill.tasks.vocab.spec import CountSpec
from tokenmill.tasks.vocab.splitter import Splitter
from tokenmill.tasks.vocab.warm_up import warm_up
from tokenmill.tasks.vocab.word_counts import WordCounts, keys_of, spans_of
from tokenmill.tasks.vocab.word_files import WordFile, write_words

# 16 MiB of slots, 16 of text, and 8 of offsets and counts.
TABLE_WORDS, TABLE_BYTES = 690_000, 16 * MiB
AS_FLOAT = re.compile(r"\d+\.00?|\d+(\.\d+)?[eE]\+?\d{1,2}")  # but not 1.000, which may be a thousand
NOT_A_COUNT = "its count is not a whole number of zero or more, in at most 18 digits. Correct it"


class BucketedCounter:
    """Counts in a bounded table, which is written out as a bucket file whenever it is full."""

    def __init__(self, folder: Folder, depth: int) -> None:
        self._folder, self._depth = folder, depth
        self._table: WordCounts | None = None
        self._bucket_files: list[Part] = []

    def add(self, words: Spans, weights: Ints, *, by_word: bool = False) -> None:
        """Count words, as `WordCounts.add` does. The table is written out first if they do not fit."""
        if self._table and not self._table.has_room(words):
            self.flush()
        self._table = self._table or WordCounts(max(TABLE_WORDS, len(words.starts)), max(TABLE_BYTES, size_of(words)))
        self._table.add(words, weights, by_word=by_word)

    def flush(self) -> list[Part]:
        """Write out the table, and return all the bucket files so far."""
        if self._table:
            batch, self._table = self._table.as_batch(), None
            self._bucket_files.append(write_bucket_file(self._folder, batch, keys_of(batch), self._depth))
        return self._bucket_files


def count_partition(spec: CountSpec, partition: Partition, memory: TaskMemory, report: ReportProgress) -> Receipt:
    """The task that counts one partition's words."""
    with hashing(spec, partition, report) as (observed, provenance):
        reader = RecordReader(observed, spec.records, memory, on_read=lambda done_bytes: report(done_bytes, 0))
        counts, parts = _count(spec, reader)
    return write_receipt(
        spec.folder,
        spec.key_of(partition),
        partition.paths,
        partition.size,
        counts=counts,
        skipped=reader.skipped,
        bad_records=reader.bad_records,
        parts=parts,
        provenance=provenance,
    )


def _count(spec: CountSpec, reader: RecordReader) -> tuple[dict[str, int], list[Part]]:
    partition = reader.partition
    splitter = resident(("splitter", spec.splitting, spec.engine), partial(_splitter_of, spec))
    counter, counts, splitter.cut_words = BucketedCounter(spec.folder, 0), Counter[str](), 0
    excerpts, samples = defaultdict[str, TextSample](TextSample), dict[str, str]()
    file_weights = np.array(spec.weights_of(partition), np.int64)
    for batch in reader.batches():
        pieces = batch[PIECE].to_numpy()
        times = (
            _counts_in(batch, reader) if spec.records.settings[CountSettings].counts else np.ones(len(batch), np.int64)
        )
        for index in range(spec.records.renderer.sequence_count):
            data, offsets = string_buffers(batch[f"{RENDERED}{index}"])
            for words in splitter.words(data, offsets, times * file_weights[pieces]):
                counter.add(*words)
            counts["text_bytes"] += len(data)
            # In floats, which cannot wrap.
            counts["weighted_bytes"] += int(np.sum(np.diff(offsets) * times.astype(float) * file_weights[pieces]))
            for start, end in _runs(pieces):
                file = partition.pieces[pieces[start]].file
                bounds = offsets[start : end + 1]
                excerpts[samples.setdefault(file.found_in, file.path)].see(
                    data[bounds[0] : bounds[-1]], bounds - bounds[0]
                )
    sampled = {path: {"bytes": seen.size, "texts": seen.texts} for path, seen in excerpts.items()}
    parts = [write_part(spec.folder, orjson.dumps(sampled), ".json"), *counter.flush()]
    return {**reader.counts(), "cut_words": -(-splitter.cut_words // spec.unit), **counts}, parts


def _splitter_of(spec: CountSpec) -> Splitter:
    if not is_compiled((spec.splitting, spec.engine)):  # on a machine other than the driver's
        warm_up(spec.splitting, spec.engine)
    return Splitter(spec.splitting, spec.engine)


def _runs(values: Ints) -> Iterator[tuple[int, int]]:
    starts = np.flatnonzero(np.diff(values, prepend=-1)).tolist()
    return zip(starts, [*starts[1:], len(values)], strict=False)


def _counts_in(batch: pa.RecordBatch, reader: RecordReader) -> Ints:
    """The column `count`, whatever its type. A bad record that is skipped counts nothing."""
    texts = pc.utf8_trim_whitespace(batch[kept_column("count")].cast(pa.string())).fill_null("")
    is_plain = pc.match_substring_regex(texts, r"^[0-9]{1,18}$")
    counts = np.array(pc.if_else(is_plain, texts, "0").cast(pa.int64()))
    for row in np.flatnonzero(~is_plain.to_numpy(zero_copy_only=False)).tolist():
        number = Decimal(text) if AS_FLOAT.fullmatch(text := texts[row].as_py()) else None
        if number is not None and number < 10**18 and number == int(number):
            counts[row] = int(number)
        else:
            reader.reject_rows(batch, {row: NOT_A_COUNT})
    return counts


def rebucket_words(folder: Folder, buckets: BucketRange, memory: TaskMemory, report: ReportProgress) -> Receipt:
    """The task that counts a bucket range that is too large into new bucket files, by the next byte of the keys."""
    counter = BucketedCounter(folder, buckets.depth + 1)
    for batch in read_buckets(folder, buckets, report):
        counter.add(spans_of(batch), batch["count"].to_numpy(), by_word=True)
    return write_receipt(folder, buckets.key, (), 0, parts=counter.flush())


def add_up(folder: Folder, buckets: BucketRange, report: ReportProgress) -> pa.Table:
    """Each of the range's words once, with the sum of its counts. It is a table, since Dask knows the size of one."""
    batches = list(read_buckets(folder, buckets, report))
    table = WordCounts(sum(map(len, batches)) + 1, sum(batch["word"].nbytes for batch in batches))
    while batches:
        batch = batches.pop()
        table.add(spans_of(batch), batch["count"].to_numpy(), by_word=True)
    return pa.Table.from_batches([pa.concat_batches([table.as_batch()])])


def add_up_to_file(folder: Folder, buckets: BucketRange, memory: TaskMemory, report: ReportProgress) -> WordFile:
    """The task that writes a range's words to a temporary file, each once."""
    return write_words(folder, buckets.index, add_up(folder, buckets, report).to_batches())
