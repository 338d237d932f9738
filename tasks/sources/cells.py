"""Turn the cells that formats give into Arrow columns of one fixed type, or say why a cell does not fit."""

import datetime
import decimal
import math
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from tokenmill.tasks.common.errors import RecordError, RecordFault
from tokenmill.tasks.config.formats import ROLE_FIELDS
from tokenmill.tasks.sources.partition import Cells

Faults = dict[int, RecordFault]

NOT_UNICODE = RecordFault(
    "is not valid UTF-8", "Name the file's --encoding (Excel's is often cp1252), or fix the record"
)
HALF_A_PAIR = RecordFault("holds half of a surrogate pair, which is no character", "Fix the record")

LIST_DEPTH = 4  # deeper lists are kept as JSON text

_STRINGS = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view())
_SCALARS = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string(), bytes: pa.binary()}
ARROW_REFUSALS = (pa.ArrowException, UnicodeError, OverflowError)


class CellError(RecordError):
    """A cell does not fit its column. The cause continues a sentence that starts with the column's name."""


def canonical_arrow_type(kind: pa.DataType) -> pa.DataType:
    """The type that a kept column is written as, whatever its layout in memory."""
    if pa.types.is_dictionary(kind):
        return canonical_arrow_type(kind.value_type)
    if kind in _STRINGS:
        return pa.string() if kind in _STRINGS[:3] else pa.binary()
    return widen_dictionaries(kind)


def widen_dictionaries(kind: pa.DataType) -> pa.DataType:
    """The type with indices of at least 32 bits. Narrower ones overflow when batches with other values are joined."""
    if pa.types.is_dictionary(kind) and kind.index_type.bit_width < 32:
        return pa.dictionary(pa.int32(), kind.value_type, kind.ordered)
    given = list(map(kind.field, range(kind.num_fields)))
    if (fields := [field.with_type(widen_dictionaries(field.type)) for field in given]) == given:
        return kind
    if pa.types.is_struct(kind):
        return pa.struct(fields)
    if pa.types.is_map(kind):
        return pa.map_(*fields[0].type)
    return pa.large_list(*fields) if pa.types.is_large_list(kind) else pa.list_(*fields, getattr(kind, "list_size", -1))


def to_canonical_array(array: pa.Array) -> pa.Array:
    """The array in its `canonical_arrow_type`."""
    kind = canonical_arrow_type(array.type)
    # A slice of a large array may lie past where 32-bit offsets reach, so it is copied to the start.
    return array if array.type == kind else pa.concat_arrays([array]).cast(kind)


def numpy_to_python(cell: Any) -> Any:
    """A value with every NumPy array and number in it replaced by Python's own."""
    if isinstance(cell, (np.generic, np.ndarray)):  # a union would be built anew for each cell
        return numpy_to_python(cell.tolist()) if cell.dtype == object else cell.tolist()
    if isinstance(cell, dict):
        return {name: numpy_to_python(item) for name, item in cell.items()}
    if isinstance(cell, list) and cell and type(cell[0]) not in (int, float, str):  # spares long lists of ids
        return [numpy_to_python(item) for item in cell]
    return cell


def python_types(cells: Iterable[Any]) -> set[type]:
    """The Python types of some cells. It is quick, so that a column of plain texts can skip the loops for others."""
    return set(map(type, cells))


def infer_arrow_type(values: Iterable[Any], depth: int = 0) -> pa.DataType:
    """The type for a column of Python values. Objects and mixed values are kept as JSON text, which loses nothing."""
    values = [value for value in values if value is not None]
    kinds = python_types(values)
    if not kinds:
        return pa.null()
    if kinds == {list} and depth < LIST_DEPTH:
        items = infer_arrow_type((item for value in values for item in value), depth + 1)
        return pa.list_(pa.string() if items == pa.null() else items)
    if kinds == {int, float}:
        return pa.float64()
    if kinds == {int} and not all(-(2**63) <= value < 2**63 for value in values):
        return pa.uint64() if all(0 <= value < 2**64 for value in values) else pa.string()
    if len(kinds) == 1 and isinstance(values[0], datetime.date | datetime.time):
        return pa.array(values[:1]).type
    return _SCALARS.get(kinds.pop(), pa.string()) if len(kinds) == 1 else pa.string()


def as_text(name: str, cells: Cells, faults: Faults) -> pa.StringArray:
    """Convert cells to strings, entering those that do not fit in `faults`.

    Null becomes the empty string, and a number its digits.
    """
    array = _convert_column(name, cells, pa.string(), cell_to_utf8, faults)
    return array.fill_null("") if array.null_count else array


def convert_kept_column(name: str, cells: Cells, kind: pa.DataType, faults: Faults) -> pa.Array:
    """Convert the cells of a kept column to its type.

    One that does not fit becomes null, and is entered in `faults`.
    """
    return _convert_column(name, cells, kind, partial(_convert_kept_cell, kind), faults)


def _convert_column(
    name: str, cells: Cells, kind: pa.DataType, convert: Callable[[Any], Any], faults: Faults
) -> pa.Array:
    with suppress(*ARROW_REFUSALS):
        if isinstance(cells, list):
            # Arrow checks strings, but would round 1.5 to fit an integer.
            if kind == pa.string() or (kind == pa.int64() and python_types(cells) == {int}):
                return pa.array(cells, kind)
        elif _is_castable(cells.type, kind):
            # A slice of a large array may lie past where 32-bit offsets reach, so it is copied to the start.
            array = (cells if cells.type == kind else pa.concat_arrays([cells])).cast(kind)
            if (cells.type, kind) != (pa.binary(), pa.string()):  # that cast has just checked it
                array.validate(full=True)  # Parquet readers let invalid UTF-8 through
            return array
    return pa.array(convert_each(name, cells, convert, faults), kind)


def convert_each(
    name: str, cells: Cells, convert: Callable[[Any], Any], faults: Faults, empty: Any = None
) -> list[Any]:
    """Convert the cells one by one. A null becomes `empty`, and so does a cell that fails, whose fault is noted."""
    values = []
    for row, cell in enumerate(python_cells(cells)):
        try:
            values.append(empty if cell is None else convert(cell))
        except CellError as error:
            faults.setdefault(row, error.fault.about(repr(name)))
            values.append(empty)
    return values


def _is_castable(given: pa.DataType, kind: pa.DataType) -> bool:
    """Whether a cast loses nothing. Arrow would drop the fields of a struct that `kind` lacks."""
    if pa.types.is_struct(given) and pa.types.is_struct(kind):
        return all(field.name in kind.names and _is_castable(field.type, kind[field.name].type) for field in given)
    return bool(canonical_arrow_type(given) == kind or (kind == pa.string() and given in _STRINGS))


def _is_same(stored: Any, cell: Any) -> bool:
    """Whether a value came through Arrow unchanged, but for nulls in the fields that it lacked."""
    if isinstance(stored, dict) and isinstance(cell, dict):
        return all(_is_same(stored.get(name), cell.get(name)) for name in stored.keys() | cell.keys())
    if isinstance(stored, list) and isinstance(cell, list):
        return len(stored) == len(cell) and all(map(_is_same, stored, cell))
    return bool(stored == cell or stored != stored)  # NaN is equal to nothing


def python_cells(cells: Cells) -> list[Any]:
    """The cells as Python values. Arrow's strings come as bytes, since they may not be valid UTF-8."""
    if isinstance(cells, list):
        return cells
    values: list[Any] = (
        cells.cast(pa.large_binary()) if canonical_arrow_type(cells.type) == pa.string() else cells
    ).to_pylist()
    return values


def join_strings(cell: Any) -> str:
    """All the text in a cell, which may be a list or a conversation. What is not valid UTF-8 is replaced."""
    if isinstance(cell, dict):
        return "\n".join(filter(None, (join_strings(item) for name, item in cell.items() if name not in ROLE_FIELDS)))
    if isinstance(cell, list | tuple):
        gap = " " if python_types(cell) <= {str} else "\n"
        return gap.join(filter(None, map(join_strings, cell)))
    if isinstance(cell, bytes | bytearray):
        return cell.decode(errors="replace")
    return "" if cell is None else str(cell).encode(errors="replace").decode()


def cell_to_utf8(cell: Any) -> bytes:
    """One cell as UTF-8. Raises CellError if it is no text, number or date."""
    try:
        match cell:
            case str():
                return cell.encode()
            case bytes() | bytearray():
                cell.decode()
                return bytes(cell)
            case bool():
                return b"true" if cell else b"false"
            case float() if math.isnan(cell):  # how pandas spells null
                return b""
            case int() | float() | decimal.Decimal() | datetime.date() | datetime.time() | uuid.UUID():
                return str(cell).encode()
    except UnicodeError as error:
        raise CellError(*(HALF_A_PAIR if isinstance(error, UnicodeEncodeError) else NOT_UNICODE)) from None
    if isinstance(cell, dict):
        raise CellError("holds an object where text should be", "Name one of its fields, as in --text outer.inner")
    raise CellError(f"holds a {type(cell).__name__} where text should be", "Name a column of text, or fix the record")


def _convert_kept_cell(kind: pa.DataType, cell: Any) -> Any:
    if cell is None:
        return None
    if pa.types.is_list(kind) and isinstance(cell, list):
        return [_convert_kept_cell(kind.value_type, item) for item in cell]
    if kind == pa.string() and not isinstance(cell, list | dict):
        return cell_to_utf8(cell)
    if type(cell) is int and kind == pa.int64() and -(2**63) <= cell < 2**63:
        return cell
    with suppress(*ARROW_REFUSALS, TypeError, ValueError):
        if kind == pa.string():
            return orjson.dumps(cell, default=str)
        stored = pa.scalar(cell, kind).as_py()
        if _is_same(stored, cell):
            return stored
    raise CellError(
        f"holds {cell!r:.60}, but the first records make it a column of {kind}", "Fix the record, or do not --keep it"
    )
