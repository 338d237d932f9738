"""What the tasks that read a dataset share: the shards that each one reads, and how it writes its rows."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.tasks.common.arrays import Bools, Ints, cell_sizes, split_by_weight, take_rows
from tokenmill.tasks.common.digest import stable_hash
from tokenmill.tasks.common.memory import ReportProgress, TaskMemory
from tokenmill.tasks.dataset.parquet_file import StoredRows
from tokenmill.tasks.dataset.parts import Part
from tokenmill.tasks.dataset.receipts import KeySalt, Receipt, write_receipt
from tokenmill.tasks.dataset.shards import Shard, ShardEntry, identify_lineage, write_shards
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

    def write(self, index: int, schema: pa.Schema, batches: Iterable[pa.RecordBatch | StoredRows]) -> WrittenShards:
        """Write batches as the shards of the partition with this index."""
        counts = Counter[str]()

        def counted(batch: pa.RecordBatch | StoredRows) -> tuple[pa.RecordBatch | StoredRows, int]:
            rows = batch.rows if isinstance(batch, StoredRows) else batch
            if self.source.objective:
                counts["trained_tokens"] += count_trained_tokens(rows, self.source.objective)
            return batch, self.source.tokens_in(rows)

        shards = write_shards(self.output, index, schema, map(counted, batches), 2 * self.partition_size)
        return WrittenShards(shards, counts)

    def write_selected(
        self, partition: ShardRange, select: RowPredicate, memory: TaskMemory, report: ReportProgress
    ) -> WrittenShards:
        """Write those of a partition's rows that `select` keeps. It sees all of them, in order."""

        def keep_selected(group: StoredRows) -> StoredRows:
            return group.filter(select(group.rows))

        groups = chain.from_iterable(self.source.stored_groups(shard, memory, report) for shard in partition.shards)
        return self.write(
            partition.index, self.source.schema, filter(attrgetter("rows.num_rows"), map(keep_selected, groups))
        )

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


def filter_shard(
    spec: DeriveSpec, select: RowPredicate, partition: ShardRange, memory: TaskMemory, report: ReportProgress
) -> Receipt:
    """The task that writes those of a shard's rows that `select` keeps. The others are not counted as skipped."""
    return spec.receipt(
        spec.receipt_key(partition), partition.size, spec.write_selected(partition, select, memory, report)
    )


def take_in_batches(rows: pa.RecordBatch, order: Ints) -> Iterator[pa.RecordBatch]:
    """Some rows in this order, in batches for writing. A long row is a batch by itself, and is not copied."""
    sizes = sum(map(cell_sizes, rows.columns), np.zeros(len(rows), np.int64))
    for start, end in split_by_weight(sizes[order], BATCH_BYTES):
        yield take_rows(rows, order[start:end]) if end - start > 1 else rows.slice(order[start], 1)
