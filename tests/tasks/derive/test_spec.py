"""How reordered rows are batched for writing."""

import numpy as np
import pyarrow as pa

from tokenmill.tasks.derive.spec import take_in_batches


def test_a_run_of_rows_weighs_as_a_copy_does():
    # Row groups are cut by weight, so a slice would change the shards of a shuffle or a mixture.
    rows = pa.record_batch({"id": list(map(str, range(100)))})
    (batch,) = take_in_batches(rows, np.arange(100))
    assert batch == rows
    assert batch.nbytes == rows.take(np.arange(100)).nbytes


def test_a_long_row_is_not_copied():
    rows = pa.record_batch({"text": ["short", "long" * 10**7, "short"]})
    _, long, _ = take_in_batches(rows, np.arange(3))
    assert long == rows[1:2]
    assert long["text"].buffers()[2].address == rows["text"].buffers()[2].address
