"""The reading that some settings need before the first row is written.

**Inferring the schema** runs the first records through the transforms, to learn the types of the kept columns. A
**prescan** reads the input for `--limit`, to find where it ends, and for `--label`, to find the classes. Its receipts
keep both for a rerun.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from operator import itemgetter
from typing import NamedTuple, TypeVar

import orjson
import pyarrow as pa
from pydantic import TypeAdapter

from tokenmill.tasks.common.digest import stable_hash
from tokenmill.tasks.common.memory import ReportProgress, TaskMemory
from tokenmill.tasks.config.settings import non_default_settings
from tokenmill.tasks.dataset.parts import read_json_part, write_part
from tokenmill.tasks.dataset.receipts import PRESCANNED, Receipt, write_receipt
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.pipeline.provenance import ReadingSpec, build_provenance
from tokenmill.tasks.pipeline.reader import LABEL, RecordReader, require_column
from tokenmill.tasks.pipeline.source import LocalSource
from tokenmill.tasks.pipeline.spec import RecordSpec
from tokenmill.tasks.render.labels import LabelEncoder, LabelsSeen, build_label_encoder, scan_labels
from tokenmill.tasks.sources.fingerprints import checking_unchanged
from tokenmill.tasks.sources.partition import BATCH_BYTES, SAMPLE_ROWS, Partition
from tokenmill.tasks.sources.streams import column_types

T = TypeVar("T")

SAMPLED_PARTITIONS = 20  # at most, of those that give a record
PRESCAN_REVISION = 1  # raise it when `LabelsSeen` changes, so that a rerun reads again

_LABELS_SEEN = TypeAdapter(LabelsSeen)


class SchemaSample(NamedTuple):
    """What the start of one partition shows of the columns."""

    spec: RecordSpec  # with the input's columns, if they were not known
    kept_types: dict[str, pa.DataType] | None  # None if no record got through the transforms
    present: tuple[str, ...]  # the columns that its first records have
    records: int
    size: int  # the bytes that were read


def infer_schema(
    spec: RecordSpec, partitions: Iterator[Partition], sample: Callable[[RecordSpec, Partition], SchemaSample]
) -> tuple[RecordSpec, Iterator[Partition]]:
    """Give the spec the columns and types of the first records. Also returns all the partitions again.

    `sample` calls `sample_schema`, here or on a worker. Raises InputError if a named column is in no sample.
    """
    tried: list[Partition] = []
    samples: list[SchemaSample] = []
    left = spec.settings.read.limit
    for partition in partitions:
        tried.append(partition)
        samples.append(sample(spec, replace(partition, limit=left)))
        spec, left = samples[-1].spec, left and left - samples[-1].records
        if left == 0 or _is_enough([one for one in samples if one.kept_types is not None]):
            break
    present = dict.fromkeys(name for one in samples for name in one.present)
    nested = [name for name in spec.request.columns if name.partition(".")[0] in present]
    if present:
        spec.request.require_columns("The collection", dict.fromkeys([*present, *nested]))
    heads = [one.kept_types for one in samples if one.kept_types]
    # A column that is all null here keeps the type that the input gives it.
    unseen = {name: kind for name, kind in spec.kept if all(head[name] == pa.null() for head in heads)}
    return spec.with_kept_types([*heads, unseen]), chain(tried, partitions)


def sample_schema(reader: RecordReader) -> SchemaSample:
    """Read a partition up to the first batch that has a record left after the transforms."""
    spec = reader.spec
    if spec.request.reads_all and not spec.input_columns and (first := next(replace(reader).raw(0), None)):
        spec = spec.for_input([column_types(first.columns)])
    reader = replace(reader, spec=spec)
    batch = next((batch for batch in reader.transformed() if batch.size), None)
    types = column_types({name: require_column(spec, batch, name) for name, _ in spec.kept}) if batch else None
    return SchemaSample(spec, types, reader.first_columns, reader.records, reader.done_bytes)


def _is_enough(samples: Sequence[SchemaSample]) -> bool:
    records, size = sum(one.records for one in samples), sum(one.size for one in samples)
    return records >= SAMPLE_ROWS or size >= BATCH_BYTES // 2 or len(samples) >= SAMPLED_PARTITIONS


def prescan_locally(
    source: LocalSource, partitions: Iterable[Partition]
) -> tuple[list[Partition], LabelEncoder | None]:
    """Prescan in this process, with no receipts. Returns the partitions within `--limit`, and the labels' numbers."""
    settings, seen = source.spec.settings, LabelsSeen()

    def records_in(partition: Partition) -> int:
        nonlocal seen
        records, labels = count_records_and_labels(source.open(partition))
        seen |= labels
        return records

    kept = list(partitions_within_limit(partitions, settings.read.limit, records_in))
    return kept, build_label_encoder(settings, seen) if settings.label_column else None


def partitions_within_limit(
    partitions: Iterable[Partition], limit: int | None, records_in: Callable[[Partition], int]
) -> Iterator[Partition]:
    """The partitions that hold the first `limit` records, or all.

    They are counted one at a time, so that nothing past the limit is read, or can fail the run.
    """
    left = limit
    for partition in partitions:
        limited = replace(partition, limit=left)
        records = records_in(limited)
        if records == left:
            yield limited
            return
        yield partition
        left = left and left - records


def call_with_reader(
    function: Callable[[RecordReader], T],
    spec: RecordSpec,
    partition: Partition,
    memory: TaskMemory,
    report: ReportProgress,
) -> T:
    """The task that calls a function with a reader of a partition."""
    with checking_unchanged(partition):
        return function(RecordReader(partition, spec, memory, on_read=lambda done_bytes: report(done_bytes, 0)))


def count_records_and_labels(reader: RecordReader) -> tuple[int, LabelsSeen]:
    """Read a partition for its number of records and its labels."""
    seen = LabelsSeen()
    if reader.spec.settings.prescans_labels:
        seen = scan_labels(map(itemgetter(LABEL), reader.batches()))
    elif reader.spec.transforms:  # the limit counts the records before them, so the user's code need not run
        for number in range(len(reader.partition.pieces)):
            deque(reader.raw(number), maxlen=0)
    else:
        deque(reader.batches(), maxlen=0)  # this finds a bad record before any work is done
    return reader.records, seen


@dataclass(frozen=True)
class PrescanSpec(ReadingSpec):
    """All that decides a partition's prescan, and the folder that its receipt goes to."""

    records: RecordSpec
    folder: Folder

    def settings_key(self, partition: Partition) -> str:
        """All that the settings contribute to a partition's prescan."""
        return self._shared_settings_key

    @cached_property
    def _shared_settings_key(self) -> str:
        settings = self.records.settings
        read = non_default_settings(settings.read.model_dump(mode="json") | {"on_bad_record": "stop"})
        kept_types = [str(kind) for _, kind in self.records.kept]  # they decide which records are bad
        renderers = settings.renderers | non_default_settings(settings.tuning.model_dump(mode="json"))
        return stable_hash("survey", PRESCAN_REVISION, read, renderers, kept_types, *self.records.identity)


def prescan_partition(spec: PrescanSpec, partition: Partition, memory: TaskMemory, report: ReportProgress) -> Receipt:
    """The task that prescans a partition, and writes its receipt."""
    records, labels = call_with_reader(count_records_and_labels, spec.records, partition, memory, report)
    parts = []
    if spec.records.settings.prescans_labels:
        parts.append(write_part(spec.folder, orjson.dumps(labels, default=sorted), ".labels"))
    key, provenance = spec.receipt_key(partition), build_provenance(spec, partition)
    return write_receipt(spec.folder, key, (), 0, counts={PRESCANNED: records}, parts=parts, provenance=provenance)


def read_labels_seen(folder: Folder, receipt: Receipt) -> LabelsSeen:
    """The labels that a prescan's receipt stands for."""
    [part] = receipt["parts"]
    return _LABELS_SEEN.validate_python(read_json_part(folder, part))
