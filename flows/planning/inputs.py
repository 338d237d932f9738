"""Bring an output up to date with its input files: find out what has become of each, and read only what is new."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

from tokenmill.flows.context import FlowContext
from tokenmill.flows.incremental import CompletedPass, run_missing_source_partitions
from tokenmill.flows.output.carry_over import (
    CarriedOverRows,
    find_held_inputs,
    match_old_inputs_by_rows,
    plan_carry_over,
    vanished_inputs,
)
from tokenmill.flows.output.ledger import Ledger, ReceiptFinder
from tokenmill.flows.output.resume import EarlierRuns
from tokenmill.flows.planning.source import choose_file_grouping, say_if_regrouped
from tokenmill.flows.runtime.bags import run_bag
from tokenmill.flows.runtime.budget import SMALL_BYTES
from tokenmill.flows.runtime.worker import Task
from tokenmill.tasks.common.errors import InputError, quote_names
from tokenmill.tasks.config.formats import COMPRESSED_SUFFIXES
from tokenmill.tasks.dataset.history import current_folder
from tokenmill.tasks.dataset.known_inputs import InputMatches, KnownInputs, match_inputs
from tokenmill.tasks.dataset.manifest import listed_inputs
from tokenmill.tasks.dataset.receipts import Receipt
from tokenmill.tasks.io.disk_index import DiskList
from tokenmill.tasks.io.files import File
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.pipeline.provenance import ReadingSpec
from tokenmill.tasks.pipeline.source import FileSource, Source
from tokenmill.tasks.sources.content import ContentHash, HashedFile, hash_files
from tokenmill.tasks.sources.fingerprints import check_unchanged, file_changed_error, find_touched_files
from tokenmill.tasks.sources.partition import Partition, Piece
from tokenmill.tasks.sources.plan import FILES_IN_A_GROUP


def match_inputs_with_output(
    context: FlowContext, source: Source, earlier: EarlierRuns
) -> tuple[Source, Ledger, CarriedOverRows]:
    """Account for each input that the output has rows of. It may hash files, so size the pool first."""
    run, carried = context.settings.run, CarriedOverRows()
    if run.keep_missing:
        earlier = earlier.preferring_finished()
        _check_keep_missing(source, earlier)
    elif run.rewritten:
        raise InputError("--rewritten goes with --keep-missing, without which any changed file is redone.", "Drop it.")
    known = _recognize_files(context, source, earlier)
    if run.keep_missing:
        carried = plan_carry_over(earlier, source.files, known, run.rewritten)
    paths, kept, notes = set(source.paths), {*carried.versions, *carried.corrected}, list(source.notes)
    text_datasets = source.text_datasets if isinstance(source, FileSource) else frozenset()

    def find_vanished(folder: Folder) -> list[str]:
        gone = vanished_inputs(find_held_inputs(earlier, folder), source.files, paths, known)
        # The shards of a text dataset are named by their content, so one that is gone has been replaced.
        gone = [one for one in gone if one.path.rpartition("/")[0] not in text_datasets]
        return [f"{one.path} as it was" if one.path in paths else one.path for one in gone if one not in kept]

    if not run.prune:
        earlier = earlier.matching_inputs(find_vanished)
        if gone := [path for folder in earlier.receipt_folders[:-1] for path in find_vanished(folder)]:
            notes.append(
                f"A run that did not finish had read {quote_names(gone, 5)}. That input is gone, so it has no rows."
            )
    if isinstance(source, FileSource):
        source = replace(source, unread=carried.covered)
        say_if_regrouped(context, source, earlier)
    return replace(choose_file_grouping(context, source), notes=notes), Ledger(earlier, known), carried


def check_no_leak_between_splits(
    context: FlowContext,
    split: str,
    source: Source,
    known: KnownInputs,
    carried: CarriedOverRows,
    others: Sequence[File],
) -> None:
    """Raise InputError if a split would keep the rows of an input that is among the new files of the other splits."""
    kept = {content: version for version in carried.versions if (content := known.content_with_records(version))}
    for file, hashed in _hash_inputs(context, source, others if kept else (), frozenset(kept)):
        for old in (kept[content] for content in hashed.begins_with if content.length >= hashed.first_record):
            raise InputError(
                f"{file.path} holds the records of {old.path}, which the split {split} would keep too.",
                f"Move it back, or pass --rewritten {old.path} to drop those rows from {split}.",
            )


def process_input(
    context: FlowContext,
    ledger: Ledger,
    source: Source,
    carried: CarriedOverRows,
    name: str,
    task: Task[Partition, Receipt],
    spec: ReadingSpec,
    partitions: Iterable[Partition],
) -> tuple[CompletedPass, CarriedOverRows]:
    """Run the task on all content that has no receipt. Returns all the receipts, and what is carried over."""
    finder, kept = ReceiptFinder(ledger, spec), DiskList[Receipt](context.disk_index)
    if isinstance(source, FileSource) and ledger.earlier.receipt_folders and not spec.records.settings.read.limit:
        matched = _match_held_inputs(source, ledger.earlier, ledger.known).same
        same = {old: file for old, file in matched.items() if file.path not in source.unread}
        is_grouped = source.ungrouped < len(source.files)
        if kept := DiskList(context.disk_index, finder.find_repartitioned(source.files, same, is_grouped=is_grouped)):
            source = replace(source, unread=source.unread.union(path for one in kept for path in one["inputs"]))
            partitions = source.partitions(context.settings.run.partition_size, ledger.folder)
            context.progress.reused_bytes += sum(receipt["input_bytes"] for receipt in kept)

    done = run_missing_source_partitions(context, ledger, source, name, task, spec, partitions)
    if done.reused < len(done.receipts):  # each task has checked its own files, but one may have changed since
        _check_still_as_read(context, source, done.receipts)
    carried = match_old_inputs_by_rows(ledger, carried, done.receipts)
    if not (count := len(kept) + len(carried.receipts)):
        return done, carried
    others = chain(kept, (finder.update_moved_paths(receipt, carried.succession.same) for receipt in carried.receipts))
    receipts = carried.in_input_order(source.files, context.disk_index, done.receipts, others)
    return CompletedPass(receipts, done.reused + count), carried


def _recognize_files(context: FlowContext, source: Source, earlier: EarlierRuns) -> KnownInputs:
    """Hash the files that may hold what an earlier run has read. The others are hashed as they are read."""
    known, settings = KnownInputs(earlier.receipts()), context.settings
    for file, hashed in _hash_inputs(context, source, known.likely_copies(source.files), known.begun_contents):
        known.add(file, hashed)
    if not known.contents or settings.read.limit:
        return known
    succession = _match_held_inputs(source, earlier, known)
    if not any(version in known.contents for version in succession.lost):
        return known
    # The size of a file does not tell what it holds if it is compressed, or if it has grown.
    if settings.run.keep_missing:
        read = (*succession.same, *succession.lost)
        files, wanted = succession.new, frozenset(filter(None, map(known.contents.get, read)))
    else:
        unknown = (file for file in succession.new if file.version not in known.contents)
        files, wanted = [file for file in unknown if file.path.lower().endswith(COMPRESSED_SUFFIXES)], frozenset()
    for file, hashed in _hash_inputs(context, source, files, wanted):
        known.add(file, hashed)
    return known


def _match_held_inputs(source: Source, earlier: EarlierRuns, known: KnownInputs) -> InputMatches:
    held = find_held_inputs(earlier, earlier.receipt_folders[-1])
    return match_inputs(held.versions, held.missing, source.files, known)


def _hash_inputs(
    context: FlowContext, source: Source, files: Sequence[File], wanted: Collection[ContentHash]
) -> Iterator[tuple[File, HashedFile]]:
    if not files:
        return
    size = sum(file.size for file in files)
    context.progress.begin("Comparing inputs", size)
    task = partial(hash_files, source.spec.request, wanted)
    groups = _group_whole_files(files, context.settings.run.partition_size)
    for partition, results in run_bag(context.pool, "hash", task, groups, inline=size <= SMALL_BYTES):
        yield from zip((piece.file for piece in partition.pieces), results, strict=True)


def _group_whole_files(files: Iterable[File], size: int) -> Iterator[Partition]:
    """Partitions of whole files."""
    index, pieces, weight = 0, [], 0
    for file in files:
        pieces.append(Piece(file, file.size))
        if (weight := weight + max(file.size, size // FILES_IN_A_GROUP)) >= size:
            yield Partition(index, tuple(pieces))
            index, pieces, weight = index + 1, [], 0
    if pieces:
        yield Partition(index, tuple(pieces))


def _check_still_as_read(context: FlowContext, source: Source, receipts: Sequence[Receipt]) -> None:
    """Raise if a file has changed during the run, even if it has kept its size and its mtime."""
    check_unchanged(source.files)
    if touched := find_touched_files(source.files):
        read = KnownInputs(receipts).contents
        for file, hashed in _hash_inputs(context, source, [file for file in touched if file.version in read], ()):
            if hashed.content != read[file.version]:
                raise file_changed_error(file)


def _check_keep_missing(source: Source, earlier: EarlierRuns) -> None:
    settings = source.spec.settings
    if settings.run.prune:
        raise InputError(
            "--prune drops the rows of missing inputs, and --keep-missing keeps them.", "Give one of them."
        )
    if settings.read.limit:
        raise InputError("--limit takes the first records, which --keep-missing would add to.", "Give one of them.")
    if not source.files:
        raise InputError("--keep-missing keeps the rows of files, and this input is no file.", "Drop the flag.")
    if isinstance(source, FileSource) and source.text_datasets:
        raise InputError(
            f"{min(source.text_datasets)} is a dataset, so --keep-missing would keep its old rows beside the new.",
            "Give the flag to the `clean` that writes it.",
        )
    output, paths = earlier.output, set(source.paths)
    listed = listed_inputs(current_folder(output)) if earlier.is_overwriting else ()  # also if it resumes an overwrite
    if gone := sorted(entry["path"] for entry in listed if "missing" in entry or entry["path"] not in paths):
        raise InputError(
            f"{output} has the only rows of {quote_names(gone, 3)}, which --overwrite would drop and --keep-missing "
            "is to keep.",
            "Choose another --output, or drop one of the two flags.",
        )
