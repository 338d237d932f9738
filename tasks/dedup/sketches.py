"""Sketches: what is kept of each record to check a pair, exactly or with far more bits than the bands that found it.

A field's sketch is its shingles in sorted order, each with the hash of the **segment** that it starts in: a turn of a
chat, or a line of a prompt. A field that is not divided into segments keeps only its SAMPLE_SIZE least shingles, which
is a bottom-k MinHash.
"""

from bisect import bisect_right
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import accumulate, pairwise
from math import inf
from operator import attrgetter
from typing import IO, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tokenmill.tasks.common.arrays import Bools, Ints, Tokens, gather_ranges, lengths_to_offsets
from tokenmill.tasks.common.hashing import splitmix64
from tokenmill.tasks.common.memory import TaskMemory
from tokenmill.tasks.common.units import format_bytes
from tokenmill.tasks.dataset.parts import Part, open_part
from tokenmill.tasks.io.folder import Folder

Hashes = NDArray[np.uint64]

SAMPLE_SIZE = 1024  # a similarity of 0.7 lies seven standard errors below 0.8
# An item is 64 bits: its record's number within a batch, its shingle, and its segment, which is 0 if there are none.
RECORD_BITS, SHINGLE_BITS, SEGMENT_BITS = 10, 38, 16
RECORD_SHIFT = SHINGLE_BITS + SEGMENT_BITS
SEGMENT_MASK = 2**SEGMENT_BITS - 1
ITEM_BYTES = 8
COMPARING_COST = 12  # of a sketch's bytes: two of them, the copies in the index, and the arrays of a comparison


class RecordSketch(NamedTuple):
    """The hashes and shingles by which a record is compared with a candidate duplicate."""

    text_hash: tuple[int, int]  # of its ids
    label_hash: int  # of its classes, its mask and the order of its answers
    class_hash: int  # of its classes alone
    fields: list[Hashes]  # none, in a search for exact duplicates

    @classmethod
    def parse(cls, data: bytes) -> Self:
        """Read one record's share of what `serialize_sketches` gives."""
        values = np.frombuffer(data, np.uint64)
        low, high, labels, classes, count = values[:5].tolist()
        borders = accumulate(values[5 : 5 + count].tolist(), initial=5 + count)
        return cls((low, high), labels, classes, [values[start:end] for start, end in pairwise(borders)])


def serialize_sketches(hashes: Hashes, fields: Sequence[Tokens]) -> Tokens:
    """Lay out some records' sketches, one after the other. `hashes` has a row of the four hashes for each record."""
    count = len(hashes)
    sizes = [np.full(count, len(fields)), *(field.lengths for field in fields)]
    heads = np.column_stack([hashes, np.column_stack(sizes).astype(np.uint64)])
    pieces = [Tokens(heads.ravel(), np.arange(count + 1) * heads.shape[1]), *fields]
    lengths = np.column_stack([piece.lengths for piece in pieces])
    starts = np.column_stack([piece.offsets[:-1] for piece in pieces]) + lengths_to_offsets(lengths.sum(axis=0))[:-1]
    values = gather_ranges(np.concatenate([piece.ids for piece in pieces]), starts.ravel(), lengths.ravel())
    return Tokens(values, lengths_to_offsets(lengths.sum(axis=1)))


def pack_sketch_items(records: Ints, shingles: Ints, segments: Ints) -> Hashes:
    """Make an item of each shingle, from its record's number, its hash and its segment's hash."""
    items = records.astype(np.uint64) << np.uint64(RECORD_SHIFT)
    # Other bits than those of the MinHash values, so that a collision which links two records does not also pass them.
    items |= splitmix64(shingles) >> np.uint64(64 - SHINGLE_BITS) << np.uint64(SEGMENT_BITS)
    items |= segments.astype(np.uint64, copy=False) & np.uint64(SEGMENT_MASK)
    return items


def sample_sketch_items(items: Hashes) -> Hashes:
    """Sort some records' items, and drop those that are repeated or lie beyond their record's sample."""
    items = np.sort(items)
    items = items[_differs_from_previous(items)]
    starts = np.flatnonzero(_differs_from_previous(items >> RECORD_SHIFT))
    ranks = np.arange(len(items)) - np.repeat(starts, np.diff(starts, append=len(items)))
    sample: Hashes = items[(ranks < SAMPLE_SIZE) | (items & SEGMENT_MASK != 0)]
    return sample


def split_items_by_record(items: Hashes, count: int) -> Tokens:
    """Divide sorted items among their `count` records, and take the records' numbers out of them."""
    offsets = np.searchsorted(items >> RECORD_SHIFT, np.arange(count + 1, dtype=np.uint64))
    return Tokens(items & np.uint64(2**RECORD_SHIFT - 1), offsets)


def estimate_jaccard(one: Hashes, other: Hashes, most_shared: float = inf) -> float:
    """The Jaccard similarity of two fields, less what says nothing of them.

    A shingle that both have does not count if it starts in a segment that both have, such as a system prompt. At most
    `most_shared` of the others do. So the result is never above the plain Jaccard similarity.
    """
    for items in (one, other):
        if len(items) == SAMPLE_SIZE and not items[0] & SEGMENT_MASK:  # nothing is known beyond the end of a sample
            one, other = one[one <= items[-1]], other[other <= items[-1]]
    ones, others = one >> SEGMENT_BITS, other >> SEGMENT_BITS
    is_shared = _is_in_sorted(ones, others)
    differing = _count_distinct(ones) + _count_distinct(others) - 2 * _count_distinct(ones[is_shared])
    if not differing:
        return 1.0
    if len(one) and one[0] & SEGMENT_MASK:
        is_shared &= ~_is_in_sorted(one & SEGMENT_MASK, np.sort(other & SEGMENT_MASK))
    shared = min(_count_distinct(ones[is_shared]), most_shared)
    return shared / (shared + differing)


def _differs_from_previous(ordered: Ints) -> Bools:
    is_new = np.ones(len(ordered), np.bool_)
    is_new[1:] = ordered[1:] != ordered[:-1]
    return is_new


def _count_distinct(ordered: Ints) -> int:
    return int(np.count_nonzero(_differs_from_previous(ordered)))


def _is_in_sorted(values: Ints, ordered: Ints) -> Bools:
    if not len(ordered):
        return np.zeros(len(values), np.bool_)
    is_among: Bools = ordered.take(ordered.searchsorted(values), mode="clip") == values
    return is_among


class SketchFile(NamedTuple):
    """The sketches of one partition."""

    first_row: int
    sketches: Part
    offsets: Part  # the byte at which each row's sketch starts, and then their end. A further window's is empty.


class SketchReader:
    """Reads the sketches of rows that are asked for in ascending order, so that it never goes back in a file."""

    def __init__(self, folder: Folder, files: Sequence[SketchFile], memory: TaskMemory) -> None:
        self._folder, self._files, self._memory = folder, files, memory
        self._stack = ExitStack()
        self._rows = range(0)  # of the open file
        self._sketches: IO[bytes]
        self._offsets: IO[bytes]

    def read(self, row: int) -> bytes:
        """The sketch of the record that starts at this row, for `RecordSketch.parse`."""
        if row not in self._rows:
            self._open(self._files[bisect_right(self._files, row, key=attrgetter("first_row")) - 1])
        self._offsets.seek((row - self._rows.start) * ITEM_BYTES)
        start, end = np.frombuffer(self._offsets.read(2 * ITEM_BYTES), np.int64).tolist()
        if not self._memory.fits(needed := (end - start) * COMPARING_COST):
            self._memory.require(needed, f"a record with {format_bytes(end - start)} of hashes")
        self._sketches.seek(start)
        return self._sketches.read(end - start)

    def close(self) -> None:
        """Close the open file."""
        self._stack.close()

    def _open(self, file: SketchFile) -> None:
        self.close()
        self._sketches = self._stack.enter_context(open_part(self._folder, file.sketches))
        self._offsets = self._stack.enter_context(open_part(self._folder, file.offsets))
        self._rows = range(file.first_row, file.first_row + file.offsets["bytes"] // ITEM_BYTES - 1)
