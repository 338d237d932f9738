"""A running command's view of one output folder: the receipts that it may reuse, and the files that it keeps.

`Ledger` finds a receipt by its key. `ReceiptFinder` also finds that of other files with the same content, and writes it
anew for today's files. Its shards and parts stay as they are.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, pairwise

import orjson

from tokenmill.flows.output import migrations
from tokenmill.flows.output.inventory import ShardFileIndex
from tokenmill.flows.output.lease import Lease
from tokenmill.flows.output.resume import EarlierRuns
from tokenmill.tasks.common.digest import stable_hash
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.dataset.known_inputs import KnownInputs
from tokenmill.tasks.dataset.locate import STAGING, output_root
from tokenmill.tasks.dataset.manifest import SKIPPED, FileEntry
from tokenmill.tasks.dataset.parts import PARTS
from tokenmill.tasks.dataset.receipts import (
    RECEIPTS,
    PieceEntry,
    Provenance,
    Receipt,
    input_versions,
    receipt_name,
    receipt_paths,
    rewrite_receipt,
)
from tokenmill.tasks.dataset.shards import ShardEntry, content_suffix, name_shard
from tokenmill.tasks.io.disk_index import DiskIndex, DiskList, DiskMap
from tokenmill.tasks.io.files import File, FileVersion
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.pipeline.provenance import ReadingSpec, build_provenance, partitioning_facts, reads_files
from tokenmill.tasks.sources.content import ContentHash
from tokenmill.tasks.sources.partition import Partition, Piece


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


class ReceiptFinder:
    """Finds, for one pass over the input, the receipts that earlier runs wrote for the same content."""

    def __init__(self, ledger: Ledger, spec: ReadingSpec) -> None:
        self._ledger, self._spec, self._known = ledger, spec, ledger.known
        self._indexes = [ledger.earlier.indexes[folder] for folder in ledger.earlier.receipt_folders]

    def find(self, partition: Partition) -> Receipt | None:
        """The receipt of a planned partition, or None if it has to be run."""
        key = self._spec.receipt_key(partition)
        receipt = self._ledger.reusable(key)
        if not reads_files(partition) or (receipt and "pieces" in receipt):
            return receipt
        contents = [self._known.contents.get(piece.file.version) for piece in partition.pieces]
        if not all(contents):
            return None
        provenance = build_provenance(self._spec, partition)
        keys = self._keys_by_content.values(_content_key(provenance, contents))
        if not (receipt := next(filter(None, map(self._ledger.reusable, keys)), None)):
            return None
        for piece, old in zip(provenance["pieces"], receipt["pieces"], strict=True):
            piece["span"] = old["span"]
        return rewrite_receipt(self._ledger.folder, receipt, key, partition.size, provenance)

    def mark_if_unhashed(self, partition: Partition) -> Partition:
        """The partition, as an `UnhashedPartition` if it is done but for the hashes of its files."""
        receipt = reads_files(partition) and migrations.find_unhashed_receipt(self._indexes, self._spec, partition)
        return migrations.UnhashedPartition(**vars(partition), receipt=receipt) if receipt else partition

    def find_repartitioned(
        self, files: Sequence[File], successors: Mapping[FileVersion, File], *, is_grouped: bool
    ) -> Iterator[Receipt]:
        """The receipts of files that would now be cut or grouped otherwise, as one is that has been compressed.

        Each of their files is covered whole, and needs no partition in this run.
        """
        places = {file.path: place for place, file in enumerate(files)}
        compared = slice(None if is_grouped else -1)
        keys_by_files = defaultdict[tuple[FileVersion, ...], list[str]](list)
        for receipt in self._indexes[-1]:
            versions = input_versions(receipt) if receipt["inputs"] and "pieces" in receipt else []
            if not all(version in successors for version in versions) or (len(versions) > 1 and not is_grouped):
                continue
            now = [successors[version] for version in versions]
            layouts = zip(receipt.get("pieces", ()), map(partitioning_facts, now), strict=False)
            is_in_order = all(places[other.path] == places[one.path] + 1 for one, other in pairwise(now))
            if is_in_order and any(piece["layout"][compared] != facts[compared] for piece, facts in layouts):
                keys_by_files[tuple(versions)].append(receipt["key"])
        taken = set[FileVersion]()
        for group, keys in keys_by_files.items():
            receipts = [receipt for receipt in map(self._ledger.reusable, keys) if receipt]
            now = [successors[version] for version in group]
            if taken.isdisjoint(group) and self._cover_files_exactly(receipts, now):
                taken.update(group)
                yield from (self.update_moved_paths(receipt, successors) for receipt in receipts)

    def update_moved_paths(self, receipt: Receipt, successors: Mapping[FileVersion, File]) -> Receipt:
        """A receipt that is kept with its own borders, brought up to date with the files that are still there."""
        pieces = [
            piece | {"file": list(successors[version].version)} if version in successors else piece
            for piece, version in zip(receipt["pieces"], input_versions(receipt), strict=True)
        ]
        if (stored := self._ledger.reusable(receipt["key"])) and stored.get("pieces") == pieces:
            return stored
        size = receipt["input_bytes"]
        if any(successors[one].size != one.bytes for one in input_versions(receipt) if one in successors):
            size = sum(FileVersion(*piece["file"]).bytes for piece in pieces if not piece["range"][0])
        provenance = Provenance(context=receipt["context"], pieces=pieces)
        return rewrite_receipt(self._ledger.folder, receipt, stable_hash(provenance), size, provenance)

    def _cover_files_exactly(self, receipts: Sequence[Receipt], files: Sequence[File]) -> bool:
        """Whether the receipts hold all the records of these files once, as this run would make them."""
        whole = Partition(0, tuple(Piece(file, file.size) for file in files))
        context = build_provenance(self._spec, whole)["context"]
        pieces = [piece for receipt in receipts for piece in receipt["pieces"]]
        contents = [self._known.contents.get(FileVersion(*piece["file"])) for piece in pieces]
        ranges = sorted((receipt["pieces"][0]["range"] for receipt in receipts), key=lambda ends: ends[0])
        is_chain = [0, *(end for _, end, _ in ranges)] == [*(start for start, _, _ in ranges), None]
        return is_chain and all(contents) and all(receipt["context"] == context for receipt in receipts)

    @cached_property
    def _keys_by_content(self) -> DiskMap[str]:
        keys = DiskMap[str](self._ledger.earlier.disk_index)
        for index in self._indexes:
            for receipt in (receipt for receipt in index if "pieces" in receipt):
                if all(contents := list(map(self._known.content_behind, receipt["pieces"]))):
                    keys[_content_key(receipt, contents) + receipt["key"]] = receipt["key"]
        return keys


def _content_key(provenance: Provenance, contents: Sequence[ContentHash | None]) -> str:
    pieces: list[PieceEntry] = provenance["pieces"]
    return stable_hash(provenance["context"], contents, [piece["range"] for piece in pieces])
