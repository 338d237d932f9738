"""Run a task over the partitions that have no receipt yet."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from tokenmill.flows.context import FlowContext
from tokenmill.flows.output.ledger import Ledger, ReceiptFinder
from tokenmill.flows.output.migrations import UnhashedPartition, run_or_upgrade_receipt
from tokenmill.flows.runtime.bags import BACKLOG, run_bag
from tokenmill.flows.runtime.collections import persisted_names, run_on_bag_partition
from tokenmill.flows.runtime.worker import PartitionLike, T, Task, W
from tokenmill.tasks.common.memory import ReportProgress, TaskMemory
from tokenmill.tasks.common.units import MB
from tokenmill.tasks.dataset.receipts import Receipt, read_receipt
from tokenmill.tasks.io.disk_index import DiskList
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.pipeline.provenance import ReadingSpec
from tokenmill.tasks.pipeline.reader import too_many_bad_records
from tokenmill.tasks.pipeline.source import DaskSource, Source
from tokenmill.tasks.sources import spool
from tokenmill.tasks.sources.partition import Partition

SPOOLED_BYTES = 128 * MB  # of a stream, that may wait in the output folder beyond two partitions a thread

TakeReceipt = Callable[[W, Receipt, bool], None]  # a partition, its receipt, and whether an earlier run wrote that


class CompletedPass(NamedTuple):
    """The outcome of a pass over all the partitions."""

    receipts: Sequence[Receipt]  # every partition's, in order
    reused: int  # how many of them an earlier run wrote


def run_missing_partitions(
    context: FlowContext,
    ledger: Ledger,
    name: str,
    task: Task[W, Receipt],
    receipt_key: Callable[[W], str],
    partitions: Iterable[W],
) -> CompletedPass:
    """Run the task on each partition whose key has no reusable receipt."""

    def run(missing: Iterator[W]) -> Iterator[tuple[W, list[Receipt]]]:
        return ((partition, [receipt]) for partition, receipt in run_bag(context.pool, name, task, missing))

    [done] = run_missing_partitions_into(context, [(ledger, receipt_key)], run, partitions)
    return done


def run_missing_partitions_into(
    context: FlowContext,
    outputs: Sequence[tuple[Ledger, Callable[[W], str]]],
    run: Callable[[Iterator[W]], Iterable[tuple[W, list[Receipt]]]],
    partitions: Iterable[W],
) -> list[CompletedPass]:
    """Pass `run` the partitions that lack a receipt in any of several outputs. It yields each with all its receipts.

    Each output comes with the function that gives a partition's key there.
    """
    tallies = [_ReceiptCollector(context, ledger) for ledger, _ in outputs]

    def take(partition: W, receipts: Iterable[Receipt], is_reused: bool) -> None:
        for tally, receipt in zip(tallies, receipts, strict=True):
            tally.add(partition, receipt, is_reused)

    def find(partition: W) -> list[Receipt] | None:
        found = [ledger.reusable(receipt_key(partition)) for ledger, receipt_key in outputs]
        return list(filter(None, found)) if all(found) else None

    ledgers = [ledger for ledger, _ in outputs]
    for partition, receipts in run(_skip_done_partitions(context, ledgers, find, partitions, take)):
        take(partition, receipts, False)
    return [CompletedPass(tally.receipts, tally.reused) for tally in tallies]


def run_missing_source_partitions(
    context: FlowContext,
    ledger: Ledger,
    source: Source,
    name: str,
    task: Task[Partition, Receipt],
    spec: ReadingSpec,
    partitions: Iterable[Partition],
) -> CompletedPass:
    """`run_missing_partitions` for the flows that read text, from any kind of source."""
    tally = _ReceiptCollector(context, ledger)
    for_each_receipt(context, ledger, source, name, task, spec, partitions, tally.add)
    return CompletedPass(tally.receipts, tally.reused)


def for_each_receipt(
    context: FlowContext,
    ledger: Ledger,
    source: Source,
    name: str,
    task: Task[Partition, Receipt],
    spec: ReadingSpec,
    partitions: Iterable[Partition],
    take: TakeReceipt[Partition],
) -> None:
    """Pass each partition's receipt to `take`, in any order. The task runs on those that have none."""
    if not isinstance(source, DaskSource):
        finder = ReceiptFinder(ledger, spec)
        missing = map(finder.mark_if_unhashed, _skip_done_partitions(context, [ledger], finder.find, partitions, take))
        task_or_hash = partial(run_or_upgrade_receipt, task, spec, ledger.folder)
        for partition, receipt in run_on_source(context, source, name, task_or_hash, missing):
            take(partition, receipt, isinstance(partition, UnhashedPartition))
        return
    # The key of a bag's partition follows from its content, so only its worker can look for its receipt.
    ledger.remove_broken_receipts()
    resuming = partial(_run_unless_done, task, spec.receipt_key, (ledger.folder, *ledger.earlier.receipt_folders))
    for partition, receipt in run_on_source(context, source, name, resuming, partitions):
        is_reused = ledger.reusable(receipt["key"]) is not None
        if not is_reused:
            ledger.record_new_work()
        take(partition, receipt, is_reused)


def run_on_source(
    context: FlowContext, source: Source, name: str, task: Task[Partition, T], partitions: Iterable[Partition]
) -> Iterator[tuple[Partition, T]]:
    """`run_bag` over some of a source's partitions. Those of a Dask collection are computed where the task runs."""
    if not isinstance(source, DaskSource):
        backlog = min(SPOOLED_BYTES // context.settings.run.partition_size, BACKLOG) if source.is_spooled else BACKLOG
        return run_bag(context.pool, name, task, partitions, backlog=backlog)
    bag, with_items = source.bag, partial(run_on_bag_partition, task, source.spec.request, persisted_names(source.bag))
    return run_bag(context.pool, name, with_items, partitions, upstream=lambda _: bag, backlog=bag.npartitions)


def _skip_done_partitions(
    context: FlowContext,
    ledgers: Sequence[Ledger],
    find: Callable[[W], T | None],
    partitions: Iterable[W],
    take: Callable[[W, T, bool], None],
) -> Iterator[W]:
    """The partitions for which `find` has no receipts. Those of the others go to `take`."""
    for partition in partitions:
        if found := find(partition):
            take(partition, found, True)
            context.progress.reused_bytes += partition.size
            continue
        for ledger in ledgers:
            ledger.record_new_work()
        yield partition


def _run_unless_done(
    task: Task[Partition, Receipt],
    receipt_key: Callable[[Partition], str],
    folders: Sequence[Folder],
    partition: Partition,
    memory: TaskMemory,
    report: ReportProgress,
) -> Receipt:
    receipts = (read_receipt(folder, receipt_key(partition)) for folder in dict.fromkeys(folders))
    return next(filter(None, receipts), None) or task(partition, memory, report)


class _ReceiptCollector:
    """Collects the receipts as they come, and stops the run once it has too many bad records."""

    def __init__(self, context: FlowContext, ledger: Ledger) -> None:
        self._context = context
        self._ledger = ledger
        self._bad_records = 0
        self.receipts = DiskList[Receipt](context.disk_index)
        self.reused = 0

    def add(self, partition: PartitionLike, receipt: Receipt, is_reused: bool) -> None:
        self._ledger.check_lease()
        self.receipts[partition.index] = receipt
        self.reused += is_reused
        self._context.progress.partitions += 1
        self._context.progress.skipped.update(receipt["skipped"])
        if isinstance(partition, Partition):
            spool.remove_spooled_files(partition, self._ledger.folder)
        self._bad_records += len(receipt["bad_records"])
        if self._bad_records > (most := self._context.settings.run.max_bad_records):
            raise too_many_bad_records(most, receipt["bad_records"][-1])
