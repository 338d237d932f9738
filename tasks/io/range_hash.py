"""A hash of a range of a file that adds up: the hash of the whole is the sum of those of its blocks."""

from typing import NamedTuple

import xxhash

from tokenmill.tasks.common.units import KiB

BLOCK_BYTES = 64 * KiB


class HashedRange(NamedTuple):
    """A hashed stretch of a file's content, in bytes or in row groups."""

    start: int
    end: int
    digest: str
    is_last: bool  # the file ends with it


class RangeHash:
    """The hash of the bytes from `start` up to `end`, or to the end of the file, as far as it has been fed them."""

    def __init__(self, start: int, end: int | None = None) -> None:
        self.start, self.end = start, end
        self.position = self._block_start = start
        self._sum, self._block = 0, xxhash.xxh3_128(seed=start)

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
            border = self.position - self.position % BLOCK_BYTES + BLOCK_BYTES
            self._block.update(memoryview(data)[self.position - offset : min(border, stop) - offset])
            self.position = min(border, stop)
            if self.position == border:
                self._sum += self._block.intdigest()
                self._block_start, self._block = border, xxhash.xxh3_128(seed=border)


def to_hex_digest(value: int) -> str:
    """A sum or a difference of hashes, as 32 hexadecimal digits."""
    return f"{value % 2**128:032x}"
