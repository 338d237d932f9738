"""The task of `clean`: take one partition through the first three stages, and write its text as shards."""

import json
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa

from tokenmill.tasks.common.arrays import string_buffers
from tokenmill.tasks.common.memory import ReportProgress, TaskMemory
from tokenmill.tasks.common.units import format_bytes
from tokenmill.tasks.config.settings import comparable_settings
from tokenmill.tasks.dataset.receipts import Receipt
from tokenmill.tasks.dataset.shards import write_shards
from tokenmill.tasks.dataset.text import TEXT, build_text_rows
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.pipeline.dropped import WRITING_COST
from tokenmill.tasks.pipeline.provenance import ReadingSpec, read_for_receipt
from tokenmill.tasks.pipeline.reader import RENDERED, kept_column_name
from tokenmill.tasks.pipeline.spec import RecordSpec
from tokenmill.tasks.sources.partition import Partition


@dataclass(frozen=True)
class CleanSpec(ReadingSpec):
    """All that decides a partition's rows. It is small, and is sent with each task."""

    records: RecordSpec

    @property
    def schema(self) -> pa.Schema:
        """The columns of the rows."""
        return pa.schema([TEXT, *self.records.kept])

    def settings_key(self, partition: Partition) -> str:
        """All that the settings contribute to a partition's rows."""
        return self._shared_settings_key

    @cached_property
    def _shared_settings_key(self) -> str:
        settings = comparable_settings(self.records.settings.recorded() | {"on_bad_record": "stop"})
        return json.dumps([settings, list(map(str, self.schema.types)), *self.records.identity], sort_keys=True)


def clean_partition(
    spec: CleanSpec, folder: Folder, partition: Partition, memory: TaskMemory, report: ReportProgress
) -> Receipt:
    """Write the partition's shards to `folder`, and then its receipt."""
    counts = Counter[str]()

    def to_rows(records: pa.RecordBatch) -> tuple[pa.RecordBatch, int]:
        texts = records[f"{RENDERED}0"]
        memory.require(records.nbytes * WRITING_COST, f"a record of {format_bytes(records.nbytes)}")
        counts.update(rows=len(records), text_bytes=len(string_buffers(texts)[0]))
        kept = {name: records[kept_column_name(name)] for name, _ in spec.records.kept}
        return build_text_rows(texts, kept, *reading.reader.find_places(records)), 0

    with read_for_receipt(spec, folder, partition, memory, report) as reading:
        rows = map(to_rows, filter(len, reading.reader.batches()))
        shards = write_shards(folder, partition.index, spec.schema, rows, 2 * spec.records.settings.run.partition_size)
    return reading.write_receipt(counts, shards=shards)
