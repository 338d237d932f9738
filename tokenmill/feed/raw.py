"""Raw input as a stream reads it: with no cluster and no folder, in portions that can be dealt out and shuffled."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple

import pyarrow as pa

from tokenmill.flows.source import open_source
from tokenmill.tasks.errors import InputError
from tokenmill.tasks.files import File, naming
from tokenmill.tasks.read import spool
from tokenmill.tasks.read.labels import Labels, LabelsSeen, labels_of, labels_seen
from tokenmill.tasks.read.memory import MEMORY, read_memory
from tokenmill.tasks.read.partition import Partition, Piece, Rows
from tokenmill.tasks.read.plan import plan_files
from tokenmill.tasks.read.records import RecordReader
from tokenmill.tasks.read.typed import LABEL
from tokenmill.tasks.room import UNLIMITED
from tokenmill.tasks.settings import Settings
from tokenmill.tasks.store.receipts import digest_of
from tokenmill.tasks.units import MB, plural

# Small, so that a shuffled block mixes many places. A larger corpus gets larger ones, to bound their list.
PARTITION_BYTES, MOST_PARTITIONS = 2 * MB, 20_000
PARTITIONS_A_HAND = 8  # with fewer, one more or less is too uneven a share
HASHED_FILES, HASHED_BYTES = 8, 65_536
IN_MEMORY = Partition(0, (Piece(File(MEMORY, MEMORY, 0, "", spool.FORMAT, ""), 0),))


class Portion(NamedTuple):
    """Every `stride`-th record of a partition."""

    partition: Partition
    offset: int = 0
    stride: int = 1


class RawInput:
    def __init__(self, source: Any, settings: Settings) -> None:
        self._most_bad = settings.run.max_bad_records
        opened = open_source(source, settings, None)
        self.request, self.files, self.notes, self.size = opened.request, opened.files, opened.notes, opened.size or 0
        self._data = None if self.files else source
        # Checking the columns has begun an iterator. Anything else is read anew for each pass.
        self._begun = opened.rows if isinstance(source, Iterator) else None
        self._plan: list[Partition] | None = None if self.files else [replace(IN_MEMORY, limit=settings.read.limit)]
        self.identity = _identity_of(self.files, source)
        self.labels: Labels | None = None
        if settings.read.label and self._begun:
            raise InputError(
                "label= reads the input twice, to find the classes, and an iterator allows once. Pass a table."
            )
        if settings.read.label or (settings.read.limit and self.files):
            self._survey()

    def partitions(self) -> Iterator[Partition]:
        """Planned as they are asked for, the first time."""
        if self._plan is not None:
            yield from self._plan
            return
        plan = []
        for partition in plan_files(
            self.files, self.request, max(PARTITION_BYTES, self.size // MOST_PARTITIONS), roughly=True
        ):
            plan.append(partition)
            yield partition
        self._plan = plan

    def reader(self, partition: Partition) -> RecordReader:
        return RecordReader(partition, self.request, UNLIMITED, self._most_bad, None if self.files else self._rows())

    def _rows(self) -> Iterator[Rows]:
        rows, self._begun = self._begun, None
        return rows or read_memory(self._data, self.request)[1]

    def _survey(self) -> None:
        """Find the classes, and the partitions that hold the first `limit` records."""
        label, left, seen, plan = self.request.settings.label, self.request.settings.limit, LabelsSeen(), []
        for partition in self.partitions():
            plan.append(replace(partition, limit=left))
            reader = self.reader(plan[-1])
            seen |= labels_seen(batch[LABEL] if label else pa.array([], pa.string()) for batch in reader.batches())
            if left and not (left := left - reader.records):
                break
        self._plan, self.labels = plan, labels_of(label, seen) if label else None
        self.size = sum(partition.size for partition in plan)


def _identity_of(files: list[File], source: Any) -> str:
    """Not by the time of a file, so that a copy on another machine is the same input."""
    if not files:
        column = next(iter(source.values())) if isinstance(source, Mapping) else source
        return f"{plural(len(column), 'record')} in memory" if isinstance(column, Sized) else "an iterator"
    heads = []
    for file in files[:: len(files) // HASHED_FILES + 1]:
        with naming(file.url), file.open(HASHED_BYTES) as handle:
            heads.append(handle.read(HASHED_BYTES))
    return f"{plural(len(files), 'file')} ({digest_of([(file.name, file.size) for file in files], heads)[:16]})"


def dealt(portions: Iterable[Portion], hand: int, hands: int, size: float) -> Iterator[Portion]:
    """One of several even shares: whole portions if there are enough, and else some records of each."""
    portions = iter(portions)
    first = list(islice(portions, PARTITIONS_A_HAND * hands if hands > 1 else 0))
    is_fine = all(portion.partition.size / portion.stride <= size / hands / 4 for portion in first)
    if hands == 1 or (len(first) == PARTITIONS_A_HAND * hands and is_fine):
        return islice(chain(first, portions), hand, None, hands)
    return (
        Portion(partition, offset + hand * stride, stride * hands)
        for partition, offset, stride in chain(first, portions)
    )
