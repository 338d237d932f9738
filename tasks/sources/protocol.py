"""What the module of a file format or of a record stream provides, and the table of the streams."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple, Protocol, cast

import pyarrow as pa

from tokenmill.tasks.common.memory import TaskMemory
from tokenmill.tasks.io.files import File
from tokenmill.tasks.sources.partition import Columns, Piece, RawBatch
from tokenmill.tasks.sources.request import ReadRequest

MEMORY = "<memory>"


@dataclass(frozen=True)
class FileHead:
    """What the start of a file shows."""

    columns: Mapping[str, pa.DataType] | None  # None if it has no record to tell by
    notes: tuple[str, ...] = ()  # warnings for the user
    is_sparse: bool = False  # a record may lack a field, so a kept one need not be in every file


class PieceReader(Protocol):
    """The half of a file format that runs on the workers."""

    def read(self, piece: Piece, request: ReadRequest, memory: TaskMemory) -> Iterator[RawBatch]:
        """The piece's records, with the columns of `request.wanted(...)`, about BATCH_BYTES at a time."""

    def locate(self, piece: Piece, request: ReadRequest, positions: Sequence[int]) -> list[str]:
        """The positions of bad records in words, such as "line 12"."""


class Format(PieceReader, Protocol):
    """A module that reads one file format. The driver calls `head` and `split`, to plan the partitions."""

    def head(self, file: File, request: ReadRequest) -> FileHead:
        """The file's columns and their types, learnt from its start."""

    def split(self, file: File, request: ReadRequest, size: int) -> Iterator[Piece]:
        """Pieces of about `size` bytes that hold each record once. They follow from the file and `size` alone."""


class RecordStream(Protocol):
    """A module that reads one kind of Python object. The driver reads it, and spools the records to the workers.

    If the object has a string named `identity`, a `stream` refuses a state that was saved with another.
    """

    def accepts(self, data: Any) -> bool:
        """Whether this module reads that object."""

    def read(self, data: Any, request: ReadRequest) -> Iterator[Columns]:
        """The records as dicts of columns, about BATCH_BYTES at a time, and the same for the same data."""


def locate_rows(piece: Piece, request: ReadRequest, positions: Sequence[int]) -> list[str]:
    """`Format.locate` for formats whose positions count rows from 1."""
    return [f"row {position}" for position in positions]


class StreamKind(NamedTuple):
    """A Python object that the driver reads from start to end: its module in this folder, and how it is named."""

    module: str
    path: str  # stands for a file's path in receipts and in the list of bad records
    subject: str  # starts a sentence about it
    keeps_empty: bool = False  # the default of --on-empty

    def load(self) -> RecordStream:
        """Import the module."""
        return cast(RecordStream, import_module(f"{__package__}.{self.module}"))


# Rows of data in memory usually have to stay in line with labels that are kept elsewhere.
IN_MEMORY = StreamKind("in_memory", MEMORY, "The data in memory", keeps_empty=True)

# A new kind is one module in this folder and one line here.
# The first that accepts an object reads it. IN_MEMORY accepts everything, so it stays last.
STREAMS = (
    StreamKind("sql.query", "<query>", "The query"),
    IN_MEMORY,
)


def find_stream_kind(data: Any) -> StreamKind:
    """The first kind of stream that accepts this object."""
    return next(kind for kind in STREAMS if kind.load().accepts(data))
