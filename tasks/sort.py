"""Bring rows together by a 64-bit key, out of core. Shuffling and counting both rest on this.

A **bucket file** is a part that holds some rows in 256 buckets, by one byte of their keys. A **bucket range** is the
same few buckets from each of many files. A range that would not fit a task is put in buckets again, by the next byte.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import TypedDict

import numpy as np
import orjson
import pyarrow as pa

from tokenmill.tasks.common.arrays import Ints, coalesce_batches, lengths_to_offsets, take_rows
from tokenmill.tasks.common.digest import stable_hash
from tokenmill.tasks.common.errors import TokenmillError
from tokenmill.tasks.common.memory import ReportProgress, TaskMemory
from tokenmill.tasks.common.units import KiB, MiB
from tokenmill.tasks.dataset.parts import Part, commit_part, new_sink, open_part, part_path
from tokenmill.tasks.dataset.receipts import Receipt, write_receipt
from tokenmill.tasks.io.files import map_concurrently
from tokenmill.tasks.io.folder import Folder

BUCKETS = 256
QUICK_CODEC = "lz4"  # for files that are read once. It is three times as quick as zstd, and leaves a third more.
ROW_WEIGHT = 16  # what sorting or hashing a row costs, beside its own bytes
READ_BYTES = 64 * KiB  # a bucket is small, so reading ahead would fetch mostly those of others
ORDINARY_BYTES = 64 * MiB  # a file that weighs more holds a long row, and is not read ahead of its turn

KEY = ".key"  # the column in which the rows of `shuffle` and `dedup` carry their key
# Held twice while they are joined, and 8 bytes a row are the key, so sorting at most doubles it.
BUCKET_FILE_BYTES = 20 * MiB


class BucketFiles(TypedDict):
    """Some bucket files. There may be one for each partition, so a temporary file lists them."""

    listing: str  # that file's name
    key: str  # a hash of their names
    count: int
    rows: int
    weight: int
    heaviest: int


@dataclass(frozen=True)
class BucketRange:
    """A partition of a sort: the same consecutive buckets from each of some bucket files."""

    index: int
    files: BucketFiles
    numbers: range  # of the buckets
    depth: int  # which byte of the keys those files go by

    @property
    def size(self) -> int:
        """The weight to expect of its rows, since keys are evenly distributed."""
        return self.files["weight"] * len(self.numbers) // BUCKETS

    @property
    def key(self) -> str:
        """A hash of its files and buckets, for the key of a receipt."""
        return stable_hash(self.files["key"], self.numbers.start, self.numbers.stop)

    def __str__(self) -> str:
        return f"bucket range {self.index}"


def estimate_sort_bytes(rows: pa.RecordBatch) -> int:
    """About how many bytes of memory it takes to hold these rows and sort or hash them."""
    return int(rows.nbytes) + ROW_WEIGHT * len(rows)


def write_bucket_file(folder: Folder, rows: pa.RecordBatch, keys: Ints, depth: int, codec: str = "zstd") -> Part:
    """Write rows as a bucket file, by byte `depth` of their keys, counted from the highest."""
    buckets = (keys >> np.uint64(56 - 8 * depth)).astype(np.uint8)
    order, bounds = np.argsort(buckets, kind="stable"), lengths_to_offsets(np.bincount(buckets, minlength=BUCKETS))
    options = pa.ipc.IpcWriteOptions(compression=codec, use_threads=False)
    ordered = rows if len(rows) == 1 else take_rows(rows, order)  # one row may be very long
    with (
        new_sink(folder) as sink,
        pa.output_stream(pa.PythonFile(sink, "w"), None, READ_BYTES) as stream,  # Arrow writes a few bytes at a time
        pa.ipc.new_file(stream, rows.schema, options=options) as writer,
    ):
        for start, end in pairwise(bounds.tolist()):
            writer.write_batch(ordered[start:end])
    return commit_part(folder, sink, ".arrow") | {"rows": len(rows), "weight": estimate_sort_bytes(rows)}


def list_bucket_files(folder: Folder, parts: Iterable[Part]) -> BucketFiles:
    """Write the list of some bucket files."""
    files = BucketFiles(listing=folder.temporary_name(), key="", count=0, rows=0, weight=0, heaviest=0)

    def lines() -> Iterator[bytes]:
        for part in parts:
            files["key"] = stable_hash(files["key"], part["name"])
            files["count"] += 1
            files["rows"] += part["rows"]
            files["weight"] += part["weight"]
            files["heaviest"] = max(files["heaviest"], part["weight"])
            yield orjson.dumps(part)

    folder.write_lines(files["listing"], lines())
    return files


def group_bucket_files(folder: Folder, files: BucketFiles, group_bytes: int) -> Iterator[BucketFiles]:
    """The same files, in groups that weigh about `group_bytes`."""
    parts = _read_bucket_list(folder, files)

    def group(first: Part) -> Iterator[Part]:
        yield first
        weight = first["weight"]
        while weight < group_bytes and (part := next(parts, None)):
            weight += part["weight"]
            yield part

    return (list_bucket_files(folder, group(first)) for first in parts)


def _read_bucket_list(folder: Folder, files: BucketFiles) -> Iterator[Part]:
    return map(orjson.loads, folder.lines(files["listing"]))


def read_buckets(folder: Folder, buckets: BucketRange, report: ReportProgress) -> Iterator[pa.RecordBatch]:
    """The rows of a bucket range.

    It takes a few small reads from each file, so behind a URL several files are read at once.
    """
    size, read = buckets.size, partial(read_file_buckets, folder, buckets.numbers)
    files = _read_bucket_list(folder, buckets.files)
    if folder.is_remote and buckets.files["heaviest"] < ORDINARY_BYTES:
        parts: Iterator[Iterable[pa.RecordBatch]] = map_concurrently(lambda one: list(read(one)), files, remote=True)
    else:
        parts = map(read, files)
    for number, batches in enumerate(parts):
        report(size * number // buckets.files["count"], 0)
        yield from batches


def read_file_buckets(folder: Folder, buckets: range, file: Part) -> Iterator[pa.RecordBatch]:
    """The rows in some buckets of one bucket file."""
    with open_part(folder, file, READ_BYTES) as handle:
        try:
            reader = pa.ipc.open_file(handle, options=pa.ipc.IpcReadOptions(use_threads=False))
            yield from filter(len, map(reader.get_batch, buckets))
        except pa.ArrowInvalid:
            raise TokenmillError(f"{folder}/{part_path(file)} is damaged.", "Delete it, and rerun.") from None


def write_keyed_rows(
    folder: Folder, batches: Iterable[pa.RecordBatch], depth: int = 0, codec: str = "zstd"
) -> list[Part]:
    """Write rows as bucket files, by byte `depth` of their KEY. Rows with the same key stay in their order."""

    def bucket_file(rows: pa.RecordBatch) -> Part:
        return write_bucket_file(folder, rows, rows[KEY].to_numpy(), depth, codec)

    return list(map(bucket_file, coalesce_batches(batches, BUCKET_FILE_BYTES)))


def rebucket_rows(folder: Folder, buckets: BucketRange, memory: TaskMemory, report: ReportProgress) -> Receipt:
    """The task that divides a bucket range that is too large into new bucket files, by the next byte of the keys."""
    batches = read_buckets(folder, buckets, report)
    return write_receipt(folder, buckets.key, (), 0, parts=write_keyed_rows(folder, batches, buckets.depth + 1))
