"""Overlap the requests to a distant store, each of which is mostly waiting."""

import io
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from tokenmill.tasks.common.units import MiB

T = TypeVar("T")
U = TypeVar("U")

DISTANT_SCHEMES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "hf", "http", "https")
BLOCK_BYTES = 8 * MiB  # of one request. s3fs would buffer 50 MiB.
REQUESTS_AT_ONCE = 32
IN_FLIGHT_BYTES = 2 * BLOCK_BYTES


def is_distant(url: str) -> bool:
    """Whether requests to this place are worth overlapping, and its client lets threads do so. That of FTP does not."""
    return url.partition("://")[0] in DISTANT_SCHEMES and "://" in url


def map_concurrently(
    function: Callable[[T], U], items: Iterable[T], *, distant: bool, weigh: Callable[[T], int] = lambda _: 0
) -> Iterator[U]:
    """Map a function that makes requests, many at once if their store is `distant`. The results keep their order.

    `weigh` gives the bytes that an item holds until its result is taken. The items are drawn in the caller's thread.
    """
    if not distant:
        yield from map(function, items)
        return
    pool, pending, held_bytes = ThreadPoolExecutor(REQUESTS_AT_ONCE), deque[tuple[Future[U], int]](), 0
    try:
        for item in items:
            held_bytes += (size := weigh(item))
            pending.append((pool.submit(function, item), size))
            while len(pending) > 2 * REQUESTS_AT_ONCE or held_bytes > IN_FLIGHT_BYTES:
                held_bytes -= pending[0][1]
                yield pending.popleft()[0].result()
        while pending:
            yield pending.popleft()[0].result()
    finally:
        pool.shutdown(cancel_futures=True)


class ReadAheadFile(io.BufferedIOBase):
    """A range of a file, whose next block is fetched while the last one is being read. It holds two blocks.

    `fetch(start, end)` gives some of the file's bytes, and is called in up to `threads` threads at once.
    """

    def __init__(self, fetch: Callable[[int, int], bytes], extent: range, *, threads: int) -> None:
        self._fetch, self._end, self._position = fetch, extent.stop, extent.start
        self._starts, self._blocks = extent[::BLOCK_BYTES], dict[int, Future[bytes]]()
        self._pool = ThreadPoolExecutor(threads)
        if len(self._starts) <= 2:  # wherever reading begins, so that files which are opened together arrive together
            self._hold(self._starts)

    def readable(self) -> bool:
        """Return True."""
        return True

    def seekable(self) -> bool:
        """Return True."""
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Go to a byte of the range, counted from the start of the whole file."""
        self._position = offset + (0, self._position, self._end)[whence]
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        """Read this many bytes, or as many as are left."""
        end = self._end if size is None or size < 0 else min(self._position + size, self._end)
        pieces = []
        while self._position < end and (piece := self._read_in_block(end)):
            pieces.append(piece)
            self._position += len(piece)
        return b"".join(pieces)

    def close(self) -> None:
        """Drop the blocks, without waiting for one that is on its way."""
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._blocks = {}
        super().close()

    def _read_in_block(self, end: int) -> bytes:
        start, *_ = wanted = self._starts[(self._position - self._starts.start) // BLOCK_BYTES :][:2]
        if not self._blocks.keys() >= set(wanted):
            self._hold(wanted)
        return self._blocks[start].result()[self._position - start : end - start]

    def _hold(self, starts: range) -> None:
        for start in self._blocks.keys() - starts:
            self._blocks[start].cancel()
        self._blocks = {
            start: self._blocks.get(start) or self._pool.submit(self._fetch, start, min(start + BLOCK_BYTES, self._end))
            for start in starts
        }
