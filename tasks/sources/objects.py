"""Nested fields by dotted name, in Python objects and in Arrow structs. A name that itself has a dot comes first.

A number in a dotted name is a place in a list, as in `output.0`, and counts from the end if it is negative.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.tasks.sources.cells import canonical_arrow_type
from tokenmill.tasks.sources.partition import Cells, Columns

LISTED_DEPTH = 8
INDEX = re.compile(r"\.(-?[0-9]{1,9})(?=\.|$)")


def flatten_fields(record: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each field of a record and of the dicts nested in it, as its dotted name and its value."""
    for name, value in record.items():
        yield f"{prefix}{name}", value
        if isinstance(value, dict) and prefix.count(".") < LISTED_DEPTH:
            yield from flatten_fields(value, f"{prefix}{name}.")


def get_nested_field(record: Any, name: str) -> Any:
    """The value of a record's field by its dotted name, or None if it is missing."""
    if isinstance(record, list | tuple | np.ndarray) and (index := INDEX.match(f".{name}")):
        item = record[place] if -len(record) <= (place := int(index[1])) < len(record) else None
        return get_nested_field(item, inner) if (inner := name[index.end() :]) else item
    if not isinstance(record, Mapping):
        return None
    if name in record:
        return record[name]
    outer, dot, inner = name.partition(".")
    return get_nested_field(record.get(outer), inner) if dot else None


def arrow_field_types(fields: Iterable[pa.Field], prefix: str = "") -> dict[str, pa.DataType]:
    """The plain type of each Arrow field and of those nested in structs, by dotted name."""
    types = {}
    for field in fields:
        types[prefix + field.name] = canonical_arrow_type(field.type)
        if pa.types.is_struct(field.type):
            types |= arrow_field_types(field.type, f"{prefix}{field.name}.")
    return types


def get_arrow_field(columns: Mapping[str, pa.Array], name: str) -> Cells:
    """A column, or a field nested in one, by its dotted name. It must exist, but for what lies in a list."""
    if name in columns:
        return columns[name]
    outer = max((column for column in columns if name.startswith(f"{column}.")), key=len)
    struct = columns[outer]
    if name not in arrow_field_types([pa.field(outer, struct.type)]):
        return [get_nested_field({outer: cell}, name) for cell in struct.to_pylist()]
    return get_arrow_field(dict(zip(struct.type.names, struct.flatten(), strict=True)), name[len(outer) + 1 :])


def find_column(columns: Columns, name: str) -> Cells | None:
    """A column, or a field that is nested in one. None if there is neither."""
    if name in columns:
        return columns[name]
    outer = next((column for column in columns if name.startswith(f"{column}.")), None)
    if outer is None:
        return None
    cells = columns[outer]
    if isinstance(cells, list):
        return [get_nested_field({outer: cell}, name) for cell in cells]
    fields = arrow_field_types([pa.field(outer, cells.type)])
    return get_arrow_field({outer: cells}, name) if name in fields or INDEX.split(name)[0] in fields else None


def find_column_ignoring_case(columns: Columns, name: str) -> Cells | None:
    """`find_column`, or else the only column with that name in another case, as a CSV header may have it."""
    if (cells := find_column(columns, name)) is not None:
        return cells
    alike = [column for column in columns if column.casefold() == name.strip().casefold()]
    return columns[alike[0]] if len(alike) == 1 else None


def select_arrow_columns(batch: pa.RecordBatch, names: Iterable[str]) -> dict[str, Cells]:
    """The named columns or nested fields of a batch."""
    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
    return {name: get_arrow_field(columns, name) for name in names}


def is_nested(cells: Cells) -> bool:
    """Whether these are nested values of Arrow's, or those that pandas has made of them, whose lists are arrays."""
    if isinstance(cells, list):
        return any(isinstance(cell, np.ndarray) and cell.dtype == object for cell in cells)
    return bool(pa.types.is_nested(cells.type))
