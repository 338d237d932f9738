"""Run a task over the partitions that have no receipt yet."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from tokenmill.flows.call import Call
from tokenmill.flows.on_worker import Task, W
from tokenmill.flows.runner import run_bag
from tokenmill.tasks.read import spool
from tokenmill.tasks.read.partition import Partition
from tokenmill.tasks.read.records import too_many_bad_records
from tokenmill.tasks.store.ledger import Ledger
from tokenmill.tasks.store.receipts import Receipt
from tokenmill.tasks.store.shelves import DiskList


class Done(NamedTuple):
    receipts: Sequence[Receipt]  # every partition's, in order
    reused: int  # how many of them an earlier run wrote


def run_missing(
    call: Call, ledger: Ledger, name: str, task: Task[W, Receipt], key_of: Callable[[W], str], partitions: Iterable[W]
) -> Done:
    receipts, progress = DiskList[Receipt](call.shelves), call.progress
    reused, bad, most_bad = 0, 0, call.settings.run.max_bad_records

    def accept(partition: W, receipt: Receipt) -> None:
        nonlocal bad
        ledger.check_claim()
        receipts[partition.index] = receipt
        progress.partitions += 1
        progress.skipped.update(receipt["skipped"])
        if isinstance(partition, Partition) and (file := partition.pieces[0].file).format == spool.FORMAT:
            ledger.folder.remove(file.name)
        if (bad := bad + len(receipt["bad_records"])) > most_bad:
            raise too_many_bad_records(most_bad, receipt["bad_records"][-1])

    def missing() -> Iterator[W]:
        nonlocal reused
        for partition in partitions:
            if receipt := ledger.reusable(key_of(partition)):
                accept(partition, receipt)
                reused += 1
                progress.reused_bytes += partition.size
            else:
                ledger.reopen()
                yield partition

    for partition, receipt in run_bag(call.cluster, name, task, missing()):
        accept(partition, receipt)
    return Done(receipts, reused)
