"""The driver's account of an output folder: what it may reuse, and how it becomes a complete dataset.

A run can be killed between any two steps here. Nothing is trusted but a receipt whose shards are there.
"""

import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.metadata import version
from itertools import chain, islice
from typing import Any

from tokenmill.tasks.errors import InputError, TokenmillError, listing
from tokenmill.tasks.setting_types import flag_of, format_setting
from tokenmill.tasks.settings import default_of
from tokenmill.tasks.store.claim import Claim
from tokenmill.tasks.store.folder import HIDDEN, TEMPORARY, Folder
from tokenmill.tasks.store.manifest import (
    MANIFEST,
    MEMORY_USE,
    RUN,
    SETTINGS,
    SKIPPED,
    TOKENIZER,
    read_versioned,
    write_manifest,
    write_settings,
)
from tokenmill.tasks.store.parts import PARTS
from tokenmill.tasks.store.receipts import RECEIPTS, Receipt, parts_of, read_receipts
from tokenmill.tasks.store.settle import Found, by_ending, keep_only, place_shards, shards_in
from tokenmill.tasks.store.shards import Shard, ending_of
from tokenmill.tasks.store.shelves import DiskMap, Shelves
from tokenmill.tasks.units import plural

LIBRARIES = ("tokenmill", "tokenizers", "pyarrow")  # whose versions decide the output's bytes


class Ledger:
    def __init__(self, folder: Folder, kind: str, shelves: Shelves, *, overwrite: bool) -> None:
        """Looks, and changes nothing. All that does needs the claim."""
        self.folder, self._kind, self._shelves, self._overwrite = folder, kind, shelves, overwrite
        self._claim: Claim | None = None
        self._is_open = False
        theirs = (name for name, _ in folder.scan() if not name.startswith(".") and name != "lost+found")
        if (some := sorted(islice(theirs, 1000))) and not folder.list(HIDDEN):
            raise InputError(
                f"{folder} holds files that are not tokenmill's: {listing(some, 5)}. "
                "Choose an empty or new folder for --output."
            )
        self._receipts = DiskMap[tuple[Receipt, float]](shelves)
        self._shards, self._part_sizes = DiskMap[Found](shelves), DiskMap[int](shelves)
        self._whole = DiskMap[bool](shelves)  # by ending, as many partitions may have the same shard
        self._saved, self.manifest = self._look()
        if self._saved and self._saved["kind"] != kind:
            raise InputError(
                f"{folder} holds the output of tokenmill {self._saved['kind']}. "
                "Choose another --output, or pass --overwrite to replace it."
            )

    def _look(self) -> tuple[dict[str, Any] | None, dict[str, Any] | None]:
        """The saved settings and the manifest. A run that finished nothing has no settings that bind anybody."""
        if self._overwrite or not (saved := read_versioned(self.folder, SETTINGS)):
            return None, None
        old, self._receipts = self._receipts, DiskMap(self._shelves)

        def is_known(key: str, written: float) -> bool:
            if (entry := old.get(key)) and entry[1] == written:
                self._receipts[key] = entry
            return bool(entry and entry[1] == written)

        for receipt, written in read_receipts(self.folder, is_known):
            self._receipts[receipt["key"]] = receipt, written
        manifest = read_versioned(self.folder, MANIFEST)
        return (saved, manifest) if manifest or any(self._receipts.values()) else (None, None)

    @contextmanager
    def claimed(self, say: Callable[[str], None]) -> Iterator[str]:
        """Keep other runs out. Yields the name of a file that only this run has."""
        with Claim(self.folder, say) as self._claim:
            saved, self.manifest = self._look()
            if saved != self._saved:
                raise TokenmillError(f"Another run wrote {self.folder} while this one made its checks. Rerun this one.")
            self.folder.remove_tree(TEMPORARY)  # what a dead run left may be what fills the disk
            if saved:
                self._shards = by_ending(self.folder, self._shelves)
                for name, entry in self.folder.scan(PARTS):
                    self._part_sizes[name] = entry.size
            yield self._claim.path

    def check_claim(self, *, look: bool = False) -> None:
        assert self._claim
        self._claim.check(look=look)

    @property
    def saved_settings(self) -> dict[str, Any]:
        return dict(self._saved["settings"]) if self._saved else {}

    def check_settings(self, settings: Mapping[str, Any]) -> None:
        """A run that stopped at a bad record may go on by skipping it. Nothing else may change."""
        saved = {name: default_of(name) for name in settings} | self.saved_settings if self._saved else settings
        changes = [
            f"\n  {flag_of(name)}: was {format_setting(saved.get(name))}, now {format_setting(value)}"
            for name, value in settings.items()
            if _compared(saved.get(name)) != _compared(value) and (name, value) != ("on_bad_record", "skip")
        ]
        if changes:
            raise InputError(
                f"{self.folder} was made with other settings:{''.join(changes)}\n"
                "Use those, choose another --output, or pass --overwrite to replace it."
            )

    def check_inputs(self, paths: Collection[str]) -> None:
        before = {path for receipt, _ in self._receipts.values() for path in receipt["inputs"]}
        if vanished := sorted(before.difference(paths)):
            raise InputError(
                f"{self.folder} holds rows of {plural(len(vanished), 'input')} that this run does not have: "
                f"{listing(vanished, 5)}. Bring them back, or pass --prune to drop their rows."
            )

    def begin(self, settings: Mapping[str, Any], input_bytes: int | None, files: Collection[str] = ()) -> None:
        """Call once every check has passed: only now does an old output go. `files` will stand beside the shards."""
        if not self._saved:
            self.discard()
        document = {"kind": self._kind, "settings": settings, "input_bytes": input_bytes, "files": list(files)}
        write_settings(self.folder, document)

    def discard(self) -> None:
        """Remove the old output, and nothing else."""
        self.reopen()
        self.folder.remove_all(chain(self._old_files(), (name for name, _ in shards_in(self.folder))))
        self.folder.remove_all((SETTINGS, SKIPPED, RUN, MEMORY_USE))
        for name in (RECEIPTS, PARTS, TOKENIZER):
            self.folder.remove_tree(name)

    def put(self, name: str, data: bytes) -> dict[str, Any]:
        """Write a small file of the output, unless it is there already. Returns its entry for the manifest."""
        if self.folder.read(name) != data:
            self.reopen()
            self.folder.write(name, data)
        return {"name": name, "bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}

    def _old_files(self) -> list[str]:
        with suppress(InputError):
            named = (read_versioned(self.folder, SETTINGS) or {}).get("files", ())
            return [name for name, _ in self.folder.scan() if name in named]
        return []

    def reopen(self) -> None:
        """Call before the first change to the shards."""
        self.check_claim(look=not self._is_open)
        if not self._is_open:
            self.folder.remove(MANIFEST)
        self._is_open = True

    def reusable(self, key: str) -> Receipt | None:
        if not (entry := self._receipts.get(key)):
            return None
        receipt, written = entry
        has_parts = all(self._part_sizes.get(part["name"]) == part["bytes"] for part in parts_of(receipt))
        return receipt if has_parts and all(self._is_whole(shard, written) for shard in receipt["shards"]) else None

    def _is_whole(self, shard: Shard, written: float) -> bool:
        if (is_whole := self._whole.get(ending := f"{ending_of(shard)}/")) is None:
            # Reading every shard would make a rerun as slow as the disk, so only those touched since are read.
            verdicts = {
                size == shard["bytes"] and (modified <= written or self.folder.checksum(name) == shard["sha256"])
                for name, size, modified in self._shards.values(ending)
            }
            is_whole = self._whole[ending] = verdicts == {True}
        return is_whole

    def settle(self, receipts: Sequence[Receipt], *more: Receipt) -> Sequence[dict[str, Any]]:
        """Give each shard the name of its place, drop all else that is ours, and list the shards in order."""
        self.check_claim(look=True)
        shards = place_shards(self.folder, self._shelves, receipts, self.reopen)
        keep_only(self.folder, self._shelves, chain(receipts, more))
        return shards

    def complete(self, manifest: Mapping[str, Any], run: Mapping[str, Any], memory_use: Mapping[str, Any]) -> None:
        self.check_claim(look=True)
        self.folder.write_json(RUN, run)
        if self._is_open:  # else this run had nothing to do
            self.folder.write_json(MEMORY_USE, memory_use)
        versions = {name: version(name) for name in LIBRARIES}
        write_manifest(self.folder, {"kind": self._kind, "versions": versions, **manifest})
        self.folder.remove_tree(TEMPORARY)


def _compared(value: Any) -> Any:
    """A tokenizer is the same whatever it is called."""
    return value["sha256"] if isinstance(value, dict) and "sha256" in value and "name" in value else value
