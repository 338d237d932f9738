"""What each Parquet encoding of the ids costs in size and in CPU time, as ratios to BYTE_STREAM_SPLIT.

It also measures the memory in which pyarrow and tokenmill write one very long row.
"""

import os
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from multiprocessing import get_context
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import BERT, GPT2, Verdicts, corpus, documents

import tokenmill
from tokenmill.tasks.common.arrays import cell_sizes, split_by_weight
from tokenmill.tasks.dataset.parquet_file import write_long_row
from tokenmill.tasks.dataset.shards import ROW_GROUP_BYTES, parquet_options

PATH = "input_ids.list.element"
EVERY = 3  # which documents are taken
REPEATS = 3
LONG_ROW_TOKENS = 50_000_000
SCHEMA = pa.schema({"input_ids": pa.list_(pa.uint16())})
PLAIN = parquet_options(SCHEMA)
ENCODINGS = {
    "BYTE_STREAM_SPLIT": PLAIN | {"column_encoding": {PATH: "BYTE_STREAM_SPLIT"}},
    "plain": PLAIN,
    "plain, zstd level 3": PLAIN | {"compression_level": 3},
    "dictionary": PLAIN | {"use_dictionary": True},
    "dictionary, zstd level 3": PLAIN | {"use_dictionary": True, "compression_level": 3},
    "DELTA_BINARY_PACKED": PLAIN | {"column_encoding": {PATH: "DELTA_BINARY_PACKED"}},
}


class Cost(NamedTuple):
    size: int
    write_seconds: float
    read_seconds: float


def least_cpu_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(REPEATS):
        started = time.process_time()
        work()
        times.append(time.process_time() - started)
    return min(times)


def cost_of(table: pa.Table, options: dict[str, Any]) -> Cost:
    groups = split_by_weight(cell_sizes(table["input_ids"].combine_chunks()), ROW_GROUP_BYTES)

    def write() -> pa.Buffer:
        sink = pa.BufferOutputStream()
        with pq.ParquetWriter(sink, table.schema, **options) as writer:
            for start, end in groups:
                writer.write_table(table.slice(start, end - start))
        return sink.getvalue()

    file = write()

    def read() -> None:
        parquet = pq.ParquetFile(pa.BufferReader(file))
        for number in range(parquet.num_row_groups):
            parquet.read_row_group(number, use_threads=False)

    return Cost(file.size, least_cpu_seconds(write), least_cpu_seconds(read))


def long_row_bytes(writer: str) -> float:
    """By how many bytes a token this process's peak grows while it writes a long row."""
    ids = np.random.default_rng(0).integers(0, 50_000, LONG_ROW_TOKENS, np.uint16)
    row = pa.table({"input_ids": pa.ListArray.from_arrays(pa.array([0, len(ids)], pa.int32()), ids)})
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with open(os.devnull, "wb") as file:
        if writer == "pyarrow":
            pq.write_table(row, file, data_page_size=2**16, write_batch_size=1024, **parquet_options(row.schema))
        else:
            write_long_row(file.write, row)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / len(ids)


def main() -> None:
    with Verdicts() as verdict:
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh_processes:
            theirs, ours = fresh_processes.map(long_row_bytes, ["pyarrow", "tokenmill"])
        verdict(f"a long row takes {ours:.2f} bytes a token to write, and {theirs:.1f} with pyarrow", ours < 1 < theirs)
        for corpus_name, tokenizer in (("prose", GPT2), ("multilingual", BERT)):
            texts = list(islice(documents(corpus(corpus_name)), 0, None, EVERY))
            table = pa.table({"input_ids": tokenmill.Encoder(tokenizer).encode(texts)})
            tokens = len(table["input_ids"].combine_chunks().flatten())
            costs = {name: cost_of(table, options) for name, options in ENCODINGS.items()}
            print(f"{corpus_name}, {tokenizer}: {tokens:,} tokens. Size, writing and reading:")
            for name, cost in costs.items():
                ratios = " ".join(f"{ratio:5.2f}" for ratio in np.divide(cost, costs["BYTE_STREAM_SPLIT"]))
                speed = f"{tokens / cost.write_seconds / 1e6:.0f} million tokens/s"
                print(f"  {name:25} {ratios}   {cost.size / tokens:.2f} bytes a token, written at {speed}")
            verdict(
                "shards are at most 1.5 times as large", costs["plain"].size <= 1.5 * costs["BYTE_STREAM_SPLIT"].size
            )


if __name__ == "__main__":
    main()
