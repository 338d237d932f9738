"""From spreads to piles that each fit a task. The plan follows from the spreads' sizes alone.

One round serves 256 piles' worth of rows, and each further round 256 times as much.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from operator import attrgetter

import numpy as np

from tokenmill.flows.call import Call
from tokenmill.flows.on_worker import Task
from tokenmill.flows.resume import run_missing
from tokenmill.tasks.arrays import cut_by_weight
from tokenmill.tasks.store.ledger import Ledger
from tokenmill.tasks.store.parts import Part
from tokenmill.tasks.store.receipts import Receipt
from tokenmill.tasks.store.spreads import BUCKETS, Pile

Prefix = tuple[int, ...]  # the first bytes of some keys
KEY_BYTES = 8


def piles_of(
    call: Call, ledger: Ledger, spreads: Sequence[Part], pile_bytes: int, respread: Task[Pile, Receipt]
) -> list[Pile]:
    """In the order of their keys. `respread` writes a pile's rows as spreads of the next depth."""
    level: dict[Prefix, list[Part]] = {(): list(spreads)}
    ready: list[tuple[Prefix, Pile]] = []
    while level:
        large: list[tuple[Prefix, Pile]] = []
        for prefix, parts in level.items():
            weight, rows = sum(part["weight"] for part in parts), sum(part["rows"] for part in parts)
            if weight <= BUCKETS * pile_bytes or rows <= BUCKETS or len(prefix) == KEY_BYTES - 1:
                ready += _by_range(prefix, parts, max(BUCKETS * pile_bytes // max(weight, 1), 1))
            else:
                large += _by_group(prefix, parts, BUCKETS * pile_bytes)
        level = defaultdict(list)
        if large:
            call.progress.begin("Sorting", sum(pile.size for _, pile in large))
            done = run_missing(call, ledger, "respread", respread, attrgetter("key"), _numbered(large))
            for (prefix, _), receipt in zip(large, done.receipts, strict=True):
                level[prefix] += receipt["parts"]
    return _numbered(sorted(ready, key=lambda item: item[0]))


def _by_range(prefix: Prefix, parts: list[Part], width: int) -> Iterator[tuple[Prefix, Pile]]:
    for start in range(0, BUCKETS if parts else 0, width):
        yield (*prefix, start), Pile(0, tuple(parts), range(start, min(start + width, BUCKETS)), len(prefix))


def _by_group(prefix: Prefix, parts: list[Part], group_bytes: int) -> Iterator[tuple[Prefix, Pile]]:
    for start, end in cut_by_weight(np.array([part["weight"] for part in parts]), group_bytes):
        group = tuple(parts[start:end])
        for bucket in range(BUCKETS):
            yield (*prefix, bucket), Pile(0, group, range(bucket, bucket + 1), len(prefix))


def _numbered(piles: list[tuple[Prefix, Pile]]) -> list[Pile]:
    return [replace(pile, index=index) for index, (_, pile) in enumerate(piles)]
