"""What the tasks that read a dataset share: the shards that each one reads, and how it writes its rows."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.tasks.common.arrays import Bools, Ints, cell_sizes, copy_rows, split_by_weight, take_rows
from tokenmill.tasks.common.digest import stable_hash
from tokenmill.tasks.common.memory import ReportProgress, TaskMemory
from tokenmill.tasks.dataset.parquet_file import StoredRows
from tokenmill.tasks.dataset.parts import Part
from tokenmill.tasks.dataset.receipts import KeySalt, Receipt, write_receipt
from tokenmill.tasks.dataset.shards import Shard, ShardEntry, ShardWriter, identify_lineage
from tokenmill.tasks.dataset.stored import StoredDataset
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.shape.columns import count_trained_tokens
from tokenmill.tasks.shape.rows import BATCH_BYTES

# What a receipt gives as its input. The source's path would go stale, since a receipt is reused for equal shards.
DATASET = "<dataset>"

BatchFunction = Callable[[pa.RecordBatch], pa.RecordBatch]
RowPredicate = Callable[[pa.RecordBatch], Bools]  # which of some rows are to stay


@dataclass(frozen=True)
class ShardRange:
    """A partition of a dataset: some of its shards."""

    index: int
    shards: tuple[ShardEntry, ...]
    size: int  # in bytes of the files
    first_row: int = 0  # in the dataset, for `shuffle` and `dedup`
    skipped_tokens: int = 0  # for packing: its first tokens, which complete the previous partition's last row

    def __str__(self) -> str:
        return f"partition {self.index} ({self.shards[0]['name']})"


class WrittenShards(NamedTuple):
    """What a task has written: its shards, the counts that those do not hold, and any parts to keep."""

    shards: list[Shard]
    counts: Mapping[str, int] = {}
    parts: Sequence[Part] = ()


@dataclass(frozen=True)
class DeriveSpec:
    """What each task that reads a dataset is sent: the source, the output, and all that decides the output."""

    source: StoredDataset
    output: Folder
    partition_size: int
    context: Any  # whatever else decides the output
    salt: KeySalt

    def key(self, *facts: object) -> str:
        """A receipt's key: a hash of these facts and of all else that decides the output."""
        return stable_hash(*self.salt, self.partition_size, self.context, *facts)

    def receipt_key(self, partition: ShardRange) -> str:
        """The key of a shard range's receipt, which follows from the content of its shards."""
        return self.key(
            list(map(self._identify_shard_content, partition.shards)),
            partition.first_row,
            partition.skipped_tokens,
        )

    def _identify_shard_content(self, shard: ShardEntry) -> list[object]:
        windows = [shard["windows"]] if "windows" in shard else []
        lineage = identify_lineage(shard) if self.source.has_lineage else []
        return [shard["sha256"], shard.get("records"), *windows, *lineage]

    def write(self, index: int, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> WrittenShards:
        """Write batches as the shards of the partition with this index."""
        with ExitStack() as stack:
            writer = _CountingWriter(self, index, schema, stack)
            deque(map(writer.add, map(StoredRows, batches)), maxlen=0)  # a loop would keep the last, which may be long
            return writer.finish()

    def receipt(
        self,
        key: str,
        size: int,
        written: WrittenShards,
        records: int | None = None,
        skipped: dict[str, int] | None = None,
    ) -> Receipt:
        """Write a partition's receipt. `records` is the number of rows read, if that differs from those written."""
        shards = written.shards
        rows, tokens = sum(shard["rows"] for shard in shards), sum(shard["tokens"] for shard in shards)
        counts = {"records": rows if records is None else records, "rows": rows, "tokens": tokens, **written.counts}
        return write_receipt(
            self.output, key, [DATASET], size, counts=counts, skipped=skipped, shards=shards, parts=written.parts
        )


class _CountingWriter:
    def __init__(self, spec: DeriveSpec, index: int, schema: pa.Schema, stack: ExitStack) -> None:
        self._source, self._counts = spec.source, Counter[str]()
        self._writer = ShardWriter(spec.output, index, schema, 2 * spec.partition_size, stack)

    def add(self, stored: StoredRows) -> None:
        if self._source.objective:
            self._counts["trained_tokens"] += count_trained_tokens(stored.rows, self._source.objective)
        self._writer.add(stored, self._source.tokens_in(stored.rows))

    def finish(self) -> WrittenShards:
        self._writer.finish()
        return WrittenShards(self._writer.shards, self._counts)


def map_shard(
    spec: DeriveSpec,
    function: BatchFunction,
    dropped_as: str | None,
    partition: ShardRange,
    memory: TaskMemory,
    report: ReportProgress,
) -> Receipt:
    """The task that writes one shard's rows as `function` returns them, and counts the rest under `dropped_as`."""
    [shard] = partition.shards
    batches = filter(len, map(function, spec.source.groups(shard, memory, report)))
    written = spec.write(partition.index, spec.source.schema, batches)
    dropped = shard["rows"] - sum(one["rows"] for one in written.shards)
    if dropped_as and dropped:
        return spec.receipt(spec.receipt_key(partition), partition.size, written, shard["rows"], {dropped_as: dropped})
    return spec.receipt(spec.receipt_key(partition), partition.size, written)


def write_selections(
    selections: Sequence[tuple[DeriveSpec, RowPredicate]],
    partition: ShardRange,
    memory: TaskMemory,
    report: ReportProgress,
) -> list[WrittenShards]:
    """Read a partition once, and write to each spec's output the rows that its predicate keeps.

    The specs have one source. Each predicate sees all the rows, in order. A page that loses no row is copied.
    """
    source = selections[0][0].source
    with ExitStack() as stack:
        writers = [
            (_CountingWriter(spec, partition.index, source.schema, stack), select) for spec, select in selections
        ]
        for group in chain.from_iterable(source.stored_groups(shard, memory, report) for shard in partition.shards):
            for writer, select in writers:
                if (is_kept := select(group.rows)).any():
                    writer.add(group.filter(is_kept))
            del group  # it may be one long row, and the next may be another
        return [writer.finish() for writer, _ in writers]


def take_in_batches(rows: pa.RecordBatch, order: Ints) -> Iterator[pa.RecordBatch]:
    """Some rows in this order, in batches for writing. A long row is a batch by itself, and is not copied."""
    sizes = sum(map(cell_sizes, rows.columns), np.zeros(len(rows), np.int64))
    for start, end in split_by_weight(sizes[order], BATCH_BYTES):
        # A copy has bitmaps of nulls, which count when row groups are cut, so a slice of many would give other shards.
        yield (copy_rows if end - start > 1 else take_rows)(rows, order[start:end])
