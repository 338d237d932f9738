"""Data in the caller's memory, as a record stream: iterables, and the frames and series of other libraries.

Nothing is converted whole, nothing of the caller's grows, and none of those libraries is imported.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.tasks.common.errors import InputError, quote_names
from tokenmill.tasks.sources.batches import estimate_size, estimate_text_sizes
from tokenmill.tasks.sources.cells import python_types
from tokenmill.tasks.sources.partition import BATCH_BYTES, BATCH_ROWS, Cells, Columns
from tokenmill.tasks.sources.protocol import IN_MEMORY
from tokenmill.tasks.sources.request import ReadRequest

# The iterators that earlier calls have read from. Of those that allow no weak reference, only the last is kept.
_begun: weakref.WeakSet[Any] = weakref.WeakSet()
_last_begun: deque[Any] = deque(maxlen=1)

PLACE = IN_MEMORY.subject
LIBRARIES = ("pandas", "polars", "datasets", "pyarrow")
COPIED_ROWS = 256  # at a time, from a column whose slices are copies


def accepts(data: Any) -> bool:
    """Accept everything that no other source takes, so that `read` can say why it is no input."""
    return True


def read(data: Any, request: ReadRequest) -> Iterator[Columns]:
    """The records of a frame, a series, a dict of columns or an iterable."""
    if isinstance(data, Iterator):
        _refuse_if_begun(data)
    if is_column(data) or is_frame(data) or isinstance(data, Mapping):
        return slice_table(data, request)
    if isinstance(data, Iterable) and not isinstance(data, bytes | set | frozenset):
        return items_to_columns(data, request)
    raise InputError(
        f"A {type(data).__name__} is no input.", "Pass paths, a frame, a series, a dict of columns or an iterator."
    )


def _refuse_if_begun(iterator: Iterator[Any]) -> None:
    """Refuse an iterator that was read before.

    A call that failed has used up its start, and a second call would silently lose those records.
    """
    if any(iterator is other for other in (*_begun, *_last_begun)):
        raise InputError(
            "An earlier call has already read from this iterator, so its start is gone.", "Pass a fresh one."
        )
    try:
        _begun.add(iterator)
    except TypeError:
        _last_begun.append(iterator)


def items_to_columns(items: Iterable[Any], request: ReadRequest) -> Iterator[Columns]:
    """The records in some items: texts, dicts, lists of either, frames or series."""
    held = _HeldRecords(request.bare_column)
    for item in items:
        if type(item) is list and python_types(item) == {str}:
            yield from held.add_texts(item)
        elif type(item) not in (str, dict, list) and (is_column(item) or is_frame(item)):
            yield from held.release()
            yield from slice_table(item, request)
        else:
            for record in item if isinstance(item, list) else [item]:
                if held.add(record):
                    yield from held.release()
    yield from held.release()


class _HeldRecords:
    """Gathers records until they make a batch. A record is a dict, or the bare cell of one column."""

    def __init__(self, bare_column: str) -> None:
        self._bare_column = bare_column
        self._records: list[Any] = []
        self._size = 0
        self._has_dicts = False

    def add(self, record: Any) -> bool:
        """Hold a record, and say whether the batch is full."""
        # A copy, since a generator may fill one dict again and again.
        self._records.append(dict(record) if isinstance(record, Mapping) else record)
        self._size += estimate_size(record)
        self._has_dicts |= type(self._records[-1]) is dict
        return self._is_full

    def add_texts(self, texts: list[str]) -> Iterator[Columns]:
        """The batches that `add` would fill with these texts, found with no loop over them."""
        start = 0
        while some := texts[start : start + BATCH_ROWS - len(self._records)]:
            totals = self._size + np.cumsum(estimate_text_sizes(some))
            count = min(int(np.searchsorted(totals, BATCH_BYTES)) + 1, len(some))
            self._records += some[:count]
            self._size, start = int(totals[count - 1]), start + count
            if self._is_full:
                yield from self.release()

    def release(self) -> Iterator[Columns]:
        """The batch so far, unless it is empty."""
        records, self._records, self._size = self._records, [], 0
        has_dicts, self._has_dicts = self._has_dicts, False
        if has_dicts:
            yield records_to_columns([one if type(one) is dict else {self._bare_column: one} for one in records])
        elif records:
            yield {self._bare_column: records}

    @property
    def _is_full(self) -> bool:
        return self._size >= BATCH_BYTES or len(self._records) >= BATCH_ROWS


def detect_library(value: Any) -> str:
    """Which of LIBRARIES a value's class comes from, if any."""
    modules = (kind.__module__.partition(".")[0] for kind in type(value).__mro__)
    return next((module for module in modules if module in LIBRARIES), "")


def is_frame(value: Any) -> bool:
    """Whether a value is a frame of any library. This asks its class, since asking a lazy frame makes it compute."""
    return hasattr(type(value), "columns") or (hasattr(type(value), "column_names") and isinstance(value, Sized))


def is_column(value: Any) -> bool:
    """Whether a value is a pandas or Polars series, or an Arrow or NumPy array."""
    is_series = detect_library(value) in ("pandas", "polars") and hasattr(type(value), "dtype")
    return is_series or isinstance(value, pa.Array | pa.ChunkedArray | np.ndarray)


def slice_table(table: Any, request: ReadRequest) -> Iterator[Columns]:
    """The wanted columns of a series, a dict of columns or a frame, as views of the caller's data."""
    if is_column(table):
        if len(request.text_columns) > 1 and not request.reads_all:
            raise InputError("A series is one column, but --text names several.", "Pass a frame or a dict of columns.")
        return _slices({request.bare_column: table}, request)
    if isinstance(table, Mapping):
        return _slices(table, request)
    if not (library := detect_library(table)) or not isinstance(table, Sized):
        raise InputError(
            f"tokenmill cannot read a {type(table).__module__.partition('.')[0]} {type(table).__name__}.",
            "Pass the files behind it, or a generator of its parts as pandas, Polars or Arrow frames.",
        )
    return _slices_of_frame(table, library, request)


def _slices_of_frame(frame: Any, library: str, request: ReadRequest) -> Iterator[Columns]:
    if library == "datasets":  # one that is shuffled or filtered copies the rows that it gives
        return (part for table in frame.with_format("arrow").iter(COPIED_ROWS) for part in slice_table(table, request))
    return _slices(_columns_of_frame(frame, request.reads), request)


def table_to_columns(table: Any) -> Columns:
    """All the columns of a dict of columns or a frame."""
    columns = table if isinstance(table, Mapping) else _columns_of_frame(table, lambda name: True)
    count = _common_length(columns)
    return {str(name): _slice(column, 0, count) for name, column in columns.items()}


def records_to_columns(records: Sequence[Mapping[str, Any]]) -> Columns:
    """Dicts as columns. A field that a record lacks is null."""
    names = dict.fromkeys(name for record in records for name in record) or {"": None}
    return {str(name): [record.get(name) for record in records] for name in names}


def _columns_of_frame(frame: Any, is_wanted: Callable[[str], bool]) -> dict[Any, Any]:
    names = list(frame.schema.names if detect_library(frame) == "pyarrow" else frame.columns)
    if twice := [name for name in dict.fromkeys(names) if names.count(name) > 1 and is_wanted(str(name))]:
        raise InputError(f"The frame has several columns named {quote_names(twice)}.", "Rename all but one.")
    return {name: frame[name] for name in names if names.count(name) == 1}


def _slices(columns: Mapping[Any, Any], request: ReadRequest) -> Iterator[Columns]:
    wanted = {
        str(name): column
        for name, column in columns.items()
        if (request.inspects if is_column(column) or isinstance(column, list) else request.reads)(str(name))
    }
    nested = [name for name in request.columns if name.startswith(tuple(f"{outer}." for outer in wanted))]
    request.require_columns(PLACE, [*map(str, columns), *nested])
    count = _common_length(wanted)
    step = BATCH_ROWS if all(map(_slices_are_views, wanted.values())) else COPIED_ROWS
    for start in range(0, count, step):
        yield {name: _slice(column, start, start + step) for name, column in wanted.items()}


def _common_length(columns: Mapping[Any, Any]) -> int:
    for name, column in columns.items():
        if isinstance(column, str | bytes | Mapping | set) or not isinstance(column, Sized) or is_frame(column):
            raise InputError(f"The column {name!r} is a {type(column).__name__}.", "Pass a series, an array or a list.")
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise InputError(f"The columns differ in length: {lengths}.", "Pass one value for each row in all of them.")
    return max(lengths.values(), default=0)


def _slices_are_views(column: Any) -> bool:
    if isinstance(column, np.ndarray):
        return column.dtype.kind not in "SUT"
    return is_column(column) or isinstance(column, list | tuple | range)


def _slice(column: Any, start: int, end: int) -> Cells:
    if detect_library(column) == "pandas":
        part = column.array[start:end]
        if part.dtype.kind != "O" or getattr(part.dtype, "storage", "") == "pyarrow":
            return pa.array(part, from_pandas=True)
        return [None if absent else cell for cell, absent in zip(part.tolist(), part.isna(), strict=True)]
    part = column[start:end]
    if detect_library(column) == "polars":
        import polars

        return part.to_arrow(compat_level=polars.CompatLevel.newest())  # the older layouts are copies
    if isinstance(part, np.ndarray):
        return pa.array(part) if part.dtype.kind in "biufM" and part.ndim == 1 else part.tolist()
    return part if isinstance(part, pa.Array | pa.ChunkedArray) else list(part)
