"""Cut and wrap each record's ids into rows. However far padding and windows multiply them, a batch stays bounded."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.tasks.arrays import Flags, Ints, Tokens, cell_sizes, cut_by_weight, offsets_of
from tokenmill.tasks.encode.template import Template
from tokenmill.tasks.memory import UNLIMITED, TaskMemory
from tokenmill.tasks.shape.columns import INPUT_IDS, RowParts
from tokenmill.tasks.shape.layout import Layout, Output
from tokenmill.tasks.units import MiB

BATCH_BYTES = 2 * MiB
PLANNED_ROWS = 65_536  # at a time, at some 100 bytes each
SCRATCH_BYTES_PER_TOKEN = 1  # a mask, while a row is put together


class TokenSlices(NamedTuple):
    """For each row, which of a text's ids it takes."""

    ids: Ints
    starts: Ints
    lengths: Ints

    def rows(self, start: int, end: int) -> "TokenSlices":
        """The slices of the rows from `start` up to `end`."""
        return TokenSlices(self.ids, self.starts[start:end], self.lengths[start:end])

    def flatten(self) -> Ints:
        """The ids of all the slices, back to back. The result keeps little alive but itself."""
        flat: Ints = pa.LargeListViewArray.from_arrays(self.starts, self.lengths, self.ids).flatten().to_numpy()
        # Arrow gives adjacent slices as a view, which would keep all that was truncated or dropped in memory.
        is_small_view = 2 * len(flat) < len(self.ids) and np.may_share_memory(flat, self.ids)
        return flat.copy() if is_small_view else flat


@dataclass
class Shaper:
    """Makes rows by a layout, and counts the records that it truncates or skips."""

    layout: Layout
    memory: TaskMemory = UNLIMITED
    truncated_tokens: int = 0
    truncated_records: int = 0
    skipped: Counter[str] = field(default_factory=Counter)

    def rows(
        self, sequences: Sequence[Tokens], extras: Mapping[str, pa.Array], wanted: Flags
    ) -> Iterator[tuple[pa.RecordBatch, int]]:
        """The wanted records' rows, with `extras` repeated for each. A batch comes with its count of tokens."""
        layout = self.layout
        kept, counts = self._fit(sequences, self._long_enough(sequences, wanted))
        firsts = offsets_of(counts)
        extra_bytes = sum(map(cell_sizes, extras.values()), np.zeros(len(wanted), np.int64))
        token_bytes = sum(column.type.value_type.byte_width for column in layout.columns if column.is_per_token)
        for first in range(0, firsts[-1], PLANNED_ROWS):
            rows = np.arange(first, min(first + PLANNED_ROWS, firsts[-1]))
            records = np.searchsorted(firsts, rows, "right") - 1
            skipped = (rows - firsts[records]) * self._step
            excerpts = [
                TokenSlices(
                    tokens.ids,
                    tokens.offsets[records] + skipped,
                    np.minimum(most[records], tokens.lengths[records] - skipped),
                )
                for tokens, most in zip(sequences, kept, strict=True)
            ]
            widths = sum(self._widths(output, excerpts) for output in layout.outputs)
            longest = int(np.max(widths))
            held = sum(tokens.ids.nbytes for tokens in sequences)
            self.memory.require(
                held + longest * (token_bytes + SCRATCH_BYTES_PER_TOKEN), f"a row of {longest:,} tokens"
            )
            for start, end in cut_by_weight(widths * token_bytes + extra_bytes[records] + 8, BATCH_BYTES):
                yield self._batch([part.rows(start, end) for part in excerpts], extras, records[start:end])

    @property
    def _step(self) -> int:
        layout = self.layout
        return layout.usable(layout.outputs[0]) - layout.stride if layout.overflow == "window" else 0

    def _long_enough(self, sequences: Sequence[Tokens], wanted: Flags) -> Flags:
        """The wanted records that reach `--min-length`, which like `--max-length` counts the special tokens."""
        is_short = np.zeros(len(wanted), np.bool_)
        for output in self.layout.outputs:
            if output.min_length:
                lengths = sum(sequences[index].lengths for index in output.sequences) + self.layout.special_count
                is_short |= lengths < output.min_length
        self.skipped += Counter(too_short=int(np.count_nonzero(wanted & is_short)))
        return wanted & ~is_short

    def _fit(self, sequences: Sequence[Tokens], wanted: Flags) -> tuple[list[Ints], Ints]:
        """How many ids of each text fit a row, and how many rows each record gives."""
        kept: list[Ints] = []
        for output in self.layout.outputs:
            lengths, usable = [sequences[index].lengths for index in output.sequences], self.layout.usable(output)
            kept += (
                truncate_pair(lengths[0], lengths[1], usable) if len(lengths) == 2 else [np.minimum(lengths[0], usable)]
            )
        over = sum(tokens.lengths - most for tokens, most in zip(sequences, kept, strict=True)) * wanted
        if self.layout.overflow == "window":
            return kept, wanted + -(-over // self._step)
        if self.layout.overflow == "drop":
            self.skipped += Counter(too_long=int(np.count_nonzero(over)))
            return kept, (wanted & (over == 0)).astype(np.int64)
        self.truncated_tokens += int(over.sum())
        self.truncated_records += int(np.count_nonzero(over))
        return kept, wanted.astype(np.int64)

    def _widths(self, output: Output, excerpts: Sequence[TokenSlices]) -> Ints:
        if self.layout.pad_id is not None:
            return np.full(len(excerpts[0].lengths), output.max_length)
        specials = np.full(len(excerpts[0].lengths), self.layout.special_count)
        return sum((excerpts[index].lengths for index in output.sequences), specials)

    def _batch(
        self, excerpts: Sequence[TokenSlices], extras: Mapping[str, pa.Array], records: Ints
    ) -> tuple[pa.RecordBatch, int]:
        columns, tokens = dict[str, pa.Array](), 0
        for output in self.layout.outputs:
            made, count = _columns(self.layout, output, [excerpts[index] for index in output.sequences])
            columns |= made
            tokens += count
        return pa.record_batch(columns | {name: cells.take(records) for name, cells in extras.items()}), tokens


def wrapped(tokens: Tokens, template: Template) -> pa.ListArray:
    """Each text as a row, whole, with the template's special tokens."""
    output, kind = Output("", (0,), None), pa.list_(pa.from_numpy_dtype(tokens.ids.dtype))
    if len(template) == 1:
        return pa.ListArray.from_arrays(pa.array(tokens.offsets, pa.int32()), tokens.ids)
    layout = Layout((output,), template, "truncate", 0, None, (replace(INPUT_IDS, type=kind),))
    return _columns(layout, output, [TokenSlices(tokens.ids, tokens.offsets[:-1], tokens.lengths)])[0][INPUT_IDS.name]


def truncate_pair(first: Ints, second: Ints, usable: int) -> list[Ints]:
    """The reference's "longest first": the shorter text keeps up to half, and the other takes the rest."""
    shorter = np.minimum(np.minimum(first, second), usable // 2)
    longer = np.minimum(np.maximum(first, second), usable - shorter)
    return [np.where(first > second, longer, shorter), np.where(first > second, shorter, longer)]


def _columns(layout: Layout, output: Output, texts: Sequence[TokenSlices]) -> tuple[dict[str, pa.Array], int]:
    """One output's columns, and the count of its tokens."""
    parts = _row_parts(layout, output, texts)
    offsets = pa.array(offsets_of(parts.runs.sum(axis=1)), pa.int32())
    columns = {}
    for column in layout.columns:
        assert column.make
        values = column.make(parts)
        array = pa.ListArray.from_arrays(offsets, values) if column.is_per_token else pa.array(values, column.type)
        columns[output.prefix + column.kind] = array
    return columns, int(parts.lengths.sum())


def _row_parts(layout: Layout, output: Output, texts: Sequence[TokenSlices]) -> RowParts:
    slots = layout.template
    runs = np.ones((len(texts[0].lengths), len(slots) + 1), np.int64)
    for place, slot in enumerate(slots):
        if slot.sequence is not None:
            runs[:, place] = texts[slot.sequence].lengths
    parts = RowParts(texts[0].ids, slots, runs)
    runs[:, -1] = 0 if layout.pad_id is None or output.max_length is None else output.max_length - parts.lengths
    if len(slots) == 1 and layout.pad_id is None:
        return parts._replace(ids=texts[0].flatten())
    ids = parts.by_run([slot.token_id for slot in slots], layout.pad_id or 0, texts[0].ids.dtype)
    for index, text in enumerate(texts):
        ids[parts.by_run([slot.sequence == index for slot in slots], False, bool)] = text.flatten()
    return parts._replace(ids=ids)
