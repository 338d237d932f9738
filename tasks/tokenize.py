"""The task of `tokenize`: take one partition through all six stages, a bounded batch at a time."""

from functools import partial
from itertools import starmap

import pyarrow as pa

from tokenmill.tasks.common.memory import OutOfMemory, ReportProgress, TaskMemory
from tokenmill.tasks.dataset.manifest import read_tokenizer_json
from tokenmill.tasks.dataset.receipts import Receipt
from tokenmill.tasks.dataset.shards import write_shards
from tokenmill.tasks.encode.batch import get_cached_encoder
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.pipeline.provenance import read_for_receipt
from tokenmill.tasks.pipeline.rows import CountedRows, RowPipeline, TokenizeSpec
from tokenmill.tasks.sources.partition import Partition


def tokenize_partition(
    spec: TokenizeSpec, folder: Folder, partition: Partition, memory: TaskMemory, report: ReportProgress
) -> Receipt:
    """Write the partition's shards to `folder`, and then its receipt."""
    encoder = get_cached_encoder(spec.tokenizer, partial(read_tokenizer_json, folder), memory)

    def report_bytes(done_bytes: int, _: int = 0) -> None:
        report(done_bytes, pipeline.counts["tokens"])

    def reported(batch: pa.RecordBatch, tokens: int) -> CountedRows:
        report_bytes(reading.reader.done_bytes)
        return batch, tokens

    with read_for_receipt(spec, folder, partition, memory, report_bytes) as reading:
        pipeline = RowPipeline(spec, encoder, reading.reader)
        rows = starmap(reported, pipeline.rows())
        try:
            shards = write_shards(folder, partition.index, spec.schema, rows, spec.shard_bytes)
        except OutOfMemory as lack:
            raise pipeline.with_row_memory(lack) from None
    return reading.write_receipt(pipeline.totals(), skipped=pipeline.skipped(), shards=shards)
