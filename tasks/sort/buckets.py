"""Bring rows together by a 64-bit key, out of core. Shuffling and counting both rest on this.

A **bucket file** is a part that holds some rows in 256 buckets, by one byte of their keys. A **bucket range** is the
same few buckets from each of many files. A range that would not fit a task is put in buckets again, by the next byte.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa

from tokenmill.tasks.arrays import Ints, offsets_of
from tokenmill.tasks.dataset.parts import Part, keep_part, new_sink, path_of
from tokenmill.tasks.dataset.receipts import digest_of
from tokenmill.tasks.errors import TokenmillError
from tokenmill.tasks.io.files import concurrently
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.memory import ReportProgress
from tokenmill.tasks.units import KiB, MiB

BUCKETS = 256
ROW_WEIGHT = 16  # what sorting or hashing a row costs, beside its own bytes
READ_BYTES = 64 * KiB  # a bucket is small, so reading ahead would fetch mostly those of others
ORDINARY_BYTES = 64 * MiB  # a file that weighs more holds a long row, and is not read ahead of its turn


@dataclass(frozen=True)
class BucketRange:
    """A partition of a sort: the same consecutive buckets from each of some bucket files."""

    index: int
    files: tuple[Part, ...]
    numbers: range  # of the buckets
    depth: int  # which byte of the keys those files go by

    @property
    def size(self) -> int:
        """The weight to expect of its rows, since keys are evenly distributed."""
        return sum(file["weight"] for file in self.files) * len(self.numbers) // BUCKETS

    @property
    def key(self) -> str:
        """A hash of its files and buckets, for the key of a receipt."""
        return digest_of([file["name"] for file in self.files], self.numbers.start, self.numbers.stop)

    def __str__(self) -> str:
        return f"bucket range {self.index}"


def weight_of(rows: pa.RecordBatch) -> int:
    """About how many bytes of memory it takes to hold these rows and sort or hash them."""
    return int(rows.nbytes) + ROW_WEIGHT * len(rows)


def write_bucket_file(folder: Folder, rows: pa.RecordBatch, keys: Ints, depth: int) -> Part:
    """Write rows as a bucket file, by byte `depth` of their keys, counted from the highest."""
    buckets = (keys >> np.uint64(56 - 8 * depth)).astype(np.uint8)
    order, bounds = np.argsort(buckets, kind="stable"), offsets_of(np.bincount(buckets, minlength=BUCKETS))
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with new_sink(folder) as sink, pa.ipc.new_file(sink, rows.schema, options=options) as writer:
        for start, end in pairwise(bounds.tolist()):
            writer.write_batch(rows if end - start == len(rows) else rows.take(order[start:end]))
    return keep_part(folder, sink, ".arrow") | {"rows": len(rows), "weight": weight_of(rows)}


def read_buckets(folder: Folder, buckets: BucketRange, report: ReportProgress) -> Iterator[pa.RecordBatch]:
    """The rows of a bucket range.

    It takes a few small reads from each file, so behind a URL several files are read at once.
    """
    size, read = buckets.size, partial(_buckets_of, folder, buckets.numbers)
    if folder.is_remote and all(file["weight"] < ORDINARY_BYTES for file in buckets.files):
        parts: Iterator[Iterable[pa.RecordBatch]] = concurrently(
            lambda one: list(read(one)), buckets.files, remote=True
        )
    else:
        parts = map(read, buckets.files)
    for number, batches in enumerate(parts):
        report(size * number // len(buckets.files), 0)
        yield from batches


def _buckets_of(folder: Folder, buckets: range, file: Part) -> Iterator[pa.RecordBatch]:
    with folder.reading(path_of(file), READ_BYTES) as handle:
        try:
            reader = pa.ipc.open_file(handle, options=pa.ipc.IpcReadOptions(use_threads=False))
            yield from filter(len, map(reader.get_batch, buckets))
        except pa.ArrowInvalid:
            raise TokenmillError(f"{folder}/{path_of(file)} is damaged. Delete it, and rerun.") from None
