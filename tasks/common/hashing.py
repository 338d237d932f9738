"""Hashes of rows, of numbers and of a file's bytes, and the random orders that follow. Stored outputs depend on them.

The orders use no generator of NumPy's, since it may change their streams in any release.
"""

import zlib
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest, xxh3_128

from tokenmill.tasks.common.arrays import Ints
from tokenmill.tasks.common.digest import stable_hash
from tokenmill.tasks.common.units import KiB

HASH_BLOCK_BYTES = 64 * KiB
COPIED_ROW_BYTES = 1 * KiB  # on average


def hash_rows(columns: Sequence[tuple[NDArray[Any], Ints]]) -> Ints:
    """A hash of each row, from each column's values and offsets. Stored splits depend on it."""
    return np.array(_chain_hashes(columns, zlib.crc32), np.uint32)


def hash_records(columns: Sequence[tuple[NDArray[Any], Ints]]) -> NDArray[np.uint64]:
    """Each record's id, from each column's values and offsets. Users store these."""
    return np.array(_chain_hashes(columns, xxh3_64_intdigest), np.uint64)


def _chain_hashes(columns: Sequence[tuple[NDArray[Any], Ints]], digest: Callable[[Any, int], int]) -> list[int]:
    """Hash each row's values a column at a time, seeded with the row's hash so far."""
    hashes = [0] * (len(columns[0][1]) - 1)
    for values, offsets in columns:
        hashes = list(map(digest, split_into_rows(values, offsets), hashes))
    return hashes


def split_into_rows(values: NDArray[Any], offsets: Ints) -> Iterable[bytes | memoryview]:
    """The bytes of each row. Arrow copies short rows in a fraction of the time that Python takes to slice them."""
    if values.nbytes > COPIED_ROW_BYTES * len(offsets):
        return (values.data[start:end] for start, end in pairwise(offsets.tolist()))
    buffers = [None, pa.py_buffer(offsets.astype(np.int64) * values.itemsize), pa.py_buffer(values)]
    rows: Iterable[bytes] = pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers).to_numpy(False)
    return rows


def splitmix64(values: Ints, seed: int = 0) -> NDArray[np.uint64]:
    """SplitMix64: numbers that look random, and differ for different values. Stored outputs depend on it."""
    mixed = values.astype(np.uint64)
    if seed:
        mixed ^= splitmix64(np.array([seed], np.uint64))
    mixed += np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    return mixed


def permutation(count: int, *seeds: object) -> Ints:
    """A random order of `count` items."""
    return np.argsort(splitmix64(np.arange(count), combine_seeds(*seeds)))


def length_balanced_order(lengths: Ints, *seeds: object) -> Ints:
    """A random order of rows in which every stretch has about its share of the tokens."""
    shuffled = permutation(len(lengths), *seeds)
    by_length = shuffled[np.argsort(lengths[shuffled], kind="stable")]
    order: Ints = by_length[stratified_permutation(len(lengths), combine_seeds(*seeds))]
    return order


def stratified_permutation(count: int, seed: int) -> Ints:
    """A random order of the numbers below `count`, every stretch of which is spread evenly over them.

    A coin sends one of each two neighbours to the first half of the order and the other to the second, and each half is
    divided again in the same way. That is a van der Corput sequence, scrambled.
    """
    numbers = np.arange(count, dtype=np.uint64)
    places: Ints = np.zeros_like(numbers)
    for level, salt in enumerate(splitmix64(np.arange(count.bit_length()), seed)):
        pairs = (numbers >> (level + 1) << level) | places
        coins = splitmix64(pairs ^ salt)
        places = places << 1 | ((numbers >> level) ^ coins) & 1
    by_place = np.full(1 << count.bit_length(), -1)
    by_place[places] = numbers
    return by_place[by_place >= 0]


def combine_seeds(*seeds: object) -> int:
    """One 64-bit seed from any plain values."""
    return int(stable_hash(*seeds)[:16], 16)


class HashedRange(NamedTuple):
    """A hashed stretch of a file's content, in bytes or in row groups."""

    start: int
    end: int
    digest: str
    is_last: bool  # the file ends with it


class RangeHash:
    """The hash of the bytes from `start` up to `end`, or to the end of the file, as far as it has been fed them.

    It is the sum of the hashes of their blocks, so the hashes of adjoining ranges add up to that of the whole.
    """

    def __init__(self, start: int, end: int | None = None) -> None:
        self.start, self.end = start, end
        self.position = self._block_start = start
        self._sum, self._block = 0, xxh3_128(seed=start)

    @property
    def is_done(self) -> bool:
        """Whether it has been fed all its bytes."""
        return self.position == self.end

    @property
    def value(self) -> int:
        """The hash of the bytes so far."""
        return self._sum + (self._block.intdigest() if self.position > self._block_start else 0)

    def feed(self, offset: int, data: bytes | memoryview) -> None:
        """Take from some bytes of the file those that come next, if any do. No bytes mean that the file ends there."""
        if self.end is None and offset == self.position and not data:
            self.end = offset
        stop = min(offset + len(data), offset + len(data) if self.end is None else self.end)
        while offset <= self.position < stop:
            border = self.position - self.position % HASH_BLOCK_BYTES + HASH_BLOCK_BYTES
            self._block.update(memoryview(data)[self.position - offset : min(border, stop) - offset])
            self.position = min(border, stop)
            if self.position == border:
                self._sum += self._block.intdigest()
                self._block_start, self._block = border, xxh3_128(seed=border)


def to_hex_digest(value: int) -> str:
    """A sum or a difference of hashes, as 32 hexadecimal digits."""
    return f"{value % 2**128:032x}"
