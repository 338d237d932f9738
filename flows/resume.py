"""Run a task over the partitions that have no receipt yet."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from tokenmill.flows.call import Call
from tokenmill.flows.runner import Task, W, run_bag
from tokenmill.tasks.read import spool
from tokenmill.tasks.read.partition import Partition
from tokenmill.tasks.read.records import too_many_bad_records
from tokenmill.tasks.store.ledger import Ledger
from tokenmill.tasks.store.receipts import Receipt


class Done(NamedTuple):
    receipts: list[Receipt]  # every partition's, in order
    reused: int  # how many of them an earlier run wrote


def run_missing(
    call: Call, ledger: Ledger, name: str, task: Task[W, Receipt], key_of: Callable[[W], str], partitions: Iterable[W]
) -> Done:
    receipts: dict[int, Receipt] = {}
    reused, bad, most_bad = 0, 0, call.settings.run.max_bad_records

    def accept(partition: W, receipt: Receipt) -> None:
        nonlocal bad
        receipts[partition.index] = receipt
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
                call.progress.reused_bytes += partition.size
            else:
                ledger.reopen()
                yield partition

    for partition, receipt in run_bag(call.cluster, name, task, missing(), call.progress):
        accept(partition, receipt)
    return Done([receipts[index] for index in range(len(receipts))], reused)
