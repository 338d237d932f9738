"""`report --by`: a dataset's rows by the value of one of their columns, beside the records that were dropped."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.dataset.manifest import is_text_dataset, read_manifest
from tokenmill.tasks.dataset.stored import StoredDataset, list_row_groups
from tokenmill.tasks.dataset.text import REASON
from tokenmill.tasks.io.folder import Folder

MOST_VALUES, VALUE_CHARS = 100_000, 200  # that are counted
SHOWN_VALUES = 100


class ValueCounts(TypedDict):
    """The rows that have one value. Their size is in tokens, or in bytes of text."""

    value: str | None
    rows: int
    size: int
    skipped: dict[str, int]


class Breakdown(TypedDict):
    """The most frequent values of a column, and then all the others together."""

    column: str
    unit: str  # of the sizes
    values: list[ValueCounts]
    other_values: int
    others: ValueCounts


def break_down(folder: Folder, column: str, dropped: Folder | None) -> Breakdown:
    """Count all the rows by a column, and by their reasons too those of the `dropped` dataset."""
    found = defaultdict[str | None, Counter[str]](Counter)
    skipped = defaultdict[str | None, Counter[str]](Counter)
    for values, rows, size in _count_groups(folder, [column]):
        found[values[0]].update(rows=rows, size=size)
        _check_value_count(folder, column, len(found))
    for (value, reason), rows, _ in _count_groups(dropped, [column, REASON]) if dropped else ():
        skipped[value][str(reason)] += rows
        found[value].update(rows=0)
        _check_value_count(folder, column, len(found))

    def total(value: str | None, values: Sequence[str | None]) -> ValueCounts:
        sums = sum((found[one] for one in values), Counter[str]())
        reasons = sum((skipped[one] for one in values), Counter[str]())
        return ValueCounts(value=value, rows=sums["rows"], size=sums["size"], skipped=dict(reasons.most_common()))

    ranked = sorted(found, key=lambda value: (-found[value]["rows"] - skipped[value].total(), str(value)))
    shown, others = ranked[:SHOWN_VALUES], ranked[SHOWN_VALUES:]
    unit = "bytes" if is_text_dataset(read_manifest(folder)) else "tokens"
    counts = [total(value, [value]) for value in shown]
    return Breakdown(column=column, unit=unit, values=counts, other_values=len(others), others=total(None, others))


def _count_groups(folder: Folder, columns: Sequence[str]) -> Iterator[tuple[list[Any], int, int]]:
    """For each row group, each set of values in these columns with its rows and their size."""
    stored = StoredDataset.of(folder, read_manifest(folder))
    if pa.types.is_nested(stored.schema.field(columns[0]).type):
        raise InputError(f"--by {columns[0]!r} holds lists or objects.", "Name a column of plain values.")
    names = [*columns, *(column.name for column in stored.text_columns), *stored.mask_columns.values()]
    for group in list_row_groups(folder):
        rows = stored.read(group, list(dict.fromkeys(names)))
        sizes = pc.binary_length(rows[stored.text_columns[0].name]) if stored.is_text else stored.lengths_in(rows)
        keys = {f"key{number}": rows[name] for number, name in enumerate(columns)}
        table = pa.table(keys | {"size": np.asarray(sizes, np.int64)})
        for sums in (
            table.group_by(list(keys), use_threads=False).aggregate([("size", "sum"), ([], "count_all")]).to_pylist()
        ):
            values = [None if sums[key] is None else str(sums[key])[:VALUE_CHARS] for key in keys]
            yield values, sums["count_all"], sums["size_sum"]


def _check_value_count(folder: Folder, column: str, count: int) -> None:
    if count > MOST_VALUES:
        raise InputError(
            f"{column!r} has over {MOST_VALUES:,} values in {folder}.", "Name a column with fewer, such as a language."
        )
