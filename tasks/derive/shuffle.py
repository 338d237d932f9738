"""A true shuffle: each row gets a random key, and the rows are sorted by it, out of core."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from tokenmill.tasks.common.hashing import splitmix64
from tokenmill.tasks.common.memory import ReportProgress, TaskMemory
from tokenmill.tasks.common.units import format_bytes
from tokenmill.tasks.dataset.receipts import Receipt, write_receipt
from tokenmill.tasks.dataset.shards import CONTINUES
from tokenmill.tasks.derive.spec import DeriveSpec, ShardRange, WrittenShards, take_in_batches
from tokenmill.tasks.sort import KEY, QUICK_CODEC, BucketRange, estimate_sort_bytes, read_buckets, write_keyed_rows

SORT_COST = 2.5  # its batches, the same joined, and the rows on their way out


def write_row_buckets(
    spec: DeriveSpec, seed: int, partition: ShardRange, memory: TaskMemory, report: ReportProgress
) -> Receipt:
    """The first task of `shuffle`: give each row of a shard a random key, and write the rows as bucket files."""

    def keyed() -> Iterator[pa.RecordBatch]:
        start = partition.first_row
        for rows in spec.source.groups(partition.shards[0], memory, report):
            rows = rows.select([name for name in rows.schema.names if name != CONTINUES])  # they no longer will
            # No two rows get the same key, so the order does not depend on how they are gathered.
            yield rows.append_column(KEY, pa.array(splitmix64(np.arange(start, start + len(rows)), seed)))
            start += len(rows)

    parts = write_keyed_rows(spec.output, keyed(), codec=QUICK_CODEC)
    return write_receipt(spec.output, spec.receipt_key(partition), (), 0, parts=parts)


def sort_buckets(spec: DeriveSpec, buckets: BucketRange, memory: TaskMemory, report: ReportProgress) -> Receipt:
    """The last task of `shuffle`: sort a bucket range's rows by their keys, and write them as shards."""
    batches, weight = list[pa.RecordBatch](), 0
    for batch in read_buckets(spec.output, buckets, report):
        weight += estimate_sort_bytes(batch)
        batches += [batch] if memory.fits(int(weight * SORT_COST)) else []  # read on, to ask for enough at once
    memory.require(int(weight * SORT_COST), f"sorting {format_bytes(weight)} of rows")
    written = spec.write(buckets.index, spec.source.schema, _sort_by_key(batches)) if batches else WrittenShards([])
    return spec.receipt(spec.key(buckets.key), 0, written)


def _sort_by_key(batches: list[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    rows = pa.concat_batches(batches)
    batches.clear()
    yield from take_in_batches(rows.drop_columns(KEY), np.argsort(rows[KEY].to_numpy()))
