"""Infer the schema and prescan the input on the workers, for the settings that need them."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import chain, islice
from operator import or_
from typing import NamedTuple

from tokenmill.flows.context import FlowContext
from tokenmill.flows.incremental import for_each_receipt, run_on_source
from tokenmill.flows.output.ledger import Ledger
from tokenmill.tasks.common.units import KiB
from tokenmill.tasks.dataset.manifest import read_settings, write_settings
from tokenmill.tasks.dataset.receipts import PRESCANNED, Receipt
from tokenmill.tasks.io.disk_index import DiskIndex, DiskList
from tokenmill.tasks.io.files import File
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.io.prefetch import map_concurrently
from tokenmill.tasks.pipeline.prescan import (
    PrescanSpec,
    SchemaSample,
    call_with_reader,
    infer_schema,
    partitions_within_limit,
    prescan_partition,
    read_labels_seen,
    sample_schema,
)
from tokenmill.tasks.pipeline.source import DaskSource, Source, TableSource
from tokenmill.tasks.pipeline.spec import RecordSpec
from tokenmill.tasks.render.labels import LabelsSeen
from tokenmill.tasks.sources import spool
from tokenmill.tasks.sources.partition import Extract, Partition, Piece

FEW_LABELS_BYTES = 32 * KiB  # of a partition's labels, up to which those of many partitions are fetched at once


class _StoredPlan:
    """Partitions that wait on disk between the prescan and the main pass, so that the driver's memory stays constant.

    URLs and storage options can hold secrets, and are not written.
    """

    def __init__(self, disk_index: DiskIndex, files: Sequence[File], spool_folder: Folder) -> None:
        self._pickles = DiskList[str](disk_index)
        self._files = {file.path: file for file in files}
        self._spool_folder = spool_folder
        self.size = 0

    def add(self, partition: Partition) -> Partition:
        """Add a partition at the end, and return it."""
        bare = replace(partition, pieces=tuple(map(_without_secrets, partition.pieces)))
        self._pickles.append(pickle.dumps(bare).hex())
        self.size += partition.size
        return partition

    def __iter__(self) -> Iterator[Partition]:
        for text in self._pickles:
            bare: Partition = pickle.loads(bytes.fromhex(text))
            yield replace(bare, pieces=tuple(_with_files(piece, self._restore_secrets) for piece in bare.pieces))

    def _restore_secrets(self, file: File) -> File:
        if file.format not in (spool.FORMAT, Extract.FORMAT):
            return self._files[file.path]
        if file.format == spool.FORMAT and not file.stamp:  # it stands for a partition of a bag
            return file
        return replace(file, url=self._spool_folder.url_of(file.name), options=self._spool_folder.options)


def _without_secrets(piece: Piece) -> Piece:
    return _with_files(piece, lambda file: File(file.path, file.name, file.size, file.stamp, file.format, ""))


def _with_files(piece: Piece, change: Callable[[File], File]) -> Piece:
    extract = piece.extract and replace(piece.extract, file=change(piece.extract.file))
    return replace(piece, file=change(piece.file), extract=extract)


class PrescanResult(NamedTuple):
    """What the main pass needs to know of its input."""

    spec: RecordSpec
    partitions: Iterable[Partition]
    labels: LabelsSeen | None = None
    receipts: Sequence[Receipt] = ()  # of the prescan, for a rerun
    total: int | None = None  # of the main pass, for its progress
    unit: str | None = None


def prescan_input(context: FlowContext, ledger: Ledger, source: Source) -> PrescanResult:
    """Infer the schema and prescan the input, as far as the settings require."""
    read = source.spec.settings.read
    partitions = source.partitions(context.settings.run.partition_size, ledger.folder)
    total, unit = (source.bag.npartitions, "partitions") if isinstance(source, DaskSource) else (source.size, None)
    context.progress.begin("Surveying", total, unit)
    prescanned = (
        _infer_schema(context, source, partitions)
        if source.needs_schema_sample
        else PrescanResult(source.spec, partitions)
    )
    if read.limit or source.spec.settings.prescans_labels:
        context.progress.begin("Surveying", None if read.limit else total, None if read.limit else unit)
        files = [source.table.file] if isinstance(source, TableSource) else source.files
        plan = _StoredPlan(context.disk_index, files, ledger.folder)
        prescanned = _prescan(context, ledger, source, prescanned, plan)
        total = plan.size
        write_settings(ledger.folder, read_settings(ledger.folder) | {"input_bytes": None if unit else total})
    return prescanned._replace(total=total, unit=unit)


def _infer_schema(context: FlowContext, source: Source, partitions: Iterator[Partition]) -> PrescanResult:
    def sample(spec: RecordSpec, partition: Partition) -> SchemaSample:
        [(_, result)] = run_on_source(
            context, source, "survey", partial(call_with_reader, sample_schema, spec), [partition]
        )
        return result

    # This needs one worker, and starting the others later would start the cluster twice.
    if not source.spec.settings.read.limit:
        first = list(islice(partitions, context.pool.worker_limit))
        context.pool.client(len(first))
        partitions = chain(first, partitions)
    return PrescanResult(*infer_schema(source.spec, partitions, sample))


def _prescan(
    context: FlowContext, ledger: Ledger, source: Source, inferred: PrescanResult, plan: _StoredPlan
) -> PrescanResult:
    """Prescan the partitions that have no receipt of that, and add all those within the limit to `plan`."""
    read, spec = inferred.spec.settings.read, PrescanSpec(inferred.spec, ledger.folder)
    receipts = DiskList[Receipt](context.disk_index)

    def add(partition: Partition, receipt: Receipt, is_reused: bool) -> None:
        receipts[partition.index] = receipt

    def scan(partitions: Iterable[Partition]) -> None:
        task = partial(prescan_partition, spec)
        for_each_receipt(context, ledger, source, "survey", task, spec, partitions, add)

    def records_in(partition: Partition) -> int:
        scan([partition])
        return receipts[partition.index]["counts"][PRESCANNED]

    if read.limit:
        for partition in partitions_within_limit(inferred.partitions, read.limit, records_in):
            plan.add(partition)
    else:
        scan(map(plan.add, inferred.partitions))
    if not inferred.spec.settings.prescans_labels:
        return PrescanResult(inferred.spec, plan, None, receipts)
    are_few = all(part["bytes"] < FEW_LABELS_BYTES for receipt in receipts for part in receipt["parts"])
    seen = map_concurrently(
        partial(read_labels_seen, ledger.folder), receipts, distant=ledger.folder.is_distant and are_few
    )
    return PrescanResult(inferred.spec, plan, reduce(or_, seen, LabelsSeen()), receipts)
