"""A complete dataset, as a worker or a loader reads it: a row group at a time."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from typing import IO, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.tasks.common.arrays import Ints, Tokens, lengths_to_offsets, string_buffers, tokens_from_arrow
from tokenmill.tasks.common.errors import InputError, TokenmillError
from tokenmill.tasks.common.memory import ReportProgress, TaskMemory
from tokenmill.tasks.common.units import KiB, format_bytes
from tokenmill.tasks.dataset.lineage import LINEAGE, LineageFile, no_lineage_error
from tokenmill.tasks.dataset.locate import open_in_any_version, read_ahead_in_any_version
from tokenmill.tasks.dataset.manifest import Manifest, is_text_dataset, listed_shards
from tokenmill.tasks.dataset.parquet_file import SplicedParquetReader, StoredRows
from tokenmill.tasks.dataset.parts import damaged_part_error, open_part, part_path
from tokenmill.tasks.dataset.shards import HIDDEN_COLUMNS, ShardEntry
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.shape.columns import ATTENTION_MASK, IGNORED_LABEL, Column, ColumnRole, Objective, describe_columns

READ_COST = 11  # of a row group's bytes: pyarrow widens each value to 4 bytes, adds two levels, and grows by doubling
READ_AHEAD_BYTES = 64 * KiB


class RowGroup(NamedTuple):
    """Where one row group lies."""

    shard: str
    number: int  # within the shard
    first_row: int  # within the dataset
    rows: int
    size: int  # in memory


def list_row_groups(folder: Folder) -> Iterator[RowGroup]:
    """Every row group of a dataset, in order, as its manifest lists them."""
    first_row = 0
    for shard in listed_shards(folder):
        for number, (rows, size) in enumerate(shard["row_groups"]):
            yield RowGroup(shard["name"], number, first_row, rows, size)
            first_row += rows


@dataclass(frozen=True)
class StoredDataset:
    """A dataset's folder and schema. It does not list the shards, so it is small enough to send with each task."""

    folder: Folder
    schema: pa.Schema
    kept: tuple[str, ...]
    is_padded: bool
    objective: Objective | None = None
    pads_left: bool = False
    has_lineage: bool = False
    is_text: bool = False

    @classmethod
    def of(cls, folder: Folder, manifest: Manifest) -> Self:
        """The dataset that a manifest describes. The schema is read from its first shard."""
        with open_shard(folder, next(listed_shards(folder))["name"]) as parquet:
            schema = parquet.schema
        objective = Objective(manifest["objective"]) if "objective" in manifest else None
        return cls(
            folder,
            schema,
            tuple(manifest["kept"]),
            manifest["is_padded"],
            objective,
            manifest.get("pad_side") == "left",
            manifest.get("has_lineage", False),
            is_text_dataset(manifest),
        )

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        """The declaration of each column."""
        return describe_columns(self.schema, self.kept, self.objective)

    @property
    def id_columns(self) -> list[str]:
        """The names of the columns of ids: one, or one for each text."""
        return [column.name for column in self.columns if column.role is ColumnRole.IDS]

    @property
    def text_columns(self) -> list[Column]:
        """The columns that each hold a text: those of ids and a target's labels, or the first of a text dataset."""
        if self.is_text:
            return [self.columns[0]]
        return [column for column in self.columns if column.role in (ColumnRole.IDS, ColumnRole.TARGET)]

    @property
    def mask_columns(self) -> dict[str, str]:
        """For each column of ids, the name of the mask that hides its padding. It is empty without padding."""
        ids = (column for column in self.columns if column.role is ColumnRole.IDS and self.is_padded)
        return {column.name: column.prefix + ATTENTION_MASK.kind for column in ids}

    @property
    def is_packed(self) -> bool:
        """Whether a row holds many documents."""
        return any(column.role is ColumnRole.DOCUMENTS for column in self.columns)

    def unpadded_tokens(self, rows: pa.RecordBatch, column: Column) -> Tokens:
        """The ids of one of the `text_columns`, without padding. A text dataset gives its bytes."""
        if self.is_text:
            return Tokens(*string_buffers(rows[column.name]))
        tokens = tokens_from_arrow(rows[column.name])
        if not self.is_padded:
            return tokens
        if column.role is ColumnRole.TARGET:
            return tokens.where(tokens.ids != IGNORED_LABEL)
        return tokens.where(tokens_from_arrow(rows[self.mask_columns[column.name]]).ids != 0)

    def lengths_in(self, rows: pa.RecordBatch) -> Ints:
        """The tokens in each of some rows, without padding."""
        lengths = (unpadded_lengths(rows, name, self.mask_columns.get(name)) for name in self.id_columns)
        return sum(lengths, np.zeros(len(rows), np.int64))

    def tokens_in(self, rows: pa.RecordBatch) -> int:
        """The tokens in some rows, without padding."""
        if not self.is_padded:
            return sum(len(rows[name].flatten()) for name in self.id_columns)
        return sum(pc.sum(rows[name].flatten(), min_count=0).as_py() for name in self.mask_columns.values())

    def read(self, group: RowGroup, columns: Sequence[str] | None = None) -> pa.RecordBatch:
        """The rows of one row group."""
        return read_row_group(self.folder, group.shard, group.number, columns)

    def groups(
        self, shard: ShardEntry, memory: TaskMemory, report: ReportProgress, columns: Sequence[str] | None = None
    ) -> Iterator[pa.RecordBatch]:
        """A shard's rows, a row group at a time, with their lineage. Without `columns`, with all hidden columns."""
        return map(attrgetter("rows"), self.stored_groups(shard, memory, report, columns))

    def stored_groups(
        self, shard: ShardEntry, memory: TaskMemory, report: ReportProgress, columns: Sequence[str] | None = None
    ) -> Iterator[StoredRows]:
        """What `groups` gives, with the pages that hold the ids."""
        with ExitStack() as stack:
            # All the files are opened before one is read, so that a distant store sends them together.
            keys = [key for key in HIDDEN_COLUMNS if key in shard and columns is None]
            hidden = {HIDDEN_COLUMNS[key]: stack.enter_context(open_part(self.folder, shard[key])) for key in keys}
            entries = stack.enter_context(open_part(self.folder, shard["lineage"])) if self.has_lineage else None
            parquet = stack.enter_context(open_shard(self.folder, shard["name"], read_ahead_bytes=shard["bytes"]))
            lineage = entries and stack.enter_context(_parse_lineage(self.folder, shard, entries))

            def read(number: int, rows: range) -> StoredRows:
                batch, pages = parquet.read(number, columns)
                batch = _with_hidden(batch, hidden)
                return StoredRows(
                    batch.append_column(LINEAGE, lineage.read(rows).to_arrow()) if lineage else batch, pages
                )

            first_row = 0
            for number, (count, size) in enumerate(shard["row_groups"]):
                report(shard["bytes"] * number // len(shard["row_groups"]), 0)
                require_read_memory(memory, size)
                yield read(number, range(first_row, first_row := first_row + count))

    def without_lineage(self) -> Self:
        """The same dataset, for a reader that has no use for the lineage of its rows."""
        return replace(self, has_lineage=False)


@contextmanager
def open_shard_lineage(folder: Folder, shard: ShardEntry) -> Iterator[LineageFile]:
    """Open a shard's lineage, to read some of it. Raises InputError if it has none, or if that is damaged."""
    if "lineage" not in shard:
        raise no_lineage_error(folder)
    with (
        open_in_any_version(folder, part_path(shard["lineage"]), READ_AHEAD_BYTES) as handle,
        _parse_lineage(folder, shard, handle) as lineage,
    ):
        yield lineage


@contextmanager
def _parse_lineage(folder: Folder, shard: ShardEntry, handle: IO[bytes]) -> Iterator[LineageFile]:
    try:
        yield LineageFile(handle, shard.get("first_file", 0))
    except pa.ArrowInvalid:
        raise damaged_part_error(folder, shard["lineage"]) from None


def _with_hidden(rows: pa.RecordBatch, hidden: Mapping[pa.Field, IO[bytes]]) -> pa.RecordBatch:
    for field, handle in hidden.items():
        values = pa.py_buffer(handle.read(field.type.byte_width * len(rows)))
        rows = rows.append_column(field, pa.Array.from_buffers(field.type, len(rows), [None, values]))
    return rows


def unpadded_lengths(rows: pa.RecordBatch, column: str, mask: str | None) -> Ints:
    """The tokens in each cell of a column of ids. `mask` names the column that hides its padding, if it has any."""
    tokens = tokens_from_arrow(rows[mask or column])
    return np.diff(lengths_to_offsets(tokens.ids)[tokens.offsets]) if mask else tokens.lengths


def require_read_memory(memory: TaskMemory, group_bytes: int) -> None:
    """Raise OutOfMemory unless the task can read a row group of this size."""
    memory.require(group_bytes * READ_COST, f"rows of {format_bytes(group_bytes)}")


@contextmanager
def open_shard(folder: Folder, shard: str, read_ahead_bytes: int | None = None) -> Iterator[SplicedParquetReader]:
    """Open a shard as a Parquet file. A missing or damaged one raises InputError.

    A caller that will read all of it gives its size as `read_ahead_bytes`.
    """
    with ExitStack() as stack:
        try:
            if read_ahead_bytes:
                handle = stack.enter_context(read_ahead_in_any_version(folder, shard, read_ahead_bytes))
                handle.seek(read_ahead_bytes - 1)
                handle.read(1)  # which waits for the footer, and so finds out if the shard is missing
            else:
                handle = stack.enter_context(open_in_any_version(folder, shard, READ_AHEAD_BYTES))
        except InputError as error:
            raise InputError(
                error.with_flags(),
                "If a run has replaced the dataset meanwhile, open it again. "
                "A run with --keep-versions N leaves only the last N old versions to their readers.",
            ) from None
        try:
            yield SplicedParquetReader(handle)
        except (pa.ArrowInvalid, OSError) as error:
            if isinstance(error, OSError) and error.errno:  # the storage has failed, not the file
                raise
            raise InputError(
                f"{folder}/{shard} cannot be read ({str(error).strip()}).", "Run: tokenmill verify"
            ) from None


def read_row_group(folder: Folder, shard: str, number: int, columns: Sequence[str] | None) -> pa.RecordBatch:
    """One row group of a shard. On S3 a swap can move a shard that is open, so a failure there gets a second try."""
    if folder.is_remote:
        with suppress(TokenmillError), open_shard(folder, shard) as parquet:
            return parquet.read(number, columns).rows
    with open_shard(folder, shard) as parquet:
        return parquet.read(number, columns).rows
