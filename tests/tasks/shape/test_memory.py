"""What shaping and writing hold, in bytes, when rows are much shorter or much longer than their records."""

import tracemalloc
from dataclasses import replace
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tokenmill.tasks.common.arrays import Tokens, TokenValues
from tokenmill.tasks.dataset import shards
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.pipeline.layout import BARE
from tokenmill.tasks.shape.columns import ATTENTION_MASK, INPUT_IDS, LABELS, TOKEN_TYPE_IDS, OutputColumns, RowLayout
from tokenmill.tasks.shape.rows import BATCH_BYTES, RowShaper

PLAIN = RowLayout((OutputColumns((0,), BARE, (INPUT_IDS,), 16),))


def rows_of(layout, lengths):
    tokens = Tokens(np.ones(sum(lengths), np.uint32), np.cumsum([0, *lengths]))
    return RowShaper(layout).rows([TokenValues(tokens)], {}, np.ones(len(lengths), bool))


def peak_of_writing(folder, layout, batches):
    """The shards, and the most bytes that NumPy and Python held at once."""
    pa.array(np.ones(1))  # Arrow imports pandas on first use, which is not to be counted
    tracemalloc.start()
    try:
        written = shards.write_shards(Folder(str(folder)), 0, pa.schema(layout.fields), batches, 10**9)
        return written, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("overflow", "lengths"), [("truncate", [250_000]), ("drop", [3, 250_000])])
def test_short_rows_do_not_keep_their_long_records_alive(tmp_path, overflow, lengths):
    layout = replace(PLAIN, overflow=overflow)
    batches = chain.from_iterable(rows_of(layout, lengths) for _ in range(60))
    [shard], peak = peak_of_writing(tmp_path, layout, batches)
    assert shard["rows"] == 60
    assert peak < 5e6  # of the 60 MB of ids


def test_a_batch_of_padded_rows_counts_every_column():
    columns = (INPUT_IDS, ATTENTION_MASK, TOKEN_TYPE_IDS, LABELS)
    layout = replace(PLAIN, outputs=(OutputColumns((0,), BARE, columns, 20_000),), pad_id=0)
    assert BATCH_BYTES / 2 < max(batch.nbytes for batch, _ in rows_of(layout, [1] * 50)) <= BATCH_BYTES


def test_rows_that_compress_to_nothing_end_their_shard_and_give_the_heap_back(tmp_path, monkeypatch):
    trims, pool = [], pa.default_memory_pool()
    monkeypatch.setattr(shards, "ROW_GROUP_BYTES", 1)
    monkeypatch.setattr(shards, "MOST_ROW_GROUPS", 16)
    monkeypatch.setattr(pa, "default_memory_pool", lambda: trims.append(1) or pool)
    written, _ = peak_of_writing(tmp_path, PLAIN, chain.from_iterable(rows_of(PLAIN, [1]) for _ in range(40)))
    assert [len(shard["row_groups"]) for shard in written] == [16, 16, 8]
    assert len(trims) == 40 // shards.TRIM_EVERY_GROUPS


def test_tiny_batches_are_joined_while_they_wait(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "MOST_HELD_BATCHES", 10)
    batches = ((pa.record_batch([pa.array([[n]], INPUT_IDS.type)], ["input_ids"]), 1) for n in range(3000))
    before, held = pa.total_allocated_bytes(), []
    watched = (held.append(pa.total_allocated_bytes() - before) or batch for batch in batches)
    shards.write_shards(Folder(str(tmp_path)), 0, pa.schema(PLAIN.fields), watched, 10**9)
    assert pq.read_table(tmp_path)["input_ids"].to_pylist() == [[n] for n in range(3000)]
    assert max(held) < 3000 * 16  # each batch by itself takes 128 bytes of Arrow's
