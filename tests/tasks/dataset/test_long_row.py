"""The Parquet that we write by hand, fuzzed against three readers."""

import io
import random

import duckdb
import numpy as np
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tokenmill.tasks.dataset import parquet_writer, shards
from tokenmill.tasks.dataset.shards import write_shards
from tokenmill.tasks.io.folder import Folder

OTHER_CELLS = [
    pa.array(["text"]),
    pa.array([None], pa.string()),
    pa.array([-(2**63)]),
    pa.array([0.5]),
    pa.array([True]),
    pa.array([{"a": 1, "b": ["x", None]}]),
    pa.array([[[1], []]]),
    pa.array([[1, None] * 20], pa.list_(pa.int32())),
    pa.array([None], pa.list_(pa.uint16())),
    pa.array([[]], pa.list_(pa.int8())),
]


def random_row(rng):
    """Lengths lie around the borders of varints, and there may be more columns than a short Thrift list holds."""
    numbers = np.random.default_rng(rng.getrandbits(32))

    def long_list():
        dtype = rng.choice(["int8", "uint16", "int32", "uint32"])
        size = rng.choice([2, 9, 64, 128, 8192]) + rng.randint(0, 2)
        values = numbers.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, size, dtype, endpoint=True)
        return pa.array([values if rng.random() < 0.7 else values[:1].repeat(size)], pa.list_(pa.type_for_alias(dtype)))

    cells = [long_list() for _ in range(rng.randint(1, 4))] + rng.choices(OTHER_CELLS, k=rng.choice([0, 3, 16]))
    rng.shuffle(cells)
    return pa.table({f"{rng.choice(['c', 'é ', 'a.b', 'x' * 130])}{n}": cell for n, cell in enumerate(cells)})


@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(30, 300), marks=pytest.mark.slow)], ids=str)
def test_random_rows_read_back_in_pyarrow_duckdb_and_polars(tmp_path, monkeypatch, seeds):
    monkeypatch.setattr(parquet_writer, "LONG_ROW_VALUES", 1)
    with duckdb.connect() as database:
        for seed in seeds:
            rng, path = random.Random(seed), tmp_path / f"{seed}.parquet"
            monkeypatch.setattr(parquet_writer, "CHUNK_VALUES", rng.choice([63, 64, 2**18]))
            monkeypatch.setattr(parquet_writer, "LONG_PAGE_VALUES", rng.choice([63, 64, 2**28]))
            row = random_row(rng)
            with path.open("wb") as file:
                parquet_writer.write_long_row(file.write, row)
            assert pq.read_table(path).equals(row), seed
            assert polars.read_parquet(path).equals(polars.from_arrow(row)), seed
            assert pa.table(database.sql(f"FROM '{path}'")).cast(row.schema).equals(row), seed


def test_a_long_row_is_not_held_again_while_it_is_written():
    ids = np.random.default_rng(0).integers(0, 2**16, 4_000_000, np.uint16)
    row, file, held = pa.table({"input_ids": pa.array([ids], pa.list_(pa.uint16()))}), io.BytesIO(), []
    before = pa.total_allocated_bytes()

    def write(data):
        held.append(len(data) + pa.total_allocated_bytes() - before)
        file.write(data)

    parquet_writer.write_long_row(write, row)
    assert pq.read_table(file).equals(row)
    assert max(held) < ids.nbytes / 8


@pytest.mark.parametrize("length", [5, parquet_writer.LONG_ROW_VALUES + 1])
def test_ids_are_stored_plain(tmp_path, length):
    rows = pa.record_batch({"input_ids": pa.array([np.zeros(length, np.uint16)], pa.list_(pa.uint16()))})
    write_shards(Folder(str(tmp_path)), 0, rows.schema, [(rows, length)], 10**9)
    [path] = tmp_path.glob("*.parquet")
    assert set(pq.read_metadata(path).row_group(0).column(0).encodings) == {"RLE", "PLAIN"}


@pytest.mark.parametrize("seed", range(20))
def test_shards_with_our_own_pages_read_back_equal_in_pyarrow_and_duckdb(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(parquet_writer, "PAGE_VALUES", rng.choice([1, 7, 2**18]))
    monkeypatch.setattr(shards, "ROW_GROUP_BYTES", rng.choice([1, 2000]))

    def lists(kind, values):
        rows = [rng.choices(values, k=rng.choice([1, 8, 9, 70] * 20 + [0])) for _ in range(40)]
        return pa.array(rows, pa.list_(kind))

    table = pa.table(
        {
            "name": [rng.choice(["a", None]) for _ in range(40)],
            "input_ids": lists(pa.uint16(), [0, 1, 65_535]),
            "attention_mask": lists(pa.int8(), [0, 1]),
            "labels": lists(pa.int32(), [-100, 5, 2**31 - 1]),
            "wide": lists(pa.uint32(), [3, 2**32 - 1]),
            "word_ids": lists(pa.int32(), [0] * 300 + [None]),
        }
    )
    batches = ((batch, 0) for batch in table.to_batches(rng.choice([1, 7])))
    shards.write_shards(Folder(str(tmp_path)), 0, table.schema, batches, 10**9)
    [path] = tmp_path.glob("*.parquet")
    assert pq.read_table(path).equals(table)
    assert duckdb.read_parquet(str(path)).fetchall() == [tuple(row.values()) for row in table.to_pylist()]
