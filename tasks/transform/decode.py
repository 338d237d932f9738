"""Make a raw batch fit for the user's code: text as `str`, and the same columns in every batch."""

from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from tokenmill.tasks.sources.cells import NOT_UNICODE, Faults, plain_array, python_cells
from tokenmill.tasks.sources.partition import Cells, RawBatch


@dataclass(frozen=True)
class Decode:
    """The transform that decodes text. It drops no record, but one that is not valid UTF-8 becomes a bad one."""

    input_columns: tuple[str, ...]  # a batch of JSON may lack some, which are then filled with nulls
    reason = ""

    def apply(self, batch: RawBatch) -> RawBatch:
        """The same records, decoded."""
        faults: Faults = {}
        columns: dict[str, Cells] = {name: [None] * batch.size for name in self.input_columns}
        for name, cells in batch.columns.items():
            columns[name] = _decoded(name, cells, batch.text_type, faults)
        return replace(
            batch, columns=columns, faults=faults, text_type=str, present=batch.present or tuple(batch.columns)
        )


def _decoded(name: str, cells: Cells, text_type: type, faults: Faults) -> Cells:
    if isinstance(cells, list):
        return cells if text_type is str else _decoded_cells(name, cells, text_type, faults)
    array = plain_array(cells)
    if array.type != pa.string():
        return array
    try:
        array.validate(full=True)  # Parquet readers let invalid UTF-8 through
    except pa.ArrowInvalid:
        return _decoded_cells(name, python_cells(array), bytes, faults)
    return array


def _decoded_cells(name: str, cells: list[Any], text_type: type, faults: Faults) -> list[Any]:
    decoded = list(cells)
    for row, cell in enumerate(cells):
        if isinstance(cell, bytes | bytearray) and type(cell) is text_type:
            try:
                decoded[row] = cell.decode()
            except UnicodeError:
                faults.setdefault(row, f"{name!r} {NOT_UNICODE}")
    return decoded
