"""The last step before the manifest: make the files in a folder those that a fresh run would have left."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import orjson

from tokenmill.tasks.errors import InputError
from tokenmill.tasks.store.folder import Entry, Folder
from tokenmill.tasks.store.manifest import SKIPPED
from tokenmill.tasks.store.parts import PARTS, path_of
from tokenmill.tasks.store.receipts import RECEIPTS, Receipt, parts_of, receipt_name
from tokenmill.tasks.store.shards import SHARD_NAME, shard_name
from tokenmill.tasks.store.shelves import DiskList, DiskMap, Shelves

Found = tuple[str, int, float]  # a file's name, size and time


def shards_in(folder: Folder) -> Iterator[tuple[str, Entry]]:
    return ((name, entry) for name, entry in folder.scan() if SHARD_NAME.fullmatch(name))


def by_ending(folder: Folder, shelves: Shelves) -> DiskMap[Found]:
    """The folder's shards, so that `values(ending)` finds those of one content, whatever their places."""
    found = DiskMap[Found](shelves)
    for name, entry in shards_in(folder):
        found[_ending(name) + name] = name, entry.size, entry.modified
    return found


def _ending(name: str) -> str:
    return name.rpartition("-")[2] + "/"


def place_shards(
    folder: Folder, shelves: Shelves, receipts: Iterable[Receipt], before_change: Callable[[], None]
) -> Sequence[dict[str, Any]]:
    """Give each shard the name of its place, remove those that no receipt lists, and return the rest in order."""
    entries = (
        {"name": shard_name(index, number, shard), **shard}
        for index, receipt in enumerate(receipts)
        for number, shard in enumerate(receipt["shards"])
    )
    shards, spare = DiskList[dict[str, Any]](shelves, entries), by_ending(folder, shelves)
    placed, missing = DiskMap[str](shelves), DiskList[str](shelves)
    for name in (shard["name"] for shard in shards):
        if spare.pop(_ending(name) + name):
            placed[_ending(name)] = name
        else:
            missing.append(name)
    if missing or any(spare.values()):
        before_change()
    for name in missing:
        if found := next(spare.values(ending := _ending(name)), None):
            folder.move(found[0], name)
            spare.pop(ending + found[0])
        elif twin := placed.get(ending):  # two inputs with the same content
            folder.copy(twin, name)
        else:
            raise InputError(f"{folder}/{name} was written but is not there. Do all workers share the output?")
        placed[ending] = name
    folder.remove_all(name for name, _, _ in spare.values())
    return shards


def keep_only(folder: Folder, shelves: Shelves, receipts: Iterable[Receipt]) -> None:
    """Remove all other receipts and parts, and list these ones' bad records."""
    kept, bad = DiskMap[bool](shelves), []
    for receipt in receipts:
        bad += receipt["bad_records"]
        for path in (receipt_name(receipt["key"]), *map(path_of, parts_of(receipt))):
            kept[path] = True
    paths = (f"{place}/{name}" for place in (RECEIPTS, PARTS) for name, _ in folder.scan(place))
    folder.remove_all(path for path in paths if not kept.get(path))
    if bad:
        folder.write(SKIPPED, b"".join(orjson.dumps(record) + b"\n" for record in bad))
    else:
        folder.remove(SKIPPED)
