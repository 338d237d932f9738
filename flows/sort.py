"""From bucket files to ranges of buckets that each fit a task. The plan follows from the files' sizes alone.

One round of bucketing handles as many rows as 256 tasks can hold, and each further round 256 times as many. The plan
lies in the on-disk index, so the driver holds neither the files nor the ranges.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby
from operator import attrgetter, itemgetter

from tokenmill.flows.context import FlowContext
from tokenmill.flows.incremental import run_missing_partitions
from tokenmill.flows.output.ledger import Ledger
from tokenmill.flows.runtime.worker import Task
from tokenmill.tasks.dataset.parts import Part
from tokenmill.tasks.dataset.receipts import Receipt, receipt_paths
from tokenmill.tasks.io.disk_index import DiskIndex, DiskMap
from tokenmill.tasks.sort import BUCKETS, BucketFiles, BucketRange, group_bucket_files, list_bucket_files

KEY_BYTES = 8

Prefix = str  # the first bytes of some keys, in hexadecimal


class BucketRanges:
    """Bucket ranges in the order of their keys. They are numbered as they are iterated."""

    def __init__(self, disk_index: DiskIndex) -> None:
        self._ranges = DiskMap[tuple[Prefix, BucketFiles, int, int]](disk_index)
        self.count = 0
        self.size = 0
        self.rebucketed: list[Sequence[Receipt]] = []  # the receipts of each further round of bucketing

    def add(self, prefix: Prefix, files: BucketFiles, width: int) -> None:
        """Add all the buckets of some files whose keys start with `prefix`, `width` of them to a range."""
        for start in range(0, BUCKETS, width):
            end = min(start + width, BUCKETS)
            self._ranges[f"{prefix}{start:02x}/{self.count:012}"] = prefix, files, start, end
            self.count += 1
        self.size += files["weight"]

    def __iter__(self) -> Iterator[BucketRange]:
        return (buckets for _, buckets in self.with_prefixes())

    def with_prefixes(self) -> Iterator[tuple[Prefix, BucketRange]]:
        """Each range, with the prefix of its first bucket's keys."""
        for index, (prefix, files, start, end) in enumerate(self._ranges.values()):
            yield f"{prefix}{start:02x}", BucketRange(index, files, range(start, end), len(prefix) // 2)

    def rebucketed_files(self) -> Iterator[str]:
        """The paths of the receipts and bucket files that were written to make these ranges."""
        for receipt in chain.from_iterable(self.rebucketed):
            yield from receipt_paths(receipt)


def plan_bucket_ranges(
    context: FlowContext,
    ledger: Ledger,
    bucket_files: Iterable[Part],
    range_bytes: int,
    rebucket: Task[BucketRange, Receipt],
) -> BucketRanges:
    """Divide bucket files into bucket ranges of about `range_bytes`.

    `rebucket` is the task that writes a range that is too large as bucket files of the next depth.
    """
    round_bytes = BUCKETS * range_bytes
    ready = BucketRanges(context.disk_index)
    level: Iterable[tuple[Prefix, Part]] = (("", part) for part in bucket_files)
    while True:
        large = BucketRanges(context.disk_index)
        for prefix, entries in groupby(level, itemgetter(0)):
            files = list_bucket_files(ledger.folder, map(itemgetter(1), entries))
            if files["weight"] <= round_bytes or files["rows"] <= BUCKETS or len(prefix) // 2 == KEY_BYTES - 1:
                ready.add(prefix, files, max(round_bytes // max(files["weight"], 1), 1))
                continue
            for group in group_bucket_files(ledger.folder, files, round_bytes):
                large.add(prefix, group, 1)
        if not large.count:
            return ready
        context.progress.begin("Sorting", large.size)
        done = run_missing_partitions(context, ledger, "rebucket", rebucket, attrgetter("key"), large)
        ready.rebucketed.append(done.receipts)
        pairs = zip(large.with_prefixes(), done.receipts, strict=True)
        level = ((prefix, part) for (prefix, _), receipt in pairs for part in receipt["parts"])
