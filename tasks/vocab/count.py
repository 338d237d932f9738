"""Count a partition's words into spreads, and add up the counts of a pile."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from decimal import Decimal
from functools import partial
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.tasks.arrays import Ints, string_buffers
from tokenmill.tasks.encode.cache import is_compiled
from tokenmill.tasks.encode.compiled.spans import Spans
from tokenmill.tasks.read.partition import Partition
from tokenmill.tasks.read.records import PIECE, RecordReader, sequence_column
from tokenmill.tasks.read.stamps import unchanged
from tokenmill.tasks.read.typed import POSITION, kept_column
from tokenmill.tasks.resident import resident
from tokenmill.tasks.room import Report, Room
from tokenmill.tasks.settings import CountSettings
from tokenmill.tasks.store.folder import Folder
from tokenmill.tasks.store.parts import Part, write_part
from tokenmill.tasks.store.receipts import Receipt, write_receipt
from tokenmill.tasks.store.spreads import Pile, read_pile, write_spread
from tokenmill.tasks.units import MiB
from tokenmill.tasks.vocab.excerpts import Excerpts
from tokenmill.tasks.vocab.job import CountJob
from tokenmill.tasks.vocab.splitter import Splitter
from tokenmill.tasks.vocab.train import warm_up
from tokenmill.tasks.vocab.word_counts import WordCounts, keys_of, size_of, spans_of

# 16 MiB of slots, 16 of text, and 8 of offsets and counts.
TABLE_WORDS, TABLE_BYTES = 690_000, 16 * MiB
AS_FLOAT = re.compile(r"\d+\.00?|\d+(\.\d+)?[eE]\+?\d{1,2}")  # but not 1.000, which may be a thousand
NOT_A_COUNT = "its count is not a whole number of zero or more, in at most 18 digits. Correct it"


class Spreader:
    """Counts in a bounded table, which is written out as a spread whenever it is full."""

    def __init__(self, folder: Folder, depth: int) -> None:
        self._folder, self._depth = folder, depth
        self._table: WordCounts | None = None
        self._spreads: list[Part] = []

    def add(self, words: Spans, weights: Ints, *, by_word: bool = False) -> None:
        if self._table and not self._table.has_room(words):
            self.flush()
        self._table = self._table or WordCounts(max(TABLE_WORDS, len(words.starts)), max(TABLE_BYTES, size_of(words)))
        self._table.add(words, weights, by_word=by_word)

    def flush(self) -> list[Part]:
        """Returns all the spreads so far."""
        if self._table:
            batch, self._table = self._table.as_batch(), None
            self._spreads.append(write_spread(self._folder, batch, keys_of(batch), self._depth))
        return self._spreads


def count_partition(job: CountJob, partition: Partition, room: Room, report: Report) -> Receipt:
    with unchanged(partition):
        found = _count(job, partition, room, report)
    return write_receipt(job.folder, job.key_of(partition), partition.paths, partition.size, **found)


def _count(job: CountJob, partition: Partition, room: Room, report: Report) -> dict[str, Any]:
    splitter = resident(("splitter", job.splitting, job.engine), partial(_splitter_of, job))
    reader = RecordReader(partition, job.request, room, job.settings.run.max_bad_records)
    reader.on_read = lambda done_bytes: report(done_bytes, 0)
    spreader, counts, splitter.cut_words = Spreader(job.folder, 0), Counter[str](), 0
    excerpts, samples = defaultdict[str, Excerpts](Excerpts), dict[str, str]()
    file_weights = np.array(job.weights_of(partition), np.int64)
    for batch in reader.batches():
        pieces = batch[PIECE].to_numpy()
        times = _counts_in(batch, reader) if job.settings[CountSettings].counts else np.ones(len(batch), np.int64)
        for index in range(len(job.request.sequences)):
            data, offsets = string_buffers(batch[sequence_column(index)])
            for words in splitter.words(data, offsets, times * file_weights[pieces]):
                spreader.add(*words)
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
    return {
        "counts": {"records": reader.records, "cut_words": -(-splitter.cut_words // job.unit), **counts},
        "skipped": dict(reader.skipped),
        "bad_records": reader.bad_records,
        "parts": [write_part(job.folder, orjson.dumps(sampled), ".json"), *spreader.flush()],
    }


def _splitter_of(job: CountJob) -> Splitter:
    if not is_compiled((job.splitting, job.engine)):  # on a machine other than the driver's
        warm_up(job.splitting, job.engine)
    return Splitter(job.splitting, job.engine)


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
            reader.reject(batch[PIECE][row].as_py(), [batch[POSITION][row].as_py()], [NOT_A_COUNT])
    return counts


def respread_words(folder: Folder, pile: Pile, room: Room, report: Report) -> Receipt:
    spreader = Spreader(folder, pile.depth + 1)
    for batch in read_pile(folder, pile, report):
        spreader.add(spans_of(batch), batch["count"].to_numpy(), by_word=True)
    return write_receipt(folder, pile.key, (), 0, parts=spreader.flush())


def add_up(folder: Folder, pile: Pile, report: Report) -> pa.Table:
    """Each of a pile's words once. As a table, since Dask knows the size of one."""
    batches = list(read_pile(folder, pile, report))
    table = WordCounts(sum(map(len, batches)) + 1, sum(batch["word"].nbytes for batch in batches))
    while batches:
        batch = batches.pop()
        table.add(spans_of(batch), batch["count"].to_numpy(), by_word=True)
    return pa.Table.from_batches([pa.concat_batches([table.as_batch()])])
