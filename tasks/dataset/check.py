"""Look at a dataset without changing it: how far it has come, and whether it is sound."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, cast

import pyarrow.parquet as pq

from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.config.values import format_setting
from tokenmill.tasks.dataset.history import (
    GUARD,
    GUARDS,
    VersionHistory,
    current_folder,
    is_outdated_split,
    is_swapping,
    version_numbers,
)
from tokenmill.tasks.dataset.locate import STAGING, output_root
from tokenmill.tasks.dataset.manifest import (
    RUN,
    SETTINGS,
    FileEntry,
    Manifest,
    find_manifest,
    is_text_dataset,
    listed_shards,
    read_manifest,
    read_settings,
)
from tokenmill.tasks.dataset.parts import PARTS, has_sound_content, part_path
from tokenmill.tasks.dataset.receipts import read_receipts
from tokenmill.tasks.dataset.shards import SHARD_NAME, ShardEntry, hidden_parts
from tokenmill.tasks.dataset.summary import Summary
from tokenmill.tasks.dataset.text import DROPPED_KIND
from tokenmill.tasks.io.files import File
from tokenmill.tasks.io.folder import Folder


def read_summary(folder: Folder, manifest: Manifest) -> Summary:
    """The dataset's totals, and the facts of the run that last completed it."""
    facts = folder.read_json(RUN) or {}
    summary = {"output": str(output_root(folder)), **manifest["totals"], "classes": manifest.get("classes")}
    return cast(Summary, summary | VersionHistory()._asdict() | facts)


def read_status(folder: Folder) -> dict[str, Any]:
    """What `tokenmill status` shows: the summary of a complete output, or the counts so far of an unfinished one."""
    current = current_folder(folder)
    saved = read_settings(current)
    if not is_outdated_split(folder) and (manifest := find_manifest(current)):
        return {
            "complete": True,
            "kind": saved["kind"],
            **read_summary(current, manifest),
            "versions": version_numbers(folder),
            "is_being_replaced": (folder / STAGING).has(SETTINGS),
            "settings": saved["settings"],
        }
    counts, skipped = Counter(records=0, rows=0, tokens=0, partitions_done=0, input_bytes_done=0), Counter[str]()
    rounds = {}
    for receipt, _ in read_receipts(folder):
        if receipt["inputs"]:
            counts.update(receipt["counts"], partitions_done=1, input_bytes_done=receipt["input_bytes"])
            skipped.update(receipt["skipped"])
        elif "is_last" in receipt["counts"]:  # the checkpoint of training's rounds, with a part for each
            rounds = {"rounds_done": len(receipt["parts"]), "vocab_size_done": receipt["counts"]["vocab_size"]}
    return {
        "complete": False,
        "kind": saved["kind"],
        "output": str(folder),
        **counts,
        **rounds,
        "skipped": dict(skipped),
        "input_bytes": saved["input_bytes"],
        "settings": saved["settings"],
    }


def find_problems(folder: Folder, manifest: Manifest) -> Iterator[str]:
    """Describe each way in which a folder differs from its manifest. This reads every byte of every shard."""
    if is_swapping(folder):
        yield "its replacement is finished, but the run has not yet put it in place"
        return
    shards, parts = list(listed_shards(folder)), folder.list(PARTS)
    yield from changed_files(folder, [*shards, *manifest.get("files", ())])
    for part in (part for shard in shards for part in hidden_parts(shard)):
        if part["name"] not in parts or not has_sound_content(folder, part):
            yield f"{part_path(part)} is missing, or does not match its checksum"
    for name in sorted(folder.list().keys() - {shard["name"] for shard in shards}):
        if name.endswith(".parquet") and not name.startswith(".") and shards:
            yield f"{name} is not in the manifest, but readers of the folder would take it for data"
    for count in ("rows", "tokens") if shards else ():
        if (found := sum(shard[count] for shard in shards)) != manifest["totals"][count]:
            yield f"the shards have {found:,} {count}, and the manifest says {manifest['totals'][count]:,}"


def check_inputs_complete(files: Sequence[File]) -> frozenset[str]:
    """Raise InputError if an input file belongs to a dataset that is not whole. Returns the text datasets' paths."""
    folders, nested, text_datasets = {}, set(), set()
    for file in files:
        place, _, name = file.path.rpartition("/")
        if name in GUARDS:
            raise InputError(f"{place} is not complete.", "Rerun the command that started it, and it will resume.")
        if SHARD_NAME.fullmatch(name) and not file.member:
            folders[place] = Folder(file.url.rpartition("/")[0], file.options)
            nested |= {place} if "/" in file.name else set()
    for place, folder in folders.items():
        if folder == output_root(folder) and _is_output(folder):
            manifest = read_manifest(folder, any_kind=True)
            if manifest["kind"] == DROPPED_KIND and place in nested:
                raise InputError(
                    f"{folder} lies in the input, and holds the records that another run has dropped.",
                    "Move it away, or name it as an input of its own.",
                )
            if is_text_dataset(manifest):
                text_datasets.add(place)
            elif manifest["settings"].get("to") != "jsonl":
                read_manifest(folder)  # which refuses the other exports
            present = folder.list()
            if GUARD in present:
                raise InputError(
                    f"{folder} is not complete: it is being replaced.", "If that run has stopped, rerun it."
                )
            for name in (shard["name"] for shard in listed_shards(folder) if shard["name"] not in present):
                raise InputError(f"{folder} is not complete: {name} is missing.", "Copy or make the dataset again.")
    return frozenset(text_datasets)


def _is_output(folder: Folder) -> bool:
    with suppress(InputError):  # a reader may be allowed the shards alone
        return folder.has(SETTINGS)
    return False


def check_same_tokenizer(datasets: Iterable[Folder]) -> None:
    """Raise InputError unless the ids of these datasets mean the same."""
    tokenizers = ((output_root(folder), read_manifest(folder)["tokenizer"]) for folder in datasets)
    for (one, ones), (other, others) in pairwise(tokenizers):
        if ones["sha256"] != others["sha256"]:
            raise InputError(
                f"{one} has the tokenizer {format_setting(ones)}, and {other} has {format_setting(others)}, so their "
                "ids mean different things.",
                "Tokenize both with the same one.",
            )


def changed_files(folder: Folder, files: Iterable[ShardEntry | FileEntry]) -> Iterator[str]:
    """Describe each of these files that is missing, or whose size, checksum or row count differs from its entry."""
    entries = folder.list()
    for shard in files:
        name = shard["name"]
        if name not in entries:
            yield f"{name} is missing"
        elif entries[name].size != shard["bytes"]:
            yield f"{name} has {entries[name].size:,} bytes, and the manifest says {shard['bytes']:,}"
        elif folder.checksum(name) != shard["sha256"]:
            yield f"{name} does not match its checksum"
        elif name.endswith(".parquet") and (rows := _count_rows(folder, name)) != shard.get("rows"):
            yield f"{name} has {rows:,} rows, and the manifest says {shard.get('rows'):,}"


def _count_rows(folder: Folder, name: str) -> int:
    with folder.reading(name) as handle:
        return int(pq.read_metadata(handle).num_rows)
