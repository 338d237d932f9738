"""Reuse the receipt of a partition for other files that have the same content.

Such a receipt is written anew for today's files. Its shards and parts stay as they are.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise

from tokenmill.flows.output import migrations
from tokenmill.flows.output.ledger import Ledger
from tokenmill.tasks.common.digest import stable_hash
from tokenmill.tasks.dataset.receipts import PieceEntry, Provenance, Receipt, input_versions, rewrite_receipt
from tokenmill.tasks.io.disk_index import DiskMap
from tokenmill.tasks.io.files import File, FileVersion
from tokenmill.tasks.pipeline.provenance import ReadingSpec, build_provenance, partitioning_facts, reads_files
from tokenmill.tasks.sources.content import ContentHash
from tokenmill.tasks.sources.partition import Partition, Piece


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
