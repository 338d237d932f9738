"""Hash an input file's content while it is read, so that a rerun knows it under another path, time or compression.

The content of a file is its decompressed bytes. That of a Parquet file is its footer and the columns that are read, and
that of a WARC whose records are compressed one by one is its bytes as they lie.

The hash is a sum over blocks, each hashed with its offset. So workers hash their pieces apart, and the pieces add up to
the same value wherever the file was cut.
"""

import os
import re
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from tokenmill.tasks.common.hashing import HASH_BLOCK_BYTES, HashedRange, RangeHash, to_hex_digest
from tokenmill.tasks.common.memory import ReportProgress, TaskMemory
from tokenmill.tasks.common.units import MB
from tokenmill.tasks.config.formats import FORMATS
from tokenmill.tasks.io.files import File
from tokenmill.tasks.sources.formats import parquet
from tokenmill.tasks.sources.formats.chunks import content_blocks
from tokenmill.tasks.sources.formats.warc_frames import is_gzipped_by_record
from tokenmill.tasks.sources.partition import Partition, Piece
from tokenmill.tasks.sources.request import ReadRequest

LINE_END = re.compile(rb"\r?\n")
LIMITED_BYTES = 256 * MB  # the most that is read past `--limit`, to hash a file that is not read in order


class ContentHash(NamedTuple):
    """A file's whole content, or its start: how many bytes or row groups it has, and their hash."""

    length: int
    digest: str


class HashedFile(NamedTuple):
    """A file's content, and which of some known contents it begins with."""

    content: ContentHash
    begins_with: list[ContentHash]
    first_record: int  # the length of the shortest start that holds a whole record


class PieceHasher:
    """Hashes a piece's share of its file, from the bytes that the piece's reader fetches anyway."""

    def __init__(self, piece: Piece, request: ReadRequest) -> None:
        self._piece, self._request = piece, request
        self._is_parquet = piece.file.format == "parquet"
        self._is_cut_by_byte = FORMATS[piece.file.format].is_text or piece.file.format == "arrow"
        self._before = 0  # the hash of the bytes of its first block that the piece before has
        self._group_count = 0

    @property
    def observed_piece(self) -> Piece:
        """The piece to read, so that its bytes pass through this hasher."""
        return replace(self._piece, file=replace(self._piece.file, on_read=self._feed))

    def finish(self, report: ReportProgress, *, is_limited: bool = False) -> HashedRange | None:
        """Read what the reader has left out, and return the piece's span. None if the piece vouches for no content."""
        piece, file = self._piece, self._piece.file
        if piece.extract and piece.extract.span:
            return piece.extract.span
        is_text = FORMATS[file.format].is_text
        if not self._ranges or (is_limited and not is_text and file.size > LIMITED_BYTES):
            return None
        for part in () if is_limited and is_text else self._ranges:
            for offset, data in () if part.is_done else _read_content(file, part.position, part.end):
                part.feed(offset, data)
                report(piece.size, 0)
        digest = to_hex_digest(sum(part.value for part in self._ranges) - self._before)
        if self._is_parquet:
            end = self._group_count if piece.end is None else piece.end
            return HashedRange(piece.start, end, digest, end == self._group_count)
        [part] = self._ranges
        return HashedRange(
            piece.start, part.position, digest, part.is_done and not (self._is_cut_by_byte and piece.end)
        )

    @cached_property
    def _ranges(self) -> list[RangeHash]:
        piece, file = self._piece, self._piece.file
        if self._is_parquet:
            footer, groups = parquet.byte_ranges(file, self._request)
            self._group_count = len(groups)
            ranges = chain([footer] * (piece.start == 0), *groups[piece.start : piece.end])
            return [RangeHash(start, end) for start, end in sorted(ranges)]
        if not self._is_cut_by_byte:  # as a table is cut by its keys. Its first piece hashes the whole file.
            return [] if piece.start else [RangeHash(0)]
        if not piece.start:
            return [RangeHash(0, piece.end)]
        part = RangeHash(piece.start - piece.start % HASH_BLOCK_BYTES, piece.end or file.size)
        for offset, data in content_blocks(file, part.position, piece.start):
            part.feed(offset, data)
        self._before = part.value
        return [part]

    def _feed(self, offset: int, data: bytes) -> None:
        if self._piece.extract:
            return
        first = max(bisect_right(self._ranges, offset, key=_range_start) - 1, 0)
        for part in self._ranges[first : bisect_right(self._ranges, offset + len(data), key=_range_start)]:
            part.feed(offset, data)


def hash_files(
    request: ReadRequest,
    wanted: Collection[ContentHash],
    partition: Partition,
    memory: TaskMemory,
    report: ReportProgress,
) -> list[HashedFile]:
    """The task that hashes whole files without parsing them, and finds which of the `wanted` each begins with."""
    lengths, done_bytes, hashed = sorted({content.length for content in wanted}), 0, []
    for piece in partition.pieces:
        prefixes = _parquet_prefixes(piece.file, request) if piece.file.format == "parquet" else None
        begins_with = []
        for content in prefixes or _byte_prefixes(piece.file, lengths):
            report(done_bytes, 0)
            begins_with += [content] * (content in wanted)
        first_record = _first_record_end(piece.file, request, content) if begins_with else 0
        hashed.append(HashedFile(content, begins_with, first_record))
        done_bytes += piece.size
    return hashed


def join_hashed_ranges(spans: Iterable[HashedRange]) -> HashedRange | None:
    """The longest span from a file's start that these add up to, or None if none of them starts there."""
    by_start = {span.start: span for span in sorted(spans, key=lambda span: (span.end, span.is_last))}
    joined = by_start.pop(0, None)
    while joined and not joined.is_last and (span := by_start.pop(joined.end, None)):
        joined = HashedRange(0, span.end, to_hex_digest(int(joined.digest, 16) + int(span.digest, 16)), span.is_last)
    return joined


def _first_record_end(file: File, request: ReadRequest, whole: ContentHash) -> int:
    """Where a file's first line ends, if records are made of lines."""
    if not FORMATS[file.format].is_text or file.format == "warc":
        return 0
    if file.format == "text" and request.settings.split_by == "file":
        return whole.length
    ends = (offset + end.start() for offset, data in content_blocks(file, 0, None) if (end := LINE_END.search(data)))
    return next(ends, whole.length)


def _byte_prefixes(file: File, lengths: list[int]) -> Iterator[ContentHash]:
    """The content up to each of the sorted `lengths` and to each block's end. The last is the whole."""
    running = RangeHash(0)
    yield ContentHash(0, to_hex_digest(0))
    for offset, data in _read_content(file, 0, None):
        end = offset + len(data)
        for length in dict.fromkeys([*lengths[bisect_right(lengths, offset) : bisect_right(lengths, end)], end]):
            running.feed(offset, memoryview(data)[: length - offset])
            yield ContentHash(length, to_hex_digest(running.value))


def _parquet_prefixes(file: File, request: ReadRequest) -> Iterator[ContentHash]:
    """The content up to each row group's end. The last is the whole."""
    footer, groups = parquet.byte_ranges(file, request)
    total = 0
    for count, ranges in enumerate([[footer], *groups]):
        for start, end in ranges:
            running = RangeHash(start, end)
            for offset, data in content_blocks(file, start, end):
                running.feed(offset, data)
            total += running.value
        yield ContentHash(count, to_hex_digest(total))


def _read_content(file: File, start: int, end: int | None) -> Iterator[tuple[int, bytes]]:
    """`content_blocks`, with a database's log after it. SQLite commits to the log and leaves the file as it is."""
    if end is None and file.format == "warc" and is_gzipped_by_record(file):
        yield from chain(content_blocks(file, start, file.size), [(file.size, b"")])
        return
    if not FORMATS[file.format].is_database or not os.path.exists(log := f"{file.url}-wal"):
        yield from content_blocks(file, start, end)
        return
    yield from content_blocks(file, start, file.size)
    for offset, data in content_blocks(replace(file, url=log), 0, None):
        yield file.size + offset, data


def _range_start(part: RangeHash) -> int:
    return part.start
