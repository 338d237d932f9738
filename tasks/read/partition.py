"""The nouns of reading: a partition is some pieces of files, and a format reads a piece as rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

import pyarrow as pa

from tokenmill.tasks.arrays import Ints
from tokenmill.tasks.files import File
from tokenmill.tasks.read.request import Request
from tokenmill.tasks.room import Room
from tokenmill.tasks.units import MiB

BATCH_BYTES = 1 * MiB
BATCH_ROWS = 16_384  # a row costs some 200 bytes of Python objects, however short its text
SAMPLE_ROWS, SAMPLE_BYTES = 1000, 4 * MiB

LONGEST_RECORD_BYTES = 256 * MiB
TOO_LONG = f"the record is over the limit of {LONGEST_RECORD_BYTES // MiB} MiB. Split it into smaller records"
BLANK = "blank"  # as a fault: a line that is no record, and counts as empty

Cells: TypeAlias = list[Any] | pa.Array | pa.ChunkedArray


@dataclass(frozen=True)
class Piece:
    """A range of one file, in the format's own unit. With no end, it runs to the end of the file."""

    file: File
    size: int  # in bytes of the file
    start: int = 0
    end: int | None = None
    keys: tuple[Any, ...] = ()  # for formats that are ranged by key


@dataclass(frozen=True)
class Partition:
    index: int
    pieces: tuple[Piece, ...]
    limit: int | None = None  # read only this many records

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)

    @property
    def paths(self) -> list[str]:
        return [piece.file.path for piece in self.pieces]

    def __str__(self) -> str:
        others = f" and {len(self.pieces) - 1:,} more files" if len(self.pieces) > 1 else ""
        return f"partition {self.index} ({self.pieces[0].file.path}{others})"


@dataclass(frozen=True)
class Rows:
    """A run of records as a format gives them: about BATCH_BYTES, or one long record."""

    columns: Mapping[str, Cells]
    positions: Ints
    done_bytes: int  # of the piece, so far
    faults: Mapping[int, str] = field(default_factory=dict)  # row -> the cause and the remedy
    unit: str = "byte"  # of the positions


@dataclass(frozen=True)
class Head:
    """What the start of a file shows."""

    columns: Mapping[str, pa.DataType] | None  # None if it has no record to tell by
    notes: tuple[str, ...] = ()
    is_sparse: bool = False  # a record may lack a field, so a kept one need not be in every file


class Format(Protocol):
    """A module that reads one format."""

    def head(self, file: File, request: Request) -> Head: ...

    def split(self, file: File, request: Request, size: int) -> Iterator[Piece]:
        """Pieces of about `size` bytes that hold each record once. They follow from the file and `size` alone."""

    def read(self, piece: Piece, request: Request, room: Room) -> Iterator[Rows]: ...

    def locate(self, piece: Piece, request: Request, positions: Sequence[int]) -> list[str]:
        """Positions in words, such as "line 12"."""


def locate_rows(piece: Piece, request: Request, positions: Sequence[int]) -> list[str]:
    """For formats whose positions count rows from 1."""
    return [f"row {position}" for position in positions]
