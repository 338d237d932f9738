"""Data in the caller's memory, as rows of bounded bytes. Nothing is converted whole, and nothing of theirs grows."""

import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.tasks.errors import InputError
from tokenmill.tasks.read.batches import bounded, size_of
from tokenmill.tasks.read.cells import plain_type, type_of
from tokenmill.tasks.read.objects import arrow_field, arrow_fields, field_of, fields_of
from tokenmill.tasks.read.partition import BATCH_BYTES, BATCH_ROWS, SAMPLE_ROWS, Cells, Rows
from tokenmill.tasks.read.plan import with_kept_types
from tokenmill.tasks.read.request import Request
from tokenmill.tasks.read.tables import PLACE, Columns, is_column, is_frame, slices_of

MEMORY = "<memory>"

# The iterators that earlier calls have read from. Of those that allow no weak reference, only the last is kept.
_begun: weakref.WeakSet[Any] = weakref.WeakSet()
_last_begun: deque[Any] = deque(maxlen=1)


def read_memory(source: Any, request: Request) -> tuple[Request, Iterator[Rows]]:
    """Check the columns and type the kept ones by the first rows, which are not lost."""
    if isinstance(source, Iterator):
        _claim(source)
    runs = _runs_of(source, request)
    if (first := next(runs, None)) is None:
        raise InputError(f"{PLACE} has no records. If it is an iterator, pass a fresh one.")
    types = _types_of(first)
    request.require_columns(PLACE, types)

    def rows() -> Iterator[Rows]:
        count = 0
        for columns in chain([first], runs):
            yield from map(_detached, bounded({name: _pick(columns, name) for name in request.columns}, count, 0))
            count += len(next(iter(columns.values())))

    return with_kept_types(request, [types]), rows()


def _claim(iterator: Iterator[Any]) -> None:
    """A call that failed has used up the start of its iterator, and a second would lose that in silence."""
    if any(iterator is other for other in (*_begun, *_last_begun)):
        raise InputError("An earlier call has already read from this iterator, so its start is gone. Pass a fresh one.")
    try:
        _begun.add(iterator)
    except TypeError:
        _last_begun.append(iterator)


def _runs_of(source: Any, request: Request) -> Iterator[Columns]:
    if is_column(source) or is_frame(source) or isinstance(source, Mapping):
        return slices_of(source, request)
    if isinstance(source, Iterable) and not isinstance(source, bytes | set | frozenset):
        return _runs_of_items(source, request)
    raise InputError(
        f"A {type(source).__name__} is no input. Pass paths, a frame, a series, a dict of columns or an iterator."
    )


def _runs_of_items(items: Iterable[Any], request: Request) -> Iterator[Columns]:
    """An item is a text, a record as a dict, a list of either, or a frame or a series of many."""
    records: list[Mapping[str, Any]] = []
    size = 0
    for item in items:
        if type(item) not in (str, dict, list) and (is_column(item) or is_frame(item)):
            yield from [_columns_of(records)] if records else []
            yield from slices_of(item, request)
            records, size = [], 0
            continue
        for record in item if isinstance(item, list) else [item]:
            # A copy, since a generator may fill one dict again and again.
            records.append(dict(record) if isinstance(record, Mapping) else {request.text_columns[0]: record})
            size += size_of(record)
            if size >= BATCH_BYTES or len(records) >= BATCH_ROWS:
                yield _columns_of(records)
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
    return cells if outer == name else [field_of({outer: cell}, name) for cell in cells]


def _plain(cell: Any) -> Any:
    return cell.tolist() if isinstance(cell, np.generic | np.ndarray) else cell


def _detached(rows: Rows) -> Rows:
    """Arrow would leave a UTF-8 copy inside each of the caller's strings, for as long as they live."""

    def copies(cells: list[Any]) -> list[Any]:
        return [(cell + " ")[:-1] if isinstance(cell, str) and not cell.isascii() else _plain(cell) for cell in cells]

    columns = {name: copies(cells) if isinstance(cells, list) else cells for name, cells in rows.columns.items()}
    return replace(rows, columns=columns)
