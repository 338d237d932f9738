"""Write one very long row as a Parquet file, without holding its pages in memory.

pyarrow cannot do this under the ceiling. It builds the levels and the page of a whole row at once, whatever its
`data_page_size` and `write_batch_size`. For a row of 50 million ids, that takes 25 bytes of memory a token, where this
module takes 0.1 (`benchmarks/shard_encodings.py`). A document of 100 MB can have 100 million tokens, and so would
need 2.5 GB more.

So pyarrow writes the row with its long lists emptied, and we copy that file with their real pages put in.
"""

import io
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.tasks.arrays import Ints
from tokenmill.tasks.io import thrift
from tokenmill.tasks.io.thrift import I32, I64, LIST, STRUCT, Struct

LONG_ROW_VALUES = 2**20  # up to here, pyarrow's way fits a task's ordinary working memory
CHUNK_VALUES = 2**18  # that are encoded at a time
# The format lets a row span pages, but fastparquet cannot read such a row. So a page is as large as it may safely be.
PAGE_VALUES = 2**28

# From parquet.thrift: field numbers, then values of enums.
ROW_GROUPS = 4  # of the file
COLUMNS, GROUP_BYTES, GROUP_STORED_BYTES = 1, 2, 6  # of a row group
METADATA = 3  # of a column chunk
TYPE, ENCODINGS, PATH, CODEC, VALUES, BYTES, STORED_BYTES, DATA_PAGE_AT = 1, 2, 3, 4, 5, 6, 7, 9
DATA_PAGE, PLAIN, RLE, BYTE_STREAM_SPLIT, ZSTD = 0, 0, 3, 9, 6
PRESENT = 3  # the definition level of a value in a list, when both may be null

Write = Callable[[bytes], object]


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


def write_long_row(write: Write, row: pa.Table, revision: int) -> None:
    """Write a table of one row as a Parquet file, passing its bytes to `write` a little at a time."""
    long = long_columns(row)
    stand_in = pa.table(
        [pa.array([[]], f.type) if f.name in long else row[f.name] for f in row.schema], schema=row.schema
    )
    buffer = pa.BufferOutputStream()
    pages = {} if revision == 1 else {"data_page_version": "1.0"}
    pq.write_table(stand_in, buffer, compression="zstd", use_dictionary=False, write_statistics=False, **pages)
    file = buffer.getvalue().to_pybytes()
    footer, _ = thrift.decode(file, len(file) - 8 - int.from_bytes(file[-8:-4], "little"))
    [group] = footer[ROW_GROUPS][1]

    write(b"PAR1")
    at, size = 4, 0
    for chunk in group[COLUMNS][1]:
        meta = chunk[METADATA]
        if (name := meta[PATH][1][0].decode()) in long:
            meta = chunk[METADATA] = _write_column(write, long[name], meta, revision)
        else:
            write(file[meta[DATA_PAGE_AT] :][: meta[STORED_BYTES]])
        meta[DATA_PAGE_AT] = at
        at, size = at + meta[STORED_BYTES], size + meta[BYTES]
    group[GROUP_BYTES], group[GROUP_STORED_BYTES] = size, at - 4
    encoded = thrift.encode(footer)
    write(encoded + len(encoded).to_bytes(4, "little") + b"PAR1")


def _write_column(write: Write, values: Ints, emptied: Struct, revision: int) -> Struct:
    """Write the pages of one long list, and return the column's metadata."""
    write_page, encoding, page_values = _write_plain_page, PLAIN, PAGE_VALUES
    if revision == 1:
        write_page, encoding, page_values = _write_split_page, BYTE_STREAM_SPLIT, CHUNK_VALUES
    size = stored = 0
    for start in range(0, len(values), page_values):
        page = values[start : start + page_values]
        levels = _levels_of(len(page), starts_row=start == 0)
        header_bytes, packed_bytes = write_page(write, levels, page)
        size += header_bytes + len(levels) + 4 * len(page)
        stored += header_bytes + packed_bytes
    return Struct(
        (TYPE, I32, emptied[TYPE]),
        (ENCODINGS, LIST, (I32, [RLE, encoding])),
        (PATH, LIST, emptied[PATH]),
        (CODEC, I32, ZSTD),
        (VALUES, I64, len(values)),
        (BYTES, I64, size),
        (STORED_BYTES, I64, stored),
        (DATA_PAGE_AT, I64, 0),
    )


def _write_plain_page(write: Write, levels: bytes, values: Ints) -> tuple[int, int]:
    """Returns the sizes of the header and of the compressed page.

    The header comes first and holds that size, so the page is compressed twice instead of being kept.
    """
    packed_bytes = _compress(lambda data: None, levels, values)
    header = _page_header(PLAIN, levels, len(values), packed_bytes)
    write(header)
    _compress(write, levels, values)
    return len(header), packed_bytes


def _write_split_page(write: Write, levels: bytes, values: Ints) -> tuple[int, int]:
    """The same for a page of revision 1, which is small."""
    streams = values.astype("<i4").view(np.uint8).reshape(-1, 4).T
    packed = pa.compress(levels + streams.tobytes(), "zstd", asbytes=True)
    header = _page_header(BYTE_STREAM_SPLIT, levels, len(values), len(packed))
    write(header + packed)
    return len(header), len(packed)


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


def _compress(write: Write, levels: bytes, values: Ints) -> int:
    """Write a plain page as one zstd frame, and return the frame's size."""
    file = _CountingFile(write)
    with pa.CompressedOutputStream(file, "zstd") as stream:
        stream.write(levels)
        for start in range(0, len(values), CHUNK_VALUES):
            stream.write(values[start : start + CHUNK_VALUES].astype("<i4").data)
    return file.size


def _page_header(encoding: int, levels: bytes, count: int, packed_bytes: int) -> bytes:
    kind = Struct((1, I32, count), (2, I32, encoding), (3, I32, RLE), (4, I32, RLE))
    size = len(levels) + 4 * count
    return thrift.encode(Struct((1, I32, DATA_PAGE), (2, I32, size), (3, I32, packed_bytes), (5, STRUCT, kind)))


def _levels_of(count: int, *, starts_row: bool) -> bytes:
    """A page's repetition and definition levels. Repetition level 0 starts a row, and 1 goes on with it."""
    repetition = _runs((1, 0), (count - 1, 1)) if starts_row else _runs((count, 1))
    return repetition + _runs((count, PRESENT))


def _runs(*runs: tuple[int, int]) -> bytes:
    encoded = b"".join(thrift.varint(count << 1) + bytes([level]) for count, level in runs)
    return len(encoded).to_bytes(4, "little") + encoded
