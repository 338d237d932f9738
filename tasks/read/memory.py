"""Data in the caller's memory, as rows of bounded bytes: frames, series, tables, dicts of columns and iterators.

Nothing is converted whole, and the caller's objects do not grow. No frame library is imported here.
"""

from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.tasks.errors import InputError, listing
from tokenmill.tasks.read.batches import bounded
from tokenmill.tasks.read.cells import plain_type, type_of
from tokenmill.tasks.read.objects import arrow_field, arrow_fields, field_of, fields_of
from tokenmill.tasks.read.partition import BATCH_BYTES, BATCH_ROWS, SAMPLE_ROWS, Cells, Rows
from tokenmill.tasks.read.plan import with_kept_types
from tokenmill.tasks.read.request import Request

MEMORY = "<memory>"

Columns = Mapping[str, Cells]


def _library_of(value: Any) -> str:
    return next((name for kind in type(value).__mro__ if (name := kind.__module__.partition(".")[0]) in _FRAMES), "")


_FRAMES = ("pandas", "polars", "datasets", "pyarrow")


def _is_column(value: Any) -> bool:
    is_series = _library_of(value) in ("pandas", "polars") and not hasattr(value, "columns")
    return (is_series and hasattr(value, "dtype")) or isinstance(value, pa.Array | pa.ChunkedArray | np.ndarray)


def _is_table(value: Any) -> bool:
    return isinstance(value, Sized) and bool(_library_of(value)) and not isinstance(value, Mapping)


def read_memory(source: Any, request: Request) -> tuple[Request, Iterator[Rows]]:
    """Check the columns and type the kept ones by the first rows, which are not lost."""
    runs = _runs_of(source, request)
    first = next(runs, None)
    if first is None:
        # Most likely a generator that an earlier run used up, and its dataset should not be emptied.
        raise InputError("The data in memory has no records. If it is an iterator, pass a fresh one.")
    types = _types_of(first)
    request.require_columns("The data in memory", types)

    def rows() -> Iterator[Rows]:
        count = 0
        for columns in chain([first], runs):
            yield from bounded({name: _pick(columns, name) for name in request.columns}, count, 0)
            count += len(next(iter(columns.values())))

    return with_kept_types(request, [types]), rows()


def _runs_of(source: Any, request: Request) -> Iterator[Columns]:
    """Runs of rows, as views of the caller's data."""
    if _is_column(source):
        if len(request.text_columns) > 1:
            raise InputError("A series is one column, but --text names several. Pass a frame or a dict of columns.")
        return _slices({request.text_columns[0]: source}, request)
    if isinstance(source, Mapping):
        return _slices(source, request)
    if _is_table(source) and _library_of(source) == "datasets" and hasattr(source, "column_names"):
        # Few rows at a time, since a shuffled or filtered dataset copies them.
        tables = source.with_format("arrow").iter(256)
        return (run for table in tables for run in _runs_of(table, request))
    if _is_table(source) and _library_of(source) != "datasets":
        names = list(source.schema.names if _library_of(source) == "pyarrow" else source.columns)
        if twice := [name for name in request.columns if names.count(name) > 1]:
            raise InputError(f"The data in memory has several columns named {listing(twice)}. Rename all but one.")
        return _slices({name: source[name] for name in names if names.count(name) == 1}, request)
    if isinstance(source, Iterable) and not isinstance(source, bytes | set | frozenset):
        return _runs_of_items(source, request)
    raise InputError(
        f"A {type(source).__name__} is no input. Pass paths, a frame, a series, a dict of columns or an iterator."
    )


def _slices(columns: Mapping[Any, Any], request: Request) -> Iterator[Columns]:
    names = {str(name): column for name, column in columns.items()}
    wanted = {
        name: cells for name, cells in names.items() if any(f"{c}.".startswith(f"{name}.") for c in request.columns)
    }
    outer = [column for column in request.columns if any(f"{column}.".startswith(f"{name}.") for name in wanted)]
    request.require_columns("The data in memory", list(dict.fromkeys([*names, *outer])))
    for name, column in wanted.items():
        if isinstance(column, str | bytes | Mapping | set) or not isinstance(column, Sized) or _is_frame(column):
            raise InputError(f"The column {name!r} is a {type(column).__name__}. Pass a series, an array or a list.")
    lengths = {name: len(column) for name, column in wanted.items()}
    if len(set(lengths.values())) > 1:
        raise InputError(f"The columns differ in length: {lengths}. Pass one value for each row in all of them.")
    for start in range(0, max(lengths.values()), BATCH_ROWS):
        parts = {name: _slice(column, start, start + BATCH_ROWS) for name, column in wanted.items()}
        yield from _unchunked(parts)


def _is_frame(value: Any) -> bool:
    return hasattr(value, "column_names") or hasattr(value, "columns")


def _slice(column: Any, start: int, end: int) -> Cells | pa.ChunkedArray:
    if _library_of(column) == "pandas":
        part = column.array[start:end]
        if part.dtype.kind != "O" or getattr(part.dtype, "storage", "") == "pyarrow":
            return pa.array(part, from_pandas=True)
        return [None if absent else cell for cell, absent in zip(part.tolist(), part.isna(), strict=True)]
    part = column[start:end]
    if _library_of(column) == "polars":
        import polars

        return part.to_arrow(compat_level=polars.CompatLevel.newest())  # the older layouts are copies
    if isinstance(part, np.ndarray):
        return pa.array(part) if part.dtype.kind in "biufM" and part.ndim == 1 else part.tolist()
    return part if isinstance(part, pa.Array | pa.ChunkedArray) else list(part)


def _unchunked(columns: Mapping[str, Cells | pa.ChunkedArray]) -> Iterator[Columns]:
    """Cut where any column's chunks end, which copies nothing."""
    chunked = [cells for cells in columns.values() if isinstance(cells, pa.ChunkedArray)]
    ends = {int(end) for cells in chunked for end in np.cumsum([len(chunk) for chunk in cells.chunks])}
    start = 0
    for end in sorted((ends | {len(next(iter(columns.values())))}) - {0}):
        parts = {name: cells[start:end] for name, cells in columns.items()}
        yield {
            name: max(part.chunks, key=len) if isinstance(part, pa.ChunkedArray) else part
            for name, part in parts.items()
        }
        start = end


def _runs_of_items(items: Iterable[Any], request: Request) -> Iterator[Columns]:
    """An item is a text, a record as a dict, a list of either, or a frame or a series of many."""
    records: list[Mapping[str, Any]] = []
    size = 0
    for item in items:
        many = _is_column(item) or _is_table(item)
        for record in () if many else item if isinstance(item, list) else [item]:
            records.append(record if isinstance(record, Mapping) else {request.text_columns[0]: record})
            size += sum(len(cell) for cell in records[-1].values() if isinstance(cell, str | bytes))
            if size >= BATCH_BYTES or len(records) >= BATCH_ROWS:
                yield _columns_of(records)
                records, size = [], 0
        if many:
            yield from [_columns_of(records)] if records else []
            yield from _runs_of(item, request)
            records, size = [], 0
    if records:
        yield _columns_of(records)


def _columns_of(records: list[Mapping[str, Any]]) -> Columns:
    names = dict.fromkeys(name for record in records for name in record) or {"": None}
    return {str(name): [record.get(name) for record in records] for name in names}


def _types_of(columns: Columns) -> dict[str, pa.DataType]:
    types: dict[str, pa.DataType] = {}
    for name, cells in columns.items():
        if not isinstance(cells, list):
            types |= arrow_fields([pa.field(name, plain_type(cells.type))])
            continue
        values: dict[str, list[Any]] = {}
        for cell in cells[:SAMPLE_ROWS]:
            for field, value in fields_of({name: _plain(cell)}):
                values.setdefault(field, []).append(value)
        types |= {field: type_of(found) for field, found in values.items()}
    return types


def _pick(columns: Columns, name: str) -> Cells:
    outer = name if name in columns else next((column for column in columns if name.startswith(f"{column}.")), None)
    if outer is None:
        return [None] * len(next(iter(columns.values())))
    cells = columns[outer]
    if not isinstance(cells, list):
        return arrow_field({outer: cells}, name)
    if outer != name:
        cells = [field_of({outer: cell}, name) for cell in cells]
    return [cell if type(cell) is str and cell.isascii() else _detached(cell) for cell in cells]


def _plain(cell: Any) -> Any:
    return cell.tolist() if isinstance(cell, np.generic | np.ndarray) else cell


def _detached(cell: Any) -> Any:
    """Arrow would leave a UTF-8 copy inside each of the caller's strings, for as long as they live."""
    return (cell + " ")[:-1] if isinstance(cell, str) else _plain(cell)
