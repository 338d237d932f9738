"""A text file as chunks of UTF-8, whatever its compression and encoding."""

import codecs
from collections.abc import Iterator, Sequence
from functools import partial
from typing import IO, NamedTuple

from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.units import KiB, MiB
from tokenmill.tasks.io.compression import DECOMPRESSION_ERRORS, MAGIC_BYTES, detect_compression, open_decompressed
from tokenmill.tasks.io.files import File, storage_errors
from tokenmill.tasks.io.members import KEPT_BYTES
from tokenmill.tasks.sources.partition import BATCH_BYTES, Piece
from tokenmill.tasks.sources.request import ReadRequest

PEEK_BYTES = 64 * KiB
LINE_COUNT_BYTES = 256 * MiB  # past this, a message gives a byte offset and does not stop to count lines

# The UTF-32 mark starts with the UTF-16 one, so it comes first.
BYTE_ORDER_MARKS = {
    name: "\ufeff".encode(name) for name in ("utf-8", "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
}


class Chunk(NamedTuple):
    """Some consecutive bytes of a file's text, and where they lie."""

    data: bytes
    offset: int  # in the file, or in the decoded stream if the file is not plain
    done_bytes: int  # of the file, since the start of the range


def is_seekable_utf8(file: File, request: ReadRequest) -> bool:
    """Whether the file is UTF-8 as it lies, so that reading can start anywhere."""
    return file.can_seek and is_utf8(file, request)


def is_utf8(file: File, request: ReadRequest) -> bool:
    """Whether the file's bytes are its text, with no compression of its own and no other encoding."""
    with storage_errors(file.url), file.open(PEEK_BYTES) as handle:
        head = handle.read(PEEK_BYTES)
    return not detect_compression(head) and _find_encoding(file, head, request)[0] == "utf-8"


def peek(file: File, request: ReadRequest) -> bytes:
    """The first bytes of the text."""
    return next(read_chunks(file, request, size=PEEK_BYTES), Chunk(b"", 0, 0)).data


def read_chunks(
    file: File, request: ReadRequest, start: int = 0, end: int | None = None, size: int = BATCH_BYTES
) -> Iterator[Chunk]:
    """A file's text as UTF-8, about `size` bytes at a time. Only a plain file takes a range."""
    with storage_errors(file.url), file.read_ahead(start, end) if size == BATCH_BYTES else file.open(size) as handle:
        if start == 0 and end is None:
            yield from _decode_chunks(file, request, handle, size)
            return
        handle = file.observe(handle)
        at = start or (3 if handle.read(3) == codecs.BOM_UTF8 else 0)
        end = file.size if end is None else end
        handle.seek(at)
        while at < end and (data := handle.read(min(size, end - at))):
            yield Chunk(data, at, at + len(data) - start)
            at += len(data)


def read_piece_chunks(piece: Piece, request: ReadRequest) -> Iterator[Chunk]:
    """The text of a piece, from its extract if it has one."""
    if not (extract := piece.extract):
        yield from read_chunks(piece.file, request, piece.start, piece.end)
        return
    with storage_errors(extract.file.url), extract.file.read_ahead() as handle:
        for at in range(0, extract.file.size, BATCH_BYTES):
            yield Chunk(handle.read(BATCH_BYTES), extract.offset + at, piece.size * at // extract.file.size)


def content_blocks(file: File, start: int, end: int | None) -> Iterator[tuple[int, bytes]]:
    """A range of a file's decompressed bytes, each block after its offset. With no end, the last block is empty.

    A compressed file takes no end, and is read from its first byte.
    """
    with storage_errors(file.url), file.read_ahead(0 if end is None else start, end) as handle:
        if end is None and detect_compression(handle.read(MAGIC_BYTES)):
            start, blocks = 0, _decompress_blocks(file, handle, BATCH_BYTES)
        else:
            handle.seek(start)
            blocks = iter(lambda: handle.read(BATCH_BYTES if end is None else min(end - start, BATCH_BYTES)), b"")
        for data in blocks:
            yield start, data
            start += len(data)
    if end is None:
        yield start, b""


def byte_before(piece: Piece, request: ReadRequest) -> bytes:
    """The last byte of the piece before this one."""
    if piece.extract:
        return piece.extract.follows
    return next(read_chunks(piece.file, request, piece.start - 1, piece.start)).data


def _decode_chunks(file: File, request: ReadRequest, handle: IO[bytes], size: int) -> Iterator[Chunk]:
    blocks = _decompress_blocks(file, handle, size)
    data = next(blocks, b"")
    encoding, offset = _find_encoding(file, data, request)
    decoder = None if encoding == "utf-8" else _make_decoder(encoding)
    data = data[offset:]
    while data:
        done_bytes, following = handle.tell(), next(blocks, b"")
        if decoder:
            data = decoder.decode(data, final=not following).encode(errors="surrogatepass")
        if data:
            yield Chunk(data, offset, done_bytes if following else file.size)
        data, offset = following, offset + len(data)


def _decompress_blocks(file: File, handle: IO[bytes], size: int) -> Iterator[bytes]:
    handle.seek(0)
    compression, offset = detect_compression(handle.read(MAGIC_BYTES)), 0
    handle.seek(0)
    try:
        with open_decompressed(handle, compression, partial(storage_errors, file.url)) as stream:
            while True:
                data = stream.read(size)
                if file.on_read:
                    file.on_read(offset, data)
                if not data:
                    break
                offset += len(data)
                yield data
    except DECOMPRESSION_ERRORS as error:
        if "too much memory" in str(error):
            raise InputError(
                f"{file.path} was compressed with a window of over 128 MiB, which would take that much of a worker.",
                "Pipe it through: zstd -dc --long=31 | zstd",
            ) from None
        raise InputError(
            f"the {compression} stream is cut off or damaged ({error}).",
            "Fetch the file again, or leave it out.",
            place=f"{file.path}, byte {handle.tell():,}",
        ) from None


def _find_encoding(file: File, head: bytes, request: ReadRequest) -> tuple[str, int]:
    """The encoding, and the length of the byte order mark."""
    for name, mark in BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return name, len(mark)
    encoding = request.settings.encoding
    # Latin text in UTF-16 is also valid UTF-8, with a NUL at every other byte.
    even, odd = head[:4096:2], head[1:4096:2]
    for name, zeros, letters in (("utf-16-le", odd, even), ("utf-16-be", even, odd)):
        if encoding == "utf-8" and zeros.count(0) > max(len(zeros) // 2, 3) and letters.count(0) <= len(letters) // 20:
            raise InputError(f"{file.path} looks like UTF-16 with no byte order mark.", f"Pass --encoding {name}.")
    return {"utf-16": "utf-16-le", "utf-32": "utf-32-le"}.get(encoding, encoding), 0


def locate(piece: Piece, request: ReadRequest, positions: Sequence[int]) -> list[str]:
    """Describe positions by their line and byte.

    Positions are byte offsets, which a worker knows without reading what lies before its piece.
    """
    # Going further back in a compressed tar would take a pass over all of it.
    reach = LINE_COUNT_BYTES if piece.file.can_seek else KEPT_BYTES - 3 * BATCH_BYTES
    waiting, lines, count = sorted({at for at in positions if at <= reach}, reverse=True), {}, 1
    for chunk in read_chunks(piece.file, request) if waiting else ():
        while waiting and waiting[-1] < chunk.offset + len(chunk.data):
            at = waiting.pop()
            lines[at] = count + chunk.data.count(b"\n", 0, max(at - chunk.offset, 0))
        if not waiting:
            break
        count += chunk.data.count(b"\n")
    return [f"line {lines[at]} (byte {at})" if at in lines else f"byte {at}" for at in positions]


def _make_decoder(encoding: str) -> codecs.IncrementalDecoder:
    """Undecodable bytes become invalid UTF-8, so that they fail their own record and no other."""
    codecs.register_error("tokenmill.mark", lambda error: ("\udcff", getattr(error, "end", 0)))
    return codecs.getincrementaldecoder(encoding)("tokenmill.mark")
