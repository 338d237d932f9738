import pickle
import random

import numpy as np
import pytest
from support import read_rows

import tokenmill
from tokenmill import InputError


@pytest.fixture(scope="module")
def data(numbered):
    return tokenmill.open(numbered.data)


def test_rows_by_number_and_by_iteration_are_those_that_pyarrow_reads(data):
    rows = read_rows(data)
    assert list(data) == [data[number] for number in range(103)] == rows
    assert (data[-1], data[np.int64(50)], pickle.loads(pickle.dumps(data))[3]) == (rows[-1], rows[50], rows[3])
    for number in (103, -104):
        with pytest.raises(IndexError, match=f"no row {number}"):
            data[number]


def test_slices_and_lists_give_columns_as_in_datasets(data):
    rng = random.Random(0)
    theirs = data.to_hf()
    for _ in range(30):
        rows = slice(rng.randint(-120, 120), rng.randint(-120, 120), rng.choice([None, 3, -2]))
        assert data[rows]["id"] == list(range(103))[rows]
    for key in (slice(45, 55), [102, 0, 0, 51], "name"):
        assert data[key] == (list(theirs[key]) if isinstance(key, str) else theirs[key])
    with pytest.raises(InputError, match="no column 'input_id'.*Did you mean 'input_ids'"):
        data["input_id"]


def test_a_mask_chooses_rows_and_other_keys_are_refused(data):
    assert data[data.to_numpy("id") > 100]["id"] == data[[n > 100 for n in range(103)]]["id"] == [101, 102]
    for key in ([True, False], 1.0, ["id"]):
        with pytest.raises(TypeError, match="takes a row number"):
            data[key]


def test_to_pandas_and_to_numpy(data, run):
    frame = data.to_pandas()
    assert (list(frame.columns), frame["id"].tolist()) == (data.columns, data.to_numpy("id").tolist())
    with pytest.raises(InputError, match="have from 2 to 8 items, so they make no matrix"):
        data.to_numpy("input_ids")
    ids = run({"text": ["w0 w1", "w2"]}, max_length=3, pad=True).to_numpy("input_ids")
    assert (ids.dtype, ids.tolist()) == (np.int64, [[4, 5, 0], [6, 0, 0]])


def test_a_dataset_with_no_rows(run):
    with pytest.warns(UserWarning, match="no rows"):
        data = run({"text": [""]}, on_empty="skip")
    assert (list(data), data[:5], len(data.to_pandas()), data.to_numpy().shape) == ([], {"input_ids": []}, 0, (0, 0))
    assert data.to_bag().compute(scheduler="sync") == []
    assert "0 rows" in data._repr_html_()


def test_the_notebook_view_decodes_the_ids_and_escapes_the_text(run):
    page = run({"text": ["w0 w1"], "<b>": ["<script>alert(1)</script>"]}, keep="<b>", append_eos=True)._repr_html_()
    assert "w0 w1 &lt;/s&gt;" in page
    assert "&lt;script&gt;" in page
    assert "<script>" not in page
    assert "<b>" not in page


def test_a_dataset_that_a_run_has_changed_asks_to_be_opened_again(run):
    data = run({"text": ["w1"] * 20})
    run({"text": ["w1"] * 5})
    with pytest.raises(InputError, match="Open it again"):
        data[-1]
