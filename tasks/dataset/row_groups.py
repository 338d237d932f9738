"""Indexes of a dataset's row groups: a table on which a loader works out its order, and access to rows by number."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenmill.tasks.common.arrays import Ints, lengths_to_offsets
from tokenmill.tasks.common.digest import stable_hash
from tokenmill.tasks.common.units import plural
from tokenmill.tasks.dataset.history import version_folders
from tokenmill.tasks.dataset.lineage import Lineage
from tokenmill.tasks.dataset.locate import output_root
from tokenmill.tasks.dataset.manifest import listed_shards
from tokenmill.tasks.dataset.shards import ShardEntry
from tokenmill.tasks.dataset.stored import RowGroup, StoredDataset, list_row_groups, open_shard_lineage, read_row_group
from tokenmill.tasks.io.folder import Folder

GROUP = np.dtype([(name, np.int64) for name in ("shard", "number", "rows", "bytes", "tokens")])


@dataclass(frozen=True)
class RowGroupTable:
    """A dataset's row groups, in order, as its manifest lists them."""

    folder: Folder
    identity: str
    shards: list[ShardEntry]
    groups: NDArray[np.void]  # of the type GROUP

    @classmethod
    def of(cls, folder: Folder) -> Self:
        """Read the table from a dataset's manifest."""
        shards = list(listed_shards(folder))
        groups = (group for number, shard in enumerate(shards) for group in _groups_in(number, shard))
        return cls(folder, dataset_identity(shards), shards, np.fromiter(groups, GROUP))

    @cached_property
    def borders(self) -> Ints:
        """The first row of each group, and then the number of rows."""
        return lengths_to_offsets(self.groups["rows"])

    @cached_property
    def shard_borders(self) -> Ints:
        """The first row of each shard, and then the number of rows."""
        return lengths_to_offsets([shard["rows"] for shard in self.shards])

    def total(self, field: str) -> int:
        """The dataset's "rows", its "tokens", or its "bytes" in memory."""
        return int(self.groups[field].sum())

    def read(self, group: np.void, columns: Sequence[str]) -> pa.RecordBatch:
        """The rows of one of `groups`."""
        return read_row_group(self.folder, self.shards[group["shard"]]["name"], int(group["number"]), columns)

    def read_lineage(self, group: int) -> Lineage:
        """The lineage of the row group with this index. Raises InputError if its shard has none."""
        with open_shard_lineage(self.folder, self.shards[self.groups["shard"][group]]) as lineage:
            return lineage.read(self.rows_in_shard(group))

    def rows_in_shard(self, group: int) -> range:
        """The rows of the group with this index, counted from the start of its shard."""
        start, end = self.borders[group : group + 2] - self.shard_borders[self.groups["shard"][group]]
        return range(start, end)


def dataset_identity(shards: Iterable[ShardEntry]) -> str:
    """What a saved state knows its dataset by. It follows from the content, so a copy is the same dataset."""
    contents = [(shard["rows"], shard["sha256"]) for shard in shards]
    digest = stable_hash(checksum for _, checksum in contents)
    return f"{plural(sum(rows for rows, _ in contents), 'row')} ({digest[:16]})"


def find_identical_version(folder: Folder, identity: str) -> Folder | None:
    """The folder of that version of a dataset which has this identity, if it is the latest or has been kept."""
    versions = version_folders(output_root(folder))
    return next((version for version in versions if dataset_identity(listed_shards(version)) == identity), None)


def _groups_in(shard_number: int, shard: ShardEntry) -> Iterator[tuple[int, ...]]:
    for number, (group, tokens) in enumerate(zip(shard["row_groups"], _tokens_by_group(shard), strict=True)):
        yield shard_number, number, *group, tokens


def _tokens_by_group(shard: ShardEntry) -> list[int]:
    """Earlier releases counted only a whole shard's tokens, so those are divided by the sizes of its groups."""
    if "group_tokens" in shard:
        return shard["group_tokens"]
    borders = lengths_to_offsets([size for _, size in shard["row_groups"]]).tolist()
    return list(np.diff([shard["tokens"] * border // max(borders[-1], 1) for border in borders]))


class RowIndex:
    """Reads a dataset's rows by number.

    It keeps the last row group that it read, so that neighbouring rows cost no more reads.
    """

    def __init__(self, dataset: StoredDataset) -> None:
        self.dataset = dataset
        self._groups = list(list_row_groups(dataset.folder))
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
