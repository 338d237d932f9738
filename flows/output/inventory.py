"""What an output folder holds: which files are tokenmill's own, and which receipts can be trusted.

No other file is ever moved or removed. The indexes lie on the driver's disk, so its memory stays constant.
"""

from collections.abc import Iterator
from contextlib import suppress

from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.dataset.manifest import (
    DUPLICATES,
    MANIFEST,
    MEMORY_USE,
    RUN,
    SETTINGS,
    SKIPPED,
    TOKENIZER,
    find_settings,
)
from tokenmill.tasks.dataset.parts import PARTS, Part, has_sound_content
from tokenmill.tasks.dataset.receipts import RECEIPTS, Receipt, read_receipts, receipt_parts
from tokenmill.tasks.dataset.shards import SHARD_NAME, Shard, content_suffix
from tokenmill.tasks.io.disk_index import DiskIndex, DiskMap
from tokenmill.tasks.io.folder import HIDDEN, Folder, FolderEntry

ShardFile = tuple[str, int, float]  # a file's name, size and time


def list_shard_files(folder: Folder) -> Iterator[tuple[str, FolderEntry]]:
    """The name and the entry of each file in a folder that is named like a shard."""
    return ((name, entry) for name, entry in folder.scan() if SHARD_NAME.fullmatch(name))


class ShardFileIndex:
    """The shards that lie in a folder, found by their content and not by their place."""

    def __init__(self, disk_index: DiskIndex) -> None:
        self._files = DiskMap[ShardFile](disk_index)

    def __iter__(self) -> Iterator[ShardFile]:
        return self._files.values()

    def __contains__(self, name: str) -> bool:
        return self._files.get(self._key(name)) is not None

    def add_all(self, folder: Folder) -> None:
        """Add the shards that the folder has now."""
        for name, entry in list_shard_files(folder):
            self._files[self._key(name)] = name, entry.size, entry.modified

    def ending_in(self, ending: str) -> Iterator[ShardFile]:
        """The shards whose names have this ending, and so the same content."""
        return self._files.values(f"{ending}/")

    def pop(self, name: str) -> ShardFile | None:
        """Forget the shard with this name, and return it, or None if it is not known."""
        return self._files.pop(self._key(name))

    @staticmethod
    def _key(name: str) -> str:
        return f"{name.rpartition('-')[2]}/{name}"


def data_files(folder: Folder) -> Iterator[str]:
    """The shards, parts and receipts in a folder. Receipts come last, since they vouch for the others."""
    yield from (name for name, _ in list_shard_files(folder))
    for place in (PARTS, RECEIPTS):
        yield from (f"{place}/{name}" for name, _ in folder.scan(place))


def metadata_files(folder: Folder) -> list[str]:
    """A folder's other files, whose names stay the same from version to version. The manifest comes last."""
    beside_shards = []
    with suppress(InputError):
        saved = find_settings(folder)
        named = saved.get("files", []) if saved else []
        beside_shards = [name for name, _ in folder.scan() if name in named]
    tokenizer = [f"{TOKENIZER}/{name}" for name, _ in folder.scan(TOKENIZER)]
    hidden = {f"{HIDDEN}/{name}" for name in folder.list(HIDDEN)}
    own = [name for name in (SKIPPED, DUPLICATES, MEMORY_USE, SETTINGS, RUN, MANIFEST) if name in hidden]
    return [*beside_shards, *tokenizer, *own]


class ReceiptIndex:
    """The receipts of earlier runs. One is trusted only if the shards and parts that it lists are there, whole.

    Reading them all would make a rerun as slow as the disk, so only those touched since their receipt are read.
    """

    def __init__(self, folder: Folder, disk_index: DiskIndex) -> None:
        self._folder = folder
        self._disk_index = disk_index
        self._receipts = DiskMap[tuple[Receipt, float]](disk_index)  # each with the time at which it was written
        self._shards = ShardFileIndex(disk_index)
        self._parts = DiskMap[tuple[int, float]](disk_index)  # the size and the time of each
        self._published = 0.0  # when the manifest was written, behind a URL
        self._is_whole = DiskMap[bool](disk_index)  # by a shard's ending or a part's name, which partitions may share

    def __iter__(self) -> Iterator[Receipt]:
        return (receipt for receipt, _ in self._receipts.values())

    def read_receipts(self) -> None:
        """Bring the index up to date with the folder. Only new and changed receipts are read."""
        old = self._receipts
        self._receipts = DiskMap(self._disk_index)

        def is_known(key: str, written: float) -> bool:
            entry = old.get(key)
            if not entry or entry[1] != written:
                return False
            self._receipts[key] = entry
            return True

        for receipt, written in read_receipts(self._folder, is_known):
            self._receipts[receipt["key"]] = receipt, written

    def list_files(self) -> None:
        """Note which shards and parts are there. Call it under the lease, before `reusable`."""
        self._shards.add_all(self._folder)
        if self._folder.is_remote:  # where a shard gets a new time with each new name, and its receipt does not
            manifest = self._folder.list(HIDDEN).get(MANIFEST.rpartition("/")[2])
            self._published = manifest.modified if manifest else 0
        for name, entry in self._folder.scan(PARTS):
            self._parts[name] = entry.size, entry.modified

    def get(self, key: str) -> Receipt | None:
        """The receipt with this key, whether or not its files are there."""
        entry = self._receipts.get(key)
        return entry[0] if entry else None

    def time_written(self, key: str) -> float:
        """When the receipt with this key was written, or 0 if there is none."""
        entry = self._receipts.get(key)
        return entry[1] if entry else 0

    def reusable(self, key: str) -> Receipt | None:
        """The receipt with this key, if its partition need not be done again."""
        if not (entry := self._receipts.get(key)):
            return None
        receipt, written = entry[0], max(entry[1], self._published)
        has_parts = all(self._has_whole_part(part, written) for part in receipt_parts(receipt))
        return (
            receipt if has_parts and all(self._has_whole_shard(shard, written) for shard in receipt["shards"]) else None
        )

    def _has_whole_part(self, part: Part, written: float) -> bool:
        size, modified = self._parts.get(part["name"]) or (None, 0)
        if size != part["bytes"] or modified <= written:
            return size == part["bytes"]
        if (is_whole := self._is_whole.get(part["name"])) is None:
            is_whole = self._is_whole[part["name"]] = has_sound_content(self._folder, part)
        return is_whole

    def _has_whole_shard(self, shard: Shard, written: float) -> bool:
        ending = content_suffix(shard)
        if (is_whole := self._is_whole.get(ending)) is None:
            verdicts = {
                size == shard["bytes"] and (modified <= written or self._folder.checksum(name) == shard["sha256"])
                for name, size, modified in self._shards.ending_in(ending)
            }
            is_whole = self._is_whole[ending] = verdicts == {True}
        return is_whole
