"""The task of `--dry-run`: a sample of the input, taken through the real stages."""

import os
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from tokenizers import Tokenizer

from tokenmill.tasks.common.arrays import Ints
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.memory import UNLIMITED, OutOfMemory, TaskMemory
from tokenmill.tasks.dataset.decode import RowDecoder
from tokenmill.tasks.dataset.receipts import sum_counts
from tokenmill.tasks.dataset.shards import write_shards
from tokenmill.tasks.encode.batch import BatchEncoder, get_cached_encoder
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.pipeline.prescan import infer_schema, sample_schema
from tokenmill.tasks.pipeline.reader import LABEL, RecordReader
from tokenmill.tasks.pipeline.rows import CountedRows, RowPipeline, TokenizeSpec
from tokenmill.tasks.render.answers import FORMAT_COUNTS, check_formats_not_mixed
from tokenmill.tasks.render.labels import build_label_encoder, scan_labels
from tokenmill.tasks.shape.columns import Objective, describe_columns
from tokenmill.tasks.sources.partition import Partition

SHOWN_ROWS = 3
PERCENTILES = (0, 50, 90, 99, 100)


def sample_partitions(
    spec: TokenizeSpec,
    tokenizer_json: bytes,
    needs_schema_sample: bool,
    partitions: Sequence[Partition],
    memory: TaskMemory,
) -> dict[str, Any]:
    """Run the first batch of each partition into a folder that is thrown away, and describe the rows."""
    encoder = get_cached_encoder(spec.tokenizer, lambda: tokenizer_json, memory)
    if not spec.records.renderer.gives_ids:
        BatchEncoder(spec.tokenizer, encoder, memory, Counter()).encode(pa.array(["loads the kernels"]))
    if needs_schema_sample:
        inferred, _ = infer_schema(
            spec.records, iter(partitions), lambda records, one: sample_schema(RecordReader(one, records, UNLIMITED))
        )
        spec = replace(spec, records=inferred)
    # Rows of word labels cannot be made without numbers, so the sample's classes serve.
    if spec.layout.objective is Objective.WORD_LABELS:
        firsts = (next(RecordReader(partition, spec.records, memory).batches(), None) for partition in partitions)
        seen = scan_labels(batch[LABEL] for batch in firsts if batch)
        spec = replace(spec, labels=build_label_encoder(spec.records.settings, seen))
    counts, skipped = [], []
    lengths: list[Ints] = [np.empty(0, np.int64)]
    shown: list[pa.RecordBatch] = []

    def show(rows: CountedRows) -> CountedRows:
        if sum(map(len, shown)) < SHOWN_ROWS:
            shown.append(rows[0].slice(0, SHOWN_ROWS).select(spec.schema.names))
        return rows

    with tempfile.TemporaryDirectory(prefix="tokenmill-", dir=_spill_dir(spec)) as output:
        for partition in partitions:
            try:
                first_batch = _limit_to_first_batch(RecordReader(partition, spec.records, memory))
                started = time.perf_counter()
                pipeline = RowPipeline(spec, encoder, RecordReader(first_batch, spec.records, memory), lengths.append)
                rows = map(show, pipeline.rows())
                shards = write_shards(Folder(output), partition.index, spec.schema, rows, spec.shard_bytes)
            except OutOfMemory as lack:
                raise InputError(
                    f"The memory is too small to sample {lack.what} in {partition}.", "Raise --memory."
                ) from None
            costs = {
                "output_bytes": sum(shard["bytes"] for shard in shards),
                "input_bytes": pipeline.reader.done_bytes,
                "microseconds": int((time.perf_counter() - started) * 1e6),
            }
            counts.append(pipeline.totals() | costs)
            skipped.append(pipeline.skipped())
    sums = sum_counts(counts)
    check_formats_not_mixed(sums)
    all_lengths = np.concatenate(lengths)
    percentiles = np.percentile(all_lengths, PERCENTILES, method="nearest").tolist() if len(all_lengths) else []
    columns = describe_columns(spec.schema, [name for name, _ in spec.records.kept], spec.layout.objective)
    classes = spec.labels.classes if spec.labels else None
    decoder = RowDecoder(Tokenizer.from_buffer(tokenizer_json), columns, spec.layout.objective, classes)
    return {
        **{name: count for name, count in sums.items() if name not in FORMAT_COUNTS},
        "skipped": sum_counts(skipped),
        "length_percentiles": dict(zip(map(str, PERCENTILES), percentiles, strict=False)),
        "first_rows": decoder.rows(shown, SHOWN_ROWS),
    }


def _spill_dir(spec: TokenizeSpec) -> str | None:
    """A worker on another machine may not have that folder."""
    folder = spec.records.settings.run.spill_dir
    return folder if folder and os.path.isdir(folder) else None


def _limit_to_first_batch(reader: RecordReader) -> Partition:
    """The reader's partition, limited to the records that give its first batch."""
    next(reader.batches(), None)
    return replace(reader.partition, limit=reader.records or None)
