"""`read_with.py READER RESULT FOLDER...` saves each folder's columns and rows, as that reader sees them, as JSON.

It runs in the reader's own environment, where tokenmill is not installed.
"""

import json
import os
import sys
import tempfile
from pathlib import Path


def with_spark(folder):
    from pyspark.sql import SparkSession

    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    os.environ["PYSPARK_PYTHON"] = sys.executable
    builder = SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false")
    builder = builder.config("spark.driver.host", "127.0.0.1").config("spark.driver.bindAddress", "127.0.0.1")
    frame = builder.config("spark.sql.warehouse.dir", tempfile.gettempdir()).getOrCreate().read.parquet(folder)
    rows = frame.orderBy("_metadata.file_name", "_metadata.row_index").collect()
    return frame.columns, [row.asDict() for row in rows]


def with_fastparquet(folder):
    import fastparquet

    frame = fastparquet.ParquetFile(sorted(map(str, Path(folder).glob("*.parquet")))).to_pandas()
    return list(frame.columns), frame.to_dict("records")


def with_pyarrow(folder):
    import pyarrow.parquet

    table = pyarrow.parquet.read_table(folder)
    return table.column_names, table.to_pylist()


def with_duckdb(folder):
    import duckdb

    relation = duckdb.sql(f"FROM '{folder}/*.parquet'")
    return relation.columns, [dict(zip(relation.columns, row, strict=True)) for row in relation.fetchall()]


def with_polars(folder):
    import polars

    frame = polars.read_parquet(f"{folder}/*.parquet")
    return frame.columns, frame.to_dicts()


def with_datasets(folder):
    import datasets

    is_empty = Path(folder).name == "empty"  # `datasets` opens a folder with no rows only as a stream
    with tempfile.TemporaryDirectory() as cache:
        data = datasets.load_dataset(folder, split="train", cache_dir=cache, streaming=is_empty)
        return data.column_names, list(data)


if __name__ == "__main__":
    reader, result, *folders = sys.argv[1:]
    found = {folder: globals()[f"with_{reader}"](folder) for folder in folders}
    Path(result).write_text(json.dumps(found, default=lambda number: number.tolist()))
