"""One large file that can only be read from its start is split all the same."""

import csv
import gzip
import io
import json
import sqlite3
from contextlib import closing

import pytest
from support import read_rows, shard_bytes, word_tokenizer

from tokenmill import InputError
from tokenmill.tasks.sources.formats import sqlite

TEXTS = [" ".join(f"w{(row * 7 + word) % 50}" for word in range(row % 9 + 1)) for row in range(600)]
WANTED = [word_tokenizer().encode(text).ids for text in TEXTS]


def as_csv():
    csv.writer(sink := io.StringIO()).writerows(
        [["id", "text"], *((n, t.replace(" ", "\n")) for n, t in enumerate(TEXTS))]
    )
    return sink.getvalue()


CONTENTS = {
    "txt": "\n".join(TEXTS),
    "jsonl": "".join(json.dumps({"text": text}) + "\n" for text in TEXTS),
    "json": json.dumps([{"text": text} for text in TEXTS], indent=1) + "\n\n",
    "csv": as_csv(),
}


def ids_of(data):
    return [row["input_ids"] for row in read_rows(data)]


@pytest.mark.parametrize("suffix", CONTENTS)
@pytest.mark.parametrize(
    "encode", [lambda text: gzip.compress(text.encode("utf-8-sig")), lambda text: text.encode("utf-16")]
)
def test_a_compressed_or_utf16_file_is_split_and_resumed(run, tmp_path, out, suffix, encode):
    (path := tmp_path / f"in.{suffix}").write_bytes(encode(CONTENTS[suffix]))
    data = run(path, partition_size=2000)
    assert ids_of(data) == WANTED
    assert data.summary["partitions"] > 5
    assert data.summary["input_bytes"] == path.stat().st_size
    whole = shard_bytes(out)
    min(out.glob("*.parquet")).unlink()
    assert run(path, partition_size=2000).summary["partitions_reused"] == data.summary["partitions"] - 1
    assert shard_bytes(out) == whole
    assert not (out / ".tokenmill/tmp").exists()


def test_a_bad_record_is_named_by_its_place_in_the_whole_file(run, tmp_path):
    (path := tmp_path / "in.jsonl.gz").write_bytes(gzip.compress(f"{CONTENTS['jsonl']}oops\n".encode()))
    with pytest.raises(InputError, match=rf"line 601 \(byte {len(CONTENTS['jsonl'])}\)"):
        run(path, partition_size=2000)


def test_a_survey_keeps_the_extracts_for_the_main_pass(run, tmp_path):
    (path := tmp_path / "in.csv.gz").write_bytes(gzip.compress(CONTENTS["csv"].encode()))
    rows = read_rows(run(path, partition_size=2000, label="id", limit=500))
    assert rows == [{"input_ids": ids, "labels": number} for number, ids in enumerate(WANTED[:500])]


def test_one_of_several_compressed_files_stays_whole(run, tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.txt.gz").write_bytes(gzip.compress(CONTENTS["txt"].encode()))
    assert run(str(tmp_path / "*.gz"), partition_size=200).summary["partitions"] == 2


@pytest.mark.parametrize("longest_cell", [None, 10_000])
def test_a_query_is_split_even_past_a_cell_that_the_driver_may_not_hold(run, tmp_path, monkeypatch, longest_cell):
    with closing(sqlite3.connect(path := tmp_path / "in.db")) as db, db:
        db.execute("CREATE TABLE t (text)")
        db.executemany("INSERT INTO t VALUES (?)", zip([*TEXTS[:400], TEXTS[400] + " " * 20_000, *TEXTS[401:]]))
    monkeypatch.setattr(sqlite, "BATCH_ROWS", 100)
    if longest_cell:
        monkeypatch.setattr(sqlite, "WORKING_BYTES", longest_cell * sqlite.COST)
    settings = {"query": "SELECT text FROM t", "partition_size": 500}
    data = run(path, **settings)
    assert ids_of(data) == WANTED
    assert data.summary["partitions"] == (4 if longest_cell else 6)
    assert run(path, **settings).summary["partitions_reused"] == data.summary["partitions"]


def test_a_query_that_must_be_read_twice_is_refused_if_its_order_changes(run, tmp_path, monkeypatch):
    with closing(sqlite3.connect(path := tmp_path / "in.db")) as db, db:
        db.execute("CREATE TABLE t (text)")
        db.executemany("INSERT INTO t VALUES (?)", zip(TEXTS))
    monkeypatch.setattr(sqlite, "BATCH_ROWS", 100)
    monkeypatch.setattr(sqlite, "WORKING_BYTES", 10_000 * sqlite.COST)
    query = "SELECT * FROM (SELECT text FROM t ORDER BY random() LIMIT 500) UNION ALL SELECT hex(zeroblob(10000))"
    with pytest.raises(InputError, match="gave its rows in another order"):
        run(path, query=query, partition_size=500)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_rotated_compressed_file_is_not_doubled_when_a_larger_one_joins_it(run, tmp_path):
    (logs := tmp_path / "logs").mkdir()
    (logs / "today.txt.gz").write_bytes(gzip.compress(CONTENTS["txt"].encode()))
    run(logs, partition_size=200, keep_missing=True)
    (logs / "today.txt.gz").rename(logs / "1.txt.gz")
    (logs / "2.txt.gz").write_bytes(gzip.compress(b"w1\n" * 10_000, compresslevel=0))
    assert len(run(logs, partition_size=200, keep_missing=True)) == len(TEXTS) + 10_000
