"""The passes that some settings need before the first row is written.

A **probe** runs the first records through the transforms, to learn the types of the kept columns. A **survey** reads
the input for `--limit`, to find where it ends, and for `--label`, to find the classes.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain
from operator import itemgetter
from typing import NamedTuple, Protocol, TypeVar

import pyarrow as pa

from tokenmill.tasks.memory import ReportProgress, TaskMemory
from tokenmill.tasks.pipeline.convert import LABEL, cells_of
from tokenmill.tasks.pipeline.reader import RecordReader
from tokenmill.tasks.pipeline.spec import RecordSpec
from tokenmill.tasks.render.labels import Labels, LabelsSeen, labels_of, labels_seen
from tokenmill.tasks.sources.partition import Partition
from tokenmill.tasks.sources.stamps import unchanged
from tokenmill.tasks.sources.streams import column_types

T = TypeVar("T")


class RunReaders(Protocol):
    """Calls a function on a reader of each partition: on the workers for a flow, and in this process for `stream`."""

    def __call__(
        self, function: Callable[[RecordReader], T], spec: RecordSpec, partitions: Iterable[Partition]
    ) -> Iterator[tuple[Partition, T]]:
        """Each partition with its result, in any order."""


class Survey(NamedTuple):
    """The partitions that hold the first `--limit` records, and the numbers that their labels become."""

    partitions: list[Partition]
    labels: Labels | None


def probe(spec: RecordSpec, partitions: Iterator[Partition], run: RunReaders) -> tuple[RecordSpec, Iterator[Partition]]:
    """The spec as the first good record makes it, and all the partitions again."""
    tried = []
    for partition in partitions:
        tried.append(partition)
        [(_, probed)] = run(probe_reader, spec, [replace(partition, limit=spec.settings.read.limit)])
        if probed:
            return probed, chain(tried, partitions)
    return spec, iter(tried)


def survey(spec: RecordSpec, partitions: Iterable[Partition], run: RunReaders) -> Survey:
    """Read the input for `--limit` or `--label`."""
    settings = spec.settings.read
    seen = LabelsSeen()
    kept = []
    if left := settings.limit:
        # One at a time, so that nothing past the limit is read, or can fail the run.
        for partition in partitions:
            limited = replace(partition, limit=left)
            [(_, (records, labels))] = run(_survey_reader, spec, [limited])
            kept.append(limited if records == left else partition)
            seen |= labels
            left -= records
            if not left:
                break
    else:
        for partition, (_, labels) in run(_survey_reader, spec, partitions):
            kept.append(partition)
            seen |= labels
        kept.sort(key=lambda partition: partition.index)
    return Survey(kept, labels_of(settings.label, seen) if settings.label else None)


def with_reader(
    function: Callable[[RecordReader], T],
    spec: RecordSpec,
    partition: Partition,
    memory: TaskMemory,
    report: ReportProgress,
) -> T:
    """The task that a `RunReaders` gives to a worker."""
    with unchanged(partition):
        return function(RecordReader(partition, spec, memory, on_read=lambda done_bytes: report(done_bytes, 0)))


def probe_reader(reader: RecordReader) -> RecordSpec | None:
    """The spec with its kept columns typed by the first transformed batch. None if no record gets that far."""
    spec = reader.spec
    if spec.request.reads_all and not spec.input_columns:
        first = next(replace(reader).raw(0), None)
        spec = spec.for_input([column_types(first.columns)] if first else [])
    for batch in replace(reader, spec=spec).transformed():
        if batch.size:
            types = column_types({name: cells_of(spec, batch, name) for name, _ in spec.kept})
            # A column that is all null here keeps the type that the input gives it.
            return spec.with_kept_types([dict(spec.kept) | {n: t for n, t in types.items() if t != pa.null()}])
    return None


def _survey_reader(reader: RecordReader) -> tuple[int, LabelsSeen]:
    seen = LabelsSeen()
    if reader.spec.settings.read.label:
        seen = labels_seen(map(itemgetter(LABEL), reader.batches()))
    elif reader.spec.transforms:  # the limit counts the records before them, so the user's code need not run
        for number in range(len(reader.partition.pieces)):
            deque(reader.raw(number), maxlen=0)
    else:
        deque(reader.batches(), maxlen=0)  # this finds a bad record while an old output is still whole
    return reader.records, seen
