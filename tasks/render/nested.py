"""Converters for cells that hold lists and objects, which a CSV file or a database has as JSON text."""

from contextlib import suppress
from functools import partial
from typing import Any

import orjson
import pyarrow as pa

from tokenmill.tasks.chat.conversation import BadChat
from tokenmill.tasks.chat.messages import is_message
from tokenmill.tasks.chat.serialized import drop_nulls, parse_serialized
from tokenmill.tasks.sources.cells import (
    ARROW_REFUSALS,
    CellError,
    Faults,
    cell_to_utf8,
    convert_each,
    numpy_to_python,
    python_cells,
)
from tokenmill.tasks.sources.objects import is_nested
from tokenmill.tasks.sources.partition import Cells

TEXTS = pa.list_(pa.string())


def as_json(name: str, cells: Cells, faults: Faults) -> pa.StringArray:
    """Convert cells to JSON text. Text is taken to be that already, and null or an empty list becomes no text."""
    return pa.array(convert_each(name, cells, _cell_to_json, faults, b""), pa.string())


def as_text_or_messages(name: str, cells: Cells, faults: Faults) -> pa.StringArray:
    """Convert cells to text, and those that are messages to a JSON list."""
    return pa.array(convert_each(name, cells, partial(_cell_to_text_or_messages, name), faults, b""), pa.string())


def as_text_lists(name: str, cells: Cells, faults: Faults) -> pa.ListArray:
    """Convert cells to lists of texts. Null becomes the empty list, and a null in a list the empty text."""
    with suppress(*ARROW_REFUSALS):
        array = pa.array(cells) if isinstance(cells, list) else pa.concat_arrays([cells])
        items = array.type.value_type if pa.types.is_list(array.type) else None
        if items in (pa.string(), pa.int64()) and not array.null_count and not array.flatten().null_count:
            array.validate(full=True)
            return array.cast(TEXTS)
    return pa.array(convert_each(name, cells, _cell_to_texts, faults, []), TEXTS)


def drop_null_fields(cells: Cells) -> Cells:
    """Nested cells less their null fields. Arrow gives each object of a column all the fields that any has."""
    return list(map(drop_nulls, python_cells(cells))) if isinstance(cells, list) or is_nested(cells) else cells


def _cell_to_json(cell: Any) -> bytes:
    if not isinstance(cell, list | tuple | dict):
        cell = numpy_to_python(cell)
    if not isinstance(cell, list | tuple | dict):
        return b"" if cell is None else cell_to_utf8(cell)
    try:
        return orjson.dumps(cell, default=_numpy_to_python) if cell else b""
    except orjson.JSONEncodeError as error:
        raise CellError(f"cannot be written as JSON ({error})", "Fix the record") from None


def _numpy_to_python(value: Any) -> Any:
    """Convert for orjson the arrays and numbers of NumPy, which pandas puts in nested cells."""
    if not hasattr(value, "tolist"):
        raise TypeError
    return value.tolist()


def _cell_to_text_or_messages(name: str, cell: Any) -> bytes:
    cell = cell if isinstance(cell, str | list | dict) else numpy_to_python(cell)
    if isinstance(cell, list | tuple) and cell and not is_message(cell[0]):
        remedy = f"Name one of its items, as in {name}.0"
        raise CellError(f"holds {cell!r:.60}, which is neither text nor a list of messages", remedy)
    if isinstance(cell, dict) and not is_message(cell):
        raise CellError(
            "holds an object that is no message", f"Name one of its fields, as in {name}.{next(iter(cell), '')}"
        )
    return _cell_to_json([cell] if isinstance(cell, dict) else cell)


def _cell_to_texts(cell: Any) -> list[bytes]:
    items = numpy_to_python(cell)
    if isinstance(items, str | bytes | bytearray):
        with suppress(BadChat):
            items = parse_serialized(cell_to_utf8(items).decode(), "") if items.strip() else None
    if items is not None and not isinstance(items, list | tuple):
        shown = cell_to_utf8(cell).decode() if isinstance(cell, bytes | bytearray) else cell
        raise CellError(f"holds {shown!r:.60} where a list should be", "Write it as a JSON list")
    if any(isinstance(item, list | dict) for item in items or ()):
        raise CellError("holds lists or objects in its list, where texts should be", "Flatten it")
    return [b"" if item is None else cell_to_utf8(item) for item in items or ()]
