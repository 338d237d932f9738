"""Go on from what releases before 0.2 stored.

Their receipts know an input by its path, size and mtime alone, and their settings lack the user's modules.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.flows.output.inventory import ReceiptIndex, list_shard_files
from tokenmill.tasks.common.arrays import string_buffers
from tokenmill.tasks.common.errors import InputError, quote_names
from tokenmill.tasks.common.hashing import hash_records
from tokenmill.tasks.common.memory import ReportProgress, TaskMemory
from tokenmill.tasks.common.system import installed_versions
from tokenmill.tasks.config.settings import ANSWERING, Settings, setting_default
from tokenmill.tasks.dataset.locate import output_root
from tokenmill.tasks.dataset.manifest import Manifest, SavedSettings, listed_shards
from tokenmill.tasks.dataset.parts import open_part, parts_with_suffix
from tokenmill.tasks.dataset.receipts import KeySalt, PieceEntry, Receipt, input_versions, rewrite_receipt
from tokenmill.tasks.dataset.shards import content_suffix
from tokenmill.tasks.dataset.stored import open_shard
from tokenmill.tasks.encode.tokenizer_info import TokenizerInfo
from tokenmill.tasks.io.files import File, FileVersion
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.pipeline.provenance import ReadingSpec, hash_while_reading
from tokenmill.tasks.sort import BUCKETS, read_buckets_by_footer
from tokenmill.tasks.sources.partition import Partition
from tokenmill.tasks.sources.request import SOURCE


def read_key_salt(saved: SavedSettings, find_manifest: Callable[[], Manifest | None]) -> KeySalt:
    """Read an output's salt. Before release 0.2 the keys held pyarrow's version, which only the manifest recorded."""
    if "key_salt" in saved:
        return KeySalt(saved.get("revision", 1), saved["key_salt"])
    return KeySalt(saved.get("revision", 1), (find_manifest() or {}).get("versions", installed_versions())["pyarrow"])


def fill_unrecorded_settings(saved: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, Any]:
    """Saved settings, with those that an earlier release did not record.

    Those had their defaults, except for a target's language, the modules and files that a function uses, and how
    conversations are read. They cannot be compared, so the partitions that they may have changed are redone, if their
    input is still there.
    """
    unknown = ["tgt_lang"]
    if saved.get("map") and "map_imports" not in saved:
        unknown += ["map_imports", "map_depends"]
    if _has_old_defaults(saved):
        unknown += ["system", "ignore", "trust_special_tokens", "no_append_eos"]
    return {name: value if name in unknown else setting_default(name) for name, value in current.items()} | dict(saved)


def _has_old_defaults(saved: Mapping[str, Any]) -> bool:
    """Whether these are settings for conversations, from a release that appended no EOS and let text forge turns."""
    return "trust_special_tokens" not in saved and any(saved.get(name) for name in ("chat", *ANSWERING))


def check_kept_rows(
    output: Folder, manifest: Manifest, missing: Sequence[str], settings: Settings, facts: TokenizerInfo
) -> None:
    """Raise InputError if an earlier release made the rows of the missing inputs otherwise than this run would."""
    if missing:
        _check_defaults(manifest["settings"], missing, settings, has_template=bool(facts.chat))
        _check_words_are_spaced(manifest, missing, facts.unspaced_digest)
        _check_target_language(output, manifest, missing, facts)


def _check_defaults(
    saved: Mapping[str, Any], missing: Sequence[str], settings: Settings, *, has_template: bool
) -> None:
    """Raise InputError if rows of missing inputs, which were made with the old defaults, would lie beside new ones."""
    if not _has_old_defaults(saved):
        return
    lacks_eos = not saved.get("chat") and not saved["append_eos"]
    if (lacks_eos and settings.appends_eos) or (has_template and not settings.tuning.trust_special_tokens):
        raise InputError(
            f"An earlier release made the rows of {quote_names(missing, 3)} with other defaults, and they cannot be "
            "made again, as the input is gone.",
            f"To go on with those defaults, pass {'--no-append-eos and ' * lacks_eos}--trust-special-tokens. Or bring "
            "the input back, or choose another --output.",
        )


def settings_before_prefix_space(name: str, unspaced_digest: str | None) -> dict[str, Any]:
    """The tokenizer as it was recorded before `--words` added the prefix space. Such an output is redone."""
    return {"tokenizer": {"name": name, "sha256": unspaced_digest}} if unspaced_digest else {}


def _check_words_are_spaced(manifest: Manifest, missing: Sequence[str], unspaced_digest: str | None) -> None:
    """Raise InputError if the rows of the missing inputs have words with no spaces, and so cannot stay."""
    if manifest["tokenizer"]["sha256"] == unspaced_digest:
        raise InputError(
            f"An earlier release encoded the words of {quote_names(missing, 3)} with no spaces between them, and those "
            "rows cannot be made again, as the input is gone.",
            "Bring it back, choose another --output, or pass --prune in place of --keep-missing to drop the rows of "
            "all missing inputs.",
        )


def _check_target_language(output: Folder, manifest: Manifest, missing: Sequence[str], facts: TokenizerInfo) -> None:
    """Raise InputError if rows of missing inputs, whose `tgt_lang` was not recorded, are marked with another."""
    if not facts.tgt_lang or "tgt_lang" in manifest["settings"]:
        return
    marks = {slot.token_id for slot in facts.target_template or () if slot.sequence is None}
    for shard in islice((shard for shard in listed_shards(output) if shard["rows"]), 1):
        with open_shard(output, shard["name"]) as parquet:
            if not marks.issubset(parquet.read(0, ["labels"]).rows["labels"][0].as_py()):
                raise InputError(
                    f"{output} was made with another tgt_lang than {facts.tgt_lang}, and the rows of "
                    f"{quote_names(missing, 3)} cannot be made again.",
                    "Use that one, or choose another --output.",
                )


@dataclass(frozen=True, kw_only=True)
class UnhashedPartition(Partition):
    """A partition that is done, and whose files have only to be hashed."""

    receipt: Receipt


def find_unhashed_receipt(indexes: Iterable[ReceiptIndex], spec: ReadingSpec, partition: Partition) -> Receipt | None:
    """The partition's receipt under its old key, unless one of its files has been written to since."""
    pieces = tuple(replace(piece, file=replace(piece.file, ctime=0)) for piece in partition.pieces)
    key = spec.receipt_key(replace(partition, pieces=pieces))
    changed = max(piece.file.ctime for piece in partition.pieces) / 1e9
    for index in indexes:
        if (receipt := index.reusable(key)) and receipt["inputs"] and changed <= index.time_written(key):
            return receipt
    return None


def run_or_upgrade_receipt(
    task: Callable[[Partition, TaskMemory, ReportProgress], Receipt],
    spec: ReadingSpec,
    folder: Folder,
    partition: Partition,
    memory: TaskMemory,
    report: ReportProgress,
) -> Receipt:
    """Run the task, unless the partition is done. Then hash its files, and write its receipt in today's form."""
    if not isinstance(partition, UnhashedPartition):
        return task(partition, memory, report)
    with hash_while_reading(spec, partition, report) as (_, provenance):
        pass
    if partition.limit is not None:  # text that was not read here has no hash, though the rows were made from it
        for piece in provenance["pieces"]:
            piece["span"] = None
    return rewrite_receipt(folder, partition.receipt, spec.receipt_key(partition), partition.size, provenance)


def upgrade_receipts(receipts: Iterable[Receipt], listed: Iterable[FileVersion]) -> Iterator[Receipt]:
    """The receipts, of which those that name no pieces get them, with no hash, from the inputs of their manifest."""
    by_path = {version.path: version for version in listed}
    for number, receipt in enumerate(receipts):
        if "pieces" not in receipt:
            versions = (by_path.get(path, FileVersion(path, 0, "", 0)) for path in receipt["inputs"])
            # The number keeps the pieces of one file in their order.
            pieces = [PieceEntry(file=list(one), range=[number, None, None], layout=[], span=None) for one in versions]
            receipt = {**receipt, "context": receipt["key"], "pieces": pieces}
        yield receipt


def find_lookalike_input(
    receipt: Receipt, gone: Sequence[FileVersion], new: Sequence[File]
) -> tuple[FileVersion, File] | None:
    """A missing input of an unhashed group of files, and a new file that may be it. Their rows cannot be compared."""
    if len(receipt["pieces"]) == 1 or receipt["pieces"][0]["span"]:
        return None

    def marks(version: FileVersion) -> set[Hashable]:
        return {(version.bytes, version.stamp), (version.bytes, os.path.basename(version.path)), version.path}

    by_mark = {mark: version for version in gone if version.bytes for mark in marks(version)}
    pairs = ((mark, file) for file in new for mark in (*marks(file.version), os.path.splitext(file.path)[0]))
    return next(((by_mark[mark], file) for mark, file in pairs if mark in by_mark), None)


def match_inputs_by_rows(
    folder: Folder,
    old_receipts: Sequence[Receipt],
    old_inputs: Collection[FileVersion],
    new_receipts: Sequence[Receipt],
    new_inputs: Collection[FileVersion],
) -> dict[FileVersion, FileVersion]:
    """Pair old inputs with new ones whose rows begin with theirs, or whose word counts equal theirs."""
    if not new_inputs:
        return {}
    old, new = _numbers_by_input(old_receipts, old_inputs), _numbers_by_input(new_receipts, new_inputs)
    names = {
        name.rpartition("-")[2]: name for place in (output_root(folder), folder) for name, _ in list_shard_files(place)
    }
    waiting = defaultdict[Hashable, list[FileVersion]](list)
    for version, numbers in new.items():
        waiting[_first_record(folder, [new_receipts[number] for number in numbers])].append(version)
    matches = {}
    for version, numbers in old.items():
        earlier = [old_receipts[number] for number in numbers]
        candidates = waiting[_first_record(folder, earlier)]
        for other in sorted(candidates, key=lambda other: other.path != version.path):
            if _begins_with(folder, names, [new_receipts[number] for number in new[other]], earlier):
                matches[version] = other
                candidates.remove(other)
                break
    return matches


def _numbers_by_input(receipts: Sequence[Receipt], wanted: Collection[FileVersion]) -> dict[FileVersion, list[int]]:
    numbers = defaultdict[FileVersion, list[int]](list)
    for number, versions in enumerate(map(input_versions, receipts)):
        if len(versions) == 1 and versions[0] in wanted:
            numbers[versions[0]].append(number)
    return numbers


def _first_record(folder: Folder, receipts: Sequence[Receipt]) -> Hashable:
    """The hash of a file's first row. For word counts, which have no rows, the number of records and of their bytes."""
    for shard in (shard for receipt in receipts for shard in receipt["shards"]):
        with open_part(folder, shard["records"]) as handle:
            return handle.read(4)
    return tuple(sum(receipt["counts"].get(name, 0) for receipt in receipts) for name in ("records", "text_bytes"))


def _hash_word_counts(folder: Folder, receipts: Sequence[Receipt]) -> int:
    """A hash of some word counts that does not depend on their order, or on how they are divided into files."""
    files = (part for receipt in receipts for part in parts_with_suffix(receipt["parts"], ".arrow"))
    batches = (batch for file in files for batch in read_buckets_by_footer(folder, range(BUCKETS), file))
    terms = (hash_records([string_buffers(one["word"])]) * one["count"].to_numpy().view(np.uint64) for one in batches)
    return sum(int(values.sum()) for values in terms) % 2**64


def _begins_with(folder: Folder, names: dict[str, str], new: Sequence[Receipt], old: Sequence[Receipt]) -> bool:
    def endings(receipts: Sequence[Receipt]) -> list[str]:
        return [content_suffix(shard) for receipt in receipts for shard in receipt["shards"]]

    def row_groups(receipts: Sequence[Receipt]) -> Iterator[pa.RecordBatch]:
        for ending in endings(receipts):
            with open_shard(folder, names[ending]) as parquet:
                columns = [name for name in parquet.schema.names if name != SOURCE]
                yield from (parquet.read(number, columns).rows for number in range(parquet.group_count))

    if not endings(old):  # a file that was cut otherwise has other counts in each part, and is known by its totals
        return len(new) != len(old) or _hash_word_counts(folder, new) == _hash_word_counts(folder, old)
    if endings(new)[: len(endings(old))] == endings(old):
        return True
    others, held = row_groups(new), pa.record_batch({})
    for rows in row_groups(old):
        while len(rows):
            if not len(held) and (held := next(others, None)) is None:
                return False
            count = min(len(rows), len(held))
            if not rows[:count].equals(held[:count]):
                return False
            rows, held = rows[count:], held[count:]
    return True
