"""What a complete dataset is, to us and to other libraries."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import read_rows, word_ids, word_tokenizer, words, write_jsonl

import tokenmill
from tokenmill import InputError
from tokenmill.tasks.dataset import shards
from tokenmill.tasks.dataset.id_pages import LONG_ROW_VALUES
from tokenmill.tasks.io.folder import Folder


def test_the_folder_opens_as_it_is_in_other_libraries(run, lines_file, out, tmp_path):
    import datasets
    import duckdb
    import pandas
    import polars

    data = run(lines_file, partition_size=700, max_length=3, pad=True, emit="labels")
    wanted = [[*word_tokenizer().encode(line).ids, 0] for line in lines_file.read_text().splitlines()]
    assert len(data.files) > 10
    assert data.files == sorted(map(str, out.glob("*.parquet")))
    assert pq.read_table(out).schema.field("input_ids").type == pa.list_(pa.uint16())
    assert pq.read_table(out)["input_ids"].to_pylist() == wanted
    assert [ids.tolist() for ids in pandas.read_parquet(out)["input_ids"]] == wanted
    assert datasets.load_dataset(str(out), cache_dir=tmp_path / "hf")["train"]["input_ids"] == wanted
    assert tokenmill.open(out).to_hf()["input_ids"] == wanted
    assert polars.read_parquet(f"{out}/*.parquet")["input_ids"].to_list() == wanted
    found = duckdb.connect().sql(f"SELECT input_ids, labels FROM '{out}/*.parquet'").fetchall()
    assert found == [(ids, [*ids[:2], -100]) for ids in wanted]


def test_the_manifest_accounts_for_every_shard_and_record(run, tmp_path, out):
    path = tmp_path / "in.txt"
    path.write_bytes(f"{words(5)}\n\n".encode() + b"\xff\nw1\n")
    with pytest.warns(UserWarning, match="Skipped 1 bad record, listed in"):
        data = run(path, max_length=3, on_bad_record="skip", partition_size=1)
    counts = {"records": 4, "rows": 2, "tokens": 4, "truncated_tokens": 2, "skipped": {"empty": 1, "bad_record": 1}}
    assert data.summary.items() >= counts.items()
    assert tokenmill.open(out).summary == data.summary
    manifest = json.loads((out / ".tokenmill/manifest.json").read_text())
    assert (manifest["format_version"], manifest["inputs"][0]["path"]) == (1, str(path))
    assert [(shard["rows"], shard["tokens"]) for shard in manifest["shards"]] == [(1, 3), (1, 1)]
    assert [shard["sha256"] for shard in manifest["shards"]] == [
        hashlib.sha256(Path(file).read_bytes()).hexdigest() for file in data.files
    ]
    listed = json.loads((out / ".tokenmill/skipped.jsonl").read_text())
    assert listed == {"file": str(path), "position": "line 3 (byte 16)", "reason": "'text' is not valid UTF-8"}


@pytest.mark.parametrize("size", [1, 1000])
def test_too_many_bad_records_stop_the_run(run, tmp_path, size):
    path = write_jsonl(tmp_path / "in.jsonl", [{"text": [1]}] * 4)
    with pytest.raises(InputError, match=r"More than 3 records are bad.*`max_bad_records`"):
        run(path, on_bad_record="skip", max_bad_records=3, partition_size=size)


def test_a_dataset_with_no_rows_still_has_its_columns(run, tmp_path, out):
    (tmp_path / "in.txt").write_text("\n")
    for _ in range(2):
        with pytest.warns(UserWarning, match="no rows"):
            data = run(tmp_path / "in.txt", emit="length")
        assert pq.read_table(out).column_names == data.to_hf().column_names == ["input_ids", "length"]
        assert len(data) == 0


@pytest.mark.parametrize(("limit", "size"), [(1, 1000), (25, 30), (30, 30), (30, 10_000)])
def test_a_limit_takes_the_first_records_and_looks_no_further(run, tmp_path, limit, size):
    path = tmp_path / "in.txt"
    path.write_bytes("".join(f"w{n}\n" for n in range(30)).encode() + b"\xff")
    data = run(path, limit=limit, partition_size=size)
    assert [row["input_ids"] for row in read_rows(data)] == [word_ids(n, n + 1) for n in range(limit)]


def test_a_limit_ends_an_endless_iterator(run):
    assert len(run(iter(lambda: "w1", None), limit=5, partition_size="1MB")) == 5


def test_a_long_partition_gives_several_shards_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "ROW_GROUP_BYTES", 1)
    batches = [(pa.record_batch({"n": [[n]]}), 1) for n in range(60)]
    written = shards.write_shards(Folder(str(tmp_path)), 0, batches[0][0].schema, batches, 300)
    assert len(written) > 3
    assert sum(shard["tokens"] for shard in written) == 60
    assert pq.read_table(tmp_path)["n"].to_pylist() == [[n] for n in range(60)]


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
def test_a_very_long_row_spans_pages_that_every_reader_joins(tmp_path, dtype):
    import duckdb
    import polars

    ids = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, LONG_ROW_VALUES + 12_345, dtype)
    rows = [ids[:3], ids, ids[:2]]
    table = pa.table(
        {
            "before": [{"a": 1, "b": "x"}, {"a": 2, "b": None}, None],
            "input_ids": pa.array(rows, pa.list_(pa.type_for_alias(dtype))),
            "labels": pa.array([-(row % 101).astype(np.int32) for row in rows], pa.list_(pa.int32())),
            "attention_mask": pa.array([np.ones(len(row), np.int8) for row in rows], pa.list_(pa.int8())),
            **{f"after {n}": ["p", "q", "r"] for n in range(15)},
        }
    )
    batches = [(batch, 1) for batch in table.to_batches(1)]
    assert [shard["rows"] for shard in shards.write_shards(Folder(str(tmp_path)), 0, table.schema, batches, 10**9)] == [
        1
    ] * 3
    assert pq.read_table(tmp_path).equals(table)
    assert polars.read_parquet(f"{tmp_path}/*.parquet").equals(polars.from_arrow(table))
    assert pa.table(duckdb.connect().sql(f"FROM '{tmp_path}/*.parquet'")).cast(table.schema).equals(table)
