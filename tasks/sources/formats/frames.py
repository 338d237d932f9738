"""Find whole records in chunks of text, and split a file between records. A scanner knows where records end."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import groupby, pairwise
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from tokenmill.tasks.common.arrays import Ints
from tokenmill.tasks.common.errors import RecordFault
from tokenmill.tasks.common.hashing import HashedRange, RangeHash, to_hex_digest
from tokenmill.tasks.common.memory import TaskMemory, release_free_memory
from tokenmill.tasks.common.units import MiB
from tokenmill.tasks.io.files import File
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.io.prefetch import is_distant, map_concurrently
from tokenmill.tasks.sources.formats.chunks import PEEK_BYTES, Chunk, is_seekable_utf8, read_chunks
from tokenmill.tasks.sources.partition import BATCH_ROWS, LONGEST_RECORD_BYTES, TOO_LONG, Extract, Piece
from tokenmill.tasks.sources.request import ReadRequest

LONG_RECORD_BYTES = 8 * MiB

# Called with each chunk in turn, it gives the offsets just past the records that end there.
Scanner = Callable[[bytes], Ints]


class RecordFrame(NamedTuple):
    """A batch of whole records that are not parsed yet, with their line ends and the byte offset of each."""

    first: bytes  # it may have begun in an earlier chunk, so it is the only one that can be long
    others: bytes | memoryview  # back to back
    positions: Ints
    done_bytes: int
    faults: dict[int, RecordFault]

    def records(self) -> list[bytes]:
        """Each record by itself."""
        if len(self.positions) == 1:
            return [self.first]
        others = bytes(self.others)
        bounds = self.bounds()[1:] - len(self.first)
        return [self.first, *(others[start:end] for start, end in pairwise(bounds.tolist()))]

    def text(self) -> bytes:
        """All the records, back to back."""
        return self.first + self.others if self.others else self.first

    def bounds(self) -> Ints:
        """Where in `text()` each record starts, and where the last one ends."""
        return np.append(self.positions - self.positions[0], len(self.first) + len(self.others))

    def starting_at(self, position: int) -> "RecordFrame | None":
        """The records from this offset on, or None if there are none."""
        if not (skipped := int(np.searchsorted(self.positions, position))):
            return self
        bounds = self.bounds()[skipped:] - len(self.first)
        offset = int(self.positions[0]) + len(self.first)
        return _build_frame(None, bytes(self.others), bounds, offset, self.done_bytes) if len(bounds) > 1 else None

    def emptied(self) -> "RecordFrame":
        """The same without the records' bytes, which are of no use once they are parsed."""
        return self._replace(first=b"", others=b"")


def line_ends(chunk: bytes) -> Ints:
    """The scanner for lines: the offset just past each line feed."""
    return np.flatnonzero(np.frombuffer(chunk, np.uint8) == ord("\n")) + 1


class _PartialRecord:
    """A record that spans chunks. Once it is too long to hold, it is only measured."""

    def __init__(self, position: int, memory: TaskMemory, cost: int, longest: int) -> None:
        self.position, self.size = position, 0
        self._memory, self._cost, self._longest = memory, cost, longest
        self._parts: list[bytes] = []

    @property
    def too_long(self) -> bool:
        return self.size > self._longest

    def add(self, data: bytes) -> None:
        self.size += len(data)
        self._parts.append(data)
        if self.too_long or not self._memory.fits(self.size * self._cost):
            self._parts.clear()

    def take(self) -> bytes:
        self._memory.require_for_record(self.size, self._cost)
        if self.size < LONG_RECORD_BYTES:
            return self._joined()
        release_free_memory()  # what earlier batches left in the heap is of no use for one long buffer
        record = self._joined()
        release_free_memory()
        return record

    def _joined(self) -> bytes:
        parts, self._parts = self._parts, []
        return b"".join(parts)


def read_frames(
    chunks: Iterable[Chunk], scanner: Scanner, memory: TaskMemory, cost: int, longest: int | None = None
) -> Iterator[RecordFrame]:
    """Gather chunks into frames of whole records.

    `cost` is the memory that parsing takes for each byte of a record. A record of over `longest` bytes is bad.

    No variable here holds a long record, so its bytes are freed as soon as it is parsed.
    """
    record, done, longest = None, 0, longest or LONGEST_RECORD_BYTES
    for data, offset, done in chunks:
        record = record or _PartialRecord(offset, memory, cost, longest)
        ends, reported = scanner(data), record.too_long
        record.add(data[: ends[0]] if len(ends) else data)
        if record.too_long and not reported:
            yield RecordFrame(b"", b"", np.array([record.position]), done, {0: TOO_LONG})
        if not len(ends):
            continue
        if not record.too_long:
            yield _build_frame(record, data, ends[: BATCH_ROWS + 1], offset, done)
        elif len(ends) > 1:
            yield _build_frame(None, data, ends[: BATCH_ROWS + 1], offset, done)
        for start in range(BATCH_ROWS, len(ends) - 1, BATCH_ROWS):
            yield _build_frame(None, data, ends[start : start + BATCH_ROWS + 1], offset, done)
        record = _PartialRecord(offset + int(ends[-1]), memory, cost, longest)
        record.add(data[ends[-1] :])
    if record and record.size and not record.too_long:
        yield RecordFrame(record.take(), b"", np.array([record.position]), done, {})


def _build_frame(first: _PartialRecord | None, data: bytes, bounds: Ints, offset: int, done_bytes: int) -> RecordFrame:
    """The records of a chunk between these bounds, after the one that it has closed, if that is given."""
    positions = bounds[:-1] + offset
    if not first:
        return RecordFrame(
            data[bounds[0] : bounds[1]], memoryview(data)[bounds[1] : bounds[-1]], positions, done_bytes, {}
        )
    others = memoryview(data)[bounds[0] : bounds[-1]]
    return RecordFrame(first.take(), others, np.append(first.position, positions), done_bytes, {})


def split_by_seeking(file: File, request: ReadRequest, size: int, scanner_of: Callable[[], Scanner]) -> Iterator[Piece]:
    """Split a file by seeking to each multiple of `size`, and cutting at the next end of a record.

    This suits formats in which a fresh scanner finds a true end wherever it starts.
    """
    cut = 0

    def find_end(start: int, reach: int) -> int | None:
        scanner = scanner_of()
        for data, offset, _ in read_chunks(file, request, start, min(start + reach, file.size), PEEK_BYTES):
            if len(ends := scanner(data)):
                return offset + int(ends[0])
        return None

    def starts() -> Iterator[int]:
        start = 0
        while (start := (max(start, cut) // size + 1) * size) <= file.size:
            yield start - 1

    def cuts() -> Iterator[int]:
        nonlocal cut
        # A distant store is asked for many places at once, but a long record is followed only when its turn has come.
        nearby = map_concurrently(lambda at: (at, find_end(at, PEEK_BYTES)), starts(), distant=is_distant(file.url))
        for start, end in nearby:
            if start >= cut:
                if not (end := end or find_end(start, LONGEST_RECORD_BYTES + PEEK_BYTES)):
                    return
                yield (cut := end)

    return _cuts_to_pieces(file, request, size, cuts(), scanner_of())


def split_by_scanning(file: File, request: ReadRequest, size: int, scanner: Scanner) -> Iterator[Piece]:
    """Split a file into pieces of about `size` bytes by scanning all of it.

    This suits formats with quotes, where only a scan from the start can tell the end of a record from text like it.
    """

    def cuts() -> Iterator[int]:
        cut = last_end = 0
        for data, offset, _ in read_chunks(file, request):
            if len(ends := scanner(data) + offset):
                last_end = int(ends[-1])
            while last_end >= cut + size:
                yield (cut := int(ends[np.searchsorted(ends, cut + size)]))
            if offset - last_end > LONGEST_RECORD_BYTES:
                return

    return _cuts_to_pieces(file, request, size, cuts(), scanner)


def _cuts_to_pieces(
    file: File, request: ReadRequest, size: int, cuts: Iterator[int], scanner: Scanner
) -> Iterator[Piece]:
    if request.extract_to:
        yield from _extracted_pieces(file, request, scanner, size, request.extract_to)
        return
    start = 0
    for cut in cuts if is_seekable_utf8(file, request) else ():
        if cut < file.size:
            yield Piece(file, cut - start, start, cut)
            start = cut
    yield Piece(file, file.size - start, start)


def _extracted_pieces(
    file: File, request: ReadRequest, scanner: Callable[[bytes], Ints], size: int, folder: Folder
) -> Iterator[Piece]:
    """Split a file that can only be read from its start, by copying about `size` bytes of its text to each extract.

    Each is written only when the one before it is asked for.
    """
    held, done_bytes, follows = Piece(file, 0, end=0), 0, b""
    running = RangeHash(0)
    chunks = read_chunks(replace(file, on_read=running.feed), request)
    for _, numbered in groupby(_numbered_by_piece(chunks, scanner, size), itemgetter(0)):
        name, written = folder.temporary_name(), 0
        with folder.writing(name) as sink:
            for _, last in numbered:
                sink.write(last.data)
                written += len(last.data)
        if held.extract:
            yield held
            done_bytes += held.size
        end = last.offset + len(last.data)
        copy = File(file.path, name, written, "", Extract.FORMAT, folder.url_of(name), folder.options)
        span = HashedRange(0, running.position, to_hex_digest(running.value), running.is_done)
        extract = Extract(copy, end - written, follows, span)
        held = Piece(file, last.done_bytes - done_bytes, held.end or 0, end, (), extract)
        follows = last.data[-1:]
    yield replace(held, size=file.size - done_bytes, end=None)


def _numbered_by_piece(
    chunks: Iterable[Chunk], scanner: Callable[[bytes], Ints], size: int
) -> Iterator[tuple[int, Chunk]]:
    """The chunks, cut where a piece ends, each with the number of its piece."""
    number = cut = 0
    for data, offset, done_bytes in chunks:
        ends, at = scanner(data) + offset, offset
        while len(ends) and ends[-1] >= cut + size:
            cut = int(ends[np.searchsorted(ends, cut + size)])
            yield number, Chunk(data[at - offset : cut - offset], at, done_bytes)
            number, at = number + 1, cut
        if at < offset + len(data):
            yield number, Chunk(data[at - offset :], at, done_bytes)
