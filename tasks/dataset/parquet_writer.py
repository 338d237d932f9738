"""Write a Parquet file whose pages of ids are our own. pyarrow writes all else.

pyarrow writes each row group as a file of its own, with the lists of ids emptied. We copy it, and put in the real
pages. That has two reasons:

- pyarrow spends as long on the levels of ids as on compressing them.
- It builds the levels and the page of a whole row at once, whatever its `data_page_size` and `write_batch_size`. For a
  row of 50 million ids, that takes 25 bytes of memory a token, where this module takes 0.1
  (`benchmarks/shard_encodings.py`). A document of 100 MB can have 100 million tokens, and so would need 2.5 GB more.
"""

import io
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.tasks.common.arrays import Ints, split_by_weight, tokens_from_arrow
from tokenmill.tasks.io import thrift
from tokenmill.tasks.io.thrift import I32, I64, LIST, STRUCT, Struct

MAGIC = b"PAR1"
# From parquet.thrift: field numbers, then values of enums.
ROWS, ROW_GROUPS = 3, 4  # of the file
COLUMNS, GROUP_BYTES, GROUP_AT, GROUP_STORED_BYTES, ORDINAL = 1, 2, 5, 6, 7  # of a row group
METADATA = 3  # of a column chunk
TYPE, ENCODINGS, PATH, CODEC, VALUES, BYTES, STORED_BYTES, DATA_PAGE_AT, DICTIONARY_AT = 1, 2, 3, 4, 5, 6, 7, 9, 11
DATA_PAGE, PLAIN, RLE, ZSTD = 0, 0, 3, 6
PRESENT = 3  # the definition level of a value in a list, when both may be null

Write = Callable[[bytes], object]

PAGE_VALUES = 2**18  # 1 MiB, unless one row has more
ID_TYPES = [pa.list_(kind) for kind in (pa.uint16(), pa.int32(), pa.uint32())]

LONG_ROW_VALUES = 2**20  # up to here, pyarrow's way fits a task's ordinary working memory
CHUNK_VALUES = 2**18  # that are encoded at a time
# The format lets a row span pages, but fastparquet cannot read such a row. So a page is as large as it may safely be.
LONG_PAGE_VALUES = 2**28


class Page(NamedTuple):
    """A page that has been written. Its sizes include its header."""

    values: int
    size: int
    stored_size: int


WritePages = Callable[[Write], Iterable[Page]]


class SplicedParquetWriter:
    """Passes the bytes of a Parquet file to `write`. `options` are the keywords of pyarrow's writer."""

    def __init__(self, write: Write, schema: pa.Schema, options: Mapping[str, Any]) -> None:
        self._write, self._options = write, options
        pq.ParquetWriter(empty := pa.BufferOutputStream(), schema, **options).close()
        self._footer = _parse_footer(empty.getvalue().to_pybytes())
        self._groups: list[Struct] = []
        self._at = len(MAGIC)
        write(MAGIC)

    def add_group(self, table: pa.Table, own: Mapping[str, WritePages]) -> None:
        """Write a row group. `own` has, for some columns of lists, the function that writes their pages."""
        columns = [
            _empty_lists(field, len(table)) if field.name in own else table[field.name] for field in table.schema
        ]
        buffer = pa.BufferOutputStream()
        pq.write_table(pa.table(columns, schema=table.schema), buffer, row_group_size=len(table), **self._options)
        file = buffer.getvalue().to_pybytes()
        [group] = _parse_footer(file)[ROW_GROUPS][1]
        start, size = self._at, 0
        for chunk in group[COLUMNS][1]:
            meta = chunk[METADATA]
            if write_pages := own.get(meta[PATH][1][0].decode()):
                meta = chunk[METADATA] = _chunk_metadata(list(write_pages(self._write)), meta, self._at)
            else:
                self._copy(file, meta)
            self._at += meta[STORED_BYTES]
            size += meta[BYTES]
        facts = {GROUP_BYTES: size, GROUP_AT: start, GROUP_STORED_BYTES: self._at - start, ORDINAL: len(self._groups)}
        for number in facts.keys() & {number for number, _, _ in group}:
            group[number] = facts[number]
        self._groups.append(group)
        self._footer[ROWS] += len(table)

    def close(self) -> None:
        """Write the footer."""
        self._footer[ROW_GROUPS] = (STRUCT, self._groups)
        encoded = thrift.encode(self._footer)
        self._write(encoded + len(encoded).to_bytes(4, "little") + MAGIC)

    def _copy(self, file: bytes, meta: Struct) -> None:
        places = [number for number in (DICTIONARY_AT, DATA_PAGE_AT) if number in meta]
        start = meta[places[0]]
        self._write(file[start : start + meta[STORED_BYTES]])
        for number in places:
            meta[number] += self._at - start


def page_header(levels: bytes, count: int, packed_bytes: int) -> bytes:
    """The header of a data page of version 1 that holds `count` values of 4 bytes."""
    kind = Struct((1, I32, count), (2, I32, PLAIN), (3, I32, RLE), (4, I32, RLE))
    size = len(levels) + 4 * count
    return thrift.encode(Struct((1, I32, DATA_PAGE), (2, I32, size), (3, I32, packed_bytes), (5, STRUCT, kind)))


def encode_level_runs(*runs: tuple[int, int]) -> bytes:
    """Levels as Parquet stores them, from runs of a count and a level."""
    return prefix_length(b"".join(thrift.varint(count << 1) + bytes([level]) for count, level in runs))


def prefix_length(levels: bytes) -> bytes:
    """Encoded levels after their size."""
    return len(levels).to_bytes(4, "little") + levels


def _empty_lists(field: pa.Field, count: int) -> pa.Array:
    return pa.ListArray.from_arrays(np.zeros(count + 1, np.int32), pa.array([], field.type.value_type), field.type)


def _parse_footer(file: bytes) -> Struct:
    footer: Struct = thrift.decode(file, len(file) - 8 - int.from_bytes(file[-8:-4], "little"))[0]
    return footer


def _chunk_metadata(pages: list[Page], emptied: Struct, at: int) -> Struct:
    return Struct(
        (TYPE, I32, emptied[TYPE]),
        (ENCODINGS, LIST, (I32, [RLE, PLAIN])),
        (PATH, LIST, emptied[PATH]),
        (CODEC, I32, ZSTD),
        (VALUES, I64, sum(page.values for page in pages)),
        (BYTES, I64, sum(page.size for page in pages)),
        (STORED_BYTES, I64, sum(page.stored_size for page in pages)),
        (DATA_PAGE_AT, I64, at),
    )


def id_page_writers(table: pa.Table) -> dict[str, WritePages]:
    """For each column of ids in which every row has some and none is null, the function that writes its pages."""
    lists = {field.name: table[field.name] for field in table.schema if field.type in ID_TYPES and field.nullable}
    return {
        name: partial(_write_id_pages, ids)
        for name, ids in lists.items()
        if all(map(_has_no_null_or_empty, ids.chunks))
    }


def _has_no_null_or_empty(lists: pa.ListArray) -> bool:
    return not (lists.null_count or lists.flatten().null_count) and bool(np.diff(lists.offsets).all())


def _write_id_pages(column: pa.ChunkedArray, write: Write) -> Iterator[Page]:
    ids, offsets = tokens_from_arrow(column.combine_chunks())
    codec = pa.Codec("zstd", 1)
    for first, end in split_by_weight(np.diff(offsets), PAGE_VALUES):
        count = int(offsets[end] - offsets[first])
        goes_on = np.ones(count, np.bool_)  # the repetition level, which is 0 at the start of a row
        goes_on[offsets[first:end] - offsets[first]] = False
        bits = np.packbits(goes_on, bitorder="little").tobytes()
        levels = prefix_length(thrift.varint(len(bits) << 1 | 1) + bits) + encode_level_runs((count, PRESENT))
        page = np.empty(len(levels) + 4 * count, np.uint8)
        page[: len(levels)] = np.frombuffer(levels, np.uint8)
        page[len(levels) :].view("<i4")[:] = ids[offsets[first] : offsets[end]]
        packed = codec.compress(page, asbytes=True)
        header = page_header(levels, count, len(packed))
        write(header + packed)
        yield Page(count, len(header) + len(page), len(header) + len(packed))


def long_columns(table: pa.Table) -> dict[str, Ints]:
    """The lists of 32-bit or smaller integers that are too long for pyarrow, if the table is one row."""
    lists = {
        field.name: table[field.name][0].values
        for field in (table.schema if len(table) == 1 else ())
        if field.type in [pa.list_(kind) for kind in (pa.int8(), pa.uint16(), pa.int32(), pa.uint32())]
    }
    return {
        name: values.to_numpy()
        for name, values in lists.items()
        if values is not None and len(values) > LONG_ROW_VALUES and not values.null_count
    }


def write_long_row(write: Write, row: pa.Table) -> None:
    """Write a table of one row as a Parquet file, passing its bytes to `write` a little at a time."""
    options = {"compression": "zstd", "use_dictionary": False, "write_statistics": False, "data_page_version": "1.0"}
    file = SplicedParquetWriter(write, row.schema, options)
    file.add_group(row, {name: partial(_write_long_pages, values) for name, values in long_columns(row).items()})
    file.close()


def _write_long_pages(values: Ints, write: Write) -> Iterator[Page]:
    """A page's header comes first and holds its compressed size, so it is compressed twice instead of being kept."""
    for start in range(0, len(values), LONG_PAGE_VALUES):
        page = values[start : start + LONG_PAGE_VALUES]
        levels = _long_row_levels(len(page), starts_row=start == 0)
        packed_bytes = _write_compressed_page(lambda data: None, levels, page)
        write(header := page_header(levels, len(page), packed_bytes))
        _write_compressed_page(write, levels, page)
        yield Page(len(page), len(header) + len(levels) + 4 * len(page), len(header) + packed_bytes)


class _CountingFile(io.RawIOBase):
    def __init__(self, write: Write) -> None:
        self._write = write
        self.size = 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._write(data)
        self.size += len(data)
        return len(data)


def _write_compressed_page(write: Write, levels: bytes, values: Ints) -> int:
    """Write a plain page as one zstd frame, and return the frame's size."""
    file = _CountingFile(write)
    with pa.CompressedOutputStream(file, "zstd") as stream:
        stream.write(levels)
        for start in range(0, len(values), CHUNK_VALUES):
            stream.write(values[start : start + CHUNK_VALUES].astype("<i4").data)
    return file.size


def _long_row_levels(count: int, *, starts_row: bool) -> bytes:
    """A page's repetition and definition levels. Repetition level 0 starts a row, and 1 goes on with it."""
    repetition = encode_level_runs((1, 0), (count - 1, 1)) if starts_row else encode_level_runs((count, 1))
    return repetition + encode_level_runs((count, PRESENT))
