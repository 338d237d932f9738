"""The driver's account of an output folder: what it may reuse, and how it becomes a complete dataset.

A run can be killed between any two steps here. Nothing is trusted but a receipt whose shards are there.
"""

import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, islice
from typing import Any

from tokenmill.tasks.dataset.claim import Claim
from tokenmill.tasks.dataset.manifest import (
    MANIFEST,
    MEMORY_USE,
    RUN,
    SETTINGS,
    SKIPPED,
    TOKENIZER,
    FileEntry,
    Manifest,
    ManifestLists,
    SavedSettings,
    find_manifest,
    find_settings,
    write_manifest,
    write_settings,
)
from tokenmill.tasks.dataset.parts import PARTS
from tokenmill.tasks.dataset.receipt_index import ReceiptIndex
from tokenmill.tasks.dataset.receipts import RECEIPTS, Receipt, receipt_name
from tokenmill.tasks.dataset.settle import keep_only, place_shards, shards_in
from tokenmill.tasks.dataset.shards import REVISION, ShardEntry
from tokenmill.tasks.dataset.summary import RunFacts
from tokenmill.tasks.errors import InputError, TokenmillError, listing
from tokenmill.tasks.io.disk_index import DiskIndex
from tokenmill.tasks.io.folder import HIDDEN, TEMPORARY, Folder
from tokenmill.tasks.setting_types import flag_of, format_setting
from tokenmill.tasks.settings import comparable, default_of
from tokenmill.tasks.units import plural
from tokenmill.tasks.versions import own_versions


class Ledger:
    """An output folder's saved settings, receipts and manifest, and the steps that take it from begun to complete."""

    def __init__(self, folder: Folder, kind: str, disk_index: DiskIndex, *, overwrite: bool) -> None:
        """Read the folder, and change nothing. Every method that changes it needs the claim."""
        self.folder, self._kind, self._disk_index, self._overwrite = folder, kind, disk_index, overwrite
        self._claim: Claim | None = None
        self._is_open = False
        theirs = (name for name, _ in folder.scan() if not name.startswith(".") and name != "lost+found")
        if (some := sorted(islice(theirs, 1000))) and not folder.list(HIDDEN):
            raise InputError(
                f"{folder} holds files that are not tokenmill's: {listing(some, 5)}. "
                "Choose an empty or new folder for --output."
            )
        self.receipts = ReceiptIndex(folder, disk_index)
        self._saved, self.manifest = self._look()
        if self._saved and self._saved["kind"] != kind:
            raise InputError(
                f"{folder} holds the output of tokenmill {self._saved['kind']}. "
                "Choose another --output, or pass --overwrite to replace it."
            )

    def _look(self) -> tuple[SavedSettings | None, Manifest | None]:
        """The saved settings and the manifest. The settings of a run that finished no partition are ignored."""
        if self._overwrite or not (saved := find_settings(self.folder)):
            return None, None
        self.receipts.read_receipts()
        manifest = find_manifest(self.folder)
        return (saved, manifest) if manifest or any(self.receipts) else (None, None)

    @contextmanager
    def claimed(self, say: Callable[[str], None]) -> Iterator[str]:
        """Keep other runs out. Yields the name of a file that only this run has."""
        with Claim(self.folder, say) as self._claim:
            saved, self.manifest = self._look()
            if saved != self._saved:
                raise TokenmillError(f"Another run wrote {self.folder} while this one made its checks. Rerun this one.")
            self.folder.remove_tree(TEMPORARY)  # what a dead run left may be what fills the disk
            if saved:
                self.receipts.list_files()
            yield self._claim.path

    def check_claim(self, *, look: bool = False) -> None:
        """Raise if this run has lost its claim. With `look`, ask the storage instead of trusting the last renewal."""
        assert self._claim
        self._claim.check(look=look)

    @property
    def saved_settings(self) -> dict[str, Any]:
        """The settings of the earlier run that this one resumes, or an empty dict."""
        return dict(self._saved["settings"]) if self._saved else {}

    @property
    def revision(self) -> int:
        """The revision of the layout that this run writes: that of the run which it resumes, or else the latest."""
        return self._saved.get("revision", 1) if self._saved else REVISION

    def check_settings(self, settings: Mapping[str, Any]) -> None:
        """Raise InputError if the settings differ from the saved ones.

        The one change allowed is that a run which stopped at a bad record may go on by skipping it.
        """
        saved = {name: default_of(name) for name in settings} | self.saved_settings if self._saved else settings
        changes = [
            f"\n  {flag_of(name)}: was {format_setting(saved.get(name))}, now {format_setting(value)}"
            for name, value in settings.items()
            if comparable(saved.get(name)) != comparable(value) and (name, value) != ("on_bad_record", "skip")
        ]
        if changes:
            raise InputError(
                f"{self.folder} was made with other settings:{''.join(changes)}\n"
                "Use those, choose another --output, or pass --overwrite to replace it."
            )

    def check_inputs(self, paths: Collection[str]) -> None:
        """Raise InputError if the output holds rows of an input that is not among `paths`."""
        before = {path for receipt in self.receipts for path in receipt["inputs"]}
        if vanished := sorted(before.difference(paths)):
            raise InputError(
                f"{self.folder} holds rows of {plural(len(vanished), 'input')} that this run does not have: "
                f"{listing(vanished, 5)}. Bring them back, or pass --prune to drop their rows."
            )

    def begin(self, settings: Mapping[str, Any], input_bytes: int | None, files: Collection[str] = ()) -> None:
        """Save the settings, and remove an old output that is not being resumed.

        Call it once every check has passed, so that a refused run leaves the old output whole. `files` names the files
        that will stand beside the shards.
        """
        if not self._saved:
            self.discard()
        document = SavedSettings(kind=self._kind, settings=dict(settings), input_bytes=input_bytes, files=list(files))
        if self.revision > 1:
            document["revision"] = self.revision
        write_settings(self.folder, document)

    def discard(self) -> None:
        """Remove the old output, and nothing else."""
        self.reopen()
        self.folder.remove_all(chain(self._old_files(), (name for name, _ in shards_in(self.folder))))
        self.folder.remove_all((SETTINGS, SKIPPED, RUN, MEMORY_USE))
        for name in (RECEIPTS, PARTS, TOKENIZER):
            self.folder.remove_tree(name)

    def put(self, name: str, data: bytes) -> FileEntry:
        """Write a small file of the output, unless it is there already. Returns its entry for the manifest."""
        if self.folder.read(name) != data:
            self.reopen()
            self.folder.write(name, data)
        return {"name": name, "bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}

    def _old_files(self) -> list[str]:
        with suppress(InputError):
            saved = find_settings(self.folder)
            named = saved.get("files", []) if saved else []
            return [name for name, _ in self.folder.scan() if name in named]
        return []

    def reopen(self) -> None:
        """Mark the output as incomplete by removing its manifest. Call it before the first change to the shards."""
        self.check_claim(look=not self._is_open)
        if not self._is_open:
            self.folder.remove(MANIFEST)
        self._is_open = True

    def remove_broken_receipts(self) -> None:
        """Remove the receipts that cannot be reused, so that a worker may trust any receipt that it finds."""
        keys = (name.removesuffix(".json") for name, _ in self.folder.scan(RECEIPTS))
        self.folder.remove_all([receipt_name(key) for key in keys if not self.receipts.reusable(key)])

    def settle(self, receipts: Sequence[Receipt], *more: Receipt) -> Sequence[ShardEntry]:
        """Give each shard the name of its place, drop all else that is ours, and list the shards in order."""
        self.check_claim(look=True)
        shards = place_shards(self.folder, self._disk_index, receipts, self.reopen)
        keep_only(self.folder, self._disk_index, chain(receipts, more))
        return shards

    def complete(self, manifest: Manifest, lists: ManifestLists, run: RunFacts, memory_use: Mapping[str, Any]) -> None:
        """Write the facts of the run, and then the manifest, which makes the output complete."""
        self.check_claim(look=True)
        self.folder.write_json(RUN, run)
        if self._is_open:  # else this run had nothing to do
            self.folder.write_json(MEMORY_USE, memory_use)
        write_manifest(self.folder, {"kind": self._kind, "versions": own_versions(), **manifest}, lists)
        self.folder.remove_tree(TEMPORARY)
