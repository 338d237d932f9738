"""What these tasks share: the shards that one reads, and how it writes its rows."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from tokenmill.tasks.store.folder import Folder
from tokenmill.tasks.store.receipts import Receipt, digest_of, write_receipt
from tokenmill.tasks.store.shards import Shard, write_shards
from tokenmill.tasks.store.stored import ShardEntry, Stored

OUTPUT_REVISION = 1  # raise it when a change alters any output's bytes, so that a rerun does not mix old and new


@dataclass(frozen=True)
class Stretch:
    """A partition of a dataset: some of its shards."""

    index: int
    shards: tuple[ShardEntry, ...]
    size: int  # in bytes of the files
    first_row: int = 0  # in the dataset, for shuffling
    skipped_tokens: int = 0  # that end the last row of the partition before, for packing

    def __str__(self) -> str:
        return f"partition {self.index} ({self.shards[0]['name']})"


@dataclass(frozen=True)
class DeriveJob:
    source: Stored
    output: Folder
    partition_size: int
    context: Any  # whatever else decides the output

    def key(self, *facts: object) -> str:
        return digest_of(OUTPUT_REVISION, pa.__version__, self.partition_size, self.context, *facts)

    def key_of(self, stretch: Stretch) -> str:
        return self.key(
            [(shard["sha256"], shard.get("records")) for shard in stretch.shards],
            stretch.first_row,
            stretch.skipped_tokens,
        )

    def write(self, index: int, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> list[Shard]:
        counted = map(lambda rows: (rows, self.source.tokens_in(rows)), batches)  # noqa: C417  (holds no batch)
        return write_shards(self.output, index, schema, counted, 2 * self.partition_size)

    def receipt(self, key: str, size: int, shards: list[Shard], records: int | None = None, **found: Any) -> Receipt:
        """`records` are the rows that were read, if they are not those written."""
        rows, tokens = sum(shard["rows"] for shard in shards), sum(shard["tokens"] for shard in shards)
        counts = {"records": rows if records is None else records, "rows": rows, "tokens": tokens}
        return write_receipt(self.output, key, [str(self.source.folder)], size, counts=counts, shards=shards, **found)
