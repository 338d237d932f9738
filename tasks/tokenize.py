"""One partition of `tokenize`: read, encode, shape and write, a bounded batch at a time."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, starmap

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.tasks.arrays import Flags, Ints, Tokens, checksums_of, string_buffers
from tokenmill.tasks.encode.encoder import UNCUTTABLE, Encoder
from tokenmill.tasks.encode.facts import TokenizerFacts
from tokenmill.tasks.encode.load import TOKENIZER_FILE
from tokenmill.tasks.read.labels import Labels, LabelsSeen, labels_seen
from tokenmill.tasks.read.partition import Partition
from tokenmill.tasks.read.records import PIECE, RecordReader, sequence_column
from tokenmill.tasks.read.request import Request
from tokenmill.tasks.read.stamps import unchanged
from tokenmill.tasks.read.typed import LABEL, POSITION, kept_column
from tokenmill.tasks.resident import resident
from tokenmill.tasks.room import Report, Room
from tokenmill.tasks.settings import Settings, changed_settings
from tokenmill.tasks.shape.layout import Layout
from tokenmill.tasks.shape.rows import Shaper
from tokenmill.tasks.store.folder import Folder
from tokenmill.tasks.store.manifest import TOKENIZER
from tokenmill.tasks.store.receipts import Receipt, key_of, write_receipt
from tokenmill.tasks.store.shards import RECORD, write_shards

OUTPUT_REVISION = 1  # raise it when a change alters any shard's bytes, so that a rerun does not mix old and new

COUNTED_IDS = 2**20  # at a time
COUNTS = (
    *("records", "rows", "tokens", "text_bytes", "text_tokens"),
    *("truncated_records", "truncated_tokens", "unknown_tokens", "spelled_special_tokens"),
)


@dataclass(frozen=True)
class Job:
    request: Request
    tokenizer: TokenizerFacts
    layout: Layout
    labels: Labels | None
    folder: Folder
    settings: Settings

    @property
    def shard_bytes(self) -> int:
        """Only a file that cannot be split comes near this, and so its shards are of the same order as others."""
        return 2 * self.settings.run.partition_size

    @property
    def schema(self) -> pa.Schema:
        label = [("labels", self.labels.dtype)] if self.labels else []
        return pa.schema([*self.layout.fields, *label, *self.request.kept])

    def key_of(self, partition: Partition) -> str:
        return key_of(partition, self._context)

    @cached_property
    def _context(self) -> str:
        # New input can change the kept types and the classes, and with them the rows of old input.
        types, classes = [str(field.type) for field in self.schema], self.labels and self.labels.classes
        shape = (self.layout.template, self.layout.pad_id, self.tokenizer.split_special)
        # What was done with no bad record in it is the same whether they would have been skipped or not.
        settings = changed_settings(self.settings.recorded() | {"on_bad_record": "stop"})
        versions = (OUTPUT_REVISION, pa.__version__)  # pyarrow's is in each shard
        return json.dumps([versions, settings, self.tokenizer.digest, shape, types, classes], sort_keys=True)


def tokenize_partition(job: Job, partition: Partition, room: Room, report: Report) -> Receipt:
    reader = RecordReader(partition, job.request, room, job.settings.run.max_bad_records)
    mill = Mill(job, _encoder_of(job), reader, room)
    reader.on_read = lambda done_bytes: report(done_bytes, mill.counts["tokens"])

    def counted(batch: pa.RecordBatch, tokens: int) -> tuple[pa.RecordBatch, int]:
        reader.on_read(reader.done_bytes)
        return batch, tokens

    with unchanged(partition):
        shards = write_shards(job.folder, partition.index, job.schema, starmap(counted, mill.rows()), job.shard_bytes)
    return write_receipt(
        job.folder,
        job.key_of(partition),
        partition.paths,
        partition.size,
        counts=mill.totals(),
        skipped=mill.skipped(),
        bad_records=mill.reader.bad_records,
        shards=shards,
    )


def survey_partition(
    request: Request, most_bad_records: int, partition: Partition, room: Room, report: Report
) -> tuple[int, LabelsSeen]:
    """The count of records and the labels, for the settings that must know them before anything is written."""
    reader = RecordReader(partition, request, room, most_bad_records, on_read=lambda done: report(done, 0))

    def labels(batch: pa.RecordBatch) -> pa.StringArray:
        return batch[LABEL] if request.settings.label else pa.array([], pa.string())

    with unchanged(partition):
        seen = labels_seen(map(labels, reader.batches()))
    return reader.records, seen


class Mill:
    """A partition's records as rows, and the count of what became of them."""

    def __init__(
        self,
        job: Job,
        encoder: Encoder,
        reader: RecordReader,
        room: Room,
        see_lengths: Callable[[Ints], None] | None = None,
    ) -> None:
        self._job, self._encoder, self._room, self._see_lengths = job, encoder, room, see_lengths
        self.reader = reader
        self.shaper = Shaper(job.layout, room)
        self.counts = Counter[str]()

    def rows(self) -> Iterator[tuple[pa.RecordBatch, int]]:
        """Batches of rows, each with its count of tokens. A long text is freed before its row is written."""
        return chain.from_iterable(map(self.rows_of, self.reader.batches()))

    def rows_of(self, records: pa.RecordBatch) -> Iterator[tuple[pa.RecordBatch, int]]:
        return starmap(self._count_rows, self.shaper.rows(*self._encode(records)))

    def totals(self) -> dict[str, int]:
        cut = {"truncated_records": self.shaper.truncated_records, "truncated_tokens": self.shaper.truncated_tokens}
        return {"records": self.reader.records, **self.counts, **cut}

    def skipped(self) -> dict[str, int]:
        return dict(self.reader.skipped + Counter(too_long=self.shaper.dropped_records))

    def _encode(self, batch: pa.RecordBatch) -> tuple[list[Tokens], dict[str, pa.Array], Flags]:
        job, sequences, wanted = self._job, [], np.ones(len(batch), np.bool_)
        for index in range(len(job.request.sequences)):
            texts = batch[sequence_column(index)]
            tokens, refused = self._encoder.encode(texts, job.tokenizer.dtype, self._room)
            self._count_text(texts, tokens)
            if self._see_lengths:
                self._see_lengths(tokens.lengths)
            wanted[refused] = False
            sequences.append(tokens)
        for row in np.flatnonzero(~wanted).tolist():
            self.reader.reject(batch[PIECE][row].as_py(), [batch[POSITION][row].as_py()], [UNCUTTABLE])
        extras = {"labels": job.labels.encode(batch[LABEL])} if job.labels else {}
        extras |= {name: batch[kept_column(name)] for name, _ in job.request.kept}
        buffers = [string_buffers(batch[sequence_column(index)]) for index in range(len(sequences))]
        extras[RECORD] = pa.array(checksums_of(buffers))
        return sequences, extras, wanted

    def _count_text(self, texts: pa.StringArray, tokens: Tokens) -> None:
        facts = self._job.tokenizer
        self.counts["text_bytes"] += pc.sum(pc.binary_length(texts), min_count=0).as_py()
        self.counts["text_tokens"] += len(tokens.ids)
        if facts.unknown and (unknown := _count_of([facts.unknown[1]], tokens.ids)):
            self.counts["unknown_tokens"] += unknown
            if not facts.split_special:
                self.counts["spelled_special_tokens"] += pc.sum(pc.count_substring(texts, facts.unknown[0])).as_py()
        if facts.special_ids and not facts.split_special:
            self.counts["spelled_special_tokens"] += _count_of(facts.special_ids, tokens.ids)

    def _count_rows(self, batch: pa.RecordBatch, tokens: int) -> tuple[pa.RecordBatch, int]:
        self.counts.update(rows=len(batch), tokens=tokens)
        return batch, tokens


def _count_of(wanted: Sequence[int], ids: Ints) -> int:
    parts = (ids[start : start + COUNTED_IDS] for start in range(0, len(ids), COUNTED_IDS))
    # Special ids lie close together, so two comparisons leave little to look up.
    return sum(int(np.isin(part[(part >= min(wanted)) & (part <= max(wanted))], wanted).sum()) for part in parts)


def _encoder_of(job: Job) -> Encoder:
    facts = job.tokenizer
    key = (facts.digest, facts.engine, facts.split_special)

    def build() -> Encoder:
        with job.folder.reading(f"{TOKENIZER}/{TOKENIZER_FILE}") as handle:
            return Encoder(handle.read(), facts.engine, split_special=facts.split_special)

    return resident(key, build)
