"""The units of input: a partition is some pieces of files, and a source reads a piece as raw batches."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeAlias

import numpy as np
import pyarrow as pa

from tokenmill.tasks.common.arrays import Ints
from tokenmill.tasks.common.errors import RecordFault, drop_as
from tokenmill.tasks.common.hashing import HashedRange
from tokenmill.tasks.common.units import MiB
from tokenmill.tasks.io.files import File

BATCH_BYTES = 1 * MiB
BATCH_ROWS = 16_384  # a row costs some 200 bytes of Python objects, however short its text
MISNAMED_RUN = 100  # so many records in a row with no text column are not empty, but have it under another name
SAMPLE_ROWS, SAMPLE_BYTES = 1000, 4 * MiB

LONGEST_RECORD_BYTES = 256 * MiB
TOO_LONG = RecordFault(
    f"the record is over the limit of {LONGEST_RECORD_BYTES // MiB} MiB", "Split it into smaller records"
)
BLANK = drop_as("empty")

Cells: TypeAlias = list[Any] | pa.Array | pa.ChunkedArray
Columns: TypeAlias = Mapping[str, Cells]


@dataclass(frozen=True)
class Extract:
    """A temporary copy of one piece of a file that can only be read from its start, such as a compressed one."""

    FORMAT: ClassVar[str] = "extract"  # of its file, if that holds text

    file: File
    offset: int = 0  # of its first byte, in the text of the whole file
    follows: bytes = b""  # the byte before that
    span: HashedRange | None = None  # of the whole file, as far as it had been read when this copy was written


@dataclass(frozen=True)
class Piece:
    """A range of one file, in the format's own unit. With no end, it runs to the end of the file."""

    file: File
    size: int  # in bytes of the file
    start: int = 0
    end: int | None = None
    keys: tuple[Any, ...] = ()  # for formats that are ranged by key
    extract: Extract | None = None


@dataclass(frozen=True)
class Partition:
    """The input of one task: some pieces of files."""

    index: int
    pieces: tuple[Piece, ...]
    limit: int | None = None  # read only this many records

    @property
    def size(self) -> int:
        """The bytes of all its pieces."""
        return sum(piece.size for piece in self.pieces)

    @property
    def paths(self) -> list[str]:
        """The path of each piece's file."""
        return [piece.file.path for piece in self.pieces]

    def __str__(self) -> str:
        others = f" and {len(self.pieces) - 1:,} more files" if len(self.pieces) > 1 else ""
        return f"partition {self.index} ({self.pieces[0].file.path}{others})"


@dataclass(frozen=True)
class RawBatch:
    """Some records as a source gives them: about BATCH_BYTES of them, or one long record."""

    columns: Columns
    positions: Ints  # where each record is in its file
    done_bytes: int  # of the piece, so far
    faults: Mapping[int, RecordFault] = field(default_factory=dict)  # of the bad rows
    unit: str = "byte"  # of the positions
    text_type: type = str  # a format that leaves its text undecoded gives bytes, or bytearray if it has blobs too
    made_by: str = ""  # the user's function that changed it last
    has_own_positions: bool = True  # until a function changes the number of rows
    present: tuple[str, ...] | None = None  # the columns that the input had, if others were filled with nulls
    has_filled_nulls: bool = False  # its objects have been through Arrow, so a null in one may be an absent field
    is_converted: bool = False  # its columns are those of `convert_batch`

    def __post_init__(self) -> None:
        object.__setattr__(self, "positions", np.asarray(self.positions, np.int64))  # a format may give a list

    @property
    def size(self) -> int:
        """The number of records."""
        return len(self.positions)

    def slice(self, start: int, end: int) -> "RawBatch":
        """The records from `start` up to `end`."""
        if start == 0 and end >= self.size:
            return self
        columns = {name: cells[start:end] for name, cells in self.columns.items()}
        faults = {row - start: cause for row, cause in self.faults.items() if start <= row < end}
        return replace(self, columns=columns, positions=self.positions[start:end], faults=faults)

    def take(self, rows: list[int]) -> "RawBatch":
        """The records with these numbers, in that order."""
        if rows == list(range(self.size)):
            return self
        columns = {name: _take(cells, rows) for name, cells in self.columns.items()}
        faults = {new: self.faults[old] for new, old in enumerate(rows) if old in self.faults}
        return replace(self, columns=columns, positions=self.positions[rows], faults=faults)


def row_count(columns: Columns) -> int:
    """The length of the columns, or 0 if there is none."""
    return len(next(iter(columns.values()), ()))


def _take(cells: Cells, rows: list[int]) -> Cells:
    if isinstance(cells, list):
        return [cells[row] for row in rows]
    if cells.type in (pa.string_view(), pa.binary_view()):  # Arrow cannot take from these
        cells = cells.cast(pa.string() if cells.type == pa.string_view() else pa.binary())
    return cells.take(pa.array(rows, pa.int64()))
