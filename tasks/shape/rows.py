"""Cut and wrap each record's ids into rows. However far padding and windows multiply them, a batch stays bounded."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from tokenmill.tasks.common.arrays import (
    Bools,
    Ints,
    Tokens,
    TokenValues,
    cell_sizes,
    lengths_to_offsets,
    split_by_weight,
)
from tokenmill.tasks.common.memory import UNLIMITED, TaskMemory
from tokenmill.tasks.common.units import MiB
from tokenmill.tasks.encode.tokenizer_info import Template
from tokenmill.tasks.shape.columns import (
    OFFSET_MAPPING,
    WORD_IDS,
    Column,
    ColumnRole,
    OutputColumns,
    RowLayout,
    TokenSlices,
    build_row_segments,
)
from tokenmill.tasks.shape.fit import RowPlan, plan_rows

BATCH_BYTES = 2 * MiB
PLANNED_ROWS = 65_536  # at a time, at some 100 bytes each
SCRATCH_BYTES_PER_TOKEN = 1  # a mask, while a row is put together
ALIGNMENT_BYTES = 20  # of an encoded token: its word, and its start and end both as found and as reported
# For each token of a long row, what pyarrow needs to write the columns that `write_long_row` leaves to it.
WRITING_BYTES = {OFFSET_MAPPING.kind: 70, WORD_IDS.kind: 30}

# From each row's record and the number of its window to further columns, which do not move the borders of batches.
HiddenColumns = Callable[[Ints, Ints], Mapping[str, pa.Array]]


@dataclass
class RowShaper:
    """Makes rows by a layout, and counts the records that it truncates or skips."""

    layout: RowLayout
    memory: TaskMemory = UNLIMITED
    truncated_tokens: int = 0
    truncated_records: int = 0
    skipped: Counter[str] = field(default_factory=Counter)

    def rows(
        self,
        sequences: Sequence[TokenValues],
        extras: Mapping[str, pa.Array],
        wanted: Bools,
        hidden_columns: HiddenColumns = lambda records, windows: {},
        on_skip: Callable[[Mapping[int, str]], None] = lambda reasons: None,
    ) -> Iterator[tuple[pa.RecordBatch, int]]:
        """The wanted records' rows, with `extras` repeated for each. A batch comes with its count of tokens.

        `on_skip` gets the reason for each record that gives no row.
        """
        plan = plan_rows(self.layout, sequences, wanted)
        on_skip(reasons := {record: reason for reason, records in plan.skipped.items() for record in records.tolist()})
        self.skipped.update(reasons.values())
        self.truncated_tokens += int(plan.cut_tokens.sum())
        self.truncated_records += int(np.count_nonzero(plan.cut_tokens))
        firsts = lengths_to_offsets(plan.rows)
        extra_bytes = sum(map(cell_sizes, extras.values()), np.zeros(len(wanted), np.int64))
        token_bytes, scratch_bytes = self._token_costs()
        held = sum(array.nbytes for tokens, values in sequences for array in (tokens.ids, *values.values()))
        for first in range(0, firsts[-1], PLANNED_ROWS):
            rows = np.arange(first, min(first + PLANNED_ROWS, firsts[-1]))
            records = np.searchsorted(firsts, rows, "right") - 1
            windows = rows - firsts[records]
            slices = list(self._slice_texts(sequences, plan, records, windows))
            widths = sum(self._compute_row_lengths(output, slices) for output in self.layout.outputs)
            longest = int(np.max(widths))
            self.memory.require(held + longest * (token_bytes + scratch_bytes), f"a row of {longest:,} tokens")
            for start, end in split_by_weight(widths * token_bytes + extra_bytes[records] + 8, BATCH_BYTES):
                parts = [part.slice_rows(start, end) for part in slices]
                hidden = hidden_columns(records[start:end], windows[start:end])
                yield self._build_batch(parts, extras, records[start:end], hidden)

    def estimate_memory(self, tokens: int, *, is_aligned: bool) -> int:
        """The most memory that shaping a record of this many tokens takes, with the record itself."""
        output = self.layout.outputs[0]
        held = _bytes_per_token(output.columns[0]) + is_aligned * ALIGNMENT_BYTES
        return tokens * held + min(tokens, output.max_length or tokens) * sum(self._token_costs())

    def _token_costs(self) -> tuple[int, int]:
        """The bytes of each token in a row, and those that putting the row together and writing it take on top."""
        columns = [column for column in self.layout.outputs[0].columns if column.is_per_token]
        writing = sum(WRITING_BYTES.get(column.kind, 0) for column in columns)
        return sum(map(_bytes_per_token, columns)), SCRATCH_BYTES_PER_TOKEN + writing

    def _slice_texts(
        self, sequences: Sequence[TokenValues], plan: RowPlan, records: Ints, windows: Ints
    ) -> Iterator[TokenSlices]:
        """Yield the slice of each text that the rows take, which are these windows of these records."""
        for output in self.layout.outputs:
            for index in output.sequences:
                tokens = sequences[index].tokens
                passed = windows * plan.step[records] * (index == len(sequences) - 1)
                lengths = np.minimum(plan.kept[index][records], tokens.lengths[records] - passed)
                from_end = tokens.offsets[records + 1] - passed - lengths
                yield TokenSlices(
                    sequences[index], from_end if output.truncates_left else tokens.offsets[records] + passed, lengths
                )

    def _compute_row_lengths(self, output: OutputColumns, slices: Sequence[TokenSlices]) -> Ints:
        if self.layout.pad_id is not None:
            return np.full(len(slices[0].lengths), output.max_length)
        specials = np.full(len(slices[0].lengths), output.special_token_count)
        return sum((slices[index].lengths for index in output.sequences), specials)

    def _build_batch(
        self,
        slices: Sequence[TokenSlices],
        extras: Mapping[str, pa.Array],
        records: Ints,
        hidden: Mapping[str, pa.Array],
    ) -> tuple[pa.RecordBatch, int]:
        columns, tokens, pad_id = dict[str, pa.Array](), 0, self.layout.pad_id
        for output in self.layout.outputs:
            texts = [slices[index] for index in output.sequences]
            padded_length = None if pad_id is None else output.max_length
            parts = build_row_segments(texts, output.template, padded_length, pad_id or 0, pads_left=output.pads_left)
            offsets = pa.array(lengths_to_offsets(parts.runs.sum(axis=1)), pa.int32())
            for column in output.columns:
                assert column.make
                values = column.make(parts)
                array = (
                    pa.ListArray.from_arrays(offsets, values) if column.is_per_token else pa.array(values, column.type)
                )
                columns[column.name] = array
            if output.columns[0].role is ColumnRole.IDS:
                tokens += int(parts.lengths.sum())
        columns |= {name: cells.take(records) for name, cells in extras.items()}
        return pa.record_batch({**columns, **hidden}), tokens


def add_special_tokens(tokens: Tokens, template: Template) -> pa.ListArray:
    """Each text as a row, whole, with the template's special tokens."""
    if len(template) == 1:
        return pa.ListArray.from_arrays(pa.array(tokens.offsets, pa.int32()), tokens.ids)
    whole = TokenSlices(TokenValues(tokens), tokens.offsets[:-1], tokens.lengths)
    parts = build_row_segments([whole], template, None, 0, pads_left=False)
    return pa.ListArray.from_arrays(pa.array(lengths_to_offsets(parts.lengths), pa.int32()), parts.ids)


def _bytes_per_token(column: Column) -> int:
    return 12 if column.kind == OFFSET_MAPPING.kind else int(column.type.value_type.byte_width)
