"""From a cursor's rows to columns of bounded bytes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tokenmill.tasks.sources.batches import size_of
from tokenmill.tasks.sources.partition import BATCH_BYTES, BATCH_ROWS, Columns

BUFFERED_ROWS = 256  # that a server sends at a time, if nobody knows how long they are

Row = Sequence[Any] | Mapping[str, Any]


def in_parts(names: list[str], rows: Iterable[Row]) -> Iterator[Columns]:
    """The rows, a batch at a time. The last may be empty, so that a result with no rows still has its columns."""
    part: list[tuple[Any, ...]] = []
    size = 0
    for row in rows:
        cells = tuple(row.values() if isinstance(row, Mapping) else row)
        part.append(cells)
        size += size_of(cells)
        if size >= BATCH_BYTES or len(part) == BATCH_ROWS:
            yield _as_columns(names, part)
            part, size = [], 0
    yield _as_columns(names, part)


def _as_columns(names: list[str], rows: list[tuple[Any, ...]]) -> Columns:
    return {name: [row[place] for row in rows] for place, name in enumerate(names)}
