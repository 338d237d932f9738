"""Write a partition's rows as Parquet shards.

A shard's name is its place in the input and the start of its checksum. So sorted names give input order, a name
never stands for two contents, and a shard can be found again when new inputs have moved its place.
"""

import hashlib
import re
from collections.abc import Iterable
from contextlib import ExitStack
from typing import IO, TypedDict

import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.tasks.store.folder import Folder
from tokenmill.tasks.store.long_row import long_columns, write_long_row
from tokenmill.tasks.units import MiB

ROW_GROUP_BYTES = 4 * MiB  # in memory; small, so that a loader can hold many at once

SHARD_NAME = re.compile(r"part-\d{7,}-\d{5,}-([0-9a-f]{16})\.parquet")


class Shard(TypedDict):
    rows: int
    tokens: int
    bytes: int
    sha256: str


def shard_name(partition: int, number: int, shard: Shard) -> str:
    return f"part-{partition:07d}-{number:05d}-{shard['sha256'][:16]}.parquet"


def write_shards(
    folder: Folder, partition: int, schema: pa.Schema, batches: Iterable[tuple[pa.RecordBatch, int]], shard_bytes: int
) -> list[Shard]:
    """Each batch comes with its count of tokens. A shard ends once it has `shard_bytes`. No rows give no shard."""
    with ExitStack() as stack:
        writer = _Writer(folder, partition, schema, stack)
        for batch, tokens in batches:
            writer.add(batch, tokens, shard_bytes)
            del batch  # it may be one long row, and the next may be another
        writer.finish()
    return writer.shards


def write_empty_shard(folder: Folder, schema: pa.Schema) -> Shard:
    """For a dataset with no rows, so that readers still find its columns."""
    with ExitStack() as stack:
        writer = _Writer(folder, 0, schema, stack)
        writer.begin()
        writer.finish()
    return writer.shards[0]


class _Sink:
    """A shard under a temporary name, with its checksum so far."""

    closed = False

    def __init__(self, name: str, handle: IO[bytes]) -> None:
        self.name, self._handle = name, handle
        self.digest, self.size = hashlib.sha256(), 0

    def write(self, data: bytes) -> None:
        self._handle.write(data)
        self.digest.update(data)
        self.size += len(data)


class _Writer:
    def __init__(self, folder: Folder, partition: int, schema: pa.Schema, stack: ExitStack) -> None:
        self._folder, self._partition, self._schema, self._stack = folder, partition, schema, stack
        self._open: tuple[_Sink, pq.ParquetWriter] | None = None
        self._held: list[pa.RecordBatch] = []
        self._held_bytes = self._rows = self._tokens = 0
        self.shards: list[Shard] = []

    def add(self, batch: pa.RecordBatch, tokens: int, shard_bytes: int) -> None:
        if len(batch) == 1 and long_columns(row := pa.Table.from_batches([batch], self._schema)):
            self.finish()
            sink, self._rows, self._tokens = self._new_sink(), 1, tokens
            write_long_row(sink.write, row)
            self._publish(sink)
            return
        self._held.append(batch)
        self._held_bytes += batch.nbytes
        self._rows, self._tokens = self._rows + len(batch), self._tokens + tokens
        if self._held_bytes >= ROW_GROUP_BYTES and self._write_group().size >= shard_bytes:
            self.finish()

    def begin(self) -> tuple[_Sink, pq.ParquetWriter]:
        if not self._open:
            sink = self._new_sink()
            self._open = sink, self._stack.enter_context(_parquet_writer(sink, self._schema))
        return self._open

    def finish(self) -> None:
        if self._held:
            self._write_group()
        if self._open:
            self._publish(self._open[0])

    def _new_sink(self) -> _Sink:
        name = self._folder.temporary_name()
        return _Sink(name, self._stack.enter_context(self._folder.writing(name)))

    def _write_group(self) -> _Sink:
        sink, parquet = self.begin()
        table = pa.Table.from_batches(self._held, self._schema)
        self._held, self._held_bytes = [], 0
        parquet.write_table(table, row_group_size=len(table))
        return sink

    def _publish(self, sink: _Sink) -> None:
        self._stack.close()
        shard = Shard(rows=self._rows, tokens=self._tokens, bytes=sink.size, sha256=sink.digest.hexdigest())
        self._folder.move(sink.name, shard_name(self._partition, len(self.shards), shard))
        self.shards.append(shard)
        self._open, self._rows, self._tokens = None, 0, 0


def _parquet_writer(sink: _Sink, schema: pa.Schema) -> pq.ParquetWriter:
    lists = {f"{field.name}.list.element": field.type.value_type for field in schema if pa.types.is_list(field.type)}
    # Grouping the bytes of ids by significance makes them a quarter smaller, and zstd faster on them.
    split = [path for path, kind in lists.items() if kind in (pa.uint16(), pa.uint32(), pa.int32())]
    return pq.ParquetWriter(
        sink,
        schema,
        compression="zstd",
        compression_level=1,
        use_dictionary=[path for path, kind in lists.items() if kind == pa.int8()],
        column_encoding=dict.fromkeys(split, "BYTE_STREAM_SPLIT"),
        write_statistics=False,
    )
