"""`--map`: decode each batch's text, and call the user's function on it."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.tasks.common.errors import InputError, drop_as
from tokenmill.tasks.common.memory import TaskMemory
from tokenmill.tasks.sources.cells import NOT_UNICODE, Faults, numpy_to_python, python_cells, to_canonical_array
from tokenmill.tasks.sources.in_memory import is_frame, records_to_columns, table_to_columns
from tokenmill.tasks.sources.objects import find_column_ignoring_case
from tokenmill.tasks.sources.partition import Cells, Columns, RawBatch, row_count
from tokenmill.tasks.transform.where import WhereFilter
from tokenmill.tasks.user_code.function import UserFunction
from tokenmill.tasks.user_code.tracebacks import UserCodeError, running_user_code

DROP = "_drop"  # the column in which a function gives its reason for dropping a row
DROPPED_BY_MAP = "dropped_by_map"  # the reason if it gives none
LONGEST_REASON_CHARS = 100


@dataclass(frozen=True)
class DecodeText:
    """The transform that gives the user's code text as `str`, and the same columns in every batch.

    It drops no record, but one that is not valid UTF-8 becomes a bad one.
    """

    input_columns: tuple[str, ...]  # a batch of JSON may lack some, which are then filled with nulls

    def apply(self, batch: RawBatch, memory: TaskMemory, counts: Counter[str]) -> RawBatch:
        """Decode the batch's text, and fill the columns that it lacks with nulls."""
        faults: Faults = {}
        columns: dict[str, Cells] = {name: [None] * batch.size for name in self.input_columns}
        for name, cells in batch.columns.items():
            columns[name] = _decode_column(name, cells, batch.text_type, faults)
        return replace(
            batch, columns=columns, faults=faults, text_type=str, present=batch.present or tuple(batch.columns)
        )


def _decode_column(name: str, cells: Cells, text_type: type, faults: Faults) -> Cells:
    if isinstance(cells, list):
        return cells if text_type is str else _decode_cells(name, cells, text_type, faults)
    array = to_canonical_array(cells)
    if array.type != pa.string():
        return array
    try:
        array.validate(full=True)  # Parquet readers let invalid UTF-8 through
    except pa.ArrowInvalid:
        return _decode_cells(name, python_cells(array), bytes, faults)
    return array


def _decode_cells(name: str, cells: list[Any], text_type: type, faults: Faults) -> list[Any]:
    decoded = list(cells)
    for row, cell in enumerate(cells):
        if isinstance(cell, bytes | bytearray) and type(cell) is text_type:
            try:
                decoded[row] = cell.decode()
            except UnicodeError:
                faults.setdefault(row, NOT_UNICODE.about(repr(name)))
    return decoded


@dataclass(frozen=True)
class MapTransform:
    """The transform that calls a user's function.

    If the number of rows is unchanged, the function's columns are merged into the batch. Else they replace it.
    """

    function: UserFunction
    batch_format: str
    text_columns: tuple[str, ...] = ()
    used_columns: tuple[str, ...] = ()  # all that later steps read, which must stay in line with the texts
    earlier_filters: tuple[WhereFilter, ...] = ()  # the conditions that ran before it

    def apply(self, batch: RawBatch, memory: TaskMemory, counts: Counter[str]) -> RawBatch:
        """Call the function on a batch, and check what it returns."""
        name = self.function.name
        argument = BATCH_FORMATS[self.batch_format](batch.columns)
        with running_user_code(f"The function {name}, which got {FORMAT_DESCRIPTIONS[self.batch_format]},"):
            result = self.function(argument)
        try:
            columns = _read_returned_columns(result)
        except InputError as error:
            raise UserCodeError(*error.after(f"The function {name} returned no valid batch.").args) from None
        except pa.ArrowException as error:
            raise UserCodeError(f"The function {name} returned no valid batch. {error}") from None
        count = row_count(columns)
        if count == batch.size:
            batch = batch.take(_find_source_rows(result, count))
            if len(self.used_columns) > 1:
                _check_row_order(name, batch.columns, columns, self.text_columns, self.used_columns)
            made = replace(batch, columns={**batch.columns, **columns}, made_by=name)
        else:
            # Nobody knows which record a row came from, so each gets the position of the batch.
            positions = np.full(count, batch.positions[0])
            made = replace(batch, columns=columns, positions=positions, made_by=name, has_own_positions=False)
        for where in self.earlier_filters:
            _check_condition_still_holds(name, where, batch.columns, made)
        if DROP not in columns:
            return made
        others = {column: cells for column, cells in made.columns.items() if column != DROP}
        return replace(made, columns=others, faults=_read_drops(name, _as_list(made.columns[DROP])))


def _read_drops(name: str, cells: list[Any]) -> Faults:
    """The rows that a function's `_drop` gives a reason for. pandas spells a missing one as NaN or NA."""
    faults = {}
    for row, cell in enumerate(cells):
        if cell is True or (isinstance(cell, str) and 0 < len(cell) <= LONGEST_REASON_CHARS):
            faults[row] = drop_as(DROPPED_BY_MAP if cell is True else cell.encode(errors="replace").decode())
        elif repr(cell) not in ("None", "''", "False", "nan", "<NA>"):
            raise UserCodeError(
                f"The function {name} returned {cell!r:.40} in {DROP!r}.",
                f"Give a reason of at most {LONGEST_REASON_CHARS} characters to drop a row, and None to keep it.",
            )
    return faults


def as_lists(columns: Columns) -> dict[str, list[Any]]:
    """The columns as new Python lists, so that a function may change them."""
    return {name: list(cells) if isinstance(cells, list) else cells.to_pylist() for name, cells in columns.items()}


def _as_arrow(columns: Columns) -> pa.Table:
    arrays = {}
    for name, cells in columns.items():
        try:
            arrays[name] = pa.array(cells) if isinstance(cells, list) else cells
        except (pa.ArrowException, UnicodeError, OverflowError) as error:
            raise InputError(f"Arrow cannot hold the column {name!r} ({error}).", "Use --batch-format dict.") from None
    return pa.table(arrays)


def _as_pandas(columns: Columns) -> Any:
    import pandas

    def series(cells: Cells) -> Any:
        # By default pandas turns integers with a null among them into floats, which rounds large ones.
        if not isinstance(cells, list):
            return cells.to_pandas(integer_object_nulls=True)
        is_nullable_integer = {type(cell) for cell in cells} == {int, type(None)}
        return pandas.array(cells) if is_nullable_integer else cells

    return pandas.DataFrame({name: series(cells) for name, cells in columns.items()})


BATCH_FORMATS: dict[str, Callable[[Columns], Any]] = {"dict": as_lists, "pandas": _as_pandas, "arrow": _as_arrow}
FORMAT_DESCRIPTIONS = {"dict": "a dict of lists", "pandas": "a DataFrame", "arrow": "an Arrow table"}


def _find_source_rows(result: Any, count: int) -> list[int]:
    """The record of each row. If a function has sorted a pandas frame, its index tells."""
    index = getattr(result, "index", None)
    is_ours = getattr(index, "dtype", None) == np.int64 and getattr(index, "name", None) is None
    rows: list[int] = np.asarray(index).tolist() if is_ours else []
    return rows if sorted(rows) == list(range(count)) else list(range(count))


def _read_returned_columns(result: Any) -> Columns:
    if isinstance(result, list) and all(isinstance(record, Mapping) for record in result):
        return _convert_numpy_values(records_to_columns(result)) if result else {}
    if isinstance(result, Mapping) and not result:  # it could mean either
        raise InputError("It returned an empty dict.", "Return the batch to keep its rows, or [] to drop them.")
    if isinstance(result, Mapping) or is_frame(result):
        return _convert_numpy_values(table_to_columns(result))
    kind = "None" if result is None else f"a {type(result).__name__}"
    raise InputError(
        f"It returned {kind}.", "Return columns by name, as in {'text': texts}, or a DataFrame or an Arrow table."
    )


def _convert_numpy_values(columns: Columns) -> Columns:
    """Convert NumPy values to Python's. pandas holds a nested list as an array, and a model's scores are NumPy's."""
    return {
        name: list(map(numpy_to_python, cells)) if isinstance(cells, list) else cells for name, cells in columns.items()
    }


def _check_row_order(name: str, given: Columns, returned: Columns, texts: Sequence[str], used: Sequence[str]) -> None:
    """Raise if a column of `texts` came back in another order, and one of the `used` columns did not move with it."""
    for text in texts:
        for before, after in _find_reorderings(given, returned, text):
            for other in used:
                if other == text or (cells := find_column_ignoring_case(given, other)) is None:
                    continue
                values, new = _repr_cells(cells), find_column_ignoring_case(returned, other)
                merged = values if new is None else _repr_cells(new)
                pairs = Counter(zip(before, values, strict=True))
                if Counter(merged) == Counter(values) and Counter(zip(after, merged, strict=True)) != pairs:
                    raise UserCodeError(
                        f"The function {name} returned the texts of {text!r} in another order than {other!r}, whose "
                        "values would land on other texts.",
                        "Keep the order, or reorder every column alike.",
                    )


def _find_reorderings(given: Columns, returned: Columns, text: str) -> Iterator[tuple[list[str], list[str]]]:
    """Yield the given and the returned cells, for each given column that the returned `text` is a permutation of."""
    if (result := find_column_ignoring_case(returned, text)) is None:
        return
    cells, same_name = _as_list(result), find_column_ignoring_case(given, text)
    others = [column for column in given.values() if isinstance(column, list) or column.type == pa.string()]
    candidates = [_as_list(column) for column in (others if same_name is None else [same_name])]
    for column in candidates if cells not in candidates else ():
        if cells[0] in column and cells[-1] in column:  # which spares nearly every batch the rest
            before, after = _repr_cells(column), _repr_cells(cells)
            if Counter(before) == Counter(after):
                yield before, after


def _as_list(cells: Cells) -> list[Any]:
    return cells if isinstance(cells, list) else cells.to_pylist()


def _repr_cells(cells: Cells) -> list[str]:
    """Cells in a form that can be hashed, and in which NaN equals itself."""
    return list(map(repr, _as_list(cells)))


def _check_condition_still_holds(name: str, where: WhereFilter, given: Columns, result: RawBatch) -> None:
    """Raise if a column that `where` has tested came back with a new value that fails the test."""
    column = where.condition.column
    before, after = find_column_ignoring_case(given, column), find_column_ignoring_case(result.columns, column)
    if after is None or after is before or all(cell is None for cell in _as_list(after)):
        return
    passed = {cell for cell in _as_list([] if before is None else before) if _is_hashable(cell)}
    new = [cell for cell in _as_list(after) if not _is_hashable(cell) or cell not in passed]
    if failed := where.find_faults(replace(result, columns={column: new}, positions=np.arange(len(new)))):
        raise UserCodeError(
            f"The function {name} changed {column!r} to {new[min(failed)]!r:.40}, which fails --where, so the "
            "condition could mean the old value or the new one.",
            "Return the new values under another name, and test the one that you mean.",
        )


def _is_hashable(cell: Any) -> bool:
    return not isinstance(cell, list | dict | bytearray)
