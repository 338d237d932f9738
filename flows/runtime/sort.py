"""From bucket files to ranges of buckets that each fit a task. The plan follows from the files' sizes alone.

One round of bucketing handles as many rows as 256 tasks can hold, and each further round 256 times as many.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from operator import attrgetter

import numpy as np

from tokenmill.flows.runtime.context import FlowContext
from tokenmill.flows.runtime.resume import run_missing
from tokenmill.flows.runtime.worker import Task
from tokenmill.tasks.arrays import cut_by_weight
from tokenmill.tasks.dataset.ledger import Ledger
from tokenmill.tasks.dataset.parts import Part
from tokenmill.tasks.dataset.receipts import Receipt
from tokenmill.tasks.sort.buckets import BUCKETS, BucketRange

Prefix = tuple[int, ...]  # the first bytes of some keys
KEY_BYTES = 8


def plan_bucket_ranges(
    context: FlowContext,
    ledger: Ledger,
    bucket_files: Sequence[Part],
    range_bytes: int,
    rebucket: Task[BucketRange, Receipt],
) -> list[BucketRange]:
    """Divide bucket files into bucket ranges of about `range_bytes`, in the order of their keys.

    `rebucket` is the task that writes a range that is too large as bucket files of the next depth.
    """
    level: dict[Prefix, list[Part]] = {(): list(bucket_files)}
    ready: list[tuple[Prefix, BucketRange]] = []
    while level:
        large: list[tuple[Prefix, BucketRange]] = []
        for prefix, parts in level.items():
            weight, rows = sum(part["weight"] for part in parts), sum(part["rows"] for part in parts)
            if weight <= BUCKETS * range_bytes or rows <= BUCKETS or len(prefix) == KEY_BYTES - 1:
                ready += _by_range(prefix, parts, max(BUCKETS * range_bytes // max(weight, 1), 1))
            else:
                large += _by_group(prefix, parts, BUCKETS * range_bytes)
        level = defaultdict(list)
        if large:
            context.progress.begin("Sorting", sum(buckets.size for _, buckets in large))
            done = run_missing(context, ledger, "rebucket", rebucket, attrgetter("key"), _numbered(large))
            for (prefix, _), receipt in zip(large, done.receipts, strict=True):
                level[prefix] += receipt["parts"]
    return _numbered(sorted(ready, key=lambda item: item[0]))


def _by_range(prefix: Prefix, parts: list[Part], width: int) -> Iterator[tuple[Prefix, BucketRange]]:
    for start in range(0, BUCKETS if parts else 0, width):
        yield (*prefix, start), BucketRange(0, tuple(parts), range(start, min(start + width, BUCKETS)), len(prefix))


def _by_group(prefix: Prefix, parts: list[Part], group_bytes: int) -> Iterator[tuple[Prefix, BucketRange]]:
    for start, end in cut_by_weight(np.array([part["weight"] for part in parts]), group_bytes):
        group = tuple(parts[start:end])
        for bucket in range(BUCKETS):
            yield (*prefix, bucket), BucketRange(0, group, range(bucket, bucket + 1), len(prefix))


def _numbered(ranges: list[tuple[Prefix, BucketRange]]) -> list[BucketRange]:
    return [replace(buckets, index=index) for index, (_, buckets) in enumerate(ranges)]
