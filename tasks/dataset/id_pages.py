"""The Parquet pages that hold lists of ids, which we encode and decode in place of pyarrow.

A page is its repetition levels, its definition levels and plain 32-bit values, under zstd. That of a mask has a bit
for each value, and only pyarrow reads it. Doing this here has three reasons:

- pyarrow spends as long on the levels of ids as on compressing them, and longer as it reads them.
- It builds the levels and the page of a whole row at once, whatever its `data_page_size` and `write_batch_size`. For a
  row of 50 million ids, that takes 25 bytes of memory a token, where this module takes 0.1 and HELD_PAGE_BYTES
  (`benchmarks/shard_encodings.py`). A document of 100 MB can have 100 million tokens, and so would need 2.5 GB more.
- A page whose rows all stay can be written again as it is, with no compressing.
"""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.tasks.common.arrays import Bools, Ints, Tokens, lengths_to_offsets, split_by_weight, tokens_from_arrow
from tokenmill.tasks.common.units import MiB
from tokenmill.tasks.io import thrift
from tokenmill.tasks.io.thrift import I32, STRUCT, Struct

# From parquet.thrift: the fields of a page's header, those of its inner header, and then values of enums.
KIND, BYTES, STORED_BYTES, DATA_HEADER, DICTIONARY_HEADER = 1, 2, 3, 5, 7
VALUES, ENCODING, DEFINITION_ENCODING, REPETITION_ENCODING = 1, 2, 3, 4
DATA_PAGE, DICTIONARY_PAGE, PLAIN, RLE, RLE_DICTIONARY = 0, 2, 0, 3, 8
PRESENT = 3  # the definition level of a value in a list, when both may be null

ID_TYPES = [pa.list_(kind) for kind in (pa.uint16(), pa.int32(), pa.uint32())]
MASK_TYPE = pa.list_(pa.int8())
PAGE_VALUES = 2**18  # 1 MiB, unless one row has more

LONG_ROW_VALUES = 2**20  # up to here, pyarrow's way fits a task's ordinary working memory
CHUNK_VALUES = 2**18  # that are encoded at a time
# The format lets a row span pages, but fastparquet cannot read such a row. So a page is as large as it may safely be.
LONG_PAGE_VALUES = 2**28
HELD_PAGE_BYTES = 16 * MiB  # of a long page, once compressed

_CODEC = pa.Codec("zstd", 1)

Write = Callable[[bytes | memoryview], object]


class Page(NamedTuple):
    """A page that has been written. Its sizes include its header."""

    values: int  # none, in a dictionary
    size: int
    stored_size: int


class StoredPage(NamedTuple):
    """A page as a file holds it, with its header, and which rows of a batch it has."""

    rows: range
    page: Page
    data: memoryview


class ForeignPage(Exception):
    """A page is not one that this module writes. It may be pyarrow's, or be damaged."""


def fits_own_pages(field: pa.Field, column: pa.ChunkedArray) -> bool:
    """Whether a column holds ids or a mask of 0 and 1, every row has some, and none is null."""

    def is_plain(lists: pa.ListArray) -> bool:
        if lists.null_count or lists.flatten().null_count or not np.diff(lists.offsets).all():
            return False
        return field.type != MASK_TYPE or int(tokens_from_arrow(lists).ids.view(np.uint8).max(initial=0)) <= 1

    return field.type in [*ID_TYPES, MASK_TYPE] and field.nullable and all(map(is_plain, column.chunks))


def encode_pages(tokens: Tokens, stored: Sequence[StoredPage]) -> list[StoredPage]:
    """The pages of a column. The rows that a `stored` page holds are not encoded again."""
    is_mask = tokens.ids.dtype == np.int8
    pages, done = [_encode_mask_dictionary()] if is_mask else [], 0
    for page in stored:
        pages += [*_encode_rows(tokens, range(done, page.rows.start)), page]
        done = page.rows.stop
    return [*pages, *_encode_rows(tokens, range(done, len(tokens.offsets) - 1))]


def write_pages(pages: Iterable[StoredPage], write: Write) -> Iterator[Page]:
    """Write pages as they are."""
    for _, page, data in pages:
        write(data)
        yield page


def select_pages(pages: Iterable[StoredPage], is_kept: Bools) -> list[StoredPage]:
    """The pages that lose no row, with the numbers that their rows have among the kept ones."""
    numbers = lengths_to_offsets(is_kept.view(np.uint8))
    whole = (page for page in pages if is_kept[page.rows.start : page.rows.stop].all())
    return [page._replace(rows=range(numbers[page.rows.start], numbers[page.rows.stop])) for page in whole]


def _encode_rows(tokens: Tokens, rows: range) -> Iterator[StoredPage]:
    offsets = tokens.offsets[rows.start : rows.stop + 1]
    for first, end in split_by_weight(np.diff(offsets), PAGE_VALUES):
        values = tokens.ids[offsets[first] : offsets[end]]
        goes_on = np.ones(len(values), np.bool_)  # the repetition level, which is 0 at the start of a row
        goes_on[offsets[first:end] - offsets[first]] = False
        levels = _prefix_length(_pack_bits(goes_on)) + _encode_level_runs((len(values), PRESENT))
        if values.dtype == np.int8:  # each value is its own place in the dictionary, in a width of one bit
            encoding, plain = (
                RLE_DICTIONARY,
                np.frombuffer(levels + b"\1" + _pack_bits(values.view(np.bool_)), np.uint8),
            )
        else:
            encoding, plain = PLAIN, np.empty(len(levels) + 4 * len(values), np.uint8)
            plain[: len(levels)], plain[len(levels) :].view("<i4")[:] = np.frombuffer(levels, np.uint8), values
        packed = _CODEC.compress(plain, asbytes=True)
        header = _page_header(len(values), len(plain), len(packed), encoding)
        page = Page(len(values), len(header) + len(plain), len(header) + len(packed))
        yield StoredPage(rows[first:end], page, memoryview(header + packed))


def _encode_mask_dictionary() -> StoredPage:
    plain = np.array([0, 1], "<i4").tobytes()
    packed, entries = _CODEC.compress(plain, asbytes=True), Struct((VALUES, I32, 2), (ENCODING, I32, PLAIN))
    sizes = (BYTES, I32, len(plain)), (STORED_BYTES, I32, len(packed))
    header = thrift.encode(Struct((KIND, I32, DICTIONARY_PAGE), *sizes, (DICTIONARY_HEADER, STRUCT, entries)))
    return StoredPage(
        range(0), Page(0, len(header) + len(plain), len(header) + len(packed)), memoryview(header + packed)
    )


def _page_header(count: int, size: int, stored_size: int, encoding: int = PLAIN) -> bytes:
    """The header of a data page of version 1."""
    encodings = (ENCODING, I32, encoding), (DEFINITION_ENCODING, I32, RLE), (REPETITION_ENCODING, I32, RLE)
    sizes, data = ((BYTES, I32, size), (STORED_BYTES, I32, stored_size)), Struct((VALUES, I32, count), *encodings)
    return thrift.encode(Struct((KIND, I32, DATA_PAGE), *sizes, (DATA_HEADER, STRUCT, data)))


def _pack_bits(flags: Bools) -> bytes:
    """Flags as one bit-packed run."""
    bits = np.packbits(flags, bitorder="little").tobytes()
    return thrift.varint(len(bits) << 1 | 1) + bits


def _encode_level_runs(*runs: tuple[int, int]) -> bytes:
    """Levels as Parquet stores them, from runs of a count and a level."""
    return _prefix_length(b"".join(thrift.varint(count << 1) + bytes([level]) for count, level in runs))


def _prefix_length(levels: bytes) -> bytes:
    return len(levels).to_bytes(4, "little") + levels


def write_long_pages(values: Ints, write: Write) -> Iterator[Page]:
    """Write the values of one long row a little at a time.

    A page's header comes first and holds its compressed size, so one that is too large to hold is compressed twice.
    """
    for start in range(0, len(values), LONG_PAGE_VALUES):
        page = values[start : start + LONG_PAGE_VALUES]
        levels = _long_row_levels(len(page), starts_row=start == 0)
        held, size = list[bytes](), len(levels) + 4 * len(page)
        stored_size = _compress_page(levels, page, _CountingFile(held.append, HELD_PAGE_BYTES))
        write(header := _page_header(len(page), size, stored_size))
        if stored_size <= HELD_PAGE_BYTES:
            for block in held:
                write(block)
        else:
            _compress_page(levels, page, _CountingFile(write, stored_size))
        yield Page(len(page), len(header) + size, len(header) + stored_size)


class _CountingFile(io.RawIOBase):
    """Counts all that is written to it, and passes on up to `most_bytes`."""

    def __init__(self, write: Callable[[bytes], object], most_bytes: int) -> None:
        self._write, self._most_bytes = write, most_bytes
        self.size = 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.size += len(data)
        if self.size <= self._most_bytes:
            self._write(data)
        return len(data)


def _compress_page(levels: bytes, values: Ints, file: _CountingFile) -> int:
    """Write a plain page as one zstd frame, and return the frame's size."""
    with pa.CompressedOutputStream(file, "zstd") as stream:
        stream.write(levels)
        for start in range(0, len(values), CHUNK_VALUES):
            stream.write(values[start : start + CHUNK_VALUES].astype("<i4").data)
    return file.size


def _long_row_levels(count: int, *, starts_row: bool) -> bytes:
    """A page's repetition and definition levels. Repetition level 0 starts a row, and 1 goes on with it."""
    repetition = _encode_level_runs((1, 0), (count - 1, 1)) if starts_row else _encode_level_runs((count, 1))
    return repetition + _encode_level_runs((count, PRESENT))


def read_pages(chunk: bytes, count: int, dtype: np.dtype[Any]) -> tuple[Tokens, list[StoredPage]]:
    """Decode the pages of a column chunk that has `count` ids. Raises ForeignPage unless all are our own."""
    ids, starts, pages = np.empty(count, dtype), list[Ints](), list[StoredPage]()
    at = done = row = 0
    while done < count:
        page, header_size = _read_header(chunk, at, count - done)
        data = memoryview(chunk)[at : (at := at + page.stored_size)]
        plain = memoryview(_CODEC.decompress(data[header_size:], page.size - header_size))
        starts.append(done + _find_row_starts(bytes(plain[: -4 * page.values]), page.values))
        ids[done : (done := done + page.values)] = np.frombuffer(plain[-4 * page.values :], "<i4")
        pages.append(StoredPage(range(row, row := row + len(starts[-1])), page, data))
    return Tokens(ids, np.concatenate([*starts, [count]], dtype=np.int32)), pages


def _read_header(chunk: bytes, at: int, most_values: int) -> tuple[Page, int]:
    """The page that starts at this byte, and the size of its header."""
    try:
        header, end = thrift.decode(chunk, at)
        count, size, stored_size = (
            int(field) for field in (header[DATA_HEADER][VALUES], header[BYTES], header[STORED_BYTES])
        )
    except (LookupError, TypeError, ValueError):
        raise ForeignPage from None
    is_sound = 0 < count <= most_values and 4 * count < size < 5 * count + 32 and stored_size > 0
    if not is_sound or chunk[at:end] != _page_header(count, size, stored_size):
        raise ForeignPage
    return Page(count, end - at + size, end - at + stored_size), end - at


def _find_row_starts(levels: bytes, count: int) -> Ints:
    """Where the rows start among a page's values. The levels are those of one long row, or a bit for each value."""
    if levels == _long_row_levels(count, starts_row=True):
        return np.zeros(1, np.int64)
    size = -(-count // 8)
    run, definitions = thrift.varint(size << 1 | 1), _encode_level_runs((count, PRESENT))
    bits = levels[4 + len(run) : -len(definitions)]
    if len(bits) != size or levels != _prefix_length(run + bits) + definitions or bits[0] & 1:
        raise ForeignPage
    packed = np.frombuffer(bits, np.uint8)
    mixed = np.flatnonzero(packed != 0xFF)  # most bytes lie within a row, and need no unpacking
    zeros = np.flatnonzero(np.unpackbits(~packed[mixed], bitorder="little"))
    starts: Ints = mixed[zeros >> 3] * 8 + (zeros & 7)
    return starts[starts < count]
