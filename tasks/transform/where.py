"""`--where`: keep the records for which a condition holds."""

import operator
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import date, datetime, time
from decimal import Decimal
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.tasks.common.errors import InputError, RecordFault, drop_as
from tokenmill.tasks.common.memory import TaskMemory
from tokenmill.tasks.config.conditions import Condition, Value, parse_number
from tokenmill.tasks.sources.cells import CellError, cell_to_utf8, python_cells
from tokenmill.tasks.sources.objects import find_column_ignoring_case
from tokenmill.tasks.sources.partition import RawBatch
from tokenmill.tasks.sources.request import missing_column_error

OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
MEMBERSHIPS = {"in": "==", "not in": "!="}  # how a cell is compared with each of the values
FILTERED = drop_as("filtered")
BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


@dataclass(frozen=True)
class WhereFilter:
    """The transform that filters by a condition.

    As in SQL, a missing value fails every comparison, except `== null`.
    """

    condition: Condition

    def apply(self, batch: RawBatch, memory: TaskMemory, counts: Counter[str]) -> RawBatch:
        """Drop the records that fail. Those that cannot be compared are bad ones."""
        return replace(batch, faults=self.find_faults(batch))

    def find_faults(self, batch: RawBatch) -> dict[int, RecordFault]:
        """The fault of each record that does not pass."""
        name, sign, given = self.condition
        cells = find_column_ignoring_case(batch.columns, name)
        if cells is None and batch.made_by:
            raise missing_column_error(f"The result of {batch.made_by}", name, "--where", batch.columns)
        values = list(given) if isinstance(given, tuple) else [given]
        if getattr(cells, "type", None) == pa.float32():  # else 0.1 would not equal itself
            values = [float(np.float32(value)) if isinstance(value, float) else value for value in values]
        each, combine = (
            WhereFilter(Condition(name, MEMBERSHIPS.get(sign, sign), None)),
            all if sign == "not in" else any,
        )
        faults: dict[int, RecordFault] = {}
        for row, cell in enumerate([None] * batch.size if cells is None else python_cells(cells)):
            try:
                if not combine(map(each._passes, repeat(cell), values)):
                    faults[row] = FILTERED
            except CellError as error:
                faults[row] = error.fault.about(repr(name))
        return faults

    def _passes(self, cell: Any, value: Value) -> bool:
        compare = OPERATORS[self.condition.operator]
        # An empty cell is the only way in which CSV can spell a missing value.
        is_null = cell in (None, "", b"") or (isinstance(cell, float) and np.isnan(cell))
        if value in (None, "") and self.condition.operator in ("==", "!="):
            return compare(is_null, True)
        if is_null or value is None:
            return False
        if isinstance(cell, list | tuple | dict):
            raise CellError(f"holds a {type(cell).__name__}, which --where cannot compare", "Name a plain field")
        if isinstance(value, str):
            return compare(*self._make_comparable(cell, value))
        if isinstance(cell, int | float | Decimal):
            return compare(float(cell) if isinstance(cell, Decimal) else cell, value)
        return self._text_passes(cell_to_utf8(cell).decode().strip(), value)

    def _make_comparable(self, cell: Any, value: str) -> tuple[Any, Any]:
        """A cell and a value that is text, as two things of one kind."""
        if isinstance(cell, date):
            return _to_comparable_times(cell, value)
        if isinstance(cell, int | float | Decimal) and self.condition.operator not in ("==", "!="):
            raise InputError(
                f"--where compares {self.condition.column!r}, which holds numbers, with {value!r}.", "Give a number."
            )
        return cell_to_utf8(cell).decode(), value

    def _text_passes(self, text: str, value: bool | int | float) -> bool:
        """Test a text cell, which is read as the kind of value that it is compared with."""
        if not text:
            return False
        parsed = BOOLEANS.get(text.lower()) if isinstance(value, bool) else parse_number(text)
        if parsed is None and self.condition.operator not in ("==", "!="):
            raise CellError(f"holds {text!r:.40}, and --where compares it with a number", "Fix the record")
        return OPERATORS[self.condition.operator](parsed, value)


def _to_comparable_times(cell: date, value: str) -> tuple[datetime, datetime]:
    """Convert a cell and a value to times. A date is its midnight, and a time with no zone is in that of the other."""
    try:
        bound = datetime.fromisoformat(value)
    except ValueError:
        raise InputError(f"--where compares times with {value!r}.", "Give a form such as 2020-01-31T12:00.") from None
    moment = cell if isinstance(cell, datetime) else datetime.combine(cell, time())
    zone = moment.tzinfo or bound.tzinfo
    return moment.replace(tzinfo=zone), bound.replace(tzinfo=bound.tzinfo or zone)
