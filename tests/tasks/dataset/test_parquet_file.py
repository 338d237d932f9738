"""The Parquet that we write and read by hand, fuzzed against three readers."""

import gc
import io
import random
from contextlib import ExitStack

import duckdb
import numpy as np
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.dataset import id_pages, parquet_file, shards
from tokenmill.tasks.dataset.shards import write_shards
from tokenmill.tasks.dataset.stored import read_row_group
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


def write_stored(folder, groups):
    with ExitStack() as stack:
        writer = shards.ShardWriter(Folder(str(folder)), 0, groups[0].rows.schema, 10**9, stack)
        for group in groups:
            writer.add(group, 0)
        writer.finish()


def read_groups(path):
    with path.open("rb") as handle:
        reader = parquet_file.SplicedParquetReader(handle)
        return [reader.read(number) for number in range(reader.group_count)]


@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(30, 300), marks=pytest.mark.slow)], ids=str)
def test_random_rows_read_back_in_pyarrow_duckdb_and_polars(tmp_path, monkeypatch, seeds):
    monkeypatch.setattr(id_pages, "LONG_ROW_VALUES", 1)
    with duckdb.connect() as database:
        for seed in seeds:
            rng, path = random.Random(seed), tmp_path / f"{seed}.parquet"
            monkeypatch.setattr(id_pages, "CHUNK_VALUES", rng.choice([63, 64, 2**18]))
            monkeypatch.setattr(id_pages, "LONG_PAGE_VALUES", rng.choice([63, 64, 2**28]))
            monkeypatch.setattr(id_pages, "HELD_PAGE_BYTES", rng.choice([10, 2**20]))
            row = random_row(rng)
            with path.open("wb") as file:
                parquet_file.write_long_row(file.write, row)
            assert pq.read_table(path).equals(row), seed
            assert pa.table(read_groups(path)[0].rows).equals(row), seed
            assert polars.read_parquet(path).equals(polars.from_arrow(row)), seed
            assert pa.table(database.sql(f"FROM '{path}'")).cast(row.schema).equals(row), seed


def test_a_long_row_is_not_held_again_while_it_is_written():
    ids = np.random.default_rng(0).integers(0, 2**16, 4_000_000, np.uint16)
    row, file, held = pa.table({"input_ids": pa.array([ids], pa.list_(pa.uint16()))}), io.BytesIO(), []
    before = pa.total_allocated_bytes()

    def write(data):
        held.append(len(data) + pa.total_allocated_bytes() - before)
        file.write(data)

    parquet_file.write_long_row(write, row)
    assert pq.read_table(file).equals(row)
    assert max(held) < ids.nbytes / 8


@pytest.mark.parametrize("length", [5, id_pages.LONG_ROW_VALUES + 1])
def test_ids_are_stored_plain(tmp_path, length):
    rows = pa.record_batch({"input_ids": pa.array([np.zeros(length, np.uint16)], pa.list_(pa.uint16()))})
    write_shards(Folder(str(tmp_path)), 0, rows.schema, [(rows, length)], 10**9)
    [path] = tmp_path.glob("*.parquet")
    assert set(pq.read_metadata(path).row_group(0).column(0).encodings) == {"RLE", "PLAIN"}


@pytest.mark.parametrize("seed", range(20))
def test_shards_with_our_own_pages_read_back_equal_in_pyarrow_and_duckdb(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(id_pages, "PAGE_VALUES", rng.choice([1, 7, 2**18]))
    monkeypatch.setattr(shards, "ROW_GROUP_BYTES", rng.choice([1, 2000]))

    def lists(kind, values):
        rows = [rng.choices(values, k=rng.choice([1, 8, 9, 70] * 20 + [0])) for _ in range(40)]
        return pa.array(rows, pa.list_(kind))

    table = pa.table(
        {
            "name": [rng.choice(["a", None]) for _ in range(40)],
            "input_ids": lists(pa.uint16(), [0, 1, 65_535]),
            "attention_mask": lists(pa.int8(), [0, 1]),
            "token_type_ids": lists(pa.int8(), [0, 1] * 200 + [2, -1]),
            "labels": lists(pa.int32(), [-100, 5, 2**31 - 1]),
            "wide": lists(pa.uint32(), [3, 2**32 - 1]),
            "word_ids": lists(pa.int32(), [0] * 300 + [None]),
        }
    )
    table = table.append_column("same_ids", table["input_ids"].cast(pa.list_(pa.int32())))
    table = table.append_column("wide_mask", table["attention_mask"].cast(pa.list_(pa.int32())))
    batches = ((batch, 0) for batch in table.to_batches(rng.choice([1, 7])))
    shards.write_shards(Folder(str(tmp_path)), 0, table.schema, batches, 10**9)
    [path] = tmp_path.glob("*.parquet")
    assert pq.read_table(path).equals(table)
    assert polars.read_parquet(path).equals(polars.from_arrow(table))
    assert duckdb.read_parquet(str(path)).fetchall() == [tuple(row.values()) for row in table.to_pylist()]

    groups = read_groups(path)
    assert pa.Table.from_batches(group.rows for group in groups).equals(table)
    assert any(group.pages for group in groups)

    masks = [np.array([rng.random() < 0.9 for _ in range(len(group.rows))]) for group in groups]
    kept = [group.filter(mask) for group, mask in zip(groups, masks, strict=True) if mask.any()]
    write_stored(tmp_path / "kept", kept)
    [path] = tmp_path.glob("kept/*.parquet")
    assert pq.read_table(path).equals(table.filter(np.concatenate(masks)))


@pytest.mark.parametrize("lengths", [[1000] * 3000, [id_pages.LONG_ROW_VALUES + 1]], ids=["short rows", "a long row"])
def test_only_the_pages_that_lose_a_row_are_compressed_again(tmp_path, monkeypatch, lengths):
    rng = np.random.default_rng(0)
    rows = pa.record_batch({"ids": pa.array([rng.integers(0, 99, n) for n in lengths], pa.list_(pa.uint16()))})
    write_shards(Folder(str(tmp_path)), 0, rows.schema, [(rows, 0)], 10**9)
    [group] = read_groups(next(tmp_path.glob("*.parquet")))
    is_kept, encoded, header = np.arange(len(rows)) != 700, [], id_pages._page_header
    monkeypatch.setattr(id_pages, "_page_header", lambda *sizes: encoded.append(sizes) or header(*sizes))
    write_stored(tmp_path / "kept", [group.filter(is_kept)])
    assert len(encoded) == np.count_nonzero(~is_kept)
    assert pq.read_table(tmp_path / "kept").equals(pa.table(rows.filter(is_kept)))


def test_a_damaged_page_is_read_as_pyarrow_reads_it_or_is_refused(tmp_path):
    rows = pa.record_batch({"ids": pa.array([range(n, 2 * n) for n in range(1, 12)], pa.list_(pa.int32()))})
    write_shards(Folder(str(tmp_path)), 0, rows.schema, [(rows, 0)], 10**9)
    [path] = tmp_path.glob("*.parquet")
    whole, refused = path.read_bytes(), 0
    for at in range(4, 4 + pq.read_metadata(path).row_group(0).column(0).total_compressed_size):
        for flip in (1, 0x80):
            path.write_bytes(whole[:at] + bytes([whole[at] ^ flip]) + whole[at + 1 :])
            try:
                ours = read_row_group(Folder(str(tmp_path)), path.name, 0, None)
            except InputError:
                refused += 1
            else:
                assert pa.table(ours).equals(pq.read_table(path))
    assert refused


def test_a_long_row_that_alone_stays_of_its_page_is_written(tmp_path):
    flags = pa.array([[1], np.ones(id_pages.LONG_ROW_VALUES + 1, np.int8)], pa.list_(pa.int8()))
    rows = pa.record_batch({"ids": pa.array([[1], [2]], pa.list_(pa.uint16())), "flags": flags})
    write_shards(Folder(str(tmp_path)), 0, rows.schema, [(rows, 0)], 10**9)
    [group] = read_groups(next(tmp_path.glob("*.parquet")))
    write_stored(tmp_path / "kept", [group.filter(np.array([False, True]))])
    assert pq.read_table(tmp_path / "kept").equals(pa.table(rows[1:]))


def test_a_shards_footer_is_freed_once_a_row_group_is_read(tmp_path):
    pq.write_table(pa.table({"input_ids": pa.array([[1]], pa.list_(pa.int32()))}), tmp_path / "shard")

    def footers():
        return sum(type(one) is pq.FileMetaData for one in gc.get_objects())

    gc.collect()
    before = footers()
    gc.disable()
    try:
        assert len(read_row_group(Folder(str(tmp_path)), "shard", 0, None)) == 1
        assert footers() == before
    finally:
        gc.enable()
