"""The fourth task of `dedup`: decide from the checked links which records go, in the order of the rows.

A record's **keeper** is the record that stays for it. A record shares the keeper of one that it equals. Else it goes
for the earliest record that it is linked to, is near, and that stays. Else it is compared with the keepers of the
linked ones that have gone. So no record is removed for the sake of a removed one, and this one task compares
few sketches.

Rows are decided a block at a time. A link to an earlier block waits on the worker's own disk until that block has
been decided, and is then pointed at the keeper.
"""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from tokenmill.tasks.common.arrays import Ints
from tokenmill.tasks.common.memory import ReportProgress, TaskMemory
from tokenmill.tasks.dataset.parts import Part, commit_parts
from tokenmill.tasks.dataset.receipts import Receipt, write_receipt
from tokenmill.tasks.dedup.keys import most_keys_per_record
from tokenmill.tasks.dedup.links import (
    CHUNK_PAIRS,
    PAIR_BYTES,
    ROW_BITS,
    RowPairs,
    read_pairs,
    sort_distinct_pairs,
    stack_pairs,
    write_pairs,
)
from tokenmill.tasks.dedup.rule import CONFLICT, EQUAL, NEAR, UNKNOWN, DuplicateRule
from tokenmill.tasks.dedup.sketches import HELD_BYTES, Sketches, SketchStore, count_sample_bytes

BLOCK_LINKS = 2**20  # that a block of rows can have, at some 60 bytes each while they are sorted
ROW_MASK = 2**ROW_BITS - 1
OPEN_LINKS = 2**13  # that are Python objects at a time


@dataclass(frozen=True)
class AllLinks:
    """All the checked links, as the one partition of the task that chooses among them."""

    key: str
    parts: list[Part]
    borders: list[int]  # the first row of each partition of the source, and the row after the last
    index: int = 0

    @property
    def size(self) -> int:
        """The bytes of the links."""
        return sum(part["bytes"] for part in self.parts)

    def __str__(self) -> str:
        return "the choice of the duplicates"


def choose_duplicates(
    rule: DuplicateRule, store: SketchStore, scratch: str, links: AllLinks, memory: TaskMemory, report: ReportProgress
) -> Receipt:
    """Write a part for each partition of the source, which pairs each duplicate with its keeper.

    `scratch` is the run's folder on the driver's disk. A worker on another machine uses its own temporary folder.
    """
    folder, chooser = store.folder, _KeeperChooser(rule, store, memory, lambda: report(0, 0))
    with tempfile.TemporaryDirectory(prefix="tokenmill-", dir=scratch if os.path.isdir(scratch) else None) as local:
        blocks = chooser.choose(
            read_pairs(folder, links.parts), range(links.borders[0], links.borders[-1]), Path(local)
        )
        sinks = (write_pairs(folder, pairs) for pairs in _split_by_partition(blocks, links.borders))
        parts = commit_parts(folder, ((sink, ".duplicates") for sink in sinks))
    return write_receipt(folder, links.key, (), 0, counts={"conflicts": chooser.conflicts}, parts=parts)


def _split_by_partition(blocks: Iterator[tuple[int, RowPairs]], borders: list[int]) -> Iterator[Iterator[RowPairs]]:
    block_end, duplicates = 0, np.zeros((0, 2), np.int64)

    def take(start: int, end: int) -> Iterator[RowPairs]:
        nonlocal block_end, duplicates
        while True:
            yield duplicates[slice(*np.searchsorted(duplicates[:, 0], [start, end]))]
            if block_end >= end:
                return
            block_end, duplicates = next(blocks)

    return (take(start, end) for start, end in pairwise(borders))


class _LinkQueue:
    """Takes links in any order, and gives them back by block. It spills to a file for each block."""

    def __init__(self, folder: Path, find_blocks: Callable[[RowPairs], Ints]) -> None:
        folder.mkdir()
        self._folder, self._find_blocks = folder, find_blocks
        self._held = np.zeros((0, 2), np.int64)

    def add(self, links: RowPairs) -> None:
        self._held = np.concatenate([self._held, links])
        if len(self._held) < CHUNK_PAIRS:
            return
        blocks = self._find_blocks(self._held)
        order = np.argsort(blocks)
        for own in np.split(order, np.flatnonzero(np.diff(blocks[order])) + 1):
            with (self._folder / str(blocks[own[0]])).open("ab") as file:
                file.write(self._held[own].data)
        self._held = self._held[:0].copy()

    def pop(self, block: int) -> Iterator[RowPairs]:
        is_own = self._find_blocks(self._held) == block
        own, self._held = self._held[is_own], self._held[~is_own]
        yield own
        with suppress(FileNotFoundError), (path := self._folder / str(block)).open("rb") as file:
            path.unlink()
            while data := file.read(CHUNK_PAIRS * PAIR_BYTES):
                yield np.frombuffer(data, np.int64).reshape(-1, 2)


@dataclass
class _Block:
    """Some consecutive rows, each with its keeper so far. That of a record which stays is itself."""

    start: int
    keepers: Ints

    def find_keepers(self, rows: Ints) -> Ints:
        """The keepers of rows of this block. Any earlier row that a link names by now is one that stays."""
        return np.where(rows < self.start, rows, self.keepers[np.maximum(rows - self.start, 0)])

    def point_at_keepers(self, links: RowPairs) -> RowPairs:
        """Replace each earlier record that has gone by its keeper. Of the verdicts, only EQUAL holds for that too."""
        verdicts, earlier = links[:, 1] >> ROW_BITS, links[:, 1] & ROW_MASK
        keepers = self.find_keepers(earlier)
        verdicts[(keepers != earlier) & (verdicts != EQUAL)] = UNKNOWN
        return stack_pairs(links[:, 0], verdicts << ROW_BITS | keepers)


@dataclass
class _KeeperChooser:
    rule: DuplicateRule
    store: SketchStore
    memory: TaskMemory
    heartbeat: Callable[[], None]
    conflicts: int = 0

    def choose(self, chunks: Iterable[RowPairs], rows: range, scratch: Path) -> Iterator[tuple[int, RowPairs]]:
        """For each block of the source's rows: where it ends, and its duplicates in order, each with its keeper."""
        size = max(BLOCK_LINKS // (2 * most_keys_per_record(self.rule)), 1)

        def block_of_record(links: RowPairs) -> Ints:
            return (links[:, 0] - rows.start) // size

        def block_of_earlier(links: RowPairs) -> Ints:
            earlier: Ints = links[:, 1] & ROW_MASK
            return (earlier - rows.start) // size  # below 0 for those of `--against`, which all stay

        ready, waiting = (
            _LinkQueue(scratch / "ready", block_of_record),
            _LinkQueue(scratch / "waiting", block_of_earlier),
        )
        for links in chunks:
            must_wait = (block_of_earlier(links) >= 0) & (block_of_earlier(links) < block_of_record(links))
            ready.add(links[~must_wait])
            waiting.add(links[must_wait])
            self.heartbeat()
        for number, start in enumerate(rows[::size]):
            block = _Block(start, np.arange(start, start + size))
            self._decide_block(block, sort_distinct_pairs(np.concatenate(list(ready.pop(number)))))
            for links in waiting.pop(number):
                ready.add(block.point_at_keepers(links))
                self.heartbeat()
            gone = np.flatnonzero(block.keepers != np.arange(start, start + size))
            yield start + size, stack_pairs(start + gone, block.keepers[gone])

    def _decide_block(self, block: _Block, links: RowPairs) -> None:
        """The links are sorted, so a record's first is its best. Mostly that is to a record which is sure to stay."""
        records, firsts, counts = np.unique(links[:, 0], return_index=True, return_counts=True)
        verdicts, earlier = links[firsts, 1] >> ROW_BITS, links[firsts, 1] & ROW_MASK
        is_sure = (verdicts <= NEAR) & ~np.isin(earlier, records)
        block.keepers[records[is_sure] - block.start] = earlier[is_sure]
        self._decide_records(block, links[np.repeat(~is_sure, counts)])

    def _decide_records(self, block: _Block, links: RowPairs) -> None:
        """Decide some records one by one. They are halved until the sketches that they may need fit in memory."""
        starts = np.flatnonzero(np.diff(links[:, 0], prepend=-1))
        if len(starts) <= 1 or len(links) <= OPEN_LINKS:
            may_compare = (links[starts, 1] >> ROW_BITS != EQUAL).any()
            rows = np.union1d(links[:, 0], block.find_keepers(links[:, 1] & ROW_MASK)) if may_compare else starts[:0]
            heads = self.store.read_heads(rows)
            if len(starts) <= 1 or count_sample_bytes(heads).sum() <= HELD_BYTES:
                sketches = self.store.read(rows, heads, self.memory)
                for start, end in pairwise([*starts.tolist(), len(links)]):
                    self._decide_record(block, links[start:end], sketches)
                self.heartbeat()
                return
        for half in np.split(links, [starts[len(starts) // 2]]):
            self._decide_records(block, half)

    def _decide_record(self, block: _Block, links: RowPairs, sketches: Sketches) -> None:
        record, candidates = links[0, 0], np.unique(block.point_at_keepers(links)[:, 1])
        verdicts, rows = candidates >> ROW_BITS, candidates & ROW_MASK
        if verdicts[0] > NEAR and (is_unknown := verdicts == UNKNOWN).any():
            verdicts[is_unknown] = self.rule.compare(sketches, np.full(is_unknown.sum(), record), rows[is_unknown])
        if verdicts.min() <= NEAR:
            block.keepers[record - block.start] = rows[verdicts.argmin()]
        else:
            self.conflicts += int(verdicts.min() == CONFLICT)
