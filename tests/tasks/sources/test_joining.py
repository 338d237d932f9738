"""Small files are converted together. The oracle is each file read by itself."""

import sqlite3
from contextlib import closing

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from support import read, write_jsonl

from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.sources.batches import JOINED_BYTES, PieceBatch, join_small_batches
from tokenmill.tasks.sources.partition import RawBatch

KINDS = ["txt", "jsonl", "csv", "parquet", "arrow", "db"]


def write(path, number):
    texts = [f"one {number}", "", f"é {number}"]
    match path.suffix:
        case ".txt":
            path.write_bytes(b"one\n\n" + (b"\xff" if number % 5 == 0 else b"two") + b"\nthree")
        case ".jsonl":
            write_jsonl(path, [{"text": {"no": "text"} if number % 5 == 0 else text} for text in texts])
        case ".csv":
            path.write_text("id,text\n" + "".join(f"{number},{text}\n" for text in texts))
        case ".parquet":
            pq.write_table(pa.table({"text": [number] if number % 5 == 0 else texts}), path)
        case ".arrow":
            pyarrow.feather.write_feather(pa.table({"text": texts}), path)
        case ".db":
            with closing(sqlite3.connect(path)) as db, db:
                db.execute("create table t (text)")
                db.executemany("insert into t values (?)", zip(texts))


@pytest.fixture
def files(tmp_path):
    paths = [tmp_path / f"{number:03}.{KINDS[number // 7 % len(KINDS)]}" for number in range(1, 150)]
    for number, path in enumerate(paths, 1):
        write(path, number)
    return paths


@pytest.mark.parametrize("options", [{}, {"keep": ["_source"]}, {"where": "text != 'one'"}])
def test_many_small_files_give_what_each_gives_alone(files, tmp_path, options):
    together = read(tmp_path, on_bad_record="skip", **options)
    alone = [read(path, on_bad_record="skip", **options) for path in files]

    def without_piece(rows):
        return [row | {"piece": 0} for row in rows]

    assert max(len(partition.pieces) for partition in together.partitions) > 20
    assert without_piece(together.rows) == [row for one in alone for row in without_piece(one.rows)]
    assert together.bad == [record for one in alone for record in one.bad]
    assert len(together.bad) > 10


def test_the_first_bad_record_is_named_by_its_own_file(files, tmp_path):
    with pytest.raises(InputError, match=r"005\.txt, line 3 \(byte 5\): 'text' is not valid UTF-8"):
        read(tmp_path)


def test_a_joined_batch_is_bounded_and_a_large_one_stays_alone():
    sizes = [10] * 3 + [10**6] + [10_000] * 200
    parts = (PieceBatch(piece, RawBatch({"text": ["x" * size]}, [0], 0)) for piece, size in enumerate(sizes))
    first, large, *others = join_small_batches(parts)
    assert (first.pieces.tolist(), large.pieces.tolist()) == ([0, 1, 2], [3])
    assert sum(batch.size for _, batch in others) == 200
    assert JOINED_BYTES / 2 < max(batch.size * 10_000 for _, batch in others) <= JOINED_BYTES
