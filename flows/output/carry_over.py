"""Account for the inputs that an output has rows of. Under `--keep-missing`, keep the rows of those that are gone.

Such rows cannot be made again, so they are kept whole or the run stops.
"""

import heapq
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tokenmill.flows.output import migrations
from tokenmill.flows.output.ledger import Ledger
from tokenmill.flows.output.resume import EarlierRuns
from tokenmill.tasks.common.errors import InputError, quote_names
from tokenmill.tasks.config.settings import comparable_value
from tokenmill.tasks.dataset.known_inputs import InputMatches, KnownInputs, match_inputs
from tokenmill.tasks.dataset.manifest import (
    InputEntry,
    Manifest,
    entry_to_file_version,
    find_manifest,
    input_entry,
    listed_inputs,
    listed_receipts,
)
from tokenmill.tasks.dataset.receipts import Receipt, input_versions
from tokenmill.tasks.dataset.summary import Totals
from tokenmill.tasks.io.disk_index import DiskIndex, DiskList
from tokenmill.tasks.io.files import File, FileVersion, absolute_url, is_within, redact_credentials
from tokenmill.tasks.io.folder import Folder

DROP = "pass --prune in place of --keep-missing to drop the rows of all missing inputs"


class InputsWithRows(NamedTuple):
    """The inputs that a folder has rows of."""

    versions: Collection[FileVersion]  # in the order of the manifest, if there is one
    missing: Collection[FileVersion]  # those that the last run kept, though they were gone
    is_finished: bool


@dataclass(frozen=True)
class CarriedOverRows:
    """What a run carries over. It is empty unless inputs are missing and their rows are to stay."""

    receipts: Sequence[Receipt] = ()
    versions: Sequence[FileVersion] = ()  # of the inputs that are gone
    corrected: frozenset[FileVersion] = frozenset()  # inputs whose rows go, as `--rewritten` asks
    covered: frozenset[str] = frozenset()  # inputs that are still there, and whose rows are in those partitions
    manifest: Manifest = field(default_factory=Manifest)  # of the finished output
    held: InputsWithRows = field(default_factory=lambda: InputsWithRows((), (), False))
    succession: InputMatches = field(default_factory=InputMatches)

    @property
    def missing(self) -> list[str]:
        """The paths that the inputs which are gone had."""
        return [version.path for version in self.versions]

    @property
    def totals(self) -> Totals:
        """What they add to the output's totals, beside their receipts."""
        return {"missing_inputs": len(self.versions)} if self.versions else {}

    def inputs(self, files: Sequence[File]) -> Iterator[InputEntry]:
        """The manifest's list of inputs: the files, and each missing input after the one that it used to follow."""
        following = defaultdict[str | None, list[InputEntry]](list)
        successors, gone, last = self.succession.same | self.succession.grown, set(self.versions), None
        for version in self.held.versions if gone else ():
            if version in gone:
                following[last].append(input_entry(version) | {"missing": True})
            elif version in successors:
                last = successors[version].path
        yield from following[None]
        for file in files:
            yield input_entry(file.version)
            yield from following.get(file.path, ())

    def in_input_order(
        self, files: Sequence[File], disk_index: DiskIndex, own: Sequence[Receipt], others: Iterable[Receipt]
    ) -> Sequence[Receipt]:
        """A run's own receipts, which are in order, with the others among them."""
        places = {entry_to_file_version(entry): place for place, entry in enumerate(self.inputs(files))}

        def place(receipt: Receipt) -> tuple[int, int]:
            return places[input_versions(receipt)[0]], receipt["pieces"][0]["range"][0]

        unordered = DiskList(disk_index, others)
        order = sorted((place(receipt), number) for number, receipt in enumerate(unordered))
        return DiskList(disk_index, heapq.merge((unordered[number] for _, number in order), own, key=place))

    def check_undamaged(self, ledger: Ledger) -> None:
        """Raise InputError if a kept partition is damaged. Call it under the lease."""
        for receipt in self.receipts:
            if not ledger.reusable(receipt["key"]):
                raise _damaged_rows_error(ledger.output, receipt["inputs"], "a shard or a part")

    def check_same_in_manifest(self, new: Manifest) -> None:
        """Raise InputError if the kept rows would not fit with the new ones, by these keys of the new manifest."""
        for name, value in new.items() if self.receipts else ():
            if comparable_value(self.manifest.get(name)) != comparable_value(value):
                raise InputError(
                    f"This run changes the {name} of the dataset, and the rows of {quote_names(self.missing, 3)} "
                    "cannot be made again, as the input is gone.",
                    f"Bring it back, choose another --output, or {DROP}.",
                )


def find_held_inputs(earlier: EarlierRuns, folder: Folder) -> InputsWithRows:
    """The inputs that the receipts in the output, or in its staging folder, have rows of."""
    is_finished = bool(folder == earlier.output and find_manifest(folder))
    entries = (
        {entry_to_file_version(entry): "missing" in entry for entry in listed_inputs(folder)} if is_finished else {}
    )
    receipts = migrations.upgrade_receipts(earlier.indexes[folder], entries)
    read = dict.fromkeys(version for receipt in receipts if receipt["inputs"] for version in input_versions(receipt))
    versions = dict.fromkeys([*(version for version in entries if version in read), *read])
    return InputsWithRows(versions, {version for version, is_missing in entries.items() if is_missing}, is_finished)


def vanished_inputs(
    held: InputsWithRows, files: Sequence[File], paths: Collection[str], known: KnownInputs
) -> list[FileVersion]:
    """The held inputs that have neither moved nor been changed in place. `paths` are those of today's inputs."""
    lost = match_inputs(held.versions, held.missing, files, known).lost
    if not held.is_finished:  # it has a receipt for each path that a file has had
        present = {known.contents.get(file.version) for file in files} - {None}
        lost = [version for version in lost if known.content_read(version) not in present]
    return [version for version in lost if version in held.missing or version.path not in paths]


def plan_carry_over(
    earlier: EarlierRuns, files: Sequence[File], known: KnownInputs, rewritten: Sequence[str]
) -> CarriedOverRows:
    """The partitions of the finished output that hold rows of an input which none of the files succeeds.

    The old rows go of the files that have been corrected in place under a path in `rewritten`, and of the inputs that
    had such a path if no file has it now.
    """
    if not (manifest := earlier.finished_manifest()):
        return CarriedOverRows(succession=InputMatches(new=list(files)))
    entries = {entry_to_file_version(entry): "missing" in entry for entry in listed_inputs(earlier.output)}
    held = InputsWithRows(entries.keys(), {version for version in entries if entries[version]}, True)
    succession = match_inputs(held.versions, held.missing, files, known)
    in_place, places = (
        _files_in_place(held, succession),
        [redact_credentials(absolute_url(place)) for place in rewritten],
    )
    corrected = frozenset(old for old, file in in_place.items() if any(is_within(file.path, one) for one in places))
    vacated = set(places).difference(file.path for file in files)
    corrected |= {version for version in succession.lost if version.path in vacated}
    succession = replace(succession, lost=[version for version in succession.lost if version not in corrected])
    carried = CarriedOverRows(corrected=corrected, manifest=manifest, held=held, succession=succession)
    carried = _add_lost_receipts(earlier, carried)
    _check_not_overwritten(carried, known, [version for version in carried.versions if version in known.contents])
    return carried


def match_old_inputs_by_rows(ledger: Ledger, carried: CarriedOverRows, own: Sequence[Receipt]) -> CarriedOverRows:
    """Once the new files are read, drop each missing input with no hash whose rows one of them has given again."""
    if not (unhashed := [version for version in carried.versions if version not in ledger.known.contents]):
        return carried
    old, new = carried.succession, {file.version: file for file in carried.succession.new}
    moved = migrations.match_inputs_by_rows(ledger.folder, carried.receipts, set(unhashed), own, new.keys())
    grown = old.grown | {version: new.pop(successor) for version, successor in moved.items()}
    succession = InputMatches(
        old.same, grown, [version for version in old.lost if version not in moved], [*new.values()]
    )
    carried = _add_lost_receipts(ledger.earlier, replace(carried, succession=succession))
    _check_not_overwritten(carried, ledger.known, [version for version in unhashed if version not in moved])
    return carried


def _add_lost_receipts(earlier: EarlierRuns, carried: CarriedOverRows) -> CarriedOverRows:
    """Add the receipts that hold rows of the lost inputs. Raises InputError if those cannot be kept whole."""
    succession, receipts = carried.succession, DiskList[Receipt](earlier.disk_index)
    lost, covered, readable = set(succession.lost), set[str](), 0
    for receipt in migrations.upgrade_receipts(_finished_receipts(earlier, carried.manifest), carried.held.versions):
        readable += 1
        versions = input_versions(receipt)
        if not (gone := [version for version in versions if version in lost]):
            continue
        for changed in (version for version in versions if version not in lost and version not in succession.same):
            raise InputError(
                f"{changed.path} has changed, and its old rows share a partition with those of "
                f"{quote_names([version.path for version in gone], 3)}, which cannot be made again.",
                f"Bring either back as it was, or {DROP}.",
            )
        if twins := migrations.find_lookalike_input(receipt, gone, succession.new):
            raise InputError(
                f"{twins[1].path} looks like {twins[0].path}, which is gone, so keeping those rows could double them.",
                f"If it is that file, move it back, or {DROP}. If it is another, give it another name and time.",
            )
        receipts.append(receipt)
        covered.update(succession.same[version].path for version in versions if version not in lost)
    if lost and readable < carried.manifest["totals"]["partitions"]:  # nothing tells whose rows the others stood for
        raise _damaged_rows_error(earlier.output, [version.path for version in succession.lost], "a receipt")
    return replace(carried, receipts=receipts, versions=succession.lost, covered=frozenset(covered))


def _finished_receipts(earlier: EarlierRuns, manifest: Manifest) -> Iterator[Receipt]:
    """The finished output's receipts that can be read, in order."""
    index = earlier.indexes[earlier.output]
    if manifest["kind"] == "train":  # its manifest lists no receipts, since the order of counts does not matter
        yield from (receipt for receipt in index if receipt["inputs"])
        return
    yield from filter(None, map(index.get, listed_receipts(earlier.output)))


def _check_not_overwritten(carried: CarriedOverRows, known: KnownInputs, lost: Iterable[FileVersion]) -> None:
    """Stop at a file whose old content is nowhere and whose new content is unknown. It is a new day or a correction."""
    succession = carried.succession
    in_place, new = _files_in_place(carried.held, succession), {file.path for file in succession.new}
    present = [file.version for file in (*succession.same.values(), *succession.grown.values(), *succession.new)]
    found = {content for one in present for content in (known.contents.get(one), *known.beginnings.get(one, ()))}
    for version in lost:
        if not (file := in_place.get(version)) or file.path not in new:
            continue
        is_elsewhere = version in known.contents and known.contents[version] in found
        if not is_elsewhere and not known.earlier_states(file.version):
            raise InputError(
                f"{file.path} has other content than on the last run, and its old content is in no input. "
                "--keep-missing cannot tell new records from a correction.",
                "If it has only new records, give it another name. If it corrects the old ones or still holds them, "
                f"pass --rewritten {file.path}.",
            )


def _files_in_place(held: InputsWithRows, succession: InputMatches) -> dict[FileVersion, File]:
    """For each input that has just been lost, the file that has its path, or its name in a folder that has moved."""
    successors = succession.same | succession.grown
    files = {file.path: file for file in (*successors.values(), *succession.new)}
    folders = {os.path.dirname(file.path) for file in files.values()}
    moves = {os.path.dirname(old.path): os.path.dirname(file.path) for old, file in successors.items()}
    in_place = {}
    for version in (version for version in succession.lost if version not in held.missing):
        folder, name = os.path.split(version.path)
        if file := files.get(version.path if folder in folders else f"{moves.get(folder)}/{name}"):
            in_place[version] = file
    return in_place


def _damaged_rows_error(output: Folder, paths: Sequence[str], damaged: str) -> InputError:
    return InputError(
        f"The rows that {output} has of {quote_names(paths, 3)} cannot be kept: {damaged} is damaged.",
        f"Bring the input back, or {DROP}.",
    )
