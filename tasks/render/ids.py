"""`--ids`: the column holds token ids already, as lists or as JSON text."""

from contextlib import suppress
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from tokenmill.tasks.common.errors import RecordFault
from tokenmill.tasks.config.settings import Settings
from tokenmill.tasks.render.protocol import Renderer, render_unchanged
from tokenmill.tasks.sources.cells import ARROW_REFUSALS, Faults, python_cells
from tokenmill.tasks.sources.partition import Cells

IDS = pa.list_(pa.int64())


def renderer(column: str, settings: Settings) -> Renderer:
    """The renderer that passes a column of ids on."""
    return Renderer({column: as_ids}, render_unchanged, gives_ids=True)


def as_ids(name: str, cells: Cells, faults: Faults) -> pa.ListArray:
    """Convert cells to lists of ids.

    Null becomes the empty list. The encode stage checks the ids against the vocabulary.
    """
    with suppress(*ARROW_REFUSALS):
        array = pa.array(cells) if isinstance(cells, list) else cells
        holds_integers = hasattr(array, "values") and pa.types.is_integer(array.type.value_type)
        if holds_integers and not array.null_count and not array.flatten().null_count:
            return pa.concat_arrays([array]).cast(IDS)
    rows = []
    for row, cell in enumerate(python_cells(cells)):
        ids = _parse_ids(cell)
        if ids is None:
            faults.setdefault(
                row, RecordFault(f"{name!r} holds {cell!r:.60} where a list of token ids should be", "Fix the record")
            )
        rows.append(ids or [])
    return pa.array(rows, IDS)


def _parse_ids(cell: Any) -> list[int] | None:
    if isinstance(cell, str | bytes | bytearray):
        try:
            cell = orjson.loads(cell) if cell.strip() else None
        except ValueError:
            return None
    if cell is None:
        return []
    if not isinstance(cell, list | tuple | np.ndarray):
        return None
    are_integers = all(isinstance(item, int | np.integer) and type(item) is not bool for item in cell)
    return [int(item) for item in cell] if are_integers and all(abs(item) < 2**63 for item in cell) else None
