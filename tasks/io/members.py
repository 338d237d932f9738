"""Read the members of a tar or a zip where they lie. Nothing is written, so a member's name is only a label."""

import io
import os
import struct
import threading
import weakref
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import IO, cast

from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.units import KiB, MiB
from tokenmill.tasks.io.compression import DECOMPRESSION_ERRORS, open_decompressed
from tokenmill.tasks.io.files import ArchiveMember, File, ZipMemberInfo, storage_errors

# Readers go back to a file's start. So much of it is kept, since a compressed tar can only go back to its own.
KEPT_BYTES = 8 * MiB
RECENT_BYTES = 2 * MiB  # of the members before it, to which a message about a bad record goes back
KEPT_OVERHEAD_BYTES = 200
SMALL_BYTES = 64 * KiB  # such a member is read whole
READ_AHEAD_BYTES = 256 * KiB  # behind a URL
SKIPPING_BYTES = 1 * MiB
ZIP_HEADER = struct.Struct("<4s22xHH")  # its mark, and the lengths of the name and of the extras that follow it
ZIP_MARK = b"PK\3\4"

ReadAt = Callable[[int, int], bytes]  # some bytes, by their offset and number

_last = threading.local()  # its `reader` stays open, since the next member is mostly in the same archive


def damaged_archive_error(archive: File, cause: object) -> InputError:
    """The error for an archive that cannot be read to its end."""
    return InputError(f"{archive.path} is cut off or damaged ({cause}).", "Fetch it again, or leave it out.")


class ArchiveReader:
    """The bytes of an archive, after any compression of the whole. Reading on is cheap, and going back may not be."""

    def __init__(self, archive: File, compression: str | None) -> None:
        self.archive = archive
        self.pid = os.getpid()  # a forked process would share its place in the file
        self._compression = compression
        self._lock = threading.Lock()
        self._kept: OrderedDict[int, bytes] = OrderedDict()
        self._kept_bytes = 0
        stack = ExitStack()
        self.close = weakref.finalize(self, stack.close)
        with storage_errors(archive.url):
            self._handle = stack.enter_context(archive.open(READ_AHEAD_BYTES))
        self._rewind()

    def read_at(self, offset: int, size: int) -> bytes:
        """So many bytes from an offset on, or fewer if the archive ends."""
        with self._lock:
            if self._compression:
                return self._decompress(offset, size)
            try:
                self._handle.seek(offset)
                return self._handle.read(size)
            except Exception:
                with storage_errors(self.archive.url):  # entering it for each header would slow the listing
                    raise

    def read_member_start(self, offset: int, size: int) -> bytes:
        """The first bytes of a member. Those of the last few members are kept."""
        if offset not in self._kept:
            self._kept[offset] = self.read_at(offset, min(size, KEPT_BYTES))
            self._kept_bytes += len(self._kept[offset]) + KEPT_OVERHEAD_BYTES
            while self._kept_bytes > KEPT_BYTES + RECENT_BYTES:
                self._kept_bytes -= len(self._kept.popitem(last=False)[1]) + KEPT_OVERHEAD_BYTES
        return self._kept[offset]

    def _rewind(self) -> None:
        self._handle.seek(0)
        self._stream = open_decompressed(self._handle, self._compression, partial(storage_errors, self.archive.url))
        self._position: float = 0

    def _decompress(self, offset: int, size: int) -> bytes:
        if offset < self._position:
            self._rewind()
        position, self._position = int(self._position), float("inf")  # a failure leaves the stream anywhere
        try:
            while position < offset and (skipped := self._stream.read(min(offset - position, SKIPPING_BYTES))):
                position += len(skipped)
            data = self._stream.read(size)
        except DECOMPRESSION_ERRORS as error:
            raise damaged_archive_error(self.archive, error) from None
        self._position = position + len(data)
        return data


def open_member(file: File, member: ArchiveMember) -> IO[bytes]:
    """A member as a file of its own."""
    handle = _open_in(_cached_reader(member), file, member)
    return io.BytesIO(handle.read()) if file.size <= SMALL_BYTES else handle


def _open_in(reader: ArchiveReader, file: File, member: ArchiveMember) -> IO[bytes]:
    if member.zipped:
        return _open_zipped(file, member, member.zipped, reader)
    if not member.compression:
        return _open_byte_range(reader.read_at, member.offset, file.size)
    start = reader.read_member_start(member.offset, file.size)

    def read_at(offset: int, size: int) -> bytes:
        kept = start[offset : offset + size]
        lacking = size - len(kept)
        return kept + reader.read_at(member.offset + offset + len(kept), lacking) if lacking else kept

    return _open_byte_range(read_at, 0, file.size)


def _cached_reader(member: ArchiveMember) -> ArchiveReader:
    reader: ArchiveReader | None = getattr(_last, "reader", None)
    if not reader or reader.pid != os.getpid() or reader.archive != member.archive:
        reader = _last.reader = ArchiveReader(member.archive, None if member.zipped else member.compression)
    return reader


def _open_zipped(file: File, member: ArchiveMember, zipped: ZipMemberInfo, reader: ArchiveReader) -> IO[bytes]:
    """`ZipFile` would read the list of all members first."""
    header = reader.read_at(member.offset, ZIP_HEADER.size)
    if len(header) < ZIP_HEADER.size or not header.startswith(ZIP_MARK):
        raise damaged_archive_error(member.archive, f"{file.name!r} is not where its list says")
    _, name_bytes, extra_bytes = ZIP_HEADER.unpack(header)
    if zlib.crc32(reader.read_at(member.offset + len(header), name_bytes)) != zipped.name_checksum:
        raise damaged_archive_error(member.archive, f"{file.name!r} has another name in its own header")
    stored = _open_byte_range(reader.read_at, member.offset + len(header) + name_bytes + extra_bytes, zipped.size)
    if not member.compression and file.size > KEPT_BYTES:  # it may be read in parts, so no checksum applies
        return stored
    info = zipfile.ZipInfo(file.name)
    info.compress_type, info.compress_size, info.CRC = zipped.method, zipped.size, zipped.checksum
    info.file_size = file.size
    content = zipfile.ZipExtFile(stored, "r", info)  # it stops at the stated size, whatever the data expands to

    def read_at(offset: int, size: int) -> bytes:
        try:
            content.seek(offset)
            return content.read(size)
        except (zipfile.BadZipFile, *DECOMPRESSION_ERRORS) as error:
            raise damaged_archive_error(member.archive, f"in {file.name!r}: {error or 'it ends early'}") from None

    return _open_byte_range(read_at, 0, file.size)


def _open_byte_range(read_at: ReadAt, start: int, size: int) -> IO[bytes]:
    return cast(IO[bytes], _ByteRangeFile(read_at, start, size))


class _ByteRangeFile(io.RawIOBase):
    """A range of some bytes, as a file."""

    def __init__(self, read_at: ReadAt, start: int, size: int) -> None:
        self._read_at, self._start, self._size = read_at, start, size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = self._size - self._position
        count = left if size < 0 else min(size, left)
        data = self._read_at(self._start + self._position, count) if count > 0 else b""
        self._position += len(data)
        return data
