"""`exclude=`: read the ids of records, find those in a dataset, and cut them out of packed rows."""

import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa
from numpy.typing import NDArray

from tokenmill.tasks.common.arrays import Bools, Ints, lengths_to_offsets, tokens_from_arrow
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.dataset.lineage import HELD_BYTES, ROW_LENGTH, LineageFile
from tokenmill.tasks.dataset.row_groups import RowGroupTable
from tokenmill.tasks.dataset.stored import open_shard_lineage
from tokenmill.tasks.io.files import absolute_url, redact_credentials
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.io.prefetch import map_concurrently
from tokenmill.tasks.shape.columns import DOCUMENT_LENGTHS, Column, ColumnRole

RecordIds = NDArray[np.uint64]  # sorted, and each once
Exclude = str | os.PathLike[str] | Iterable[str | Mapping[str, Any]]

ID = re.compile(r"[0-9a-fA-F]{16}")
LONGEST_LINE_BYTES = 2**20
REMEDY = "Pass the ids that trace or find gave."


class ExcludedRows(NamedTuple):
    """What one row group loses."""

    rows: Ints  # those of which nothing is left
    length_ranks: Ints  # of those rows, among all of the group's from the shortest up
    documents: Ints  # that are cut from other packed rows, counted through the group
    cut_tokens: int  # in those documents


def read_record_ids(exclude: Exclude | None, storage_option: Mapping[str, Any]) -> RecordIds:
    """Read ids, dicts with an `id`, or a file of JSON lines with one. Raises InputError for a malformed id."""
    items: Iterable[tuple[str, object]]
    if isinstance(exclude, os.PathLike) or (isinstance(exclude, str) and not ID.fullmatch(exclude)):
        items = _read_json_lines(os.fspath(exclude), storage_option)
    elif isinstance(exclude, str | Mapping) or not isinstance(exclude, Iterable | None):
        items = [("exclude", exclude)]
    else:
        items = ((f"exclude[{number}]", item) for number, item in enumerate(() if exclude is None else exclude))
    return np.unique(np.fromiter((_parse_id(*item) for item in items), np.uint64))


def _read_json_lines(path: str, storage_option: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
    parent, _, name = absolute_url(path).rpartition("/")
    folder = Folder(parent or "/", storage_option)
    if not folder.has(name) or os.path.isdir(path or "."):
        raise InputError("it is neither a file nor a record's id.", REMEDY, f"exclude={redact_credentials(path)!r}")
    with folder.reading(name) as handle:
        text = io.TextIOWrapper(handle, "utf-8-sig", "replace")
        for number, line in enumerate(iter(lambda: text.readline(LONGEST_LINE_BYTES), ""), 1):
            place = f"{folder}/{name}, line {number:,}"
            try:
                yield from [(place, orjson.loads(line))] if line.strip() else []
            except ValueError:
                cause = "the file is not UTF-8" if "\0" in line else "the line is no JSON"
                remedy = 'Write a line such as {"id": "00ff00ff00ff00ff"} for each record, in UTF-8.'
                raise InputError(f"{cause}.", remedy, place) from None


def _parse_id(place: str, item: object) -> int:
    if isinstance(item, Mapping):
        if "id" not in item:
            raise InputError("it has no `id`.", REMEDY, place)
        item = item["id"]
    if not isinstance(item, str) or not ID.fullmatch(item):
        raise InputError(f"{item!r:.60} is no record's id, which is a string of 16 hex digits.", REMEDY, place)
    return int(item, 16)


def find_excluded(table: RowGroupTable, ids: RecordIds) -> tuple[dict[int, ExcludedRows], Bools]:
    """Go through a dataset's lineage. Returns what each row group loses, and which of the ids were found."""
    is_found = np.zeros(len(ids), np.bool_)

    def search_group(lineage: LineageFile, group: int) -> ExcludedRows | None:
        chunks = lineage.read_columns(rows := table.rows_in_shard(group), ["id", ROW_LENGTH])
        owners, records, owner_lengths = map(np.concatenate, zip(*chunks, strict=True))
        nearest = np.minimum(np.searchsorted(ids, records), len(ids) - 1)
        if not (is_excluded := ids[nearest] == records).any():
            return None
        is_found[nearest[is_excluded]] = True
        is_gone = np.bincount(owners[~is_excluded], minlength=len(rows)) == 0
        lengths = np.empty(len(rows), np.int64)
        lengths[owners] = owner_lengths
        ranks = np.flatnonzero(is_gone[np.argsort(lengths, kind="stable")])
        documents, cut_tokens = np.flatnonzero(is_excluded & ~is_gone[owners]), 0
        if len(documents):
            sizes = table.read(table.groups[group], [DOCUMENT_LENGTHS.name]).column(0)
            cut_tokens = int(tokens_from_arrow(sizes).ids[documents].sum())
        return ExcludedRows(np.flatnonzero(is_gone), ranks, documents, cut_tokens)

    def search_shard(number: int) -> dict[int, ExcludedRows]:
        groups = range(*np.searchsorted(shard_numbers, [number, number + 1]))
        with open_shard_lineage(table.folder, table.shards[number]) as lineage:
            return {group: found for group in groups if (found := search_group(lineage, group))}

    shard_numbers = np.ascontiguousarray(table.groups["shard"])
    shards = np.unique(shard_numbers).tolist() if len(ids) else []
    by_shard = map_concurrently(search_shard, shards, distant=table.folder.is_distant, weigh=lambda _: HELD_BYTES)
    return {group: rows for found in by_shard for group, rows in found.items()}, is_found


def cut_documents(rows: pa.RecordBatch, columns: Iterable[Column], documents: Ints) -> pa.RecordBatch:
    """Packed rows without some of their documents, which are counted through all the rows."""
    lengths = tokens_from_arrow(rows[DOCUMENT_LENGTHS.name])
    is_kept = np.ones(len(lengths.ids), np.bool_)
    is_kept[documents] = False
    kept_tokens, kept_lengths = np.repeat(is_kept, lengths.ids), lengths.where(is_kept)
    for column in (column for column in columns if column.name in rows.schema.names):
        if column.role is ColumnRole.LENGTH:
            cells = pa.array(np.diff(lengths_to_offsets(kept_lengths.ids)[kept_lengths.offsets]))
        else:
            kept = tokens_from_arrow(rows[column.name]).where(kept_tokens) if column.is_per_token else kept_lengths
            cells = pa.ListArray.from_arrays(kept.offsets.astype(np.int32), kept.ids)
        rows = rows.set_column(rows.schema.get_field_index(column.name), column.field, cells.cast(column.type))
    return rows
