"""Write a partition's rows as Parquet shards.

A shard's name is its place in the input and the start of its checksum. So sorted names give input order, a name
never stands for two contents, and a shard can be found again when new inputs have moved its place.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import IO, TypedDict

import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.tasks.store.folder import Folder
from tokenmill.tasks.units import MiB

ROW_GROUP_BYTES = 4 * MiB  # in memory; small, so that a loader can hold many at once
SHARD_BYTES = 256 * MiB  # on disk

SHARD_NAME = re.compile(r"part-\d{7,}-\d{5,}-([0-9a-f]{16})\.parquet")


class Shard(TypedDict):
    rows: int
    tokens: int
    bytes: int
    sha256: str


def shard_name(partition: int, number: int, shard: Shard) -> str:
    return f"part-{partition:07d}-{number:05d}-{shard['sha256'][:16]}.parquet"


class _HashingSink:
    closed = False

    def __init__(self, handle: IO[bytes]) -> None:
        self._handle = handle
        self.digest, self.size = hashlib.sha256(), 0

    def write(self, data: bytes) -> None:
        self._handle.write(data)
        self.digest.update(data)
        self.size += len(data)


def write_shards(
    folder: Folder, partition: int, schema: pa.Schema, batches: Iterable[tuple[pa.RecordBatch, int]]
) -> list[Shard]:
    """Each batch comes with its count of tokens. No rows give no shard."""
    groups, shards = _row_groups(schema, batches), list[Shard]()
    while ahead := list(islice(groups, 1)):
        rest = chain(map(list.pop, [ahead]), groups)  # the first group is not held while the others are made
        shards.append(write_shard(folder, partition, len(shards), schema, rest))
    return shards


def write_shard(
    folder: Folder, partition: int, number: int, schema: pa.Schema, groups: Iterable[tuple[pa.Table, int]]
) -> Shard:
    """Take row groups until the shard is full."""
    temporary, rows, tokens = folder.temporary_name(), 0, 0
    with folder.writing(temporary) as handle, _writer(sink := _HashingSink(handle), schema) as writer:
        for table, count in groups:
            writer.write_table(table, row_group_size=len(table))
            rows, tokens = rows + len(table), tokens + count
            del table  # it may be one long row, and the next may be another
            if sink.size >= SHARD_BYTES:
                break
    shard = Shard(rows=rows, tokens=tokens, bytes=sink.size, sha256=sink.digest.hexdigest())
    folder.move(temporary, shard_name(partition, number, shard))
    return shard


def _writer(sink: _HashingSink, schema: pa.Schema) -> pq.ParquetWriter:
    lists = {f"{field.name}.list.element": field.type.value_type for field in schema if pa.types.is_list(field.type)}
    # Grouping the bytes of ids by significance makes them a quarter smaller, and zstd twice as fast on them.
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


def _row_groups(schema: pa.Schema, batches: Iterable[tuple[pa.RecordBatch, int]]) -> Iterator[tuple[pa.Table, int]]:
    held: list[tuple[pa.RecordBatch, int]] = []
    size = 0

    def release() -> tuple[pa.Table, int]:
        group = pa.Table.from_batches([batch for batch, _ in held], schema), sum(count for _, count in held)
        held.clear()
        return group

    for item in batches:
        held.append(item)
        size += item[0].nbytes
        del item
        if size >= ROW_GROUP_BYTES:
            size = 0
            yield release()
    if held:
        yield release()
