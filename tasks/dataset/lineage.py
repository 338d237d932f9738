"""Lineage: which input records each row of a dataset holds. It lies in a hidden Parquet part beside each shard.

A row has one entry, or a packed row one for each of its documents. An entry names its input file by a number, and the
manifest gives the paths of those numbers, so no part changes when an input moves.
"""

from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from tokenmill.tasks.common.arrays import Bools, Ints
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.units import KiB, MiB
from tokenmill.tasks.dataset.locate import output_root
from tokenmill.tasks.dataset.parts import HashingSink
from tokenmill.tasks.io.folder import Folder

ENTRY = np.dtype(
    [
        ("id", np.uint64),  # a hash of the record's text
        ("file", np.int64),
        ("position", np.int64),
        ("is_exact", np.bool_),  # if not, a function changed the number of records, and the position is their batch's
        ("start", np.int64),  # orders the pieces of a record that is cut: the tokens in its earlier ones
    ]
)
WHOLE = -1  # as the `start` of a record that is not cut
Entries = NDArray[np.void]

# The hidden column in which batches carry their entries.
LINEAGE = pa.field(".lineage", pa.list_(pa.binary(ENTRY.itemsize)))
LINEAGE_SUFFIX = ".lineage"

# The part has two more columns: the entry's row in the shard, and the length of that row's first column.
ROW, ROW_LENGTH = "row", "row_length"
SCHEMA = pa.schema(
    pa.field(name, pa.from_numpy_dtype(ENTRY[name]) if name in (ENTRY.names or ()) else pa.int64(), nullable=False)
    for name in (ROW, ROW_LENGTH, *(ENTRY.names or ()))
)
LINEAGE_COST = 3 * ENTRY.itemsize  # for each entry: as it is read, as it is joined, and as it is taken
HELD_BYTES = 1 * MiB  # of entries, while they are written


class Lineage(NamedTuple):
    """The entries of some rows. Those of row i are `entries[offsets[i] : offsets[i + 1]]`."""

    entries: Entries
    offsets: Ints

    @classmethod
    def from_arrow(cls, column: pa.ListArray) -> "Lineage":
        """Read the hidden column. The entries are not copied."""
        offsets, values = column.offsets.to_numpy(), column.flatten()
        entries = np.frombuffer(values.buffers()[1], ENTRY, len(values), values.offset * ENTRY.itemsize)
        return cls(entries, offsets - offsets[0])

    def to_arrow(self) -> pa.ListArray:
        """Build the hidden column."""
        data = pa.py_buffer(np.ascontiguousarray(self.entries).view(np.uint8))
        values = pa.Array.from_buffers(LINEAGE.type.value_type, len(self.entries), [None, data])
        return pa.ListArray.from_arrays(self.offsets.astype(np.int32), values)

    @property
    def rows(self) -> Ints:
        """The row of each entry."""
        return np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))


def build_entries(ids: Ints, files: Ints, positions: Ints, is_exact: Bools) -> Entries:
    """The entries of some records that are not cut."""
    entries = np.empty(len(ids), ENTRY)
    entries["id"], entries["file"], entries["position"] = ids, files, positions
    entries["is_exact"], entries["start"] = is_exact, WHOLE
    return entries


class LineageWriter:
    """Writes the lineage of one shard."""

    def __init__(self, sink: HashingSink) -> None:
        self.sink = sink
        self._writer = pq.ParquetWriter(
            sink,
            SCHEMA,
            compression="zstd",
            use_dictionary=["file"],
            column_encoding=dict.fromkeys((ROW, ROW_LENGTH, "position", "start"), "DELTA_BINARY_PACKED"),
            write_statistics=[ROW],  # by which a reader finds the entries of a row group
            store_schema=False,
        )
        self._held: list[tuple[Ints, Ints, Entries]] = []
        self._held_bytes = self._rows = 0

    def add(self, batch: pa.RecordBatch) -> None:
        """Add the entries of the shard's next rows."""
        lineage = Lineage.from_arrow(batch[LINEAGE.name])
        measure = pc.binary_length if batch.column(0).type == pa.string() else pc.list_value_length
        rows, lengths = lineage.rows, measure(batch.column(0)).to_numpy()
        self._held.append((self._rows + rows, lengths[rows], lineage.entries))
        self._rows += len(batch)
        self._held_bytes += lineage.entries.nbytes + KiB  # three arrays cost that much, however short
        if self._held_bytes >= HELD_BYTES:
            self.flush()

    def flush(self) -> None:
        """End a row group of the part."""
        if self._held:
            rows, lengths, entries = map(np.concatenate, zip(*self._held, strict=True))
            self._held, self._held_bytes = [], 0
            fields = (np.ascontiguousarray(entries[name]) for name in SCHEMA.names[2:])
            self._writer.write_batch(pa.record_batch([rows, lengths, *fields], schema=SCHEMA))

    def close(self) -> None:
        """Write the part's footer."""
        self._writer.close()


class LineageFile:
    """An open lineage part. `first_file` is added to its numbers of files."""

    def __init__(self, handle: IO[bytes], first_file: int) -> None:
        self._parquet = parquet = pq.ParquetFile(handle, pre_buffer=False)
        self._first_file = first_file
        statistics = [parquet.metadata.row_group(n).column(0).statistics for n in range(parquet.num_row_groups)]
        self._first_rows = np.array([group.min for group in statistics])

    def read_columns(self, rows: range, names: Sequence[str]) -> Iterator[list[Ints]]:
        """Read some columns of the entries of these rows, a chunk at a time. ROW comes first, counted from `rows`."""
        first, end = np.searchsorted(self._first_rows, [rows.start, rows.stop - 1], "right")
        for number in range(first - 1, end):
            table = self._parquet.read_row_group(number, [ROW, *names], use_threads=False)
            own_rows, *others = (column.to_numpy() for column in table.columns)
            wanted = slice(*np.searchsorted(own_rows, [rows.start, rows.stop]))
            yield [own_rows[wanted] - rows.start, *(values[wanted] for values in others)]

    def read(self, rows: range) -> Lineage:
        """Read the lineage of some rows."""
        names, chunks = SCHEMA.names[2:], []
        offsets = np.zeros(len(rows) + 1, np.int32)
        for own_rows, *fields in self.read_columns(rows, names):
            chunks.append(chunk := np.empty(len(own_rows), ENTRY))
            for name, values in zip(names, fields, strict=True):
                chunk[name] = values
            chunk["file"] += self._first_file
            np.add.at(offsets, own_rows + 1, np.int32(1))
        return Lineage(chunks[0] if len(chunks) == 1 else np.concatenate(chunks), offsets.cumsum(dtype=np.int32))


def no_lineage_error(folder: Folder) -> InputError:
    """The error for a dataset whose rows have no lineage."""
    return InputError(
        f"{output_root(folder)} does not say which records its rows hold, since an earlier release made it, or made "
        "what it comes from.",
        "Tokenize the input again with --overwrite, and rerun the steps after that.",
    )
