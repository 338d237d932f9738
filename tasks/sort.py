"""Bring rows together by a 64-bit key, out of core. Shuffling and counting both rest on this.

A **bucket file** is a part that holds some rows in 256 buckets, by one byte of their keys. A **bucket range** is the
same few buckets from each of many files. A range that would not fit a task is put in buckets again, by the next byte.

The file is in Arrow's IPC format, with a batch for each bucket. Its entry in a receipt has its `schema`, and the
`offsets` at which its buckets start and end, so that reading some of them takes one request. A file with a
dictionary has neither, nor have the word counts of release 0.1.0.
"""

from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby, pairwise, starmap
from typing import TypedDict

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.tasks.common.arrays import Ints, coalesce_batches, lengths_to_offsets, split_by_weight, take_rows
from tokenmill.tasks.common.digest import stable_hash
from tokenmill.tasks.common.memory import ReportProgress, TaskMemory
from tokenmill.tasks.common.units import KiB, MiB
from tokenmill.tasks.dataset.locate import open_in_any_version
from tokenmill.tasks.dataset.parts import (
    Part,
    PartRange,
    commit_part,
    damaged_part_error,
    new_sink,
    part_path,
    read_part_ranges,
)
from tokenmill.tasks.dataset.receipts import Receipt, write_receipt
from tokenmill.tasks.io.files import is_storage_failure
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.io.prefetch import map_concurrently

BUCKETS = 256
QUICK_CODEC = "lz4"  # for files that are read once. It is three times as quick as zstd, and leaves a third more.
ROW_WEIGHT = 16  # what sorting or hashing a row costs, beside its own bytes
BUFFER_BYTES = 64 * KiB
READ_BYTES = 1 * MiB  # at a time, unless one bucket has more
REORDER_BYTES = 2 * MiB
MAGIC_BYTES = 8  # with which an Arrow file starts
END_OF_STREAM = bytes(4)
READ_OPTIONS = pa.ipc.IpcReadOptions(use_threads=False)

KEY = ".key"  # the column in which the rows of `shuffle` and `dedup` carry their key
ROW = "row"  # the column to which a file's `first_row` is added
# Held twice while they are joined, and 8 bytes a row are the key, so sorting at most doubles it.
BUCKET_FILE_BYTES = 20 * MiB


class BucketFiles(TypedDict):
    """Some bucket files. There may be one for each partition, so a temporary file lists them."""

    listing: str  # that file's name
    key: str  # a hash of their names
    count: int
    rows: int
    weight: int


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
    options = pa.ipc.IpcWriteOptions(compression=codec, use_threads=False)
    schema = rows.schema.serialize()
    offsets = [MAGIC_BYTES + len(schema)]
    with (
        new_sink(folder) as sink,
        pa.output_stream(pa.PythonFile(sink, "w"), None, BUFFER_BYTES) as stream,  # Arrow writes a few bytes at a time
        pa.ipc.new_file(stream, rows.schema, options=options) as writer,
    ):
        for bucket in _split_into_buckets(rows, (keys >> np.uint64(56 - 8 * depth)).astype(np.uint8)):
            writer.write_batch(bucket)
            offsets.append(stream.tell())
        has_dictionary = writer.stats.num_dictionary_batches > 0  # without which no bucket could be decoded
    part = commit_part(sink, ".arrow") | {"rows": len(rows), "weight": estimate_sort_bytes(rows)}
    if has_dictionary:
        return part
    return part | {"schema": b64encode(schema).decode(), "offsets": " ".join(map(str, offsets))}


def _split_into_buckets(rows: pa.RecordBatch, buckets: Ints) -> Iterator[pa.RecordBatch]:
    """The rows of each bucket. They are copied a little at a time, as Arrow needs 4 bytes more for each list value."""
    order, counts = np.argsort(buckets, kind="stable"), np.bincount(buckets, minlength=BUCKETS)
    bounds = lengths_to_offsets(counts).tolist()
    for first, last in split_by_weight(counts, len(rows) * REORDER_BYTES // max(rows.nbytes, 1)):
        taken = take_rows(rows, order[bounds[first] : bounds[last]])
        yield from (
            taken[start - bounds[first] : end - bounds[first]] for start, end in pairwise(bounds[first : last + 1])
        )


def list_bucket_files(folder: Folder, parts: Iterable[Part]) -> BucketFiles:
    """Write the list of some bucket files."""
    files = BucketFiles(listing=folder.temporary_name(), key="", count=0, rows=0, weight=0)

    def lines() -> Iterator[bytes]:
        for part in parts:
            files["key"] = stable_hash(files["key"], part["name"], *filter(None, [part.get("first_row")]))
            files["count"] += 1
            files["rows"] += part["rows"]
            files["weight"] += part["weight"]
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
    """The rows of a bucket range, in the order of its files."""
    numbers = buckets.numbers

    def list_files() -> Iterator[Part]:
        for number, file in enumerate(_read_bucket_list(folder, buckets.files)):
            report(buckets.size * number // buckets.files["count"], 0)
            yield file

    def weigh(file: Part) -> int:
        return file["weight"] * len(numbers) // BUCKETS

    def read_by_footer(file: Part) -> tuple[Part, list[pa.RecordBatch]]:
        return file, read_buckets_by_footer(folder, numbers, file)

    found: Iterator[tuple[Part, list[pa.RecordBatch]]]
    for has_offsets, files in groupby(list_files(), lambda file: "offsets" in file):
        if has_offsets:
            ranges = (wanted for file in files for wanted in _locate_buckets(file, numbers))
            found = starmap(partial(_decode_buckets, folder), read_part_ranges(folder, ranges))
        else:
            found = map_concurrently(read_by_footer, files, distant=folder.is_distant, weigh=weigh)
        for file, batches in found:
            yield from (_add_to_rows(batch, file["first_row"]) if "first_row" in file else batch for batch in batches)


def _add_to_rows(batch: pa.RecordBatch, first_row: int) -> pa.RecordBatch:
    return batch.set_column(batch.schema.names.index(ROW), ROW, pc.add(batch[ROW], first_row))


def _locate_buckets(file: Part, numbers: range) -> list[PartRange]:
    offsets = list(map(int, file["offsets"].split()[numbers.start : numbers.stop + 1]))
    return [
        PartRange(file, offsets[start], offsets[end]) for start, end in split_by_weight(np.diff(offsets), READ_BYTES)
    ]


def _decode_buckets(folder: Folder, found: PartRange, data: bytes) -> tuple[Part, list[pa.RecordBatch]]:
    file = found.part
    source = pa.BufferReader(b64decode(file["schema"]) + data + END_OF_STREAM)
    with suppress(pa.ArrowInvalid, OSError):
        batches = list(pa.ipc.open_stream(source, options=READ_OPTIONS))
        if source.tell() == source.size():  # Arrow takes zeros in place of a bucket for the end of the stream
            return file, list(filter(len, batches))
    raise damaged_part_error(folder, file)


def read_buckets_by_footer(folder: Folder, numbers: range, file: Part) -> list[pa.RecordBatch]:
    """The rows in some buckets of one file. It takes several requests, and is for a file with no `offsets`."""
    with open_in_any_version(folder, part_path(file), BUFFER_BYTES) as handle:
        try:
            return list(filter(len, map(pa.ipc.open_file(handle, options=READ_OPTIONS).get_batch, numbers)))
        except (pa.ArrowInvalid, OSError) as error:
            if is_storage_failure(error):
                raise
            raise damaged_part_error(folder, file) from None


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
