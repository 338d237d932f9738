"""What these tasks share: the shards that one reads, and how it writes its rows."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from tokenmill.tasks.dataset.receipts import Receipt, digest_of, write_receipt
from tokenmill.tasks.dataset.shards import Shard, ShardEntry, write_shards
from tokenmill.tasks.dataset.stored import StoredDataset
from tokenmill.tasks.io.folder import Folder

# What a receipt gives as its input. The source's path would go stale, since a receipt is reused for equal shards.
DATASET = "<dataset>"


@dataclass(frozen=True)
class ShardRange:
    """A partition of a dataset: some of its shards."""

    index: int
    shards: tuple[ShardEntry, ...]
    size: int  # in bytes of the files
    first_row: int = 0  # in the dataset, for shuffling
    skipped_tokens: int = 0  # for packing: its first tokens, which complete the previous partition's last row

    def __str__(self) -> str:
        return f"partition {self.index} ({self.shards[0]['name']})"


@dataclass(frozen=True)
class DeriveSpec:
    """What each task that reads a dataset is sent: the source, the output, and all that decides the output."""

    source: StoredDataset
    output: Folder
    partition_size: int
    context: Any  # whatever else decides the output
    revision: int

    def key(self, *facts: object) -> str:
        """A receipt's key: a hash of these facts and of all else that decides the output."""
        return digest_of(self.revision, pa.__version__, self.partition_size, self.context, *facts)

    def key_of(self, partition: ShardRange) -> str:
        """The key of a shard range's receipt, which follows from the content of its shards."""
        return self.key(
            [(shard["sha256"], shard.get("records")) for shard in partition.shards],
            partition.first_row,
            partition.skipped_tokens,
        )

    def write(self, index: int, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> list[Shard]:
        """Write batches as the shards of the partition with this index."""
        counted = map(lambda rows: (rows, self.source.tokens_in(rows)), batches)  # noqa: C417  (holds no batch)
        return write_shards(self.output, index, schema, counted, 2 * self.partition_size, self.revision)

    def receipt(
        self,
        key: str,
        size: int,
        shards: list[Shard],
        records: int | None = None,
        skipped: dict[str, int] | None = None,
    ) -> Receipt:
        """Write a partition's receipt. `records` is the number of rows read, if that differs from those written."""
        rows, tokens = sum(shard["rows"] for shard in shards), sum(shard["tokens"] for shard in shards)
        counts = {"records": rows if records is None else records, "rows": rows, "tokens": tokens}
        return write_receipt(self.output, key, [DATASET], size, counts=counts, skipped=skipped, shards=shards)
