"""A receipt records that a partition is done, and what came of it. It is written after the partition's shards."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from tokenmill.tasks.read.partition import Partition
from tokenmill.tasks.store.folder import HIDDEN
from tokenmill.tasks.store.shards import Shard

RECEIPTS = f"{HIDDEN}/receipts"


class Receipt(TypedDict):
    key: str
    inputs: list[str]
    input_bytes: int
    counts: dict[str, int]
    skipped: dict[str, int]
    bad_records: list[Any]
    shards: list[Shard]


def receipt_name(key: str) -> str:
    return f"{RECEIPTS}/{key}.json"


def key_of(partition: Partition, context: str) -> str:
    """What a partition's output depends on, beside the dataset's settings. Its place in the input is not part."""
    pieces = [(p.file.path, p.file.size, p.file.stamp, p.start, p.end, p.keys) for p in partition.pieces]
    return hashlib.sha256(json.dumps([pieces, partition.limit, context], default=bytes.hex).encode()).hexdigest()[:32]


def total(counts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    sums: Counter[str] = Counter()
    for count in counts:
        sums.update(count)
    return dict(sums)
