"""The same records in each kind of source."""

import csv
import sqlite3
from contextlib import closing

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
from support import write_jsonl

import tokenmill

FORMATS = ["jsonl", "csv", "parquet", "arrow", "sqlite", "query", "memory"]


def write(format, folder, records):
    """Returns what to pass as the input."""
    path = folder / f"in.{format}"
    if format == "memory":
        return records
    if format == "jsonl":
        return write_jsonl(path, records)
    if format == "csv":
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(records[0]))
            writer.writeheader()
            writer.writerows(records)
    elif format in ("parquet", "arrow"):
        (pq.write_table if format == "parquet" else pyarrow.feather.write_feather)(pa.Table.from_pylist(records), path)
    else:
        with closing(sqlite3.connect(path)) as db, db:
            db.execute(f"CREATE TABLE documents ({', '.join(records[0])})")
            marks = ", ".join("?" * len(records[0]))
            db.executemany(f"INSERT INTO documents VALUES ({marks})", [tuple(one.values()) for one in records])
    return tokenmill.sql("SELECT * FROM documents", f"sqlite:///{path}") if format == "query" else path
