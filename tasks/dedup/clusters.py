"""The third task of `dedup`: from links to each record's cluster, in fixed memory. These are connected components.

The rows are taken a block at a time, from the last block to the first. Within a block each record finds the earliest
one that it is linked to, and what that says about earlier blocks is passed on to them as new links. A second pass, from
the first block to the last, then tells each record where the chain of those ends.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tokenmill.tasks.arrays import Ints
from tokenmill.tasks.dataset.parts import Part, keep_part, new_sink
from tokenmill.tasks.dataset.receipts import Receipt, write_receipt
from tokenmill.tasks.dedup.pairs import PairQueue, Pairs, pairs_of, read_pairs
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.memory import ReportProgress, TaskMemory

BLOCK_ROWS = 2**19  # at some 60 bytes each


@dataclass(frozen=True)
class AllLinks:
    """The one partition of this pass."""

    key: str
    parts: list[Part]
    borders: list[int]  # the first row of each partition of the source, and the row after the last
    index: int = 0

    @property
    def size(self) -> int:
        """The bytes of the links."""
        return sum(part["bytes"] for part in self.parts)

    def __str__(self) -> str:
        return "the clustering of the duplicates"


def cluster_records(folder: Folder, links: AllLinks, memory: TaskMemory, report: ReportProgress) -> Receipt:
    """Write a part for each partition of the source, which pairs each duplicate with the first of its cluster."""
    pairs = (pairs for part in links.parts for pairs in read_pairs(folder, part))
    blocks = firsts_of_clusters(folder, pairs, links.borders[-1], lambda: report(0, 0))
    block_end, duplicates = 0, np.zeros((0, 2), np.int64)
    parts = []
    for start, end in pairwise(links.borders):
        with new_sink(folder) as sink:
            while True:
                low, high = np.searchsorted(duplicates[:, 0], [start, end])
                sink.write(duplicates[low:high].tobytes())
                if block_end >= end:
                    break
                block_end, duplicates = next(blocks)
        parts.append(keep_part(folder, sink, ".duplicates"))
        report(0, 0)
    return write_receipt(folder, links.key, (), 0, parts=parts)


def firsts_of_clusters(
    folder: Folder, links: Iterable[Pairs], rows: int, pulse: Callable[[], None], block_rows: int = BLOCK_ROWS
) -> Iterator[tuple[int, Pairs]]:
    """For each block: where it ends, and its duplicates in order, each paired with the first record of its cluster."""
    unread, questions, answers = (PairQueue(folder, block_rows) for _ in range(3))
    for pairs in links:
        unread.add(pairs)
        pulse()
    starts = list(enumerate(range(0, rows, block_rows)))
    for block, start in reversed(starts):
        own = np.arange(start, min(start + block_rows, rows))
        earliest = own.copy()
        for pairs in unread.of_block(block):
            unread.add(_join(earliest, start, pairs))
            pulse()
        answers.add(pairs_of(own, earliest)[(start <= earliest) & (earliest < own)])
        questions.add(pairs_of(earliest, own)[earliest < start])
    for block, start in starts:
        own = np.arange(start, min(start + block_rows, rows))
        firsts = own.copy()
        for pairs in answers.of_block(block):
            firsts[pairs[:, 0] - start] = pairs[:, 1]
        for pairs in questions.of_block(block):
            answers.add(pairs_of(pairs[:, 1], firsts[pairs[:, 0] - start]))
            pulse()
        yield start + len(own), pairs_of(own, firsts)[firsts < own]


def _join(earliest: Ints, start: int, links: Pairs) -> Pairs:
    """Add links to what is known of the block from `start` on. Returns the links that follow among earlier rows."""

    def followed(rows: Ints) -> Ints:
        return np.where(rows >= start, earliest[np.maximum(rows - start, 0)], rows)

    rows, numbered = np.unique(followed(links), return_inverse=True)
    least = rows[_least_connected(len(rows), numbered.reshape(-1, 2))]
    is_own = rows >= start
    earliest[rows[is_own] - start] = least[is_own]
    earliest[:] = followed(earliest)
    return pairs_of(rows, least)[~is_own & (least < rows)]


def _least_connected(count: int, links: Pairs) -> Ints:
    """For each of `count` nodes, the least node that it is connected to."""
    least = np.arange(count)
    while len(links := links[links[:, 0] != links[:, 1]]):
        np.minimum.at(least, links.max(axis=1), links.min(axis=1))
        while not np.array_equal(further := least[least], least):
            least = further
        links = least[links]
    return least
