"""A running command's view of one output folder: the receipts that it may reuse, and the files that it keeps."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain

import orjson

from tokenmill.flows.output.inventory import ShardFileIndex
from tokenmill.flows.output.lease import Lease
from tokenmill.flows.output.resume import EarlierRuns
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.dataset.known_inputs import KnownInputs
from tokenmill.tasks.dataset.locate import STAGING, output_root
from tokenmill.tasks.dataset.manifest import SKIPPED, FileEntry
from tokenmill.tasks.dataset.parts import PARTS
from tokenmill.tasks.dataset.receipts import RECEIPTS, Receipt, receipt_name, receipt_paths
from tokenmill.tasks.dataset.shards import ShardEntry, content_suffix, name_shard
from tokenmill.tasks.io.disk_index import DiskIndex, DiskList, DiskMap
from tokenmill.tasks.io.folder import Folder


@dataclass
class Ledger:
    """What a command's `run` may do with an output folder. `flows/transaction.py` does all that comes around it."""

    earlier: EarlierRuns  # once every check has narrowed them
    known: KnownInputs = field(default_factory=KnownInputs)  # the content of their inputs, and of today's
    lease: Lease | None = None  # held from the start of the transaction
    has_new_work: bool = False
    kept_files: DiskMap[bool] | None = None  # the paths of the receipts and parts that `finalize_shards` has kept
    _has_broken_receipts: bool = True

    @property
    def output(self) -> Folder:
        """The folder that the user named."""
        return self.earlier.output

    @property
    def folder(self) -> Folder:
        """Where tasks write: the output on a first run, and its staging folder once the output is finished."""
        return self.output / STAGING if self.earlier.is_finished else self.output

    def reusable(self, key: str) -> Receipt | None:
        """The receipt with this key, if its partition need not be done again."""
        is_removed = self.kept_files is not None and not self.kept_files.get(receipt_name(key))
        folders = (folder for folder in self.earlier.receipt_folders if not (is_removed and folder == self.folder))
        return next(filter(None, (self.earlier.indexes[folder].reusable(key) for folder in folders)), None)

    def check_lease(self, *, look: bool = False) -> None:
        """Raise if this run has lost its lease. With `look`, ask the storage instead of trusting the last renewal."""
        assert self.lease
        self.lease.check(look=look)

    def put(self, name: str, data: bytes) -> FileEntry:
        """Write a small file of the output, unless it is there already. Returns its entry for the manifest."""
        if self.folder.read(name) != data:
            self.check_lease()
            self.folder.write(name, data)
        return {"name": name, "bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}

    def record_new_work(self) -> None:
        """Record that this run has something to do, so that its use of memory replaces the last run's."""
        self.check_lease()
        self.has_new_work = True

    def remove_broken_receipts(self) -> None:
        """Remove the receipts that cannot be reused, so that a worker may trust any receipt that it finds."""
        for folder in self.earlier.receipt_folders if self._has_broken_receipts else ():
            index = self.earlier.indexes[folder]
            folder.remove_all(receipt_name(receipt["key"]) for receipt in index if not index.reusable(receipt["key"]))
        self._has_broken_receipts = False

    def finalize_shards(self, receipts: Sequence[Receipt], others: Iterable[Receipt] = ()) -> Sequence[ShardEntry]:
        """Rename the shards by partition index, remove all else that this run wrote, and list the shards in order.

        That leaves the files of a fresh run. `others` are further receipts for a rerun to find.
        """
        self.check_lease(look=True)
        shards = _rename_shards(self.folder, self.earlier.disk_index, receipts)
        self.kept_files = _keep_only(self.folder, self.earlier.disk_index, chain(receipts, others))
        return shards


def _rename_shards(folder: Folder, disk_index: DiskIndex, receipts: Iterable[Receipt]) -> Sequence[ShardEntry]:
    """Rename the shards by partition index, remove those that no receipt lists, and return the rest in order.

    A staging folder leaves the finished output's shards where they are, and copies those that need another name.
    """
    shards = DiskList[ShardEntry](disk_index)
    for index, receipt in enumerate(receipts):
        for number, shard in enumerate(receipt["shards"]):
            shards.append(name_shard(index, number, shard))
    output = output_root(folder)
    spare, finished = ShardFileIndex(disk_index), ShardFileIndex(disk_index)
    spare.add_all(folder)
    if folder != output:
        finished.add_all(output)
    placed = DiskMap[str](disk_index)  # for each ending, a shard that is where it belongs
    missing = DiskList[ShardEntry](disk_index)
    for entry in shards:
        if spare.pop(entry["name"]):
            placed[content_suffix(entry)] = entry["name"]
        else:
            missing.append(entry)
    moves, twins, copies = (DiskList[tuple[str, str]](disk_index) for _ in range(3))
    for entry in missing:
        name, ending = entry["name"], content_suffix(entry)
        if found := next(spare.ending_in(ending), None):
            moves.append((found[0], name))
            spare.pop(found[0])
            placed[ending] = name
        elif twin := placed.get(ending):  # two inputs with the same content
            twins.append((twin, name))
        elif not (old := next(finished.ending_in(ending), None)):
            raise InputError(f"{folder}/{name} was written but is not there.", "Do all workers share the output?")
        elif name not in finished:
            copies.append((old[0], f"{STAGING}/{name}"))
    folder.move_all(moves)
    folder.copy_all(twins)
    output.copy_all(copies)
    folder.remove_all(name for name, _, _ in spare)
    return shards


def _keep_only(folder: Folder, disk_index: DiskIndex, receipts: Iterable[Receipt]) -> DiskMap[bool]:
    """Remove all other receipts and parts, and list these ones' bad records. Returns the paths of what is kept."""
    kept, bad = DiskMap[bool](disk_index), []
    for receipt in receipts:
        bad += receipt["bad_records"]
        for path in receipt_paths(receipt):
            kept[path] = True
    paths = (f"{place}/{name}" for place in (RECEIPTS, PARTS) for name, _ in folder.scan(place))
    folder.remove_all(path for path in paths if not kept.get(path))
    if bad:
        folder.write(SKIPPED, b"".join(orjson.dumps(record) + b"\n" for record in bad))
    else:
        folder.remove(SKIPPED)
    return kept
