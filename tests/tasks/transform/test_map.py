import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from formats import FORMATS, write
from support import read, write_jsonl

from tokenmill import InputError
from tokenmill.tasks.sources.partition import BATCH_BYTES

RECORDS = [{"title": f"é{n}", "body": f"text {n}", "name": f"n{n}"} for n in range(5)]
JOINED = [f"é{n} text {n}" for n in range(5)]
JOINS = {
    "dict": lambda batch: {"text": [f"{a} {b}" for a, b in zip(batch["title"], batch["body"], strict=True)]},
    "pandas": lambda frame: frame.assign(text=frame["title"] + " " + frame["body"]),
    "arrow": lambda table: pa.table({"text": pc.binary_join_element_wise(table["title"], table["body"], " ")}),
}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("batch_format", JOINS)
def test_a_function_gets_every_column_and_its_own_are_merged_in(tmp_path, format, batch_format):
    source = write(format, tmp_path, RECORDS)
    found = read(source, tmp_path / "spool", map=JOINS[batch_format], batch_format=batch_format, keep="name")
    assert (found.texts, found.kept("name")) == (JOINED, [record["name"] for record in RECORDS])


def test_lines_of_text_come_as_strings_and_functions_run_in_order(tmp_path):
    (path := tmp_path / "in.txt").write_text("a\né\n")
    functions = [lambda batch, end=end: {"text": [text + end for text in batch["text"]]} for end in "12"]
    assert read(path, map=functions).texts == ["a12", "é12"]


def test_sqlite_text_and_blobs_stay_apart(tmp_path):
    path = write("sqlite", tmp_path, [{"a": "x", "b": b"x", "c": 1}])
    kinds = read(path, map=lambda batch: {"text": [" ".join(type(cells[0]).__name__ for cells in batch.values())]})
    assert kinds.texts == ["str bytes int"]


@pytest.mark.parametrize(
    "content",
    [
        "title,body\nA,x\nB,y\n",
        "title;body\nA;x\nB;y\n",
        "An export,\n,\ntitle,body\nA,x\nB,y\n",
        "Head,,Rest\ntitle,n,body\nA,1,x\nB,2,y\n",
        ",title,body,\n0,A,x,\n1,B,y,\n",
        "An export\n\ntitle\tbody\nA\tx\nB\ty\n",
        "\ufefftitle, body\r\nA, x\r\n\r\nB, y\r\n",
    ],
)
def test_the_header_of_a_csv_is_found_with_no_column_to_go_by(tmp_path, content):
    (path := tmp_path / "in.csv").write_text(content)
    assert read(path, map=JOINS["dict"]).texts == ["A x", "B y"]


def test_a_csv_of_one_column_is_not_split_at_a_stray_separator(tmp_path):
    (path := tmp_path / "in.csv").write_text("body\nplain\nthis; that\nlast\n")
    assert read(path, map=lambda batch: {"text": batch["body"]}).texts == ["plain", "this; that", "last"]


def test_a_field_that_a_file_lacks_is_null(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"body": "x"}])
    write_jsonl(tmp_path / "b.jsonl", [{"title": "B", "body": "y"}])
    assert read(tmp_path, map=JOINS["dict"]).texts == ["None x", "B y"]


def test_pandas_does_not_round_integers_beside_a_null(tmp_path):
    for format in ("jsonl", "parquet"):
        path = write(format, tmp_path, [{"text": "a", "id": 2**60 + 1}, {"text": "b", "id": None}])
        assert read(path, map=lambda frame: frame, batch_format="pandas", keep="id").kept("id") == [2**60 + 1, None]


@pytest.mark.parametrize(
    ("result", "texts", "added", "skipped"),
    [
        ({"text": ["a"]}, ["a"], 0, {"dropped_by_map": 4}),
        ({"text": ["a", ""] * 4}, ["a"] * 4, 3, {"empty": 4}),
        ([{"text": "a"}, {"text": "b"}], ["a", "b"], 0, {"dropped_by_map": 3}),
        ({"text": []}, [], 0, {"dropped_by_map": 5}),
        ([], [], 0, {"dropped_by_map": 5}),
        (pd.DataFrame(), [], 0, {"dropped_by_map": 5}),
    ],
)
def test_any_number_of_rows_may_come_back_and_all_are_counted(tmp_path, result, texts, added, skipped):
    found = read(write("jsonl", tmp_path, RECORDS), map=lambda batch: result)
    assert (found.texts, found.records, found.added, found.skipped) == (texts, 5, added, skipped)


def test_a_large_result_is_cut_into_small_batches(tmp_path):
    found = read(write("jsonl", tmp_path, RECORDS), map=lambda batch: {"text": ["word " * 100] * 40_000})
    assert len(found.texts) == 40_000
    assert found.batch_bytes < 4 * BATCH_BYTES


def test_the_limit_counts_records_before_the_function(run, tmp_path):
    data = run(write("jsonl", tmp_path, RECORDS), map=lambda batch: {"text": ["w1"] * 3 * len(batch["name"])}, limit=2)
    assert (data.summary["records"], data.summary["added_by_map"], len(data)) == (2, 4, 6)


def test_bad_records_never_reach_the_function(tmp_path):
    (path := tmp_path / "in.txt").write_bytes(b"a\n\xff\nb\n")
    found = read(path, map=lambda batch: {"text": ["+".join(batch["text"])]}, on_bad_record="skip")
    assert (found.texts, found.bad[0]["position"]) == (["a+b"], "line 2 (byte 2)")


def test_a_bad_row_is_placed_by_its_record_or_else_by_its_batch(tmp_path):
    path = write("jsonl", tmp_path, RECORDS)
    with pytest.raises(InputError, match=r"line 3 \(byte \d+\): 'text' holds a list"):
        read(path, map=lambda batch: {"text": ["a", "b", ["c"], "d", "e"]})
    with pytest.raises(InputError, match=r"line 1 .* what <lambda> made of the batch that starts here, 'text' holds"):
        read(path, map=lambda batch: {"text": ["a", ["c"]]})


def test_the_source_column_passes_through_the_function(tmp_path):
    path = write("parquet", tmp_path, RECORDS)
    found = read(path, map=lambda frame: frame[3:], batch_format="pandas", text="body", keep="_source")
    assert found.kept("_source") == [f"{path}:row 4", f"{path}:row 5"]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "It returned None"),
        ("text", "It returned a str"),
        ({}, "It returned an empty dict"),
        ({"text": "abcde"}, "'text' is a str"),
        ({"text": ["a"], "name": []}, "differ in length"),
        ({"txt": ["a"] * 5}, "The result of <lambda> has no column 'text'.*Did you mean 'txt'"),
        ({"text": ["a"]}, "no column 'name'.*changes the number of rows must return that column"),
    ],
)
def test_a_wrong_result_is_refused(tmp_path, result, message):
    with pytest.raises(InputError, match=message):
        read(write("jsonl", tmp_path, RECORDS), map=lambda batch: result, keep="name")


def test_an_exception_shows_the_users_traceback_and_none_of_ours(tmp_path):
    def clean(batch):
        return {"text": batch["missing"]}

    with pytest.raises(InputError) as caught:
        read(write("jsonl", tmp_path, RECORDS), map=clean)
    message = str(caught.value)
    assert message.startswith(f"Partition 0, in the batch that starts at {tmp_path}/in.jsonl, line 1 ")
    assert 'in clean\n    return {"text": batch["missing"]}' in message
    assert (message.count("  File "), message.splitlines()[-1]) == (1, "KeyError: 'missing'")


def test_a_file_that_lacks_the_text_column_does_not_pass_for_empty(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"text": "x"}])
    write_jsonl(tmp_path / "b.jsonl", [{"content": "y"}] * 2)
    assert "lack the column 'text'" in read(tmp_path, map=dict).notes[0]
    write_jsonl(tmp_path / "b.jsonl", [{"content": "y"}] * 200)
    with pytest.raises(InputError, match="b.jsonl has no column 'text'. Its columns are: 'content'"):
        read(tmp_path, map=dict)
    either = read(tmp_path, map=lambda b: {"text": [x or y for x, y in zip(b["text"], b["content"], strict=True)]})
    assert either.texts == ["x", *"y" * 200]


def test_nested_values_and_numpy_numbers_come_through_whole(tmp_path):
    path = write("parquet", tmp_path, [{"text": "a", "tags": [1, 2], "meta": {"e": list(range(2000))}}])
    found = read(path, map=lambda frame: frame, batch_format="pandas", keep=["tags", "meta"])
    assert (found.kept("tags"), found.kept("meta")) == ([[1, 2]], [{"e": list(range(2000))}])
    assert read(path, map=lambda batch: {"score": [np.float32(2)]}, where="score > 1").texts == ["a"]


def test_a_header_in_another_case_is_one_column(tmp_path):
    (path := tmp_path / "in.csv").write_text("Text,Lang\nsecret,en\nother,de\n")
    assert read(path, map=lambda batch: {"Text": [",".join(batch)]}, where="lang == en").texts == ["Text,Lang"]


@pytest.mark.parametrize("make", [pd.Series, iter])
def test_bare_texts_come_as_the_column_text(tmp_path, make):
    assert read(make(["a"]), tmp_path, map=lambda batch: {"clean": batch["text"]}, text="clean").texts == ["a"]


def test_a_label_that_differs_on_the_second_pass_stops_the_run(run):
    with pytest.raises(InputError, match="was not there when the input was read to find the classes"):
        run({"text": ["w1"]}, map=lambda batch: {"kind": [f"k{uuid.uuid4()}"]}, label="kind")


def test_a_sorted_frame_is_merged_by_its_index(tmp_path):
    path = write("jsonl", tmp_path, [{"id": n, "text": text} for n, text in enumerate("cab")])
    found = read(path, map=lambda frame: frame.sort_values("text")[["text"]], batch_format="pandas", keep="id")
    assert (found.texts, found.kept("id")) == (["a", "b", "c"], [1, 2, 0])
