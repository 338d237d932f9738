"""A true shuffle: each row gets a random key, and the rows are sorted by it, out of core."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from tokenmill.tasks.arrays import cell_sizes, coalesce, cut_by_weight, scrambled
from tokenmill.tasks.dataset.parts import Part
from tokenmill.tasks.dataset.receipts import Receipt, write_receipt
from tokenmill.tasks.derive.spec import DeriveSpec, ShardRange, Written
from tokenmill.tasks.memory import ReportProgress, TaskMemory
from tokenmill.tasks.shape.rows import BATCH_BYTES
from tokenmill.tasks.sort.buckets import BucketRange, read_buckets, weight_of, write_bucket_file
from tokenmill.tasks.units import MiB, format_bytes

KEY = ".key"
BUCKET_FILE_BYTES = (
    20 * MiB
)  # held twice while they are joined, and 8 bytes a row are the key, so sorting at most doubles it
SORT_COST = 2.5  # its batches, the same joined, and the rows on their way out


def bucket_rows(
    spec: DeriveSpec, seed: int, partition: ShardRange, memory: TaskMemory, report: ReportProgress
) -> Receipt:
    """The first task of `shuffle`: give each row of a shard a random key, and write the rows as bucket files."""

    def keyed() -> Iterator[pa.RecordBatch]:
        start = partition.first_row
        for rows in spec.source.groups(partition.shards[0], memory, report):
            # No two rows get the same key, so the order does not depend on how they are gathered.
            yield rows.append_column(KEY, pa.array(scrambled(np.arange(start, start + len(rows)), seed)))
            start += len(rows)

    return write_receipt(spec.output, spec.key_of(partition), (), 0, parts=_bucket_files(spec, keyed(), 0))


def rebucket_rows(spec: DeriveSpec, buckets: BucketRange, memory: TaskMemory, report: ReportProgress) -> Receipt:
    """The task that divides a bucket range that is too large into new bucket files, by the next byte of the keys."""
    batches = read_buckets(spec.output, buckets, report)
    return write_receipt(spec.output, buckets.key, (), 0, parts=_bucket_files(spec, batches, buckets.depth + 1))


def _bucket_files(spec: DeriveSpec, batches: Iterable[pa.RecordBatch], depth: int) -> list[Part]:
    def bucket_file(rows: pa.RecordBatch) -> Part:
        return write_bucket_file(spec.output, rows, rows[KEY].to_numpy(), depth)

    return list(map(bucket_file, coalesce(batches, BUCKET_FILE_BYTES)))


def sort_buckets(spec: DeriveSpec, buckets: BucketRange, memory: TaskMemory, report: ReportProgress) -> Receipt:
    """The last task of `shuffle`: sort a bucket range's rows by their keys, and write them as shards."""
    batches, weight = list[pa.RecordBatch](), 0
    for batch in read_buckets(spec.output, buckets, report):
        weight += weight_of(batch)
        batches += [batch] if memory.fits(int(weight * SORT_COST)) else []  # read on, to ask for enough at once
    memory.require(int(weight * SORT_COST), f"sorting {format_bytes(weight)} of rows")
    written = spec.write(buckets.index, spec.source.schema, _sorted(batches)) if batches else Written([])
    return spec.receipt(spec.key(buckets.key), 0, written)


def _sorted(batches: list[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    rows = pa.concat_batches(batches)
    batches.clear()
    order, rows = np.argsort(rows[KEY].to_numpy()), rows.drop_columns(KEY)
    sizes = sum(map(cell_sizes, rows.columns), np.zeros(len(rows), np.int64))
    for start, end in cut_by_weight(sizes[order], BATCH_BYTES):
        yield rows.take(order[start:end]) if end - start > 1 else rows.slice(order[start], 1)
