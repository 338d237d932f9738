"""The third task of `dedup`: decide which records go, in the order of the rows and in fixed memory.

A record's candidates are the earlier records that it is linked to, and for one of those that has gone, the record that
stays in its place. It goes only if it duplicates a candidate, so no record is removed for the sake of a removed one.
The sketches are read once, in order, and those that a later record will ask for wait on the worker's own disk.
"""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from tokenmill.tasks.common.arrays import Ints
from tokenmill.tasks.common.memory import ReportProgress, TaskMemory
from tokenmill.tasks.dataset.parts import Part, commit_part, new_sink
from tokenmill.tasks.dataset.receipts import Receipt, write_receipt
from tokenmill.tasks.dedup.keys import most_keys_per_record
from tokenmill.tasks.dedup.links import RowPairs, SpillingPairQueue, read_pairs, stack_pairs
from tokenmill.tasks.dedup.rule import DuplicateRule, DuplicateVerdict
from tokenmill.tasks.dedup.sketches import RecordSketch, SketchFile, SketchReader
from tokenmill.tasks.io.disk_index import DiskIndex
from tokenmill.tasks.io.folder import Folder

BLOCK_LINKS = 2**21  # that a block of rows can have, at some 30 bytes each while they are sorted
EARLIER_BITS = 43  # of a link as one number. The others are its record's place in the block.
HEARTBEAT_RECORDS = 256


@dataclass(frozen=True)
class AllLinks:
    """All the links between candidate duplicates, as the one partition of the task that chooses among them."""

    key: str
    parts: list[Part]
    sketches: list[SketchFile]  # of all the compared datasets, in order
    borders: list[int]  # the first row of each partition of the source, and the row after the last
    index: int = 0

    @property
    def size(self) -> int:
        """The bytes of the links."""
        return sum(part["bytes"] for part in self.parts)

    def __str__(self) -> str:
        return "the choice of the duplicates"


def choose_duplicates(
    folder: Folder, rule: DuplicateRule, scratch: str, links: AllLinks, memory: TaskMemory, report: ReportProgress
) -> Receipt:
    """Write a part for each partition of the source, which pairs each duplicate with the record that stays for it.

    `scratch` is the run's folder on the driver's disk. A worker on another machine uses its own temporary folder.
    """
    with (
        tempfile.TemporaryDirectory(prefix="tokenmill-", dir=scratch if os.path.isdir(scratch) else None) as local,
        DiskIndex(Path(local)) as index,
        closing(SketchReader(folder, links.sketches, memory)) as reader,
    ):
        chooser = _DuplicateChooser(rule, links.borders[0], reader, index, lambda: report(0, 0))
        pairs = (pairs for part in links.parts for pairs in read_pairs(folder, part))
        blocks = chooser.choose(folder, pairs, links.borders[-1])
        parts = list(_write_by_partition(folder, blocks, links.borders))
    return write_receipt(folder, links.key, (), 0, counts={"conflicts": chooser.conflicts}, parts=parts)


def _write_by_partition(folder: Folder, blocks: Iterator[tuple[int, RowPairs]], borders: list[int]) -> Iterator[Part]:
    block_end, duplicates = 0, np.zeros((0, 2), np.int64)
    for start, end in pairwise(borders):
        with new_sink(folder) as sink:
            while True:
                low, high = np.searchsorted(duplicates[:, 0], [start, end])
                sink.write(duplicates[low:high].tobytes())
                if block_end >= end:
                    break
                block_end, duplicates = next(blocks)
        yield commit_part(folder, sink, ".duplicates")


class _DuplicateChooser:
    """Goes through the linked records, and remembers what became of those that a later one is linked to."""

    def __init__(
        self, rule: DuplicateRule, first_row: int, reader: SketchReader, index: DiskIndex, pulse: Callable[[], None]
    ) -> None:
        self._rule, self._reader, self._heartbeat = rule, reader, pulse
        self._first_row = first_row  # of the source. The rows before it are those of `--against`, which all stay.
        self._execute = index.execute
        # By row: the sketch of a record that stays, or else the row that stays for it.
        self._decisions = index.new_table()
        self.conflicts = 0

    def choose(self, folder: Folder, links: Iterable[RowPairs], rows: int) -> Iterator[tuple[int, RowPairs]]:
        """For each block of rows: where it ends, and its duplicates in order, each with the record that stays."""
        block_rows = BLOCK_LINKS // (2 * most_keys_per_record(self._rule))
        by_record, by_earlier = SpillingPairQueue(folder, block_rows), SpillingPairQueue(folder, block_rows)
        for pairs in links:
            pairs = pairs[pairs[:, 0] >= self._first_row]
            by_record.add(pairs)
            if self._rule.needs_sketches:
                by_earlier.add(stack_pairs(awaited := np.unique(pairs[:, 1]), awaited))
            self._heartbeat()
        for block, start in enumerate(range(0, rows, block_rows)):
            records, earlier = _sort_links(by_record.read_block(block), start)
            if self._rule.needs_sketches:
                is_awaited = np.zeros(block_rows, np.bool_)
                for pairs in by_earlier.read_block(block):
                    is_awaited[pairs[:, 0] - start] = True
                yield start + block_rows, self._choose_in_block(records, earlier, start + np.flatnonzero(is_awaited))
            else:  # a record's earliest link is to the first of its equals
                yield start + block_rows, stack_pairs(records, earlier)[np.diff(records, prepend=-1) > 0]
            self._heartbeat()

    def _choose_in_block(self, records: Ints, earlier: Ints, awaited: Ints) -> RowPairs:
        rows = np.union1d(records, awaited)
        starts, ends = np.searchsorted(records, rows), np.searchsorted(records, rows, "right")
        is_awaited, keepers = np.isin(rows, awaited), np.full(len(rows), -1)
        for number, row in enumerate(map(int, rows)):
            sketch = self._reader.read(row)
            keeper = self._find_kept_original(sketch, earlier[starts[number] : ends[number]].tolist())
            if keeper is not None:
                keepers[number] = keeper
            if is_awaited[number]:
                self._execute(f"INSERT INTO {self._decisions} VALUES (?, ?)", row, sketch if keeper is None else keeper)
            if not number % HEARTBEAT_RECORDS:
                self._heartbeat()
        return stack_pairs(rows, keepers)[keepers >= 0]

    def _find_kept_original(self, sketch: bytes, linked: list[int]) -> int | None:
        """The earliest candidate that a record duplicates. If there is none, count the record's conflict, if any."""
        candidates = {fate if isinstance(fate := self._get_sketch_or_original(row), int) else row for row in linked}
        record, has_conflict = RecordSketch.parse(sketch), False
        for row in sorted(candidates):
            kept = self._get_sketch_or_original(row)
            assert isinstance(kept, bytes)
            verdict = self._rule.compare_sketches(record, RecordSketch.parse(kept), is_against=row < self._first_row)
            if verdict is DuplicateVerdict.DUPLICATE:
                return row
            has_conflict |= verdict is DuplicateVerdict.CONFLICT
        self.conflicts += has_conflict
        return None

    def _get_sketch_or_original(self, row: int) -> bytes | int:
        fate: bytes | int = self._execute(f"SELECT value FROM {self._decisions} WHERE key = ?", row).fetchone()[0]
        return fate


def _sort_links(chunks: Iterable[RowPairs], first_row: int) -> tuple[Ints, Ints]:
    """The distinct links of the block that starts at this row, in order: the records, and the earlier records."""
    packed = [(pairs[:, 0] - first_row) << EARLIER_BITS | pairs[:, 1] for pairs in chunks]
    links = np.sort(np.concatenate([np.zeros(0, np.int64), *packed]))
    links = links[np.diff(links, prepend=-1) > 0]
    return first_row + (links >> EARLIER_BITS), links & (2**EARLIER_BITS - 1)
