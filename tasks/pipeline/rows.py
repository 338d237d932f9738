"""Stages 4 and 5: encode a reader's records and shape them into rows, and count what becomes of them."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, starmap
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.tasks.common.arrays import Ints, cell_sizes, split_by_weight, string_buffers, tokens_from_arrow
from tokenmill.tasks.common.digest import stable_hash
from tokenmill.tasks.common.hashing import hash_records, hash_rows
from tokenmill.tasks.common.memory import OutOfMemory
from tokenmill.tasks.common.units import MiB
from tokenmill.tasks.config.settings import comparable_settings
from tokenmill.tasks.dataset.lineage import LINEAGE, Entries, Lineage, build_entries
from tokenmill.tasks.dataset.receipts import NEW_SALT, KeySalt
from tokenmill.tasks.dataset.shards import CONTINUES, RECORD
from tokenmill.tasks.encode.batch import BatchEncoder
from tokenmill.tasks.encode.encoder import ALIGNMENT_COST
from tokenmill.tasks.encode.protocol import SequenceEncoder
from tokenmill.tasks.encode.tokenizer_info import TokenizerInfo
from tokenmill.tasks.pipeline.provenance import ReadingSpec
from tokenmill.tasks.pipeline.reader import LABEL, RENDERED, RecordReader, kept_column_name
from tokenmill.tasks.pipeline.spec import RecordSpec
from tokenmill.tasks.render.labels import LabelEncoder
from tokenmill.tasks.shape.columns import Objective, RowLayout, count_trained_tokens
from tokenmill.tasks.shape.rows import RowShaper
from tokenmill.tasks.sources.partition import Partition

RENDERED_BYTES = 2 * MiB  # of conversations at a time, with what their template may add to each
CONVERSATION_REVISION = 2  # rows of the first may lack an EOS or a system prompt, or ignore a loss flag

CountedRows = tuple[pa.RecordBatch, int]  # a batch of rows, and its tokens without padding


@dataclass(frozen=True)
class TokenizeSpec(ReadingSpec):
    """All that decides a partition's rows. It is small, and is sent with each task."""

    records: RecordSpec
    tokenizer: TokenizerInfo
    layout: RowLayout
    labels: LabelEncoder | None
    salt: KeySalt = NEW_SALT

    @property
    def shard_bytes(self) -> int:
        """The size at which a shard ends.

        Only a file that cannot be split comes near it, and so its shards are of the same order as others.
        """
        return 2 * self.records.settings.run.partition_size

    @property
    def schema(self) -> pa.Schema:
        """The columns of the rows."""
        label = [("labels", self.labels.dtype)] if self.labels and self.records.settings.read.label else []
        return pa.schema([*self.layout.fields, *label, *self.records.kept])

    def settings_key(self, partition: Partition) -> str:
        """All that the settings contribute to a partition's rows."""
        return self._shared_settings_key

    @cached_property
    def _shared_settings_key(self) -> str:
        # New input can change the kept types and the classes, and with them the rows of old input.
        types = [str(field.type) for field in self.schema]
        classes = self.labels and self.labels.classes
        shape = (self.layout.outputs[0].template, self.layout.pad_id, self.tokenizer.split_special)
        # What was done with no bad record in it is the same whether they would have been skipped or not.
        settings = comparable_settings(self.records.settings.recorded() | {"on_bad_record": "stop"})
        facts = [self.salt, settings, self.tokenizer.digest, shape, types, classes, *self.records.identity]
        if self.tokenizer.is_corrected:
            facts.append("corrected ids")
        if self.layout.objective:
            tokenizer = self.tokenizer
            facts += [
                tokenizer.appended_eos_id,
                tokenizer.target_template,
                tokenizer.chat and tokenizer.chat.recorded["sha256"],
            ]
        if self.records.renderer.side:
            chat = self.tokenizer.chat
            facts += [CONVERSATION_REVISION, chat and (stable_hash(chat.control_tokens), chat.escapes_all_roles)]
        return json.dumps(facts, sort_keys=True)


class RowPipeline:
    """Turns one reader's records into rows."""

    def __init__(
        self,
        spec: TokenizeSpec,
        encoder: SequenceEncoder,
        reader: RecordReader,
        see_lengths: Callable[[Ints], None] = lambda lengths: None,
        *,
        has_lineage: bool = True,
    ) -> None:
        self._spec = spec
        self._encoder = encoder
        self._see_lengths = see_lengths
        self._has_lineage = has_lineage
        self._shaper = RowShaper(spec.layout, reader.memory)
        self.reader = reader
        self.counts = Counter[str]()

    def rows(self) -> Iterator[CountedRows]:
        """All the rows of the partition. A long text is freed before its row is written."""
        return chain.from_iterable(map(self.batch_to_rows, self.reader.batches()))

    def batch_to_rows(self, records: pa.RecordBatch) -> Iterator[CountedRows]:
        """The rows of one of the reader's batches."""
        if not (chat := self._spec.tokenizer.chat) or not len(records):
            return self._encode_and_shape(records)
        # A template can write a long preamble before each short record, but hardly one longer than itself.
        weights = sum(map(cell_sizes, _rendered_arrays(records)), np.full(len(records), len(chat.text_for_tools)))
        return chain.from_iterable(
            self._encode_and_shape(records[start:end]) for start, end in split_by_weight(weights, RENDERED_BYTES)
        )

    def with_row_memory(self, lack: OutOfMemory) -> OutOfMemory:
        """Make a refusal of a long text ask for enough for the later stages, should each of its bytes be a token."""
        is_aligned = self._spec.tokenizer.is_aligned
        aligning = is_aligned * ALIGNMENT_COST * lack.text_bytes
        shaping = self._shaper.estimate_memory(lack.text_bytes, is_aligned=is_aligned)
        return OutOfMemory(max(lack.needed_bytes, aligning, shaping), lack.what)

    def totals(self) -> dict[str, int]:
        """The counts so far, for the receipt."""
        shaper = self._shaper
        cut = {"truncated_records": shaper.truncated_records, "truncated_tokens": shaper.truncated_tokens}
        return {**self.reader.counts(), **self.counts, **cut}

    def skipped(self) -> dict[str, int]:
        """The records that gave no row so far, by reason."""
        return dict(self.reader.skipped + self._shaper.skipped)

    def _encode_and_shape(self, records: pa.RecordBatch) -> Iterator[CountedRows]:
        if not len(records):
            return iter(())
        spec, arrays = self._spec, _rendered_arrays(records)
        others = {name: records[kept_column_name(name)] for name, _ in spec.records.kept}  # repeated in a record's rows
        others[RECORD], entries = self._identify(records, arrays)
        if spec.labels and spec.layout.objective is Objective.WORD_LABELS:
            arrays.append(spec.labels.encode_lists(records[LABEL]))
        elif spec.labels:
            others = {"labels": spec.labels.encode(records[LABEL]), **others}

        encoder = BatchEncoder(spec.tokenizer, self._encoder, self.reader.memory, self.counts)
        sequences = spec.records.renderer.encode(arrays, encoder)
        for texts in sequences:
            self._see_lengths(texts.tokens.lengths)
        self.reader.reject_rows(records, encoder.refused)
        is_wanted = np.ones(len(records), np.bool_)
        is_wanted[list(encoder.refused)] = False
        hidden = partial(self._hidden_columns, entries)
        on_skip = partial(self.reader.log_rendered_drops, records)
        return starmap(self._count_rows, self._shaper.rows(sequences, others, is_wanted, hidden, on_skip))

    def _identify(self, records: pa.RecordBatch, arrays: list[pa.Array]) -> tuple[pa.Array, Entries | None]:
        """Each record's hash for `split`, and its entry in the lineage."""
        texts = list(map(_hashed_buffers, arrays))
        if not self._has_lineage:
            return pa.array(hash_rows(texts)), None
        return pa.array(hash_rows(texts)), build_entries(hash_records(texts), *self.reader.find_places(records))

    def _hidden_columns(self, entries: Entries | None, records: Ints, windows: Ints) -> dict[str, pa.Array]:
        has_windows = self._spec.records.settings.shape.overflow == "window"
        columns = {CONTINUES: pa.array((windows > 0).view(np.uint8))} if has_windows else {}
        if entries is not None:
            own = entries.take(records)
            if has_windows:
                own["start"] = windows * (self._spec.layout.outputs[0].max_length or 0)
            columns[LINEAGE.name] = Lineage(own, np.arange(len(own) + 1)).to_arrow()
        return columns

    def _count_rows(self, batch: pa.RecordBatch, tokens: int) -> CountedRows:
        self.counts.update(rows=len(batch), tokens=tokens)
        if objective := self._spec.layout.objective:
            self.counts["trained_tokens"] += count_trained_tokens(batch, objective)
        return batch, tokens


def _rendered_arrays(records: pa.RecordBatch) -> list[pa.Array]:
    return [records[name] for name in records.schema.names if name.startswith(RENDERED)]


def _hashed_buffers(array: pa.Array) -> tuple[np.typing.NDArray[Any], Ints]:
    """What a record's hash is made from."""
    if not pa.types.is_list(array.type):
        return string_buffers(array)
    return (
        string_buffers(pc.binary_join(array, "\0"))
        if array.type.value_type == pa.string()
        else tokens_from_arrow(array)
    )
