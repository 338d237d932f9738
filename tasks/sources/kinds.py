"""The table of record streams. A new one is one module in this folder and one line here."""

from importlib import import_module
from typing import Any, NamedTuple, cast

from tokenmill.tasks.sources.protocol import RecordStream

MEMORY = "<memory>"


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

# The first that accepts an object reads it. IN_MEMORY accepts everything, so it stays last.
STREAMS = (
    StreamKind("sql.query", "<query>", "The query"),
    IN_MEMORY,
)


def find_stream_kind(data: Any) -> StreamKind:
    """The first kind of stream that accepts this object."""
    return next(kind for kind in STREAMS if kind.load().accepts(data))
