"""A receipt records that a partition is done, and what came of it. It is written after the partition's shards."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, NotRequired, TypedDict, cast

import orjson

from tokenmill.tasks.common.digest import stable_hash
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.dataset.parts import Part, part_path
from tokenmill.tasks.dataset.shards import Shard, hidden_parts
from tokenmill.tasks.dataset.summary import Totals
from tokenmill.tasks.io.files import FileVersion
from tokenmill.tasks.io.folder import HIDDEN, Folder
from tokenmill.tasks.io.prefetch import map_concurrently
from tokenmill.tasks.sources.partition import Partition

RECEIPTS = f"{HIDDEN}/receipts"
CHECKSUM = "checksum"  # a key of a receipt's file, which covers the others
PRESCANNED = "surveyed_records"  # the count that only a prescan's receipt has

TOKENIZE_COUNTS = (
    *("records", "rows", "tokens", "text_bytes", "text_tokens"),
    *("truncated_records", "truncated_tokens", "unknown_tokens", "spelled_special_tokens"),
)


class KeySalt(NamedTuple):
    """What an output's receipts have in their keys beside the work. It keeps its salt, so that a rerun finds them."""

    revision: int
    pyarrow: str | None


NEW_SALT = KeySalt(revision=2, pyarrow=None)


SampledDrop = tuple[str, int, int, str]  # a dropped record: its reason, piece and position, and the start of its text


class BadRecord(TypedDict):
    """A line of `skipped.jsonl`."""

    file: str
    position: str
    reason: str


class PieceEntry(TypedDict):
    """A piece of an input file, as a receipt lists it."""

    file: list[Any]  # the fields of its `FileVersion`
    range: list[Any]  # its start, its end, and a hash of its keys
    layout: list[int]  # the `partitioning_facts` of the file as it was when the piece was cut
    span: list[Any] | None  # the fields of the `Span` of content that it has hashed


class Provenance(TypedDict, total=False):
    """What a partition of files was made from. Any with the same context, contents and ranges gives the same output."""

    context: str  # a hash of the settings, and of all else that decides the rows beside the content
    pieces: list[PieceEntry]


class Receipt(Provenance):
    """The record of one finished partition: its key, its inputs, its counts and the files that it wrote."""

    key: str
    inputs: list[str]
    input_bytes: int
    counts: dict[str, int]
    skipped: dict[str, int]
    bad_records: list[BadRecord]
    shards: list[Shard]
    parts: list[Part]
    units: NotRequired[list[str]]  # of the positions in the shards' lineage, for each of the inputs
    samples: NotRequired[list[SampledDrop]]
    map_drops: NotRequired[dict[str, int]]  # those of `skipped` that a function has dropped, whatever it calls them


def write_receipt(
    folder: Folder,
    key: str,
    inputs: Iterable[str],
    input_bytes: int,
    *,
    counts: Mapping[str, int] | None = None,
    skipped: Mapping[str, int] | None = None,
    bad_records: Sequence[BadRecord] = (),
    shards: Sequence[Shard] = (),
    parts: Sequence[Part] = (),
    units: Sequence[str] = (),
    samples: Sequence[SampledDrop] = (),
    map_drops: Mapping[str, int] | None = None,
    provenance: Provenance | None = None,
) -> Receipt:
    """Record that a partition is done."""
    receipt: Receipt = {
        "key": key,
        "inputs": list(inputs),
        "input_bytes": input_bytes,
        "counts": dict(counts or {}),
        "skipped": dict(skipped or {}),
        "bad_records": list(bad_records),
        "shards": list(shards),
        "parts": list(parts),
    }
    receipt.update(cast(Receipt, provenance or {}))
    if map_drops:
        receipt["map_drops"] = dict(map_drops)
    if units:
        receipt["units"] = list(units)
    if samples:
        receipt["samples"] = list(samples)
    folder.write_json(receipt_name(key), {**receipt, CHECKSUM: _checksum(receipt)})
    return receipt


def rewrite_receipt(folder: Folder, old: Receipt, key: str, input_bytes: int, provenance: Provenance) -> Receipt:
    """Record that the output of a partition that is done stands for other files, which have the same content."""
    inputs = [FileVersion(*piece["file"]).path for piece in provenance["pieces"]] if old["inputs"] else []
    renamed = dict(zip(old["inputs"], inputs, strict=True))
    return write_receipt(
        folder,
        key,
        inputs,
        input_bytes if inputs else 0,
        counts=old["counts"],
        skipped=old["skipped"],
        bad_records=[record | {"file": renamed.get(record["file"], record["file"])} for record in old["bad_records"]],
        shards=old["shards"],
        parts=old["parts"],
        units=old.get("units", ()),
        samples=old.get("samples", ()),
        map_drops=old.get("map_drops"),
        provenance=provenance,
    )


def input_versions(receipt: Receipt) -> list[FileVersion]:
    """The file of each of the pieces that a receipt lists."""
    return [FileVersion(*piece["file"]) for piece in receipt["pieces"]]


def read_receipt(folder: Folder, key: str) -> Receipt | None:
    """The receipt with this key. None if it is missing or damaged, which only means that its partition is redone."""
    with suppress(InputError):
        receipt = folder.read_json(receipt_name(key))
        if isinstance(receipt, dict) and receipt.get("key") == key:
            checksum = receipt.pop(CHECKSUM, None)
            is_sound = checksum == _checksum(receipt) if checksum else _counts_match_shards(cast(Receipt, receipt))
            return cast(Receipt, receipt) if is_sound else None
    return None


def _checksum(receipt: object) -> str:
    return hashlib.sha256(orjson.dumps(receipt, option=orjson.OPT_SORT_KEYS)).hexdigest()[:32]


def _counts_match_shards(receipt: Receipt) -> bool:
    """The check for a receipt with no checksum, as earlier releases wrote them: its counts are those of its shards."""
    with suppress(LookupError, TypeError, AttributeError):
        counts, shards = receipt["counts"], receipt["shards"]
        parquet = [shard for shard in shards if "row_groups" in shard]
        return (
            receipt.keys() == Receipt.__required_keys__
            and all(counts.get(name, 0) == sum(shard[name] for shard in shards) for name in ("rows", "tokens"))
            and all(shard["rows"] == sum(rows for rows, _ in shard["row_groups"]) for shard in parquet)
        )
    return False


def is_prescan(receipt: Receipt) -> bool:
    """Whether a receipt is that of a prescan, which only looks at its partition."""
    return PRESCANNED in receipt["counts"]


def read_receipts(
    folder: Folder, is_known: Callable[[str, float], bool] = lambda key, written: False
) -> Iterator[tuple[Receipt, float]]:
    """The folder's receipts, each with the time at which it was written.

    Those that `is_known` accepts, by their key and time, are skipped without being read.
    """

    def read(item: tuple[str, float]) -> tuple[Receipt, float] | None:
        receipt = read_receipt(folder, item[0])
        return (receipt, item[1]) if receipt else None

    found = ((name.removesuffix(".json"), entry.modified) for name, entry in folder.scan(RECEIPTS))
    return filter(
        None, map_concurrently(read, (item for item in found if not is_known(*item)), distant=folder.is_distant)
    )


def receipt_parts(receipt: Receipt) -> list[Part]:
    """All the parts that a receipt lists, including the hidden columns of its shards."""
    return [*receipt["parts"], *(part for shard in receipt["shards"] for part in hidden_parts(shard))]


def receipt_name(key: str) -> str:
    """The path, within the output folder, of the receipt with this key."""
    return f"{RECEIPTS}/{key}.json"


def receipt_paths(receipt: Receipt) -> list[str]:
    """The paths, within the output folder, of a receipt and of its parts."""
    return [receipt_name(receipt["key"]), *map(part_path, receipt_parts(receipt))]


def partition_key(partition: Partition, settings_key: str) -> str:
    """The key of a partition's receipt: a hash of its pieces, its limit and `settings_key`.

    That is all that its output depends on, beside the dataset's settings. Its place in the input is left out.
    """
    pieces = [(p.file.path, p.file.size, p.file.stamp, p.start, p.end, p.keys) for p in partition.pieces]
    ctimes = [piece.file.ctime for piece in partition.pieces if piece.file.ctime]
    return stable_hash(pieces, partition.limit, settings_key, *ctimes)


def sum_receipts(
    receipts: Sequence[Receipt],
    shards: Sequence[Shard] = (),
    *,
    at_least: Iterable[str] = (),
    without: Iterable[str] = (),
) -> Totals:
    """The sums of the receipts. The counts in `at_least` are there even if no receipt has them."""
    counts = dict.fromkeys(at_least, 0) | sum_counts(receipt["counts"] for receipt in receipts)
    for name in without:
        counts.pop(name, None)
    return {
        **cast(Totals, counts),
        "skipped": sum_counts(receipt["skipped"] for receipt in receipts),
        "partitions": len(receipts),
        "shards": len(shards),
        "input_bytes": sum(receipt["input_bytes"] for receipt in receipts),
        "output_bytes": sum(shard["bytes"] for shard in shards),
    }


def sum_counts(counts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    """Sum several dicts of counts, key by key."""
    sums: Counter[str] = Counter()
    for count in counts:
        sums.update(count)
    return dict(sums)
