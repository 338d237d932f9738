"""Random access to a dataset's rows. Only the row groups that hold the wanted rows are read."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter

import numpy as np
import pyarrow as pa

from tokenmill.tasks.dataset.stored import RowGroup, StoredDataset, row_groups_of


class RowIndex:
    """Reads a dataset's rows by number.

    It keeps the last row group that it read, so that neighbouring rows cost no more reads.
    """

    def __init__(self, dataset: StoredDataset) -> None:
        self.dataset = dataset
        self._groups = list(row_groups_of(dataset.folder))
        self._last: tuple[RowGroup, pa.RecordBatch] | None = None

    def groups(self) -> list[RowGroup]:
        """The row groups, in order."""
        return self._groups

    def batches(self, columns: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
        """All the rows, a row group at a time."""
        return (self.dataset.read(group, columns) for group in self._groups)

    def take(self, numbers: Iterable[int]) -> pa.Table:
        """The rows with these numbers, in that order. Each row group is read once."""
        wanted = np.fromiter(numbers, np.int64)
        order = np.argsort(wanted, kind="stable")
        rising = wanted[order]
        batches = []
        start = 0
        while start < len(rising):
            group = self._groups[bisect_right(self._groups, rising[start], key=attrgetter("first_row")) - 1]
            end = int(np.searchsorted(rising, group.first_row + group.rows))
            if end == start:
                raise IndexError(f"There is no row {rising[start]:,}.")
            batches.append(self._read(group).take(rising[start:end] - group.first_row))
            start = end
        return pa.Table.from_batches(batches, self.dataset.schema).take(np.argsort(order))

    def _read(self, group: RowGroup) -> pa.RecordBatch:
        last = self._last  # another thread may replace it
        if last is None or last[0] != group:
            last = self._last = group, self.dataset.read(group)
        return last[1]
