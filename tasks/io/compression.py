"""The kinds of compression, which a file's first bytes tell apart."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import IO, Any, cast

import pyarrow as pa

MAGIC_BYTES = 16
DECOMPRESSION_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError)

Guard = Callable[[], AbstractContextManager[None]]

# Each raises on a stream that is cut off, and reads on through concatenated ones.
DECOMPRESSORS: dict[str, tuple[bytes, Callable[[Any], Any]]] = {
    "gzip": (rb"\x1f\x8b\x08", gzip.open),
    "zstd": (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", lambda raw: pa.CompressedInputStream(raw, "zstd")),
    "bzip2": (rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", bz2.open),
    "xz": (rb"\xfd7zXZ\x00", lzma.open),
    "lz4": (rb"\x04\x22\x4d\x18", lambda raw: pa.CompressedInputStream(raw, "lz4")),
}
MAGIC = re.compile(b"|".join(b"(?P<%s>%s)" % (name.encode(), magic) for name, (magic, _) in DECOMPRESSORS.items()))


def detect_compression(head: bytes) -> str | None:
    """The compression that a file's first bytes show, or None."""
    found = MAGIC.match(head)
    return found.lastgroup if found else None


def open_decompressed(handle: IO[bytes], compression: str | None, guard: Guard) -> IO[bytes]:
    """A stream of a file's content. Each read of the file is under `guard`, which tells its failures from damage."""
    raw = _GuardedReader(handle, guard)
    return cast(IO[bytes], DECOMPRESSORS[compression][1](raw) if compression else raw)


class _GuardedReader(io.RawIOBase):
    def __init__(self, handle: IO[bytes], guard: Guard) -> None:
        self._handle, self._guard = handle, guard

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        with self._guard():
            return self._handle.read(size)
