"""Pack documents into rows of one length, and keep the length of each document, or piece of one, in its row."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain

import numpy as np
import pyarrow as pa

from tokenmill.tasks.arrays import Ints, Tokens, cut_by_weight, offsets_of, tokens_of
from tokenmill.tasks.derive.best_fit import place
from tokenmill.tasks.derive.job import DeriveJob, Stretch
from tokenmill.tasks.room import Report, Room
from tokenmill.tasks.settings import PackSettings
from tokenmill.tasks.shape.rows import BATCH_BYTES, Excerpts
from tokenmill.tasks.store.receipts import Receipt
from tokenmill.tasks.store.stored import DOCUMENT_LENGTHS, ShardEntry, Stored
from tokenmill.tasks.units import MB

# Best fit chooses among this much at a time, and holds it twice while it is joined.
POOL_BYTES, DOCUMENT_BYTES = 40 * MB, 150


def packed_schema(source: Stored) -> pa.Schema:
    """Of the other columns, only those that follow from the ids have a meaning in a packed row."""
    emitted = {"length": pa.int32(), "labels": pa.list_(pa.int32())}
    fields = [
        field for field in source.schema if emitted.get(field.name) == field.type and field.name not in source.kept
    ]
    return pa.schema([source.schema.field("input_ids"), (DOCUMENT_LENGTHS, pa.list_(pa.int32())), *fields])


def plan_pack(shards: Sequence[ShardEntry], settings: PackSettings) -> Iterator[Stretch]:
    """Shards that are added at the end leave all but the last partition as it was."""
    if settings.strategy == "best-fit":
        weights = np.array(
            [sum(size + DOCUMENT_BYTES * rows for rows, size in shard["row_groups"]) for shard in shards]
        )
        for index, (start, end) in enumerate(cut_by_weight(weights, 4 * POOL_BYTES)):
            yield Stretch(index, tuple(shards[start:end]), sum(shard["bytes"] for shard in shards[start:end]))
        return
    # A partition writes the rows that start in its shard, and reads on to finish the last.
    starts = [0, *accumulate(shard["tokens"] for shard in shards)]
    for index, shard in enumerate(shards):
        end, wanted = index + 1, starts[index + 1] + -starts[index + 1] % settings.length
        while end < len(shards) and starts[end] < wanted and starts[index] + -starts[index] % settings.length < wanted:
            end += 1
        yield Stretch(index, tuple(shards[index:end]), shard["bytes"], skipped_tokens=-starts[index] % settings.length)


def pack_stretch(job: DeriveJob, settings: PackSettings, stretch: Stretch, room: Room, report: Report) -> Receipt:
    schema, length, seen = packed_schema(job.source), settings.length, Counter[str]()

    def documents(shards: Iterable[ShardEntry], *, is_own: bool = True) -> Iterator[Tokens]:
        for shard in shards:
            for rows in job.source.groups(shard, room, report, ["input_ids"]):
                tokens = tokens_of(rows["input_ids"])
                seen.update(records=len(rows) * is_own, empty=int(np.sum(tokens.lengths == 0)) * is_own)
                yield tokens

    batches: Iterator[pa.RecordBatch]
    if settings.strategy == "best-fit":
        batches = chain.from_iterable(_fitted(schema, pool, length) for pool in _pools(documents(stretch.shards)))
    else:
        own = stretch.shards[0]["tokens"]
        rest = _head(documents(stretch.shards[1:], is_own=False), (stretch.skipped_tokens - own) % length)
        batches = _concatenated(schema, chain(documents(stretch.shards[:1]), rest), stretch.skipped_tokens, length)
    shards = job.write(stretch.index, schema, batches)
    return job.receipt(
        job.key_of(stretch), stretch.size, shards, seen["records"], skipped=dict(+Counter(empty=seen["empty"]))
    )


def _cut(tokens: Tokens, start: int, end: int) -> Tokens:
    """Some of the ids, with the borders that lie among them. No document is left empty."""
    first, last = np.searchsorted(tokens.offsets, [start, end])
    return Tokens(tokens.ids[start:end], np.unique(np.r_[start, tokens.offsets[first:last], end]) - start)


def _joined(parts: Sequence[Tokens]) -> Tokens:
    return Tokens(
        np.concatenate([part.ids for part in parts]), offsets_of(np.concatenate([part.lengths for part in parts]))
    )


def _head(groups: Iterator[Tokens], count: int) -> Iterator[Tokens]:
    while count and (tokens := next(groups, None)):
        yield _cut(tokens, 0, taken := min(count, len(tokens.ids)))
        count -= taken


def _concatenated(schema: pa.Schema, groups: Iterable[Tokens], skip: int, length: int) -> Iterator[pa.RecordBatch]:
    step = max(BATCH_BYTES // 4 // length, 1) * length

    def rows(tokens: Tokens) -> pa.RecordBatch:
        ends: Ints = np.r_[np.arange(0, len(tokens.ids), length), len(tokens.ids)]
        borders = np.union1d(tokens.offsets, ends)
        return _batch(schema, tokens.ids, np.diff(borders), np.searchsorted(borders, ends))

    held: list[Tokens] = []
    for tokens in groups:
        start, skip = min(skip, len(tokens.ids)), max(skip - len(tokens.ids), 0)
        while start < len(tokens.ids):
            end = min(start + step - (size := sum(len(part.ids) for part in held)), len(tokens.ids))
            held.append(_cut(tokens, start, end))
            if size + end - start == step:
                yield rows(_joined(held))
                held.clear()
            start = end
    if held:
        yield rows(_joined(held))


def _pools(groups: Iterable[Tokens]) -> Iterator[Tokens]:
    held, size = list[Tokens](), 0

    def release() -> Tokens:
        pool = _joined(held)
        held.clear()
        return pool

    for tokens in groups:
        held.append(tokens)
        if (size := size + tokens.ids.nbytes + DOCUMENT_BYTES * len(tokens.offsets)) >= POOL_BYTES:
            size = 0
            yield release()
    if held:
        yield release()


def _fitted(schema: pa.Schema, pool: Tokens, length: int) -> Iterator[pa.RecordBatch]:
    """Rows come in the order of their first pieces, and pieces in the order of the documents."""
    if not len(pool.ids):
        return
    placed = place(pool.offsets, length)
    starts, lengths, rows = np.array(placed)[:, np.argsort(placed.starts)]
    _, firsts, rows = np.unique(rows, return_index=True, return_inverse=True)
    order = np.argsort(firsts[rows], kind="stable")
    pieces, ends = Excerpts(pool.ids, starts[order], lengths[order]), offsets_of(np.bincount(rows)[np.argsort(firsts)])
    step = max(BATCH_BYTES // 4 // length, 1)
    for first in range(0, len(firsts), step):
        bounds = ends[first : first + step + 1]
        part = pieces.rows(bounds[0], bounds[-1])
        yield _batch(schema, part.flatten(), part.lengths, bounds - bounds[0])


def _batch(schema: pa.Schema, ids: Ints, lengths: Ints, bounds: Ints) -> pa.RecordBatch:
    """Row n has the documents from `bounds[n]` to `bounds[n + 1]`."""
    offsets = offsets_of(lengths)[bounds].astype(np.int32)
    rows = pa.ListArray.from_arrays(offsets, ids)
    documents = pa.ListArray.from_arrays(bounds.astype(np.int32), lengths.astype(np.int32))
    columns = {"input_ids": rows, DOCUMENT_LENGTHS: documents, "labels": rows, "length": pa.array(np.diff(offsets))}
    return pa.record_batch([columns[field.name].cast(field.type) for field in schema], schema=schema)
