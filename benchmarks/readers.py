"""Each reader on a file three times the ceiling: its memory, and its speed alone beside pyarrow's own reader.

The whole command runs with `--overflow drop` at a short length, so that it reads and encodes everything but
needs little disk. Give suffixes to run only those.
"""

import csv
import gzip
import io
import json
import sqlite3
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from itertools import chain
from pathlib import Path
from statistics import median
from typing import Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq
from harness import BERT, DATA, Verdicts, both_corpora, documents, fresh, measure, tokenize

from tokenmill.tasks.common.memory import UNLIMITED
from tokenmill.tasks.config.settings import Settings
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.pipeline.reader import RecordReader
from tokenmill.tasks.pipeline.source import open_source

CEILING = 10**9
ROUNDS = 5
COPIES = 17  # of 180 MB
SUFFIXES = ["txt", "jsonl", "json", "csv", "parquet", "arrow", "sqlite", "jsonl.gz"]
PEERS: dict[str, Callable[[Path], Iterable[Any]]] = {
    "jsonl": lambda path: pyarrow.json.open_json(path, pyarrow.json.ReadOptions(False, 2**22)),
    "csv": lambda path: pyarrow.csv.open_csv(
        path,
        pyarrow.csv.ReadOptions(use_threads=False, block_size=2**22),
        pyarrow.csv.ParseOptions(newlines_in_values=True),
    ),
    "parquet": lambda path: pq.ParquetFile(path).iter_batches(use_threads=False),
}


def write(path: Path, texts: list[str], copies: int) -> None:
    suffix, table = path.name.partition(".")[2], pa.table({"text": texts})
    if suffix == "parquet":  # row groups of 900 MB, with a column that nobody wants
        table = pa.concat_tables([table.append_column("unused", table["text"].cast(pa.binary()))] * copies)
        pq.write_table(table, path, row_group_size=5 * len(texts))
    elif suffix == "arrow":
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(pa.concat_tables([table] * copies), 1000)
    elif suffix == "sqlite":
        with closing(sqlite3.connect(path)) as db, db:
            db.execute("CREATE TABLE t (text)")
            db.executemany("INSERT INTO t VALUES (?)", chain.from_iterable(zip(texts) for _ in range(copies)))
    else:
        head, body, tail = text_parts(suffix.partition(".")[0], texts)
        body = gzip.compress(body, 1) if suffix.endswith(".gz") else body
        with path.open("wb") as file:
            file.writelines([head, *[body] * copies])
            if tail:
                file.seek(-1, io.SEEK_END)
                file.write(tail)


def text_parts(format: str, texts: list[str]) -> tuple[bytes, bytes, bytes]:
    """What starts a file, what is repeated, and what replaces its last byte."""
    if format == "txt":
        return b"", "".join(text.replace("\n", " ") + "\n" for text in texts).encode(), b""
    if format == "csv":
        csv.writer(sink := io.StringIO()).writerows(zip(texts))
        return b"text\r\n", sink.getvalue().encode(), b""
    if format == "json":
        return b"[", "".join(json.dumps({"text": t}, ensure_ascii=False, indent=2) + "," for t in texts).encode(), b"]"
    return b"", "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts).encode(), b""


def ours(path: Path) -> Iterable[Any]:
    """Planning included."""
    settings, nowhere = Settings.parse({}), Folder(str(DATA / "out"))
    source = open_source(path, settings, None)
    for partition in source.partitions(settings.run.partition_size, nowhere):
        yield from RecordReader(partition, source.spec, UNLIMITED).batches()


def speeds(readers: list[Callable[[Path], Iterable[Any]]], path: Path, size: int) -> list[float]:
    """The median MB/s of each, when they take turns."""
    rates: list[list[float]] = [[] for _ in readers]
    for _ in range(ROUNDS):
        for reader, its_rates in zip(readers, rates, strict=True):
            started = time.perf_counter()
            for _batch in reader(path):
                pass
            its_rates.append(size / (time.perf_counter() - started) / 1e6)
    return list(map(median, rates))


def main() -> None:
    texts = list(documents(*both_corpora()))
    size = sum(len(text.encode()) for text in texts)
    with Verdicts() as verdict:
        for suffix in sys.argv[1:] or SUFFIXES:
            path = DATA / f"reader.{suffix}"
            path.unlink(missing_ok=True)
            write(path, texts, 1)
            rate, *peer = speeds([ours, PEERS[suffix]] if suffix in PEERS else [ours], path, size)
            if peer:
                verdict(f"{suffix}: {rate / peer[0]:.2f} of pyarrow's {peer[0]:,.0f} MB/s", 2 * rate >= peer[0])
            path.unlink()
            write(path, texts, COPIES)
            flags = ["--tokenizer", BERT, "--max-length", 16, "--overflow", "drop", "--memory", CEILING]
            run = measure(tokenize(path, *flags, "--output", fresh("out")), sample_seconds=0.1)
            path.unlink()
            whole = run.summary["records"] == COPIES * len(texts)
            verdict(
                f"{suffix:<9} {rate:,.0f} MB/s; {COPIES * size / 1e9:.1f} GB of text: {run}",
                whole and run.peak_bytes <= CEILING,
            )


if __name__ == "__main__":
    main()
