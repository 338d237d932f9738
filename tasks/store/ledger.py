"""The driver's account of an output folder: what it may reuse, and how it becomes a complete dataset.

A run can be killed between any two steps here. Nothing is trusted but a receipt whose shards are there.
"""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from importlib.metadata import version
from typing import Any

import orjson

from tokenmill.tasks.errors import InputError, listing
from tokenmill.tasks.setting_types import flag_of, format_setting
from tokenmill.tasks.settings import default_of
from tokenmill.tasks.store.folder import HIDDEN, TEMPORARY, Entry, Folder
from tokenmill.tasks.store.manifest import MANIFEST, RUN, SETTINGS, SKIPPED, TOKENIZER, read_versioned, write_versioned
from tokenmill.tasks.store.parts import PARTS, path_of
from tokenmill.tasks.store.receipts import RECEIPTS, Receipt, parts_of, receipt_name
from tokenmill.tasks.store.shards import SHARD_NAME, Shard, ending_of, shard_name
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


def _by_ending(names: Collection[str]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for name in names:
        found[SHARD_NAME.sub(r"\1", name)].append(name)
    return found


class Ledger:
    def __init__(self, folder: Folder, kind: str, *, overwrite: bool) -> None:
        """Looks, and changes nothing."""
        self.folder, self._kind, self._is_open = folder, kind, False
        entries = folder.list()
        theirs = [name for name in entries if not name.startswith(".") and name != "lost+found"]
        if theirs and HIDDEN not in entries:
            raise InputError(
                f"{folder} holds files that are not tokenmill's: {listing(theirs, 5)}. "
                "Choose an empty or new folder for --output."
            )
        self._saved = None if overwrite else read_versioned(folder, SETTINGS)
        self._receipts = read_receipts(folder) if self._saved else {}
        self.manifest = read_versioned(folder, MANIFEST) if self._saved else None
        if not self._receipts and not self.manifest:
            self._saved = None  # that run finished nothing, so its settings bind nobody
        if self._saved and self._saved["kind"] != kind:
            raise InputError(
                f"{folder} holds the output of tokenmill {self._saved['kind']}. "
                "Choose another --output, or pass --overwrite to replace it."
            )
        self._shards, self._parts = shards_in(folder), folder.list(PARTS) if self._saved else {}
        self._names = _by_ending(self._shards)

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
        write_versioned(self.folder, SETTINGS, document)

    def discard(self) -> None:
        """Remove the old output, and nothing else."""
        self.reopen()
        for name in (*self._old_files(), *self._shards, SETTINGS, SKIPPED, RUN):
            self.folder.remove(name)
        for name in (RECEIPTS, PARTS, TOKENIZER):
            self.folder.remove_tree(name)
        self._shards, self._names = {}, {}

    def put(self, name: str, data: bytes) -> dict[str, Any]:
        """Write a small file of the output, unless it is there already. Returns its entry for the manifest."""
        if self.folder.read(name) != data:
            self.reopen()
            self.folder.write(name, data)
        return {"name": name, "bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}

    def _old_files(self) -> list[str]:
        with suppress(InputError):
            named = (read_versioned(self.folder, SETTINGS) or {}).get("files", ())
            return [name for name in self.folder.list() if name in named]
        return []

    def reopen(self) -> None:
        """Call before the first change to the shards."""
        if not self._is_open:
            self.folder.remove(MANIFEST)
        self._is_open = True

    def reusable(self, key: str) -> Receipt | None:
        receipt, written = self._receipts.get(key, (None, 0))
        if not receipt or not all(self._is_whole(shard, written) for shard in receipt["shards"]):
            return None
        sizes = (self._parts.get(part["name"], Entry(-1, 0)).size == part["bytes"] for part in parts_of(receipt))
        return receipt if all(sizes) else None

    def _is_whole(self, shard: Shard, written: float) -> bool:
        names = self._names.get(ending_of(shard), [])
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
        spare, placed = _by_ending(present - wanted), _by_ending(present & wanted)
        for name in sorted(wanted - present):
            ending = SHARD_NAME.sub(r"\1", name)
            if spare[ending]:
                self.folder.move(spare[ending].pop(), name)
            elif placed[ending]:  # two inputs with the same content
                self.folder.copy(placed[ending][0], name)
            else:
                raise InputError(f"{self.folder}/{name} was written but is not there. Do all workers share the output?")
            placed[ending].append(name)
        for name in (name for names in spare.values() for name in names):
            self.folder.remove(name)
        kept = {receipt_name(receipt["key"]) for receipt in receipts}
        kept |= {path_of(part) for receipt in receipts for part in parts_of(receipt)}
        for name in (f"{place}/{name}" for place in (RECEIPTS, PARTS) for name in self.folder.list(place)):
            if name not in kept:
                self.folder.remove(name)
        if bad := [record for receipt in receipts for record in receipt["bad_records"]]:
            self.folder.write(SKIPPED, b"".join(orjson.dumps(record) + b"\n" for record in bad))
        else:
            self.folder.remove(SKIPPED)
        return shards

    def complete(self, manifest: dict[str, Any], run: dict[str, Any]) -> None:
        self.folder.write_json(RUN, run)
        versions = {name: version(name) for name in ("tokenmill", "tokenizers", "pyarrow")}
        write_versioned(self.folder, MANIFEST, {"kind": self._kind, "versions": versions, **manifest})
        self.folder.remove_tree(TEMPORARY)


def _compared(value: Any) -> Any:
    """A tokenizer is the same whatever it is called."""
    return value["sha256"] if isinstance(value, dict) and "sha256" in value and "name" in value else value
