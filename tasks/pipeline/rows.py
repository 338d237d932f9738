"""Stages 4 and 5: encode a reader's records and shape them into rows, and count what becomes of them."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, starmap

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.tasks.arrays import Flags, Ints, Tokens, checksums_of, string_buffers, tokens_of
from tokenmill.tasks.dataset.receipts import key_of
from tokenmill.tasks.dataset.shards import RECORD, REVISION
from tokenmill.tasks.encode.facts import TokenizerFacts
from tokenmill.tasks.encode.protocol import SequenceEncoder
from tokenmill.tasks.pipeline.convert import LABEL, kept_column
from tokenmill.tasks.pipeline.reader import RecordReader, sequence_column
from tokenmill.tasks.pipeline.spec import RecordSpec
from tokenmill.tasks.render.labels import Labels
from tokenmill.tasks.settings import comparable_settings
from tokenmill.tasks.shape.layout import Layout
from tokenmill.tasks.shape.rows import Shaper
from tokenmill.tasks.sources.partition import Partition

COUNTED_IDS = 2**20  # at a time

CountedRows = tuple[pa.RecordBatch, int]  # a batch of rows, and its tokens without padding


@dataclass(frozen=True)
class TokenizeSpec:
    """All that decides a partition's rows. It is small, and is sent with each task."""

    records: RecordSpec
    tokenizer: TokenizerFacts
    layout: Layout
    labels: Labels | None
    revision: int = REVISION

    @property
    def shard_bytes(self) -> int:
        """The size at which a shard ends.

        Only a file that cannot be split comes near it, and so its shards are of the same order as others.
        """
        return 2 * self.records.settings.run.partition_size

    @property
    def schema(self) -> pa.Schema:
        """The columns of the rows."""
        label = [("labels", self.labels.dtype)] if self.labels else []
        return pa.schema([*self.layout.fields, *label, *self.records.kept])

    def key_of(self, partition: Partition) -> str:
        """The name of the partition's receipt."""
        return key_of(partition, self._context)

    @cached_property
    def _context(self) -> str:
        # New input can change the kept types and the classes, and with them the rows of old input.
        types = [str(field.type) for field in self.schema]
        classes = self.labels and self.labels.classes
        shape = (self.layout.template, self.layout.pad_id, self.tokenizer.split_special)
        # What was done with no bad record in it is the same whether they would have been skipped or not.
        settings = comparable_settings(self.records.settings.recorded() | {"on_bad_record": "stop"})
        versions = (self.revision, pa.__version__)  # pyarrow's is in each shard
        facts = [versions, settings, self.tokenizer.digest, shape, types, classes, *self.records.identity]
        if self.tokenizer.is_corrected:
            facts.append("corrected ids")
        return json.dumps(facts, sort_keys=True)


class RowPipeline:
    """Turns one reader's records into rows."""

    def __init__(
        self,
        spec: TokenizeSpec,
        encoder: SequenceEncoder,
        reader: RecordReader,
        see_lengths: Callable[[Ints], None] = lambda lengths: None,
    ) -> None:
        self._spec = spec
        self._encoder = encoder
        self._see_lengths = see_lengths
        self._shaper = Shaper(spec.layout, reader.memory)
        self.reader = reader
        self.counts = Counter[str]()

    def rows(self) -> Iterator[CountedRows]:
        """All the rows of the partition. A long text is freed before its row is written."""
        return chain.from_iterable(map(self.rows_of, self.reader.batches()))

    def rows_of(self, records: pa.RecordBatch) -> Iterator[CountedRows]:
        """The rows of one of the reader's batches."""
        sequences, is_wanted = self._encode(records)
        return starmap(self._count_rows, self._shaper.rows(sequences, self._other_columns(records), is_wanted))

    def totals(self) -> dict[str, int]:
        """The counts so far, for the receipt."""
        shaper = self._shaper
        cut = {"truncated_records": shaper.truncated_records, "truncated_tokens": shaper.truncated_tokens}
        return {**self.reader.counts(), **self.counts, **cut}

    def skipped(self) -> dict[str, int]:
        """The records that gave no row so far, by reason."""
        return dict(self.reader.skipped + self._shaper.skipped)

    def _sequences(self, records: pa.RecordBatch) -> list[pa.Array]:
        return [records[sequence_column(index)] for index in range(self._spec.records.renderer.sequence_count)]

    def _encode(self, records: pa.RecordBatch) -> tuple[list[Tokens], Flags]:
        sequences = []
        causes: dict[int, str] = {}
        for array in self._sequences(records):
            tokens, refused = self._encoder.encode(array, self._spec.tokenizer.dtype, self.reader.memory)
            self.counts["text_tokens"] += len(tokens.ids)
            if self._spec.records.renderer.gives_ids:
                self._count_padded(tokens)
            else:
                self._count_text(array, tokens)
            self._see_lengths(tokens.lengths)
            sequences.append(tokens)
            causes |= refused
        self.reader.reject_rows(records, causes)
        is_wanted = np.ones(len(records), np.bool_)
        is_wanted[list(causes)] = False
        return sequences, is_wanted

    def _other_columns(self, records: pa.RecordBatch) -> dict[str, pa.Array]:
        """The columns with one value for each record, which is repeated in all its rows."""
        spec = self._spec
        columns = {"labels": spec.labels.encode(records[LABEL])} if spec.labels else {}
        columns |= {name: records[kept_column(name)] for name, _ in spec.records.kept}
        buffers_of = tokens_of if spec.records.renderer.gives_ids else string_buffers
        columns[RECORD] = pa.array(checksums_of([buffers_of(array) for array in self._sequences(records)]))
        return columns

    def _count_text(self, texts: pa.StringArray, tokens: Tokens) -> None:
        facts = self._spec.tokenizer
        self.counts["text_bytes"] += pc.sum(pc.binary_length(texts), min_count=0).as_py()
        if facts.unknown and (unknown := _count_of([facts.unknown[1]], tokens.ids)):
            self.counts["unknown_tokens"] += unknown
            if not facts.split_special:
                self.counts["spelled_special_tokens"] += pc.sum(pc.count_substring(texts, facts.unknown[0])).as_py()
        if facts.special_ids and not facts.split_special:
            self.counts["spelled_special_tokens"] += _count_of(facts.special_ids, tokens.ids)

    def _count_padded(self, tokens: Tokens) -> None:
        """Given ids that end in two pad tokens have most likely been padded."""
        facts = self._spec.tokenizer
        pad_id = facts.eos_id if facts.pad_id is None else facts.pad_id
        ends = tokens.offsets[1:][tokens.lengths > 1]
        if count := int(np.count_nonzero((tokens.ids[ends - 1] == pad_id) & (tokens.ids[ends - 2] == pad_id))):
            self.counts["padded_records"] += count

    def _count_rows(self, batch: pa.RecordBatch, tokens: int) -> CountedRows:
        self.counts.update(rows=len(batch), tokens=tokens)
        return batch, tokens


def _count_of(wanted: Sequence[int], ids: Ints) -> int:
    parts = (ids[start : start + COUNTED_IDS] for start in range(0, len(ids), COUNTED_IDS))
    # Special ids lie close together, so two comparisons leave little to look up.
    return sum(int(np.isin(part[(part >= min(wanted)) & (part <= max(wanted))], wanted).sum()) for part in parts)
