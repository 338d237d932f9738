"""A bucket range gives its rows, whether its files are read by their offsets or by their footers."""

import numpy as np
import pyarrow as pa
import pytest

from tokenmill.tasks import sort
from tokenmill.tasks.common import arrays
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.dataset.parts import part_path
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.sort import KEY, ROW, BucketRange, list_bucket_files, read_buckets, write_keyed_rows

TEXTS = pa.array([[f"text {number % 7}"] for number in range(3000)])


@pytest.mark.parametrize("numbers", [range(256), range(1), range(100, 130), range(255, 256)])
@pytest.mark.parametrize("kind", [pa.string(), pa.dictionary(pa.int32(), pa.string())])
def test_a_range_has_the_rows_of_its_buckets_counted_from_each_files_first(tmp_path, monkeypatch, kind, numbers):
    monkeypatch.setattr(sort, "READ_BYTES", 5000)
    folder, keys = Folder(str(tmp_path)), np.random.default_rng(0).integers(0, 2**64, 3000, np.uint64)
    rows = pa.record_batch({KEY: keys, ROW: np.arange(3000), "texts": TEXTS.cast(pa.list_(kind))})
    [file] = write_keyed_rows(folder, [rows])
    assert ("offsets" in file) == (kind == pa.string())
    as_once_written = {name: file[name] for name in ("name", "bytes", "rows", "weight")}
    files = list_bucket_files(folder, [file, as_once_written | {"first_row": 3000}, file | {"first_row": 6000}])

    found = pa.Table.from_batches(read_buckets(folder, BucketRange(0, files, numbers, 0), lambda *_: None))
    own = sorted((row for row in rows.to_pylist() if row[KEY] >> 56 in numbers), key=lambda row: row[KEY] >> 56)
    assert found.to_pylist() == [row | {ROW: row[ROW] + first} for first in (0, 3000, 6000) for row in own] != []


@pytest.mark.parametrize("lengths", [[1], [1, 2**22, 1], [78] * 200_000], ids=["one row", "a long row", "masks"])
def test_rows_are_put_in_buckets_a_little_at_a_time(tmp_path, monkeypatch, lengths):
    taken, take = [0], arrays.copy_rows
    monkeypatch.setattr(arrays, "copy_rows", lambda *both: taken.append((rows := take(*both)).nbytes) or rows)
    masks = pa.ListArray.from_arrays(np.cumsum([0, *lengths]), np.ones(sum(lengths), np.int8))
    keys, folder = np.random.default_rng(0).integers(0, 2**64, len(lengths), np.uint64), Folder(str(tmp_path))
    rows = pa.record_batch({KEY: keys, "attention_mask": masks})
    files = list_bucket_files(folder, write_keyed_rows(folder, [rows]))

    found = pa.Table.from_batches(read_buckets(folder, BucketRange(0, files, range(256), 0), lambda *_: None))
    assert found.equals(pa.table(rows.take(np.argsort(keys >> 56, kind="stable"))))
    assert max(taken) < 1.1 * sort.REORDER_BYTES


@pytest.mark.parametrize("has_offsets", [True, False])
@pytest.mark.parametrize("codec", ["zstd", sort.QUICK_CODEC])
@pytest.mark.parametrize(("bucket", "skipped"), [(0, 0), (100, 0), (255, 0), (100, 8)])
def test_a_bucket_with_a_zeroed_header_is_refused(tmp_path, has_offsets, codec, bucket, skipped):
    folder, keys = Folder(str(tmp_path)), np.random.default_rng(0).integers(0, 2**64, 3000, np.uint64)
    [file] = write_keyed_rows(folder, [pa.record_batch({KEY: keys})], codec=codec)
    start, end = map(int, file["offsets"].split()[bucket : bucket + 2])
    with (tmp_path / part_path(file)).open("r+b") as handle:
        handle.seek(start + skipped)
        handle.write(bytes(end - start - skipped))
    files = list_bucket_files(folder, [{name: file[name] for name in file if has_offsets or name != "offsets"}])
    with pytest.raises(InputError, match=f"{file['name']} is damaged"):
        list(read_buckets(folder, BucketRange(0, files, range(256), 0), lambda *_: None))
