"""What these tasks share: the shards that one reads, and how it writes its rows."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from tokenmill.tasks.dataset.receipts import Receipt, digest_of, write_receipt
from tokenmill.tasks.dataset.shards import Shard, ShardEntry, write_shards
from tokenmill.tasks.dataset.stored import StoredDataset
from tokenmill.tasks.io.folder import Folder

OUTPUT_REVISION = 1  # raise it when a change alters any output's bytes, so that a rerun does not mix old and new


@dataclass(frozen=True)
class ShardRange:
    """A partition of a dataset: some of its shards."""

    index: int
    shards: tuple[ShardEntry, ...]
    size: int  # in bytes of the files
    first_row: int = 0  # in the dataset, for shuffling
    skipped_tokens: int = 0  # that end the last row of the partition before, for packing

    def __str__(self) -> str:
        return f"partition {self.index} ({self.shards[0]['name']})"


@dataclass(frozen=True)
class DeriveSpec:
    source: StoredDataset
    output: Folder
    partition_size: int
    context: Any  # whatever else decides the output

    def key(self, *facts: object) -> str:
        return digest_of(OUTPUT_REVISION, pa.__version__, self.partition_size, self.context, *facts)

    def key_of(self, partition: ShardRange) -> str:
        return self.key(
            [(shard["sha256"], shard.get("records")) for shard in partition.shards],
            partition.first_row,
            partition.skipped_tokens,
        )

    def write(self, index: int, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> list[Shard]:
        counted = map(lambda rows: (rows, self.source.tokens_in(rows)), batches)  # noqa: C417  (holds no batch)
        return write_shards(self.output, index, schema, counted, 2 * self.partition_size)

    def receipt(
        self,
        key: str,
        size: int,
        shards: list[Shard],
        records: int | None = None,
        skipped: dict[str, int] | None = None,
    ) -> Receipt:
        """`records` are the rows that were read, if they are not those written."""
        rows, tokens = sum(shard["rows"] for shard in shards), sum(shard["tokens"] for shard in shards)
        counts = {"records": rows if records is None else records, "rows": rows, "tokens": tokens}
        return write_receipt(
            self.output, key, [str(self.source.folder)], size, counts=counts, skipped=skipped, shards=shards
        )
