"""Sketches: what is kept of each record to check a pair, and the two parts in which a partition stores them.

A record's sketch is its hashes, and for near duplicates the MinHash sample of each of its fields. One part has the
samples back to back. The other has a **head** of one size for each row: the hashes, the first item's place among the
samples, and the number of items of each field. So any record can be read by its row.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tokenmill.tasks.common.arrays import Hashes, Ints, Tokens, gather_ranges, lengths_to_offsets
from tokenmill.tasks.common.digest import stable_hash
from tokenmill.tasks.common.memory import TaskMemory
from tokenmill.tasks.common.units import KiB, MiB, format_bytes
from tokenmill.tasks.dataset.parts import HashingSink, Part, PartRange, read_part_ranges
from tokenmill.tasks.io.folder import Folder

# The columns of a head. The two halves of the text's hash come first. LABELS is of its classes, its mask and the order
# of its answers, and CLASSES of its classes alone.
TEXT, LABELS, CLASSES, FIRST_ITEM, SIZES = slice(0, 2), 2, 3, 4, slice(5, None)
ITEM_BYTES = 8

HELD_BYTES = 8 * MiB  # of samples that are compared together, unless one comparison needs more
READING_COST = 3  # of the samples' bytes: as they are read, gathered and joined
READ_BYTES = 1 * MiB  # at a time, unless one sketch has more
GAP_BYTES = 16 * KiB  # that it is quicker to read through than to skip, on a disk


class Sketches(NamedTuple):
    """The sketches of some records."""

    rows: Ints  # in ascending order
    heads: Ints
    samples: Tokens  # of each field of each record


def write_sketches(
    hashes: Hashes, fields: Sequence[Tokens], row_counts: Ints, samples: HashingSink, heads: HashingSink
) -> None:
    """Append some records' sketches to the two parts. `row_counts` says how many rows each record has."""
    sizes = np.array([field.lengths for field in fields], np.int64).reshape(-1, len(hashes)).T
    first_items = samples.size // ITEM_BYTES + lengths_to_offsets(sizes.sum(axis=1))[:-1]
    heads.write(np.repeat(np.column_stack([hashes.view(np.int64), first_items, sizes]), row_counts, axis=0).tobytes())
    if fields:
        starts = np.column_stack([field.offsets[:-1] for field in fields]) + lengths_to_offsets(sizes.sum(axis=0))[:-1]
        samples.write(
            gather_ranges(np.concatenate([field.ids for field in fields]), starts.ravel(), sizes.ravel()).data
        )


def count_sample_bytes(heads: Ints) -> Ints:
    """The size of the samples of each of these records."""
    sizes: Ints = heads[:, SIZES].sum(axis=1) * ITEM_BYTES
    return sizes


@dataclass(frozen=True)
class SketchStore:
    """The sketches of all the compared datasets. Rows are to be asked for in ascending order, and each once.

    Each checking task is sent it, so it lists the partitions in arrays.
    """

    folder: Folder
    first_rows: Ints
    part_names: NDArray[np.bytes_]  # of each partition's samples and its heads. A further window has its record's head.
    field_count: int

    @classmethod
    def of(cls, folder: Folder, first_rows: Iterable[int], parts: Iterable[Sequence[Part]], field_count: int) -> Self:
        """The store of some partitions, from each one's first row and its two parts."""
        names = np.array([[part["name"] for part in both] for both in parts], np.bytes_).reshape(-1, 2)
        return cls(folder, np.fromiter(first_rows, np.int64), names, field_count)

    @property
    def digest(self) -> str:
        """A hash of all the sketches, for the key of a receipt."""
        return stable_hash(self.first_rows.tolist(), self.part_names.astype(str).tolist())

    def read_heads(self, rows: Ints) -> Ints:
        """The heads of the records that start at these rows."""
        width = SIZES.start + self.field_count
        starts = (rows - self.first_rows[self._find_partitions(rows)]) * width
        return self._read(self.part_names[:, 1], rows, starts, np.full(len(rows), width)).reshape(-1, width)

    def read(self, rows: Ints, heads: Ints, memory: TaskMemory) -> Sketches:
        """The whole sketches of the records that have these heads."""
        sizes = count_sample_bytes(heads)
        memory.require(READING_COST * int(sizes.sum()), f"comparing records with {format_bytes(sizes.sum())} of hashes")
        items = self._read(self.part_names[:, 0], rows, heads[:, FIRST_ITEM], sizes // ITEM_BYTES)
        return Sketches(rows, heads, Tokens(items, lengths_to_offsets(heads[:, SIZES].ravel())))

    def _find_partitions(self, rows: Ints) -> Ints:
        return np.searchsorted(self.first_rows, rows, "right") - 1

    def _read(self, names: NDArray[np.bytes_], rows: Ints, starts: Ints, lengths: Ints) -> Ints:
        """For each row, a range of the 64-bit values in the part of its partition."""
        partitions = self._find_partitions(rows)
        gap = (READ_BYTES if self.folder.is_remote else GAP_BYTES) // ITEM_BYTES
        # Those that lie close together take one read.
        ends = starts + lengths
        is_apart = (starts[1:] - ends[:-1] > gap) | (np.diff(starts * ITEM_BYTES // READ_BYTES) > 0)
        borders = [0, *(np.flatnonzero(is_apart | (np.diff(partitions) > 0)) + 1).tolist(), len(rows)]
        groups = [slice(first, end) for first, end in pairwise(borders) if lengths[first:end].any()]

        def locate(group: slice) -> PartRange:
            part = Part(name=names[partitions[group.start]].decode(), bytes=0)
            return PartRange(part, int(starts[group.start]) * ITEM_BYTES, int(ends[group.stop - 1]) * ITEM_BYTES)

        pieces: list[Ints] = [np.zeros(0, np.int64)]
        for group, (_, data) in zip(groups, read_part_ranges(self.folder, map(locate, groups)), strict=True):
            values, own = np.frombuffer(data, np.int64), starts[group]
            pieces.append(values if len(own) == 1 else gather_ranges(values, own - own[0], lengths[group]))
        return np.concatenate(pieces)
