"""Read a record stream: turn its dicts of columns into raw batches, and type its columns."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import pyarrow as pa

from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.sources.batches import columns_to_raw_batches
from tokenmill.tasks.sources.cells import canonical_arrow_type, infer_arrow_type, numpy_to_python, python_types
from tokenmill.tasks.sources.in_memory import detect_library
from tokenmill.tasks.sources.objects import arrow_field_types, find_column, flatten_fields
from tokenmill.tasks.sources.partition import SAMPLE_ROWS, Cells, Columns, RawBatch, row_count
from tokenmill.tasks.sources.protocol import StreamKind
from tokenmill.tasks.sources.request import ReadRequest


class OpenStream:
    """A Python object that is read as a record stream. Its first records are looked at now, to check the columns."""

    def __init__(self, kind: StreamKind, data: Any, request: ReadRequest) -> None:
        self.kind, self.data, self._request = kind, data, request
        self._peeked = deque[RawBatch]()
        self._rest: Iterator[RawBatch] | None
        self.types, self._rest = self._start()

    def batches(self) -> Iterator[RawBatch]:
        """All the records. A later call reads the object again, which an iterator does not allow."""
        peeked, rest = self._peeked, self._rest or self._start()[1]
        self.close()
        return chain((peeked.popleft() for _ in range(len(peeked))), rest)  # so that each is freed once it is used

    def peek(self) -> Iterator[RawBatch]:
        """The first records. Those that are drawn stay in memory, and `batches` gives them again."""
        self._rest = self._rest or self._start()[1]
        yield from list(self._peeked)
        for batch in self._rest:
            self._peeked.append(batch)
            yield batch

    def close(self) -> None:
        """Give up the reading that has been begun, and with it any connection."""
        self._peeked, self._rest = deque(), None

    def _start(self) -> tuple[dict[str, pa.DataType], Iterator[RawBatch]]:
        request, parts = self._request, self.kind.load().read(self.data, self._request)
        if (first := next(parts, None)) is None:
            raise InputError(f"{self.kind.subject} has no records.", "If it is an iterator, pass a fresh one.")
        types = column_types(first)
        request.require_columns(self.kind.subject, types)
        batches = raw_batches(_starting_with([first], parts), request)
        if request.reads_objects and detect_library(self.data) == "datasets":  # its dicts are made from Arrow
            batches = map(partial(replace, has_filled_nulls=True), batches)
        return types, batches


def raw_batches(parts: Iterator[Columns], request: ReadRequest) -> Iterator[RawBatch]:
    """The wanted columns, in batches of bounded bytes whose rows are numbered from 1."""
    done = 0
    for columns in parts:
        if count := row_count(columns):
            wanted = {name: _column_or_nulls(columns, name) for name in request.wanted(columns)}
            for batch in columns_to_raw_batches(wanted, request, done, 0):
                yield replace(_copy_user_strings(batch, request), present=tuple(columns))
        done += count


def column_types(columns: Columns) -> dict[str, pa.DataType]:
    """The type of each column and of each field nested in one, judged by the first rows."""
    types: dict[str, pa.DataType] = {}
    for name, cells in columns.items():
        if not isinstance(cells, list):
            types |= arrow_field_types([pa.field(name, canonical_arrow_type(cells.type))])
            continue
        values: dict[str, list[Any]] = {name: []}
        for cell in cells[:SAMPLE_ROWS]:
            for field, value in flatten_fields({name: numpy_to_python(cell)}):
                values.setdefault(field, []).append(value)
        types |= {field: infer_arrow_type(found) for field, found in values.items()}
    return types


def _starting_with(first: list[Columns], rest: Iterator[Columns]) -> Iterator[Columns]:
    """Unlike `chain`, this lets go of the first part once it is handed on."""
    yield first.pop()
    yield from rest


def _column_or_nulls(columns: Columns, name: str) -> Cells:
    cells = find_column(columns, name)
    return [None] * row_count(columns) if cells is None else cells


def _copy_user_strings(batch: RawBatch, request: ReadRequest) -> RawBatch:
    """Arrow would leave a UTF-8 copy inside each of the caller's strings, for as long as they live."""

    def copies(cells: list[Any]) -> Cells:
        if request.takes_arrow:
            with suppress(TypeError, UnicodeError):  # unless all are valid strings, they are judged one by one later
                return pa.array(list(map(str.encode, cells)), pa.binary()).view(pa.string())
        elif python_types(cells) == {str}:
            return [cell if cell.isascii() else (cell + " ")[:-1] for cell in cells]
        return [
            (cell + " ")[:-1] if isinstance(cell, str) and not cell.isascii() else numpy_to_python(cell)
            for cell in cells
        ]

    columns = {name: copies(cells) if isinstance(cells, list) else cells for name, cells in batch.columns.items()}
    return replace(batch, columns=columns)
