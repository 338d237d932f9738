"""Bring rows together by a 64-bit key, out of core. Shuffling and counting both rest on this.

A **spread** is a part that holds some rows in 256 buckets, by one byte of their keys. A **pile** is a range of
buckets from each of many spreads. A pile that would not fit a task is spread again, by the next byte.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa

from tokenmill.tasks.arrays import Ints, offsets_of
from tokenmill.tasks.errors import TokenmillError
from tokenmill.tasks.files import concurrently
from tokenmill.tasks.room import Report
from tokenmill.tasks.store.folder import Folder
from tokenmill.tasks.store.parts import Part, keep_part, new_sink, path_of
from tokenmill.tasks.store.receipts import digest_of
from tokenmill.tasks.units import KiB, MiB

BUCKETS = 256
ROW_WEIGHT = 16  # what sorting or hashing a row costs, beside its own bytes
READ_BYTES = 64 * KiB  # a bucket is small, so reading ahead would fetch mostly those of others
ORDINARY_BYTES = 64 * MiB  # a spread that weighs more holds a long row, and is not read ahead of its turn


@dataclass(frozen=True)
class Pile:
    index: int
    spreads: tuple[Part, ...]
    buckets: range
    depth: int  # which byte of the keys those spreads go by

    @property
    def size(self) -> int:
        """The weight to expect, since keys are even."""
        return sum(spread["weight"] for spread in self.spreads) * len(self.buckets) // BUCKETS

    @property
    def key(self) -> str:
        return digest_of([spread["name"] for spread in self.spreads], self.buckets.start, self.buckets.stop)

    def __str__(self) -> str:
        return f"pile {self.index}"


def weight_of(rows: pa.RecordBatch) -> int:
    return int(rows.nbytes) + ROW_WEIGHT * len(rows)


def write_spread(folder: Folder, rows: pa.RecordBatch, keys: Ints, depth: int) -> Part:
    buckets = (keys >> np.uint64(56 - 8 * depth)).astype(np.uint8)
    order, bounds = np.argsort(buckets, kind="stable"), offsets_of(np.bincount(buckets, minlength=BUCKETS))
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with new_sink(folder) as sink, pa.ipc.new_file(sink, rows.schema, options=options) as writer:
        for start, end in pairwise(bounds.tolist()):
            writer.write_batch(rows if end - start == len(rows) else rows.take(order[start:end]))
    return keep_part(folder, sink, ".arrow") | {"rows": len(rows), "weight": weight_of(rows)}


def read_pile(folder: Folder, pile: Pile, report: Report) -> Iterator[pa.RecordBatch]:
    """It takes a few small reads from each spread, so behind a URL several spreads are read at once."""
    size, read = pile.size, partial(_buckets_of, folder, pile.buckets)
    if folder.is_remote and all(spread["weight"] < ORDINARY_BYTES for spread in pile.spreads):
        parts: Iterator[Iterable[pa.RecordBatch]] = concurrently(lambda one: list(read(one)), pile.spreads, remote=True)
    else:
        parts = map(read, pile.spreads)
    for number, batches in enumerate(parts):
        report(size * number // len(pile.spreads), 0)
        yield from batches


def _buckets_of(folder: Folder, buckets: range, spread: Part) -> Iterator[pa.RecordBatch]:
    with folder.reading(path_of(spread), READ_BYTES) as handle:
        try:
            reader = pa.ipc.open_file(handle, options=pa.ipc.IpcReadOptions(use_threads=False))
            yield from filter(len, map(reader.get_batch, buckets))
        except pa.ArrowInvalid:
            raise TokenmillError(f"{folder}/{path_of(spread)} is damaged. Delete it, and rerun.") from None
