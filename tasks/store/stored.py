"""A complete dataset, as a worker or a loader reads it: a row group at a time."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tokenmill.tasks.errors import InputError
from tokenmill.tasks.room import Report, Room
from tokenmill.tasks.store.folder import Folder
from tokenmill.tasks.store.manifest import listed
from tokenmill.tasks.store.parts import path_of
from tokenmill.tasks.store.shards import RECORD
from tokenmill.tasks.units import KiB, format_bytes

DOCUMENT_LENGTHS = "document_lengths"  # the column that marks a packed dataset
READ_COST = 11  # of a row group's bytes: Parquet widens each id to 4 bytes, adds two levels, and grows by doubling
READ_AHEAD_BYTES = 64 * KiB

ShardEntry = dict[str, Any]  # a shard as the manifest lists it


@dataclass(frozen=True)
class Stored:
    """Small enough to send with each task: it does not list the shards."""

    folder: Folder
    schema: pa.Schema
    kept: tuple[str, ...]
    is_padded: bool

    @classmethod
    def of(cls, folder: Folder, manifest: dict[str, Any]) -> Self:
        with opened(folder, next(listed(folder, "shards"))) as parquet:
            return cls(folder, parquet.schema_arrow.remove_metadata(), tuple(manifest["kept"]), manifest["is_padded"])

    @property
    def id_columns(self) -> list[str]:
        return [name for name in self.schema.names if name.endswith("input_ids") and name not in self.kept]

    def tokens_in(self, rows: pa.RecordBatch) -> int:
        """Without padding."""
        if not self.is_padded:
            return sum(len(rows[name].flatten()) for name in self.id_columns)
        masks = (rows[name.removesuffix("input_ids") + "attention_mask"] for name in self.id_columns)
        return sum(pc.sum(mask.flatten(), min_count=0).as_py() for mask in masks)

    def groups(
        self, shard: ShardEntry, room: Room, report: Report, columns: Sequence[str] | None = None
    ) -> Iterator[pa.RecordBatch]:
        """With all columns, that includes RECORD, if the shard has it."""
        with ExitStack() as stack:
            parquet = stack.enter_context(opened(self.folder, shard))
            has_records = columns is None and "records" in shard
            records = stack.enter_context(self.folder.reading(path_of(shard["records"]))) if has_records else None
            for number, (rows, size) in enumerate(shard["row_groups"]):
                report(shard["bytes"] * number // len(shard["row_groups"]), 0)
                room.require(size * READ_COST, f"rows of {format_bytes(size)}")
                if records:
                    hashes = pa.array(np.frombuffer(records.read(4 * rows), np.uint32))
                    yield read_group(parquet, number, columns).append_column(RECORD, hashes)
                else:
                    yield read_group(parquet, number, columns)


@contextmanager
def opened(folder: Folder, shard: ShardEntry) -> Iterator[pq.ParquetFile]:
    with ExitStack() as stack:
        try:
            handle = stack.enter_context(folder.reading(shard["name"], READ_AHEAD_BYTES))
        except InputError as error:
            raise InputError(f"{error} If a run has changed the dataset meanwhile, open it again.") from None
        try:
            yield pq.ParquetFile(handle, pre_buffer=False)
        except (pa.ArrowInvalid, OSError) as error:
            if isinstance(error, OSError) and error.errno:  # the storage has failed, not the file
                raise
            raise InputError(
                f"{folder}/{shard['name']} cannot be read ({str(error).strip()}). Run: tokenmill verify"
            ) from None


def read_group(parquet: pq.ParquetFile, number: int, columns: Sequence[str] | None) -> pa.RecordBatch:
    [batch] = parquet.read_row_group(number, columns, use_threads=False).combine_chunks().to_batches()
    return batch.replace_schema_metadata()
