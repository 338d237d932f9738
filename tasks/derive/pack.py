"""Pack documents into rows of one length, and keep the length of each document, or piece of one, in its row."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.tasks.common.arrays import Ints, gather_ranges, lengths_to_offsets, split_by_weight, tokens_from_arrow
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.memory import ReportProgress, TaskMemory
from tokenmill.tasks.common.units import MB
from tokenmill.tasks.config.groups import PackSettings
from tokenmill.tasks.dataset.lineage import LINEAGE, LINEAGE_COST, Entries, Lineage
from tokenmill.tasks.dataset.receipts import Receipt
from tokenmill.tasks.dataset.shards import ShardEntry
from tokenmill.tasks.dataset.stored import StoredDataset
from tokenmill.tasks.derive.spec import DeriveSpec, ShardRange
from tokenmill.tasks.shape.columns import DOCUMENT_LENGTHS, IGNORED_LABEL, INPUT_IDS, Column, ColumnRole, Objective
from tokenmill.tasks.shape.rows import BATCH_BYTES

POOL_BYTES = 40 * MB  # of ids, among which best fit chooses at a time. They are held twice while they are joined.
DOCUMENT_BYTES = 150  # what placing a document costs

# Waste of up to SPARE_SHARE plus SPARE_ROWS is not worth further cuts, nor is a gap under LEAST_GAP of a row.
SPARE_SHARE, SPARE_ROWS, LEAST_GAP = 0.002, 16, 1 / 32


class Documents(NamedTuple):
    """Some documents back to back. Document i runs from `offsets[i]` to `offsets[i + 1]` in each per-token column."""

    values: dict[str, Ints]
    offsets: Ints
    lineage: Entries | None  # one for each document, if the source has any

    @property
    def size(self) -> int:
        """The number of tokens."""
        return int(self.offsets[-1])

    def slice_tokens(self, start: int, end: int) -> "Documents":
        """Some of the tokens, with the borders that lie among them. No document is left empty."""
        first, last = np.searchsorted(self.offsets, [start, end])
        offsets = np.unique(np.r_[start, self.offsets[first:last], end]) - start
        values = {name: values[start:end] for name, values in self.values.items()}
        return Documents(values, offsets, self.lineage_of_pieces(start + offsets[:-1], np.diff(offsets)))

    def lineage_of_pieces(self, starts: Ints, lengths: Ints) -> Entries | None:
        """The lineage of some ranges of the tokens, each of which lies within one document."""
        if self.lineage is None:
            return None
        documents = np.searchsorted(self.offsets, starts, "right") - 1
        entries, firsts = self.lineage.take(documents), self.offsets[documents]
        is_cut = lengths < self.offsets[documents + 1] - firsts
        entries["start"][is_cut] = (np.maximum(entries["start"], 0) + starts - firsts)[is_cut]
        return entries


def packed_columns(source: StoredDataset) -> list[Column]:
    """The columns of the packed dataset, with the ids first."""
    ids, *others = (column for column in source.columns if column.survives_packing)
    return [ids, DOCUMENT_LENGTHS, *others]


def estimate_pool_bytes(source: StoredDataset, settings: PackSettings, rows: int) -> int:
    """What best fit holds of the lineage and of the columns other than the ids, beyond a task's usual buffers."""
    if settings.strategy != "best-fit":
        return 0
    ids, *others = (column.type.value_type.byte_width for column in packed_columns(source) if column.is_per_token)
    lineage = source.has_lineage * LINEAGE_COST * min(rows, POOL_BYTES // DOCUMENT_BYTES)
    return int(2 * POOL_BYTES * sum(others) // ids) + lineage


def plan_partitions(shards: Sequence[ShardEntry], settings: PackSettings) -> Iterator[ShardRange]:
    """The partitions. Shards that are added at the end leave all but the last as they were."""
    if settings.strategy == "best-fit":
        weights = [sum(size + DOCUMENT_BYTES * rows for rows, size in shard["row_groups"]) for shard in shards]
        for index, (start, end) in enumerate(split_by_weight(np.array(weights), 4 * POOL_BYTES)):
            yield ShardRange(index, tuple(shards[start:end]), sum(shard["bytes"] for shard in shards[start:end]))
        return
    # A partition writes the rows that start in its shard, and reads on to finish the last.
    starts = [0, *accumulate(shard["tokens"] for shard in shards)]
    for index, shard in enumerate(shards):
        skipped = -starts[index] % settings.length
        last_row_end = starts[index + 1] + -starts[index + 1] % settings.length
        has_rows = starts[index] + skipped < last_row_end
        end = index + 1
        while has_rows and end < len(shards) and starts[end] < last_row_end:
            end += 1
        yield ShardRange(index, tuple(shards[index:end]), shard["bytes"], skipped_tokens=skipped)


def pack_shards(
    spec: DeriveSpec, settings: PackSettings, partition: ShardRange, memory: TaskMemory, report: ReportProgress
) -> Receipt:
    """Pack one partition's documents into rows, and write those as shards."""
    columns = packed_columns(spec.source)
    names = [column.name for column in columns if column.is_per_token]
    seen = Counter[str]()

    def documents_in(shards: Iterable[ShardEntry], *, is_own: bool = True) -> Iterator[Documents]:
        for shard in shards:
            for rows in spec.source.groups(shard, memory, report, names):
                ids = tokens_from_arrow(rows[INPUT_IDS.name])
                if spec.source.objective is Objective.MASKED and (longest := int(ids.lengths.max())) > settings.length:
                    raise InputError(
                        f"{spec.source.folder}/{shard['name']} has a row of {longest:,} tokens, and packing never cuts "
                        "a conversation.",
                        f"Raise --length, or tokenize with --max-length {settings.length}.",
                    )
                if is_own:
                    seen.update(records=len(rows), empty=int(np.sum(ids.lengths == 0)))
                lineage = Lineage.from_arrow(rows[LINEAGE.name]).entries if spec.source.has_lineage else None
                yield Documents({name: tokens_from_arrow(rows[name]).ids for name in names}, ids.offsets, lineage)

    batches: Iterator[pa.RecordBatch]
    if settings.strategy == "best-fit":
        pools = _gather_into_pools(documents_in(partition.shards))
        batches = chain.from_iterable(map(partial(_pack_pool_by_best_fit, columns, settings.length), pools))
    else:
        own, *following = partition.shards
        borrowed = (partition.skipped_tokens - own["tokens"]) % settings.length
        groups = chain(documents_in([own]), _take_first_tokens(documents_in(following, is_own=False), borrowed))
        batches = _pack_by_concatenating(columns, groups, partition.skipped_tokens, settings.length)
    written = spec.write(partition.index, pa.schema(column.field for column in columns), batches)
    skipped = dict(+Counter(empty=seen["empty"]))
    return spec.receipt(spec.receipt_key(partition), partition.size, written, seen["records"], skipped)


def _concatenate_documents(parts: Sequence[Documents]) -> Documents:
    values = {name: np.concatenate([part.values[name] for part in parts]) for name in parts[0].values}
    offsets = lengths_to_offsets(np.concatenate([np.diff(part.offsets) for part in parts]))
    lineage = [part.lineage for part in parts if part.lineage is not None]
    return Documents(values, offsets, np.concatenate(lineage) if lineage else None)


def _take_first_tokens(groups: Iterator[Documents], count: int) -> Iterator[Documents]:
    while count and (documents := next(groups, None)):
        taken = min(count, documents.size)
        yield documents.slice_tokens(0, taken)
        count -= taken


def _rows_per_batch(length: int) -> int:
    return max(BATCH_BYTES // 4 // length, 1)


def _pack_by_concatenating(
    columns: Sequence[Column], groups: Iterable[Documents], skip: int, length: int
) -> Iterator[pa.RecordBatch]:
    step = _rows_per_batch(length) * length

    def rows(documents: Documents) -> pa.RecordBatch:
        ends: Ints = np.r_[np.arange(0, documents.size, length), documents.size]
        borders = np.union1d(documents.offsets, ends)
        pieces = Documents(documents.values, borders, documents.lineage_of_pieces(borders[:-1], np.diff(borders)))
        return _build_packed_batch(columns, pieces, np.searchsorted(borders, ends))

    waiting: list[Documents] = []
    for documents in groups:
        start = min(skip, documents.size)
        skip -= start
        while start < documents.size:
            missing = step - sum(part.size for part in waiting)
            end = min(start + missing, documents.size)
            waiting.append(documents.slice_tokens(start, end))
            if end - start == missing:
                yield rows(_concatenate_documents(waiting))
                waiting.clear()
            start = end
    if waiting:
        yield rows(_concatenate_documents(waiting))


def _gather_into_pools(groups: Iterable[Documents]) -> Iterator[Documents]:
    waiting: list[Documents] = []
    size = 0

    def release() -> Documents:
        pool = _concatenate_documents(waiting)
        waiting.clear()
        return pool

    for documents in groups:
        waiting.append(documents)
        size += documents.values[INPUT_IDS.name].nbytes + DOCUMENT_BYTES * len(documents.offsets)
        if size >= POOL_BYTES:
            size = 0
            yield release()
    if waiting:
        yield release()


def _pack_pool_by_best_fit(columns: Sequence[Column], length: int, pool: Documents) -> Iterator[pa.RecordBatch]:
    for starts, lengths, rows in pack_best_fit(pool.offsets, length, _rows_per_batch(length)):
        values = {name: gather_ranges(flat, starts, lengths) for name, flat in pool.values.items()}
        pieces = Documents(values, lengths_to_offsets(lengths), pool.lineage_of_pieces(starts, lengths))
        yield _build_packed_batch(columns, pieces, lengths_to_offsets(np.bincount(rows)))


def _build_packed_batch(columns: Sequence[Column], documents: Documents, bounds: Ints) -> pa.RecordBatch:
    """Build the rows. Row n has the documents from `bounds[n]` to `bounds[n + 1]`."""
    offsets = documents.offsets[bounds].astype(np.int32)

    def array_of(column: Column) -> pa.Array:
        if column.role is ColumnRole.LABELS:
            # A model would otherwise learn to predict a document's first token from the document before it.
            labels = documents.values[column.name].copy()
            labels[np.delete(documents.offsets, bounds)] = IGNORED_LABEL
            return pa.ListArray.from_arrays(offsets, labels)
        if column.is_per_token:
            return pa.ListArray.from_arrays(offsets, documents.values[column.name])
        if column.role is ColumnRole.DOCUMENTS:
            return pa.ListArray.from_arrays(bounds.astype(np.int32), np.diff(documents.offsets))
        return pa.array(np.diff(offsets))

    schema = pa.schema(column.field for column in columns)
    rows = pa.record_batch([array_of(column).cast(column.type) for column in columns], schema=schema)
    if documents.lineage is None:
        return rows
    return rows.append_column(LINEAGE, Lineage(documents.lineage, bounds).to_arrow())


class PlacedPieces(NamedTuple):
    """Documents, or parts of them: where each starts among the tokens, its length, and the row that it goes to."""

    starts: Ints
    lengths: Ints
    rows: Ints


def pack_best_fit(offsets: Ints, capacity: int, rows_at_once: int) -> Iterator[PlacedPieces]:
    """Pack documents into rows of `capacity` tokens, and yield the pieces of so many rows at a time, by row.

    Rows come in the order of their first pieces, and pieces in the order of the documents. Memory grows with the
    documents and not with the rows, of which one long document can give millions.
    """
    listed = _sort_in_row_order(_place_partial_pieces(offsets, capacity))
    # What the listed pieces leave out are full rows. Each of those is found by how many such rows come before it.
    by_start = np.argsort(listed.starts)
    listed_tokens = lengths_to_offsets(listed.lengths[by_start])
    full_before = (listed.starts[by_start] - listed_tokens[:-1]) // capacity
    _, firsts = np.unique(listed.rows, return_index=True)
    ranks = np.searchsorted(listed.starts[by_start], listed.starts[firsts])
    numbers = np.arange(len(firsts)) + full_before[ranks]  # of the listed rows, among all the rows
    row_count = len(numbers) + int(offsets[-1] - listed_tokens[-1]) // capacity

    for first in range(0, row_count, rows_at_once):
        end = min(first + rows_at_once, row_count)
        low, high = np.searchsorted(numbers, [first, end])
        chosen = slice(*np.searchsorted(listed.rows, [low, high]))
        full = np.arange(first - low, end - high)
        full_starts = full * capacity + listed_tokens[np.searchsorted(full_before, full, "right")]
        full_rows = np.delete(np.arange(end - first), numbers[low:high] - first)
        yield _merge_pieces_by_row(
            PlacedPieces(listed.starts[chosen], listed.lengths[chosen], numbers[listed.rows[chosen]] - first),
            PlacedPieces(full_starts, np.full(len(full), capacity), full_rows),
        )


def _merge_pieces_by_row(first: PlacedPieces, second: PlacedPieces) -> PlacedPieces:
    order = np.argsort(np.concatenate([first.rows, second.rows]), kind="stable")
    return PlacedPieces(*(np.concatenate(both)[order] for both in zip(first, second, strict=True)))


def _sort_in_row_order(pieces: PlacedPieces) -> PlacedPieces:
    """Number the rows in the order of their first pieces, and sort the pieces by row and then by start."""
    by_start = np.argsort(pieces.starts)
    _, firsts, rows = np.unique(pieces.rows[by_start], return_index=True, return_inverse=True)
    rows = np.argsort(np.argsort(firsts))[rows]
    order = np.argsort(rows, kind="stable")
    return PlacedPieces(pieces.starts[by_start[order]], pieces.lengths[by_start[order]], rows[order])


def _place_partial_pieces(offsets: Ints, capacity: int) -> PlacedPieces:
    """The pieces that do not fill a row by themselves, each with its row.

    A document that is longer than a row gives full rows and a rest. Documents of about half a row leave many gaps that
    no whole piece fits, so some of those full rows are cut up to fill the largest.
    """
    sizes = np.diff(offsets)
    has_rest = sizes % capacity > 0
    lengths = sizes[has_rest] % capacity
    rests = PlacedPieces(offsets[1:][has_rest] - lengths, lengths, assign_best_fit_rows(lengths, capacity))

    gaps = capacity - np.bincount(rests.rows, lengths).astype(np.int64)
    row_count = len(gaps) + int((sizes // capacity).sum())
    widest = np.argsort(-gaps, kind="stable")[: np.count_nonzero(gaps >= capacity * LEAST_GAP)]
    excess = int(gaps.sum() / capacity - SPARE_SHARE * row_count) - SPARE_ROWS
    cut_rows = _choose_rows_to_cut(offsets, capacity, min(excess, int(gaps[widest].sum()) // capacity))

    # Along the tokens of those rows, a new piece starts with each gap and with each row.
    ends, total = np.cumsum(gaps[widest]), len(cut_rows) * capacity
    cuts = np.union1d(ends[ends < total], np.arange(0, total, capacity))
    fillers = PlacedPieces(
        cut_rows[cuts // capacity] + cuts % capacity,
        np.diff(cuts, append=total),
        widest[np.searchsorted(ends, cuts, "right")],
    )
    return PlacedPieces(*map(np.concatenate, zip(rests, fillers, strict=True)))


def _choose_rows_to_cut(offsets: Ints, capacity: int, most: int) -> Ints:
    """The starts of up to `most` full rows, at even steps through those of the documents that are over a row long."""
    sizes = np.diff(offsets)
    firsts = lengths_to_offsets(np.where(sizes > capacity, sizes // capacity, 0))
    count = max(min(most, int(firsts[-1])), 0)
    chosen = np.arange(count) * firsts[-1] // max(count, 1)
    documents = np.searchsorted(firsts, chosen, "right") - 1
    starts: Ints = offsets[documents] + (chosen - firsts[documents]) * capacity
    return starts


def assign_best_fit_rows(lengths: Ints, capacity: int) -> Ints:
    """Each piece's row: the longest goes first, to the fullest row that has room. Lengths are from 1 to `capacity`."""
    order = np.argsort(-lengths, kind="stable")
    sizes, counts = np.unique(lengths, return_counts=True)
    rooms: list[int] = []  # the free spaces that some row has, in order
    rows_by_room: dict[int, list[int]] = {}
    rows, taken, opened = list[int](), list[int](), 0
    for size, left in zip(sizes[::-1].tolist(), counts[::-1].tolist(), strict=True):
        while left:
            if (at := bisect_left(rooms, size)) == len(rooms):
                row, room, opened = opened, capacity, opened + 1
            else:
                room = rooms[at]
                row = rows_by_room[room].pop()
                if not rows_by_room[room]:
                    del rooms[at], rows_by_room[room]
            # The row that is best for one piece is best for the next of its size, so they go in together.
            count = min(left, room // size)
            rows.append(row)
            taken.append(count)
            left, room = left - count, room - count * size
            if room not in rows_by_room:
                insort(rooms, room)
            rows_by_room.setdefault(room, []).append(row)
    placed = np.empty(len(lengths), np.int64)
    placed[order] = np.repeat(rows, taken)
    return placed
