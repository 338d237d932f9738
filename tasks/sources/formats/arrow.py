"""Arrow IPC, as a file (Feather) or as a stream (what `datasets` saves), split between record batches.

pyarrow tells neither where a message lies nor what it will cost until it has loaded it. So this module reads the
metadata, which is a FlatBuffer that is laid out by Message.fbs.
"""

import io
import mmap
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, starmap
from typing import IO, NamedTuple

import pyarrow as pa

from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.memory import WORKING_BYTES, TaskMemory
from tokenmill.tasks.common.units import format_bytes
from tokenmill.tasks.io.files import File, is_local, is_storage_failure, storage_errors
from tokenmill.tasks.io.prefetch import BLOCK_BYTES
from tokenmill.tasks.sources.batches import arrow_to_raw_batches
from tokenmill.tasks.sources.cells import canonical_arrow_type
from tokenmill.tasks.sources.formats.chunks import PEEK_BYTES
from tokenmill.tasks.sources.objects import arrow_field_types
from tokenmill.tasks.sources.partition import Piece, RawBatch
from tokenmill.tasks.sources.protocol import FileHead
from tokenmill.tasks.sources.protocol import locate_rows as locate
from tokenmill.tasks.sources.request import ReadRequest

__all__ = ["head", "locate", "read", "split"]

FEATHER_1_MAGIC = b"FEA1"
VIEWS_AT_ONCE = 256  # checking a view reads its text, which maps a page
AS_BYTES = {pa.string(): pa.binary(), pa.large_string(): pa.large_binary(), pa.string_view(): pa.binary_view()}

FILE_MAGIC, CONTINUATION = b"ARROW1", b"\xff\xff\xff\xff"
LONGEST_METADATA_BYTES = 2**26

HEADER_TYPE, HEADER, BODY_LENGTH = 1, 2, 3  # fields of a message
LENGTH, BUFFERS, COMPRESSION = 0, 2, 3  # fields of a record batch
BLOCKS = 2, 3  # fields of the footer: where the dictionaries and the batches are
RECORD_BATCH = 3  # a header's type


class IpcMessage(NamedTuple):
    """Where one message lies in the file, and how many rows it has."""

    start: int
    end: int
    rows: int | None = None  # only a batch has them
    packed_at: Sequence[int] = ()  # where its compressed buffers start, each with its unpacked length


class IpcLayout(NamedTuple):
    """A file's schema, and the range of bytes that holds its other messages."""

    schema: bytes  # as the first message of a stream
    start: int  # of the other messages
    end: int
    dictionaries: Sequence[IpcMessage] = ()  # those that a footer lists, which may lie after the batches


def read_ipc_layout(handle: IO[bytes], size: int) -> IpcLayout:
    """Find a file's schema and messages. It is either a stream, or a stream between a magic word and a footer."""
    handle.seek(0)
    if handle.read(len(FILE_MAGIC)) != FILE_MAGIC:
        start = next(scan_messages(handle, 0, size), IpcMessage(0, 0)).end
        handle.seek(0)
        return IpcLayout(handle.read(start), start, size)
    handle.seek(size - 10)
    length, magic = struct.unpack("<i6s", handle.read(10))
    if magic != FILE_MAGIC or not 0 < length <= min(size - 10, LONGEST_METADATA_BYTES):
        raise ValueError("its footer is missing")
    handle.seek(end := size - 10 - length)
    tail = handle.read(length + 10)
    pa.ipc.open_file(FILE_MAGIC + bytes(2) + tail)  # it verifies the footer, where damage could pass for no batches
    footer = _FlatBufferTable(tail, 0)
    dictionaries, batches = (
        [IpcMessage(at, at + head + body) for at, head, body in footer.items(field, "qi4xq")] for field in BLOCKS
    )
    blocks = sorted(dictionaries + batches)
    bounds = [8, *(at for block in blocks for at in (block.start, block.end)), end]
    if bounds != sorted(bounds):
        raise ValueError("its footer is damaged")
    start = blocks[0].start if blocks else end
    handle.seek(8)
    schema = handle.read(min(start - 8, LONGEST_METADATA_BYTES))
    if (message := schema.lstrip(b"\0")).startswith(CONTINUATION):
        schema = message[8:][: int.from_bytes(message[4:8], "little")]  # Polars writes it with no such prefix
    return IpcLayout(CONTINUATION + struct.pack("<i", len(schema)) + schema, start, end, dictionaries)


def scan_messages(handle: IO[bytes], at: int, end: int) -> Iterator[IpcMessage]:
    """The messages from `at` up to `end`. Raises ValueError if one is damaged or cut off."""
    while at < end:
        handle.seek(at)
        marker, length = struct.unpack("<4si", handle.read(8))
        if marker != CONTINUATION or not 0 <= length <= LONGEST_METADATA_BYTES:
            raise ValueError(f"no message starts at byte {at}")
        if not length:
            if at + 8 < end:
                raise ValueError(f"more follows the end of its stream at byte {at}")
            return
        data, body = handle.read(length), at + 8 + length
        message = _FlatBufferTable(data, 0)
        rows, packed_at = None, []
        if message.number(HEADER_TYPE, "B") == RECORD_BATCH:
            batch = _FlatBufferTable(data, message.place(HEADER))
            rows = batch.number(LENGTH, "q")
            if batch.place(COMPRESSION):
                packed_at = [body + offset for offset, size in batch.items(BUFFERS, "qq") if size]
        start, at = at, body + max(message.number(BODY_LENGTH, "q"), 0)
        if at > end:
            raise ValueError(f"the message at byte {start} is cut off")
        yield IpcMessage(start, at, rows, packed_at)


def unpacked_bytes(handle: IO[bytes], message: IpcMessage) -> int:
    """The size of a message's compressed buffers once they are decompressed, or 0 if it has none."""
    total = 0
    for at in message.packed_at:
        handle.seek(at)
        total += max(int.from_bytes(handle.read(8), "little", signed=True), 0)
    return total


class _FlatBufferTable:
    def __init__(self, data: bytes, pointer: int) -> None:
        self._data = data
        self._at = pointer + self._read("I", pointer)
        self._fields = self._at - self._read("i", self._at)

    def _read(self, code: str, at: int) -> int:
        return int(struct.unpack_from(f"<{code}", self._data, at)[0])

    def place(self, field: int) -> int:
        """The offset of a field's value, or 0 if the field is absent."""
        slot = 4 + 2 * field
        offset = self._read("H", self._fields + slot) if slot < self._read("H", self._fields) else 0
        return offset and self._at + offset

    def number(self, field: int, code: str) -> int:
        return (place := self.place(field)) and self._read(code, place)

    def items(self, field: int, code: str) -> list[tuple[int, ...]]:
        """A vector of structs."""
        if not (place := self.place(field)):
            return []
        vector = place + self._read("I", place)
        size = struct.calcsize(code) * self._read("I", vector)
        return list(struct.iter_unpack(f"<{code}", self._data[vector + 4 :][:size]))


class _MessageStream:
    """Chosen messages of a file, as a stream for pyarrow. A local file is mapped, so a batch may be of any size."""

    closed = False

    def __init__(
        self, file: File, handle: IO[bytes], schema: bytes, messages: Iterable[IpcMessage], memory: TaskMemory
    ) -> None:
        self._handle, self._messages, self._memory = handle, iter(messages), memory
        is_on_disk = is_local(file.url) and not file.member
        self._map = mmap.mmap(handle.fileno(), 0, prot=mmap.PROT_READ) if is_on_disk else None
        self._schema = io.BytesIO(schema)
        self.at = self._end = 0

    def read(self, size: int) -> bytes | memoryview:
        if data := self._schema.read(size):
            return data
        if size and self.at == self._end and (message := next(self._messages, None)):
            self.at, self._end = message.start, message.end
            stored = message.end - message.start
            held = unpacked_bytes(self._handle, message) + (stored if message.packed_at or not self._map else 0)
            # The batch before is still in use while this one is read.
            self._memory.require(2 * held + WORKING_BYTES * (held > BLOCK_BYTES), f"a batch of {format_bytes(held)}")
        start, self.at = self.at, min(self.at + size, self._end)
        if self._map:
            return memoryview(self._map)[start : self.at]
        self._handle.seek(start)
        return self._handle.read(self.at - start)

    def release_pages(self) -> None:
        """Hand the mapped pages back, since Dask would count them and pause or kill the worker."""
        if self._map:
            self._map.madvise(mmap.MADV_DONTNEED)


@contextmanager
def _open_ipc_file(file: File, block_bytes: int) -> Iterator[tuple[IO[bytes], IpcLayout]]:
    with storage_errors(file.url), file.open(block_bytes) as raw:
        handle = file.observe(raw)
        if handle.read(len(FEATHER_1_MAGIC)) == FEATHER_1_MAGIC:
            raise InputError(
                f"{file.path} is in version 1 of Feather, which cannot be read in parts.",
                "Convert it with pyarrow.feather: write_feather(read_table(OLD), NEW).",
            )
        try:
            yield handle, read_ipc_layout(handle, file.size)
        except InputError:
            raise
        except (ValueError, OverflowError, OSError, struct.error, pa.ArrowException) as error:
            if is_storage_failure(error):
                raise
            raise InputError(f"{file.path} is not a whole Arrow IPC file: {error}.", "Fetch it again.") from None


def head(file: File, request: ReadRequest) -> FileHead:
    """The columns of the file's schema."""
    with _open_ipc_file(file, PEEK_BYTES) as (_, contents):
        return FileHead(arrow_field_types(pa.ipc.open_stream(contents.schema).schema))


def split(file: File, request: ReadRequest, size: int) -> Iterator[Piece]:
    """Split the file between record batches, into pieces of about `size` bytes.

    A piece's keys are the count of rows before it, and the ranges of the dictionaries before it.
    """
    with _open_ipc_file(file, PEEK_BYTES) as (handle, contents):
        cut, rows, dictionaries = 0, 0, []
        keys: tuple[int, tuple[tuple[int, int], ...]] = (0, ())
        for message in scan_messages(handle, contents.start, contents.end):
            if message.rows is None:
                dictionaries.append((message.start, message.end))
                continue
            if rows > keys[0] and message.start - (cut or contents.start) >= size:
                yield Piece(file, message.start - cut, cut, message.start, keys)
                cut, keys = message.start, (rows, tuple(dictionaries))
            rows += message.rows
        yield Piece(file, file.size - cut, cut, None, keys)


def read(piece: Piece, request: ReadRequest, memory: TaskMemory) -> Iterator[RawBatch]:
    """The wanted columns of the piece's record batches."""
    with _open_ipc_file(piece.file, BLOCK_BYTES) as (handle, contents):
        schema = pa.ipc.open_stream(contents.schema).schema
        request.require_columns(piece.file.path, arrow_field_types(schema))
        wanted = [
            at
            for at, field in enumerate(schema)
            if request.reads(field.name, field.type)
            or (canonical_arrow_type(field.type) == pa.string() and request.inspects(field.name))
        ]
        rows_before, dictionaries = piece.keys or (0, ())
        start, end = piece.start or contents.start, piece.end or contents.end
        first = contents.dictionaries or list(starmap(IpcMessage, dictionaries))
        messages = chain(first, (message for message in scan_messages(handle, start, end) if message not in first))
        stream = _MessageStream(piece.file, handle, contents.schema, messages, memory)
        batches = pa.ipc.open_stream(stream, options=pa.ipc.IpcReadOptions(included_fields=wanted, use_threads=False))
        checked = map(partial(_validate_batch, stream), batches)
        for rows in arrow_to_raw_batches(checked, request, rows_before, lambda _: stream.at - start):
            yield rows
            stream.release_pages()


def _validate_batch(stream: _MessageStream, batch: pa.RecordBatch) -> pa.RecordBatch:
    """pyarrow trusts a batch's offsets, so a damaged one would crash the process or give other bytes as text."""
    batch.validate()
    for column in batch.columns:
        cells = column.view(_as_bytes(column.type))
        if cells.type != pa.binary_view():
            cells.validate(full=True)
            continue
        for start in range(0, len(cells), VIEWS_AT_ONCE):
            cells.slice(start, VIEWS_AT_ONCE).validate(full=True)
            stream.release_pages()
    return batch


def _as_bytes(kind: pa.DataType) -> pa.DataType:
    """The type with bytes in place of text, which a check does not read. Invalid UTF-8 is the fault of one record."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_as_bytes(field.type)) for field in kind])
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return (pa.list_ if pa.types.is_list(kind) else pa.large_list)(_as_bytes(kind.value_type))
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _as_bytes(kind.value_type))
    return AS_BYTES.get(kind, kind)
