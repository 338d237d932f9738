"""From a cursor's rows to columns of bounded bytes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from tokenmill.tasks.sources.batches import estimate_size
from tokenmill.tasks.sources.partition import BATCH_BYTES, BATCH_ROWS, Columns

FETCHED_BYTES = 4 * BATCH_BYTES
BUFFERED_ROWS = 256  # the most that a server sends at a time, if nobody knows how long they are

Row = Sequence[Any] | Mapping[str, Any]


def fetch_rows(
    fetch: Callable[[int], Sequence[Row]], first: Sequence[Row] = (), most: int = BUFFERED_ROWS
) -> Iterator[Row]:
    """A cursor's rows, after the `first` ones. It asks for few at first, and then for as many as the longest allows."""
    rows, step, longest = first or fetch(1), 1, 1
    while rows:
        yield from rows
        if most > 1:
            longest = max(longest, *(estimate_size(_as_tuple(row)) for row in rows))
            step = min(2 * step, FETCHED_BYTES // longest + 1, most)
        rows = fetch(step)


def _as_tuple(row: Row) -> tuple[Any, ...]:
    return row if type(row) is tuple else tuple(row.values() if isinstance(row, Mapping) else row)


def rows_to_columns(names: list[str], rows: Iterable[Row]) -> Iterator[Columns]:
    """The rows, a batch at a time. The last may be empty, so that a result with no rows still has its columns."""
    part: list[tuple[Any, ...]] = []
    size = 0
    for row in rows:
        cells = _as_tuple(row)
        part.append(cells)
        size += estimate_size(cells)
        if size >= BATCH_BYTES or len(part) == BATCH_ROWS:
            yield _as_columns(names, part)
            part, size = [], 0
    yield _as_columns(names, part)


def _as_columns(names: list[str], rows: list[tuple[Any, ...]]) -> Columns:
    return {name: [row[place] for row in rows] for place, name in enumerate(names)}
