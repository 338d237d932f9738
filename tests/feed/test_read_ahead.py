"""What `load` holds beside the batch that it gives."""

import pyarrow as pa
import pytest
from support import word_tokenizer

import tokenmill
from tokenmill.feed import reader
from tokenmill.tasks.dataset.shards import ROW_GROUP_BYTES


@pytest.fixture(scope="module")
def data(client, tmp_path_factory):
    """100 MB of rows, in about 17 row groups."""
    settings = {"max_length": 2048, "pad": True, "emit": "labels", "client": client, "quiet": True}
    output = tmp_path_factory.mktemp("ahead")
    return tokenmill.tokenize({"text": ["w1"] * 7000}, tokenizer=word_tokenizer(), output=output, **settings)


@pytest.mark.parametrize("batch_size", [8, 512])
def test_the_rows_that_are_read_ahead_are_bounded_in_bytes(data, monkeypatch, batch_size):
    monkeypatch.setattr(reader, "HELD_BYTES", 2 * ROW_GROUP_BYTES)
    monkeypatch.setattr(reader, "CACHED_BYTES", 1)
    before, held, rows = pa.total_allocated_bytes(), [], 0
    for batch in tokenmill.load(data, batch_size=batch_size, shuffle=True):
        held.append(pa.total_allocated_bytes() - before)
        rows += len(batch["labels"])
    stored_batch_bytes = batch_size * 2048 * (2 + 1 + 4)
    assert rows == 7000
    # One block is in use, one is being gathered, and decoding a group takes several times its size.
    assert max(held) < 12 * ROW_GROUP_BYTES + stored_batch_bytes
