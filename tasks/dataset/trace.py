"""From a dataset's rows back to the input: each record's id, and the file and the position that it came from."""

from collections.abc import Iterator, Sequence
from typing import TypedDict

import numpy as np

from tokenmill.tasks.common.arrays import Ints
from tokenmill.tasks.common.digest import stable_hash
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.units import plural
from tokenmill.tasks.dataset.lineage import Entries
from tokenmill.tasks.dataset.locate import output_root
from tokenmill.tasks.dataset.manifest import NumberedFiles, listed_files
from tokenmill.tasks.dataset.receipts import Receipt
from tokenmill.tasks.dataset.row_groups import RowGroupTable
from tokenmill.tasks.dataset.shards import ShardEntry
from tokenmill.tasks.io.disk_index import DiskIndex, DiskList, DiskMap
from tokenmill.tasks.io.folder import Folder


class TracedRecord(TypedDict):
    """A record in a row, as `trace` and `find` give it."""

    id: str
    dataset: str
    row: int
    source: str


def number_input_files(
    receipts: Sequence[Receipt], shards: Sequence[ShardEntry], disk_index: DiskIndex
) -> tuple[Sequence[ShardEntry], Sequence[NumberedFiles]]:
    """Give the files behind each shard that `tokenize` wrote their numbers. Returns the shards with those, and a list.

    A task numbers its own files from 0. What is added to that follows from the lineage's content, so the numbers stay
    when an input moves or others are added, and so do the datasets that are made from this one.
    """
    numbered, files = DiskList[ShardEntry](disk_index), DiskList[NumberedFiles](disk_index)
    copies = DiskMap[int](disk_index)  # two inputs with the same content have the same lineage
    owners: Iterator[Receipt] = (receipt for receipt in receipts for _ in receipt["shards"])
    for shard, receipt in zip(shards, owners, strict=True):
        if "lineage" in shard:
            name = shard["lineage"]["name"]
            copies[name] = copy = (copies.get(name) or 0) + 1
            shard["first_file"] = int(stable_hash(name, copy)[:15], 16)
            places = [f"{path}:{unit}" for path, unit in zip(receipt["inputs"], receipt["units"], strict=True)]
            files.append({"first_file": shard["first_file"], "files": places})
        numbered.append(shard)
    return numbered, files


def describe_records(folder: Folder, rows: Ints, entries: Entries, name: str | None = None) -> list[TracedRecord]:
    """Describe some entries of a dataset's lineage, each of which is in the row beside it."""
    wanted, places = np.unique(entries["file"]), dict[int, str]()
    for listed in listed_files(folder):
        first, files = listed["first_file"], listed["files"]
        for number in wanted[slice(*np.searchsorted(wanted, [first, first + len(files)]))].tolist():
            places.setdefault(number, files[number - first])
    dataset = name or str(output_root(folder))
    return [
        TracedRecord(
            id=f"{record:016x}",
            dataset=dataset,
            row=row,
            source=f"{places[file]} {position}{'' if is_exact else ' or later'}",
        )
        for row, (record, file, position, is_exact, _) in zip(rows.tolist(), entries.tolist(), strict=True)
    ]


def trace_rows(table: RowGroupTable, rows: Ints, name: str | None = None) -> list[TracedRecord]:
    """The records in some of a dataset's rows, in the order of those."""
    total = table.total("rows")
    for row in rows[(rows < 0) | (rows >= total)].tolist():
        raise InputError(
            f"{output_root(table.folder)} has no row {row:,}: it has {plural(total, 'row')}, counted from 0."
        )
    groups, by_row = np.searchsorted(table.borders, rows, "right") - 1, {}
    for group in np.unique(groups).tolist():
        entries, offsets = table.read_lineage(group)
        for row in rows[groups == group].tolist():
            own = row - table.borders[group]
            by_row[row] = entries[offsets[own] : offsets[own + 1]].copy()
    if not (found := [by_row[row] for row in rows.tolist()]):
        return []
    return describe_records(table.folder, np.repeat(rows, list(map(len, found))), np.concatenate(found), name)
