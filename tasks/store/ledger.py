"""The driver's account of an output folder: what it may reuse, and how it becomes a complete dataset.

A run can be killed between any two steps here. Nothing is trusted but a receipt whose shards are there.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import orjson

from tokenmill.tasks.errors import InputError, listing
from tokenmill.tasks.settings import Settings, flag_of, format_setting
from tokenmill.tasks.store.folder import HIDDEN, TEMPORARY, Entry, Folder
from tokenmill.tasks.store.manifest import MANIFEST, RUN, SETTINGS, SKIPPED, read_versioned, write_versioned
from tokenmill.tasks.store.receipts import RECEIPTS, Receipt, receipt_name
from tokenmill.tasks.store.shards import SHARD_NAME, Shard, shard_name
from tokenmill.tasks.units import plural


def shards_in(folder: Folder) -> dict[str, Entry]:
    return {name: entry for name, entry in folder.list().items() if SHARD_NAME.fullmatch(name)}


def read_receipts(folder: Folder) -> dict[str, tuple[Receipt, float]]:
    """Each receipt by its key, with the time at which it was written."""
    receipts = {}
    for name, entry in folder.list(RECEIPTS).items():
        with suppress(InputError):  # a damaged receipt only means that its partition is done again
            if receipt := folder.read_json(f"{RECEIPTS}/{name}"):
                receipts[name.removesuffix(".json")] = receipt, entry.modified
    return receipts


def _by_checksum(names: Collection[str]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for name in names:
        found[SHARD_NAME.sub(r"\1", name)].append(name)
    return found


class Ledger:
    def __init__(self, folder: Folder, *, overwrite: bool) -> None:
        """Looks, and changes nothing."""
        self.folder, self._is_open = folder, False
        entries = folder.list()
        theirs = [name for name in entries if not name.startswith(".") and name != "lost+found"]
        if theirs and HIDDEN not in entries:
            raise InputError(
                f"{folder} holds files that are not tokenmill's: {listing(theirs, 5)}. "
                "Choose an empty or new folder for --output."
            )
        self._saved = None if overwrite else read_versioned(folder, SETTINGS)
        self._receipts = read_receipts(folder) if self._saved else {}
        if not self._receipts and MANIFEST.rpartition("/")[2] not in folder.list(HIDDEN):
            self._saved = None  # that run finished nothing, so its settings bind nobody
        self._shards = shards_in(folder)
        self._names = _by_checksum(self._shards)

    def check_settings(self, settings: Mapping[str, Any]) -> None:
        """A run that stopped at a bad record may go on by skipping it. Nothing else may change."""
        saved = Settings.parse({}).recorded() | self._saved["settings"] if self._saved else settings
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

    def begin(self, settings: Mapping[str, Any], input_bytes: int | None, files: Mapping[str, bytes]) -> None:
        """Call once every check has passed: only now does an old dataset go."""
        if not self._saved:
            self.reopen()
            for name in (SETTINGS, SKIPPED):
                self.folder.remove(name)
            self.folder.remove_tree(RECEIPTS)
            for name in self._shards:
                self.folder.remove(name)
            self._shards, self._names = {}, {}
        for name, data in files.items():
            self.folder.write(name, data)
        write_versioned(self.folder, SETTINGS, {"kind": "tokenize", "settings": settings, "input_bytes": input_bytes})

    def reopen(self) -> None:
        """Call before the first change to the shards."""
        if not self._is_open:
            self.folder.remove(MANIFEST)
        self._is_open = True

    def reusable(self, key: str) -> Receipt | None:
        receipt, written = self._receipts.get(key, (None, 0))
        return receipt if receipt and all(self._is_whole(shard, written) for shard in receipt["shards"]) else None

    def _is_whole(self, shard: Shard, written: float) -> bool:
        names = self._names.get(shard["sha256"][:16], [])
        # Reading every shard would make a rerun as slow as the disk, so only those touched since are read.
        return bool(names) and all(
            self._shards[name].size == shard["bytes"]
            and (self._shards[name].modified <= written or self.folder.checksum(name) == shard["sha256"])
            for name in names
        )

    def settle(self, receipts: list[Receipt]) -> list[dict[str, Any]]:
        """Give each shard the name of its place, drop all else that is ours, and list the shards in order."""
        shards: list[dict[str, Any]] = [
            {"name": shard_name(index, number, shard), **shard}
            for index, receipt in enumerate(receipts)
            for number, shard in enumerate(receipt["shards"])
        ]
        wanted, present = {shard["name"] for shard in shards}, set(shards_in(self.folder))
        if wanted != present:
            self.reopen()
        spare, placed = _by_checksum(present - wanted), _by_checksum(present & wanted)
        for name in sorted(wanted - present):
            checksum = SHARD_NAME.sub(r"\1", name)
            if spare[checksum]:
                self.folder.move(spare[checksum].pop(), name)
            elif placed[checksum]:  # two inputs with the same content
                self.folder.copy(placed[checksum][0], name)
            else:
                raise InputError(f"{self.folder}/{name} was written but is not there. Do all workers share the output?")
            placed[checksum].append(name)
        for name in (name for names in spare.values() for name in names):
            self.folder.remove(name)
        keys = {receipt_name(receipt["key"]) for receipt in receipts}
        for name in {f"{RECEIPTS}/{name}" for name in self.folder.list(RECEIPTS)} - keys:
            self.folder.remove(name)
        if bad := [record for receipt in receipts for record in receipt["bad_records"]]:
            self.folder.write(SKIPPED, b"".join(orjson.dumps(record) + b"\n" for record in bad))
        else:
            self.folder.remove(SKIPPED)
        return shards

    def complete(self, manifest: dict[str, Any], run: dict[str, Any]) -> None:
        self.folder.write_json(RUN, run)
        write_versioned(self.folder, MANIFEST, manifest)
        self.folder.remove_tree(TEMPORARY)


def _compared(value: Any) -> Any:
    """A tokenizer is the same whatever it is called."""
    return value["sha256"] if isinstance(value, dict) and "sha256" in value and "name" in value else value
