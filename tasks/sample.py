"""The sample behind `--dry-run`."""

import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from tokenizers import Tokenizer

from tokenmill.tasks.arrays import Ints
from tokenmill.tasks.encode.encoder import Encoder
from tokenmill.tasks.encode.load import TOKENIZER_FILE
from tokenmill.tasks.errors import InputError
from tokenmill.tasks.read.partition import Partition
from tokenmill.tasks.read.records import RecordReader
from tokenmill.tasks.room import OutOfRoom, Room
from tokenmill.tasks.store.folder import Folder
from tokenmill.tasks.store.receipts import total
from tokenmill.tasks.store.rows import decoded_rows
from tokenmill.tasks.store.shards import RECORD, write_shards
from tokenmill.tasks.tokenize import Job, Mill

SHOWN_ROWS = 3
PERCENTILES = (0, 50, 90, 99, 100)


def sample_partitions(job: Job, partitions: Sequence[Partition], scratch: Path, room: Room) -> dict[str, Any]:
    """Run the first batch of each partition through the real stages, into a folder that is thrown away."""
    saved = (scratch / TOKENIZER_FILE).read_bytes()
    encoder = Encoder(saved, job.tokenizer.engine, split_special=job.tokenizer.split_special)
    encoder.encode(pa.array(["loads the kernels"]))
    counts, skipped, lengths, shown = [], [], list[Ints]([np.empty(0, np.int64)]), list[pa.RecordBatch]()

    def show(item: tuple[pa.RecordBatch, int]) -> tuple[pa.RecordBatch, int]:
        if sum(map(len, shown)) < SHOWN_ROWS:
            shown.append(item[0].slice(0, SHOWN_ROWS).drop_columns(RECORD))
        return item

    with tempfile.TemporaryDirectory(dir=scratch) as output:
        for partition in partitions:
            try:
                reader = RecordReader(partition, job.request, room, job.settings.run.max_bad_records)
                next(reader.batches(), None)
                started = time.perf_counter()
                first = replace(partition, limit=reader.records or None)
                reader = RecordReader(first, job.request, room, job.settings.run.max_bad_records)
                mill = Mill(job, encoder, reader, room, lengths.append)
                shards = write_shards(
                    Folder(output), partition.index, job.schema, map(show, mill.rows()), job.shard_bytes
                )
            except OutOfRoom as lack:
                raise InputError(
                    f"The memory is too small to sample {lack.what} in {partition}. Raise --memory."
                ) from None
            costs = {"output_bytes": sum(shard["bytes"] for shard in shards), "input_bytes": reader.done_bytes}
            counts.append(mill.totals() | costs | {"microseconds": int((time.perf_counter() - started) * 1e6)})
            skipped.append(mill.skipped())
    all_lengths = np.concatenate(lengths)
    spread = np.percentile(all_lengths, PERCENTILES, method="nearest").tolist() if len(all_lengths) else []
    return {
        **total(counts),
        "skipped": total(skipped),
        "length_percentiles": dict(zip(map(str, PERCENTILES), spread, strict=False)),
        "first_rows": decoded_rows(shown, SHOWN_ROWS, Tokenizer.from_buffer(saved)),
    }
