"""`--keep-missing`: carry over the partitions of a finished output whose input files are gone.

Such a partition cannot be made again, so it is kept whole or the run stops.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from tokenmill.tasks.dataset.ledger import Ledger
from tokenmill.tasks.dataset.manifest import InputEntry, Manifest, listed_inputs, listed_receipts
from tokenmill.tasks.dataset.parts import parts_ending
from tokenmill.tasks.dataset.receipts import Receipt, digest_of
from tokenmill.tasks.dataset.summary import Totals
from tokenmill.tasks.errors import InputError, listing
from tokenmill.tasks.io.disk_index import DiskIndex, DiskList
from tokenmill.tasks.recorded_settings import comparable

DROP = "pass --prune in place of --keep-missing to drop the rows of all missing inputs"
MOST_WARNINGS = 3

Entries = dict[str, InputEntry]  # by path


@dataclass(frozen=True)
class CarriedOver:
    """What a run carries over. It is empty unless inputs are missing and their rows are to stay."""

    receipts: Sequence[Receipt] = ()
    missing: Sequence[str] = ()  # the paths of the inputs that are gone
    covered: frozenset[str] = frozenset()  # inputs that are still there, and whose rows are in those partitions
    inputs: Sequence[InputEntry] = ()  # all of them, each missing one in its old place
    manifest: Manifest = field(default_factory=Manifest)  # of the finished output
    lookalikes: Mapping[str, Sequence[str]] = field(default_factory=dict)  # new files of a missing one's size and time

    @property
    def totals(self) -> Totals:
        """What they add to the output's totals, beside their receipts."""
        return {"missing_inputs": len(self.missing)} if self.missing else {}

    def without_moved(self, new_receipts: Iterable[Receipt], disk_index: DiskIndex) -> tuple[Self, list[str]]:
        """Drop each missing input that has only moved, or its rows would be there twice. Also returns warnings.

        A size and a time prove nothing, so a file counts as moved only if it has given the same rows again.
        """
        if not self.lookalikes:
            return self, []
        old, new = _contents_by_input(self.receipts), _contents_by_input(new_receipts)
        moved, notes = set(), []
        for path, others in self.lookalikes.items():
            if same := next((other for other in others if new.get(other) == old[path]), None):
                moved.add(path)
                del new[same]
            else:
                notes.append(
                    f"{others[0]} has the size and the stamp of {path}, which is gone. Their rows differ, so both are "
                    "in the output. If it is the same file, its records are there twice."
                )
        receipts = DiskList(disk_index, (receipt for receipt in self.receipts if moved.isdisjoint(receipt["inputs"])))
        missing = [path for path in self.missing if path not in moved]
        inputs = [entry for entry in self.inputs if entry["path"] not in moved]
        return replace(self, receipts=receipts, missing=missing, inputs=inputs), notes[:MOST_WARNINGS]

    def merged_with(self, receipts: Sequence[Receipt], disk_index: DiskIndex) -> Sequence[Receipt]:
        """These receipts and a run's own, in the order of their inputs."""
        if not self.receipts:
            return receipts
        places = {entry["path"]: place for place, entry in enumerate(self.inputs)}
        return DiskList(disk_index, heapq.merge(self.receipts, receipts, key=lambda one: places[one["inputs"][0]]))

    def check_whole(self, ledger: Ledger) -> None:
        """Raise InputError if a kept partition is damaged. Call it under the claim."""
        for receipt in self.receipts:
            if not ledger.reusable(receipt["key"]):
                raise _damaged(ledger, receipt["inputs"])

    def check_alike(self, new: Manifest) -> None:
        """Raise InputError if the kept rows would not fit with the new ones, by these keys of the new manifest."""
        for name, value in new.items() if self.receipts else ():
            if comparable(self.manifest.get(name)) != comparable(value):
                raise InputError(
                    f"This run changes the {name} of the dataset, and the rows of {listing(self.missing, 3)} cannot "
                    f"be made again, as the input is gone. Bring it back, choose another --output, or {DROP}."
                )


def carry_over(ledger: Ledger, present: Sequence[InputEntry], disk_index: DiskIndex) -> CarriedOver:
    """The partitions of the finished output that hold rows of an input which is not among `present`."""
    ledger.earlier.prefer_finished()
    if not (manifest := ledger.finished_manifest()):
        return CarriedOver()
    before = {entry["path"]: entry for entry in listed_inputs(ledger.output)}
    now = {entry["path"]: entry for entry in present}
    missing = {path: entry for path, entry in before.items() if path not in now}
    lookalikes = _lookalikes(before, now)
    receipts = DiskList[Receipt](disk_index)
    held = set[str]()
    readable = 0
    for receipt in _finished_receipts(ledger, manifest):
        readable += 1
        if not missing.keys().isdisjoint(receipt["inputs"]):
            _check_unchanged(receipt, before, now, missing)
            _check_not_moved(receipt, lookalikes)
            receipts.append(receipt)
            held.update(receipt["inputs"])
    if missing and readable < manifest["totals"]["partitions"]:  # nothing tells whose rows the others stood for
        raise _damaged(ledger, list(missing))
    inputs = list(_in_old_places(before, now, missing))
    return CarriedOver(receipts, list(missing), frozenset(held & now.keys()), inputs, manifest, lookalikes)


def _lookalikes(before: Entries, now: Entries) -> dict[str, list[str]]:
    new = defaultdict[tuple[int, str], list[str]](list)
    for path, entry in now.items():
        if path not in before and entry["bytes"]:
            new[entry["bytes"], entry["stamp"]].append(path)
    marks = {path: (entry["bytes"], entry["stamp"]) for path, entry in before.items() if path not in now}
    return {path: new[mark] for path, mark in marks.items() if mark in new}


def _contents_by_input(receipts: Iterable[Receipt]) -> dict[str, str]:
    """For each input, a hash of its shards or its word counts."""
    contents: dict[str, str] = {}
    for receipt in receipts:
        path = receipt["inputs"][0]
        shards = [shard["sha256"] for shard in receipt["shards"]]
        contents[path] = digest_of(contents.get(path), shards, parts_ending(receipt["parts"], ".arrow"))
    return contents


def _check_not_moved(receipt: Receipt, lookalikes: Mapping[str, Sequence[str]]) -> None:
    """The rows of a partition of several files cannot be compared with those of one."""
    for path in receipt["inputs"]:
        if path in lookalikes and len(receipt["inputs"]) > 1:
            raise InputError(
                f"{lookalikes[path][0]} has the size and the stamp of {path}, which is gone, so keeping those rows "
                f"could double them. If it is that file, move it back, or {DROP}. If it is another, give it a new time."
            )


def _finished_receipts(ledger: Ledger, manifest: Manifest) -> Iterator[Receipt]:
    """Those that can be read, in order."""
    index = ledger.earlier.indexes[ledger.output]
    if manifest["kind"] == "train":  # its manifest lists no receipts, since the order of counts does not matter
        yield from (receipt for receipt in index if receipt["inputs"])
        return
    yield from filter(None, map(index.get, listed_receipts(ledger.output)))


def _check_unchanged(receipt: Receipt, before: Entries, now: Entries, missing: Entries) -> None:
    for path in receipt["inputs"]:
        if path not in missing and now.get(path) != before[path]:
            gone = [other for other in receipt["inputs"] if other in missing]
            raise InputError(
                f"{path} has changed, and its old rows share a partition with those of {listing(gone, 3)}, "
                f"which cannot be made again. Bring either back as it was, or {DROP}."
            )


def _in_old_places(before: Entries, now: Entries, missing: Entries) -> Iterator[InputEntry]:
    following = defaultdict[str | None, list[InputEntry]](list)  # by the last input before them that is still there
    last = None
    for path, entry in before.items():
        if path in missing:
            following[last].append(entry)
        elif path in now:
            last = path
    yield from following[None]
    for path, entry in now.items():
        yield entry
        yield from following.get(path, ())


def _damaged(ledger: Ledger, paths: Sequence[str]) -> InputError:
    return InputError(
        f"The rows that {ledger.output} has of {listing(paths, 3)} cannot be kept: a shard or a receipt is damaged. "
        f"Bring the input back, or {DROP}."
    )
