"""A receipt records that a partition is done, and what came of it. It is written after the partition's shards."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypedDict, cast

from tokenmill.tasks.errors import InputError
from tokenmill.tasks.files import concurrently
from tokenmill.tasks.read.partition import Partition
from tokenmill.tasks.store.folder import HIDDEN, Folder
from tokenmill.tasks.store.parts import Part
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
    parts: list[Part]


def write_receipt(folder: Folder, key: str, inputs: Iterable[str], input_bytes: int, **found: Any) -> Receipt:
    empty: dict[str, Any] = {"counts": {}, "skipped": {}, "bad_records": [], "shards": [], "parts": []}
    receipt = cast(Receipt, {"key": key, "inputs": list(inputs), "input_bytes": input_bytes, **empty, **found})
    folder.write_json(receipt_name(key), receipt)
    return receipt


def read_receipts(
    folder: Folder, is_known: Callable[[str, float], bool] = lambda key, written: False
) -> Iterator[tuple[Receipt, float]]:
    """Each with the time at which it was written."""

    def read(item: tuple[str, float]) -> tuple[Receipt, float] | None:
        with suppress(InputError):  # a damaged receipt only means that its partition is done again
            receipt = folder.read_json(receipt_name(item[0]))
            return (cast(Receipt, receipt), item[1]) if isinstance(receipt, dict) and "key" in receipt else None
        return None

    found = ((name.removesuffix(".json"), entry.modified) for name, entry in folder.scan(RECEIPTS))
    return filter(None, concurrently(read, (item for item in found if not is_known(*item)), remote=folder.is_remote))


def parts_of(receipt: Receipt) -> list[Part]:
    return [*receipt["parts"], *(shard["records"] for shard in receipt["shards"] if "records" in shard)]


def receipt_name(key: str) -> str:
    return f"{RECEIPTS}/{key}.json"


def key_of(partition: Partition, context: str) -> str:
    """What a partition's output depends on, beside the dataset's settings. Its place in the input is not part."""
    pieces = [(p.file.path, p.file.size, p.file.stamp, p.start, p.end, p.keys) for p in partition.pieces]
    return digest_of(pieces, partition.limit, context)


def digest_of(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, default=bytes.hex, sort_keys=True).encode()).hexdigest()[:32]


def totals_of(receipts: Sequence[Receipt], shards: Sequence[Mapping[str, Any]] = ()) -> dict[str, Any]:
    return {
        **total(receipt["counts"] for receipt in receipts),
        "skipped": total(receipt["skipped"] for receipt in receipts),
        "partitions": len(receipts),
        "shards": len(shards),
        "input_bytes": sum(receipt["input_bytes"] for receipt in receipts),
        "output_bytes": sum(shard["bytes"] for shard in shards),
    }


def total(counts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    sums: Counter[str] = Counter()
    for count in counts:
        sums.update(count)
    return dict(sums)
