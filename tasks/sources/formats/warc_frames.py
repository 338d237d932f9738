"""Find the records of a WARC file, count what is damaged, and split the file between records.

fastwarc's own iterator ends without a word at a file that is cut off, and cannot go on after a damaged record.

Crawlers compress each record as a gzip member of its own. Such a file is read and split as it lies, and a record's
position is that of its member, as in a CDX index. A file that is compressed as a whole is read like any other text.
"""

import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import IO, NamedTuple

import numpy as np

from tokenmill.tasks.common.arrays import Ints
from tokenmill.tasks.common.units import KiB, MiB
from tokenmill.tasks.config.groups import ReadSettings
from tokenmill.tasks.io.files import File, storage_errors
from tokenmill.tasks.io.prefetch import BLOCK_BYTES
from tokenmill.tasks.sources.formats.chunks import read_piece_chunks
from tokenmill.tasks.sources.formats.frames import split_by_scanning
from tokenmill.tasks.sources.formats.html import LONGEST_PAGE_BYTES
from tokenmill.tasks.sources.partition import BATCH_BYTES, Piece
from tokenmill.tasks.sources.request import ReadRequest

VERSION = re.compile(rb"WARC/[01]\.\d\d?\r?\n")
WHOLE_OR_CUT_VERSION = re.compile(VERSION.pattern + rb"|W[ARC/.\d\r]{0,10}\Z")
VERSION_BYTES = 11
BLANK_LINE = re.compile(rb"\n\r?\n")
CONTENT_LENGTH = re.compile(rb"\ncontent-length:[ \t]*(\d{1,18})[ \t]*\r?\n", re.IGNORECASE)
LONGEST_HEADER_BYTES = 64 * KiB
HELD_BYTES = LONGEST_PAGE_BYTES + 2 * LONGEST_HEADER_BYTES  # of a record. A longer one is only measured.
TRAILERS = (b"\r\n", b"\n\n")  # how the two line ends after a record's block start

GZIP_MAGIC, GZIP_WINDOW = b"\x1f\x8b\x08", 16 + zlib.MAX_WBITS
RAW_BYTES = 16 * KiB  # are inflated at a time
# A record may hold another WARC file, whose members deflate stores as they are, but in blocks of under 64 KiB. So a
# chain of members that is longer than this is the outer file's own.
CHAIN_BYTES = 80 * KiB
COMPRESSION_RATIO = 4  # about, of HTML
LONGEST_SEARCH_BYTES = 64 * MiB


class WarcFrame(NamedTuple):
    """A record that is not parsed yet, or a stretch of the file that is damaged."""

    position: int
    data: bytes  # its header and its block, up to about HELD_BYTES
    is_damaged: bool = False


class _FrameFinder:
    """Finds the records in chunks of a WARC's decompressed bytes, by their Content-Length."""

    def __init__(self, offset: int) -> None:
        self._offset, self._unread = offset, b""  # what may be the start of a header
        self._position, self._missing, self._parts, self._held, self._tail = offset, 0, list[bytes](), 0, b""
        self._junk: int | None = None  # where bytes that belong to no record began
        self._follows_damage = False  # so that the rest of a damaged record is not counted again
        self._reread_end = 0  # bytes are read twice at most, whatever lengths the headers claim

    def feed(self, chunk: bytes) -> Iterator[tuple[WarcFrame, int | None]]:
        """The frames that end within a chunk. A record comes with its end in the chunk, if a piece may end there."""
        data, at, shift = self._unread + chunk, 0, len(self._unread)
        while at < len(data):
            if not self._missing:
                at = self._find_header(data, at)
                if not self._missing:
                    break
                yield from ((junk, None) for junk in self._take_junk())
            end = min(at + self._missing, len(data))
            if self._held < HELD_BYTES:
                self._parts.append(data[at:end])
            self._tail = (self._tail + data[max(at, end - 2) : end])[-2:]
            self._held, self._missing, at = self._held + end - at, self._missing - (end - at), end
            if not self._missing:
                frame, swallowed = self._take_record(is_damaged=self._tail not in TRAILERS)
                yield frame, at - shift if self._offset + at > self._reread_end else None
                if swallowed:
                    moved = at - len(swallowed)
                    data, at, shift, self._offset = swallowed + data[at:], 0, shift - moved, self._offset + moved
        self._offset, self._unread = self._offset + at, data[at:]

    def close(self) -> Iterator[WarcFrame]:
        """What is left at the end. A last record may lack its line ends."""
        while self._missing:
            frame, swallowed = self._take_record(is_damaged=self._missing > 2)
            self._offset -= len(swallowed)
            yield from (frame, *(inner for inner, _ in self.feed(swallowed)))
        self._note_junk(self._unread, 0, len(self._unread))
        yield from self._take_junk()

    def scan(self, chunk: bytes) -> Ints:
        """Feed the next chunk, and return the offsets just past the sound records that end in it."""
        return np.array([end for frame, end in self.feed(chunk) if end and not frame.is_damaged], np.int64)

    def _find_header(self, data: bytes, at: int) -> int:
        """Go to the next header. If all of it is there, begin its record."""
        while version := VERSION.search(data, at):
            self._note_junk(data, at, at := version.start())
            blank = BLANK_LINE.search(data, at, at + LONGEST_HEADER_BYTES)
            if not blank and len(data) < at + LONGEST_HEADER_BYTES:
                return at
            if blank and (length := CONTENT_LENGTH.search(data, at, blank.end())):
                self._position, self._missing = self._offset + at, blank.end() - at + int(length[1]) + 2
                return at
            self._note_junk(data, at, at := version.end())
        self._note_junk(data, at, at := max(at, len(data) - VERSION_BYTES))
        return at

    def _note_junk(self, data: bytes, start: int, end: int) -> None:
        if self._junk is None and (junk := data[start:end].lstrip()):
            self._junk = self._offset + end - len(junk)

    def _take_junk(self) -> Iterator[WarcFrame]:
        if self._junk is not None and not self._follows_damage:
            yield WarcFrame(self._junk, b"", is_damaged=True)
        self._junk = None

    def _take_record(self, *, is_damaged: bool) -> tuple[WarcFrame, bytes]:
        """End the record. One that is shorter than it claims has swallowed the next ones, whose bytes come second."""
        frame, swallowed = WarcFrame(self._position, data := b"".join(self._parts), is_damaged), b""
        may_reread = is_damaged and len(data) == self._held and self._position >= self._reread_end
        if may_reread and (inner := WHOLE_OR_CUT_VERSION.search(data, 1)):
            swallowed, self._reread_end = data[inner.start() :], self._position + len(data)
        self._parts, self._held, self._missing, self._follows_damage = [], 0, 0, is_damaged
        return frame, swallowed


class _GzipMembers:
    """Reads the gzip members in a range of a file."""

    def __init__(self, handle: IO[bytes], start: int, end: int) -> None:
        self._handle, self.end = handle, end
        self._seek(start)

    def _seek(self, position: int) -> None:
        self._handle.seek(position)
        self.position, self._unread = position, b""

    def inflate(self) -> Iterator[bytes]:
        """The bytes of the member at `position`, which then moves past it. Raises zlib.error if that is damaged."""
        inflater = zlib.decompressobj(GZIP_WINDOW)
        while not inflater.eof:
            raw = self._unread or self._handle.read(min(RAW_BYTES, self.end - self.position))
            data = inflater.decompress(raw, BATCH_BYTES)
            if not (raw or data or inflater.eof):
                raise zlib.error("it is cut off")
            self._unread = inflater.unused_data or inflater.unconsumed_tail
            self.position += len(raw) - len(self._unread)
            yield data

    def seek_record(self, start: int, stop: int) -> bool:
        """Go to the first member from `start` on that begins with a record. Returns whether one is before `stop`."""
        for at in range(start, stop, RAW_BYTES):
            self._handle.seek(at)
            raw = self._handle.read(RAW_BYTES + 2 * KiB)  # enough more to inflate the start of a member at its end
            for magic in re.finditer(GZIP_MAGIC, raw[: min(RAW_BYTES, stop - at) + len(GZIP_MAGIC) - 1]):
                with suppress(zlib.error):
                    if VERSION.match(zlib.decompressobj(GZIP_WINDOW).decompress(raw[magic.start() :], VERSION_BYTES)):
                        self._seek(at + magic.start())
                        return True
        self._seek(stop)
        return False


def is_gzipped_by_record(file: File) -> bool:
    """Whether a file is gzip, and its first member has no more than one record, as far as its start shows."""
    with storage_errors(file.url), file.open(BATCH_BYTES) as handle:
        if handle.read(len(GZIP_MAGIC)) != GZIP_MAGIC:
            return False
        finder, count, size = _FrameFinder(0), 0, 0
        with suppress(zlib.error):
            for data in _GzipMembers(handle, 0, file.size).inflate():
                count, size = count + len(finder.scan(data)), size + len(data)
                if count > 1 or size > HELD_BYTES:
                    return count <= 1
            rest = list(finder.close())
            return count + len(rest) == 1 and not any(frame.is_damaged for frame in rest)
        return True


def read_warc_frames(piece: Piece, request: ReadRequest) -> Iterator[tuple[WarcFrame, int]]:
    """A piece's frames, each with the bytes of the piece that have been read by then."""
    if not piece.extract and is_gzipped_by_record(piece.file):
        yield from _read_members(piece)
        return
    finder = None
    for data, offset, done_bytes in read_piece_chunks(piece, _as_bytes(request)):
        finder = finder or _FrameFinder(offset)
        yield from ((frame, done_bytes) for frame, _ in finder.feed(data))
    yield from ((frame, piece.size) for frame in (finder.close() if finder else ()))


def _read_members(piece: Piece) -> Iterator[tuple[WarcFrame, int]]:
    file = piece.file
    with storage_errors(file.url), file.open(BLOCK_BYTES) as handle:
        members = _GzipMembers(file.observe(handle), piece.start, piece.end or file.size)
        while (start := members.position) < members.end:
            finder, held = _FrameFinder(start), list[WarcFrame]()  # the last frame waits for the member's checksum
            try:
                for frame in _find_frames(finder, members.inflate()):
                    yield from ((earlier, start - piece.start) for earlier in held)
                    held = [frame]
            except zlib.error:
                unchecked = [*held, *finder.close()] or [WarcFrame(start, b"")]
                held = [frame._replace(is_damaged=True) for frame in unchecked]
                members.seek_record(start + 1, members.end)
            yield from ((frame, members.position - piece.start) for frame in held)


def _find_frames(finder: _FrameFinder, chunks: Iterable[bytes]) -> Iterator[WarcFrame]:
    for chunk in chunks:
        yield from (frame for frame, _ in finder.feed(chunk))
    yield from finder.close()


def split_warc(file: File, request: ReadRequest, size: int) -> Iterator[Piece]:
    """Pieces that hold about `size` bytes once they are decompressed."""
    if not is_gzipped_by_record(file):
        yield from split_by_scanning(file, _as_bytes(request), size, _FrameFinder(0).scan)
        return
    start, step = 0, max(size // COMPRESSION_RATIO, 1)
    with storage_errors(file.url), file.open(4 * CHAIN_BYTES) as handle:
        while file.can_seek and (cut := _find_cut(handle, (start // step + 1) * step, file.size)):
            yield Piece(file, cut - start, start, cut)
            start = cut
    yield Piece(file, file.size - start, start)


def _find_cut(handle: IO[bytes], at: int, size: int) -> int | None:
    """The first start of a record from `at` on that sound members follow for CHAIN_BYTES, or to the end."""
    members, stop = _GzipMembers(handle, 0, size), min(at + LONGEST_SEARCH_BYTES, size)
    while at < stop and members.seek_record(at, stop):
        cut = members.position
        with suppress(zlib.error):
            while members.position < min(cut + CHAIN_BYTES, size):
                for _ in members.inflate():
                    pass
            return cut
        at = cut + 1
    return None


def _as_bytes(request: ReadRequest) -> ReadRequest:
    """Each page has its own encoding, so `--encoding` must not change the file's bytes."""
    return replace(request, settings=ReadSettings())
