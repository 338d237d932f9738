"""Write and read a Parquet file whose pages of ids are our own, as `id_pages.py` has them. pyarrow does all else.

pyarrow writes each row group as a file of its own, with the lists of ids emptied. We copy it, and put in the real
pages.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.tasks.common.arrays import Bools, Ints, Tokens, copy_rows, tokens_from_arrow, tokens_to_arrow
from tokenmill.tasks.dataset import id_pages
from tokenmill.tasks.dataset.id_pages import PLAIN, RLE, RLE_DICTIONARY, ForeignPage, Page, StoredPage, Write
from tokenmill.tasks.io import thrift
from tokenmill.tasks.io.thrift import I32, I64, LIST, STRUCT, Struct

MAGIC = b"PAR1"
# From parquet.thrift: field numbers, then the value of an enum.
ROWS, ROW_GROUPS = 3, 4  # of the file
COLUMNS, GROUP_BYTES, GROUP_AT, GROUP_STORED_BYTES, ORDINAL = 1, 2, 5, 6, 7  # of a row group
METADATA = 3  # of a column chunk
TYPE, ENCODINGS, PATH, CODEC, VALUES, BYTES, STORED_BYTES, DATA_PAGE_AT, DICTIONARY_AT = 1, 2, 3, 4, 5, 6, 7, 9, 11
ZSTD = 6

WritePages = Callable[[Write], Iterable[Page]]
StoredPages = Mapping[str, Sequence[StoredPage]]  # by column
NO_PAGES: StoredPages = {}


class StoredRows(NamedTuple):
    """Some rows, and the pages of a file that hold their ids, for a writer to copy."""

    rows: pa.RecordBatch
    pages: StoredPages = NO_PAGES

    def filter(self, is_kept: Bools) -> "StoredRows":
        """Keep some of the rows, and the pages that lose none."""
        if is_kept.all():
            return self
        pages = {name: id_pages.select_pages(pages, is_kept) for name, pages in self.pages.items()}
        return StoredRows(copy_rows(self.rows, np.flatnonzero(is_kept)), pages)


class SplicedParquetReader:
    """Reads the row groups of an open Parquet file."""

    def __init__(self, handle: IO[bytes]) -> None:
        # To read ahead, Arrow's threads would call our file, and from Python 3.14 such a call can hang an exit.
        self._handle, self._file = handle, pq.ParquetFile(handle, pre_buffer=False)
        self.schema: pa.Schema = self._file.schema_arrow.remove_metadata()
        self.group_count: int = self._file.num_row_groups
        # The file's own `schema` forms a cycle with the footer, so each opening would leave that to the collector.
        columns = pq.ParquetSchema(self._file.metadata)
        lists = {leaf.path: n for n, leaf in enumerate(columns) if leaf.max_repetition_level == 1}
        leaves = {
            field.name: lists.get(f"{field.name}.list.element")
            for field in self.schema
            if field.type in id_pages.ID_TYPES
        }
        self._id_leaves = {name: leaf for name, leaf in leaves.items() if leaf is not None}

    def read(self, number: int, columns: Sequence[str] | None = None) -> StoredRows:
        """Read some or all of the columns of a row group."""
        names = self.schema.names if columns is None else list(columns)
        arrays, pages = dict[str, pa.Array](), dict[str, list[StoredPage]]()
        for name in filter(self._id_leaves.__contains__, names):
            with suppress(ForeignPage):  # pyarrow reads such a column, or says what is wrong with it
                arrays[name], pages[name] = self._read_ids(number, name)
        if others := [name for name in names if name not in arrays]:
            table = self._file.read_row_group(number, others, use_threads=False)
            arrays |= {name: _to_array(table[name]) for name in others}
        return StoredRows(
            pa.record_batch([arrays[name] for name in names], schema=pa.schema(map(self.schema.field, names))), pages
        )

    def _read_ids(self, number: int, name: str) -> tuple[pa.ListArray, list[StoredPage]]:
        group, kind = self._file.metadata.row_group(number), self.schema.field(name).type
        chunk = group.column(self._id_leaves[name])
        is_sound = chunk.data_page_offset > 0 and 0 < 4 * chunk.num_values < chunk.total_uncompressed_size
        if not is_sound or chunk.compression != "ZSTD" or set(chunk.encodings) != {"PLAIN", "RLE"}:
            raise ForeignPage
        self._handle.seek(chunk.data_page_offset)
        data, dtype = self._handle.read(chunk.total_compressed_size), np.dtype(str(kind.value_type))
        tokens, pages = id_pages.read_pages(data, chunk.num_values, dtype)
        if len(tokens.offsets) - 1 != group.num_rows:
            raise ForeignPage
        return tokens_to_arrow(tokens, kind), pages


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


def _to_array(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()  # which would copy even one


def _empty_lists(field: pa.Field, count: int) -> pa.Array:
    return pa.ListArray.from_arrays(np.zeros(count + 1, np.int32), pa.array([], field.type.value_type), field.type)


def _parse_footer(file: bytes) -> Struct:
    footer: Struct = thrift.decode(file, len(file) - 8 - int.from_bytes(file[-8:-4], "little"))[0]
    return footer


def _chunk_metadata(pages: list[Page], emptied: Struct, at: int) -> Struct:
    dictionary_size = 0 if pages[0].values else pages[0].stored_size
    return Struct(
        (TYPE, I32, emptied[TYPE]),
        (ENCODINGS, LIST, (I32, [RLE, PLAIN, RLE_DICTIONARY] if dictionary_size else [RLE, PLAIN])),
        (PATH, LIST, emptied[PATH]),
        (CODEC, I32, ZSTD),
        (VALUES, I64, sum(page.values for page in pages)),
        (BYTES, I64, sum(page.size for page in pages)),
        (STORED_BYTES, I64, sum(page.stored_size for page in pages)),
        (DATA_PAGE_AT, I64, at + dictionary_size),
        *([(DICTIONARY_AT, I64, at)] if dictionary_size else []),
    )


def id_page_writers(table: pa.Table, stored: StoredPages) -> dict[str, WritePages]:
    """For each column that fits our own pages, the function that writes them."""
    writers, encoded = dict[str, WritePages](), dict[str, Tokens]()
    for field in (field for field in table.schema if id_pages.fits_own_pages(field, table[field.name])):
        tokens = tokens_from_arrow(_to_array(table[field.name]))
        if twin := next((name for name, other in encoded.items() if _have_same_pages(tokens, other)), None):
            writers[field.name] = writers[twin]
        else:
            encoded[field.name] = tokens
            writers[field.name] = partial(
                id_pages.write_pages, id_pages.encode_pages(tokens, stored.get(field.name, ()))
            )
    return writers


def _have_same_pages(one: Tokens, other: Tokens) -> bool:
    """Whether two columns are stored alike, as `labels` and the ids often are. Only a mask has values of one byte."""
    is_same_kind = (one.ids.itemsize == 1) == (other.ids.itemsize == 1)
    return is_same_kind and np.array_equal(one.offsets, other.offsets) and np.array_equal(one.ids, other.ids)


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
        if values is not None and len(values) > id_pages.LONG_ROW_VALUES and not values.null_count
    }


def write_long_row(write: Write, row: pa.Table, stored: StoredPages = NO_PAGES) -> None:
    """Write a table of one row as a Parquet file, passing its bytes to `write` a little at a time."""
    options = {"compression": "zstd", "use_dictionary": False, "write_statistics": False, "data_page_version": "1.0"}
    file = SplicedParquetWriter(write, row.schema, options)
    encoded = {name: partial(id_pages.write_long_pages, values) for name, values in long_columns(row).items()}
    copied = {name: partial(id_pages.write_pages, pages) for name, pages in stored.items() if pages}
    file.add_group(row, {**encoded, **copied})
    file.close()
