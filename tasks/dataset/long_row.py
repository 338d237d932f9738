"""Write one very long row as a Parquet file, a page at a time.

pyarrow keeps a row in one page, at 20 bytes of memory a token, though the format lets a row span pages. So
pyarrow writes the row with its long lists emptied, and we copy that file with their real pages put in.
"""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.tasks.arrays import Ints
from tokenmill.tasks.io import thrift
from tokenmill.tasks.io.thrift import I32, I64, LIST, STRUCT, Struct

LONG_ROW_VALUES = 2**20  # up to here, pyarrow's way fits a task's ordinary working memory
PAGE_VALUES = 2**18

# From parquet.thrift: field numbers, then values of enums.
ROW_GROUPS = 4  # of the file
COLUMNS, GROUP_BYTES, GROUP_STORED_BYTES = 1, 2, 6  # of a row group
METADATA = 3  # of a column chunk
TYPE, ENCODINGS, PATH, CODEC, VALUES, BYTES, STORED_BYTES, DATA_PAGE_AT = 1, 2, 3, 4, 5, 6, 7, 9
DATA_PAGE, RLE, BYTE_STREAM_SPLIT, ZSTD = 0, 3, 9, 6
PRESENT = 3  # the definition level of a value in a list, when both may be null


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


def write_long_row(write: Callable[[bytes], None], row: pa.Table) -> None:
    """Write a table of one row as a Parquet file, passing its bytes to `write` a page at a time."""
    long = long_columns(row)
    stand_in = pa.table(
        [pa.array([[]], f.type) if f.name in long else row[f.name] for f in row.schema], schema=row.schema
    )
    buffer = pa.BufferOutputStream()
    pq.write_table(stand_in, buffer, compression="zstd", use_dictionary=False, write_statistics=False)
    file = buffer.getvalue().to_pybytes()
    footer, _ = thrift.decode(file, len(file) - 8 - int.from_bytes(file[-8:-4], "little"))
    [group] = footer[ROW_GROUPS][1]

    write(b"PAR1")
    at, size = 4, 0
    for chunk in group[COLUMNS][1]:
        meta = chunk[METADATA]
        if (name := meta[PATH][1][0].decode()) in long:
            meta = chunk[METADATA] = _write_pages(write, long[name], meta)
        else:
            write(file[meta[DATA_PAGE_AT] :][: meta[STORED_BYTES]])
        meta[DATA_PAGE_AT] = at
        at, size = at + meta[STORED_BYTES], size + meta[BYTES]
    group[GROUP_BYTES], group[GROUP_STORED_BYTES] = size, at - 4
    encoded = thrift.encode(footer)
    write(encoded + len(encoded).to_bytes(4, "little") + b"PAR1")


def _write_pages(write: Callable[[bytes], None], values: Ints, emptied: Struct) -> Struct:
    """Returns the column's metadata."""
    size = stored = 0
    for count, page in _pages(values):
        packed = pa.compress(page, "zstd", asbytes=True)
        kind = Struct((1, I32, count), (2, I32, BYTE_STREAM_SPLIT), (3, I32, RLE), (4, I32, RLE))
        header = thrift.encode(
            Struct((1, I32, DATA_PAGE), (2, I32, len(page)), (3, I32, len(packed)), (5, STRUCT, kind))
        )
        write(header + packed)
        size, stored = size + len(header) + len(page), stored + len(header) + len(packed)
    return Struct(
        (TYPE, I32, emptied[TYPE]),
        (ENCODINGS, LIST, (I32, [RLE, BYTE_STREAM_SPLIT])),
        (PATH, LIST, emptied[PATH]),
        (CODEC, I32, ZSTD),
        (VALUES, I64, len(values)),
        (BYTES, I64, size),
        (STORED_BYTES, I64, stored),
        (DATA_PAGE_AT, I64, 0),
    )


def _pages(values: Ints) -> Iterator[tuple[int, bytes]]:
    for start in range(0, len(values), PAGE_VALUES):
        part = values[start : start + PAGE_VALUES].astype("<i4")
        # Repetition level 0 starts a row, and 1 goes on with it.
        repetition = _levels((len(part), 1)) if start else _levels((1, 0), (len(part) - 1, 1))
        yield len(part), repetition + _levels((len(part), PRESENT)) + part.view(np.uint8).reshape(-1, 4).T.tobytes()


def _levels(*runs: tuple[int, int]) -> bytes:
    encoded = b"".join(thrift.varint(count << 1) + bytes([level]) for count, level in runs)
    return len(encoded).to_bytes(4, "little") + encoded
