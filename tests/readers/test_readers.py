"""Every common reader of Parquet finds the reference's ids in the default output. Run by `make test-readers`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import BERT, GPT2, PROSE, hub, read_rows

import tokenmill
from tokenmill.tasks.dataset.id_pages import LONG_ROW_VALUES

pytestmark = [pytest.mark.readers, pytest.mark.filterwarnings("ignore")]

ENVIRONMENTS = Path(__file__).parents[2] / "scratch/readers"
READERS = {
    "Spark 3.5": ("spark", ENVIRONMENTS / "spark3/bin/python"),
    "Spark 4": ("spark", ENVIRONMENTS / "spark4/bin/python"),
    "fastparquet": ("fastparquet", ENVIRONMENTS / "fastparquet/bin/python"),
    "pyarrow 15": ("pyarrow", ENVIRONMENTS / "pyarrow15/bin/python"),
    "DuckDB": ("duckdb", sys.executable),
    "Polars": ("polars", sys.executable),
    "datasets": ("datasets", sys.executable),
}
CASES = ["uint16", "uint32 with masks", "packed", "kept", "empty", "long uint16", "long uint32"]


@pytest.fixture(scope="module")
def outputs(client, tmp_path_factory):
    """By case, a dataset's folder, and the columns and rows that it must be found to have."""
    root, run, cases = tmp_path_factory.mktemp("readers"), {"client": client, "quiet": True}, {}

    def add(case, data, ids):
        rows = read_rows(data)
        assert [row["input_ids"] for row in rows] == ids
        cases[case] = str(root / case), [list(data.columns), rows]

    def tokenize(case, columns, name, padding=False, **settings):
        data = tokenmill.tokenize(columns, tokenizer=hub(name), output=root / case, pad=padding, **settings, **run)
        options = {"padding": "max_length", "truncation": True, "max_length": settings["max_length"]} if padding else {}
        add(case, data, hub(name)(columns["text"], **options)["input_ids"])
        return data

    # Enough ids for several pages, row groups and shards, and a row that would fill three pages.
    texts = [*PROSE * 12, "", "中文 привет", "a,1." * 200_000, "b"]
    data = tokenize("uint16", {"text": texts}, GPT2, emit="labels,length", on_empty="keep", partition_size="4MB")
    ids = [token for row in read_rows(data) for token in row["input_ids"]]
    packed = tokenmill.pack(data, length=512, output=root / "packed", **run)
    add("packed", packed, [ids[at : at + 512] for at in range(0, len(ids), 512)])
    tokenize("uint32 with masks", {"text": texts[-60:-2]}, BERT, True, max_length=300, emit="labels,token_type_ids")
    kept = {"id": [-(2**40), 1], "name": ["é", "b"], "score": [0.5, 2.0], "ok": [True, False], "tags": [[1, 2], []]}
    tokenize("kept", {"text": ["a", "b c"], "class": ["x", "y"], **kept}, GPT2, keep=list(kept), label="class")
    nothing = {"tokenizer": hub(GPT2), "min_length": 5, "emit": "labels", "output": root / "empty"}
    add("empty", tokenmill.tokenize({"text": ["short"]}, **nothing, **run), [])
    long = ["before", "a,1." * (LONG_ROW_VALUES // 4 + 9), "after"]
    tokenize("long uint16", {"text": long, "id": [1, 2, 3]}, GPT2, keep="id", emit="attention_mask")
    tokenize("long uint32", {"text": ["한,1 " * (LONG_ROW_VALUES // 3)]}, BERT, emit="labels")
    return cases


@pytest.fixture(scope="module", params=READERS)
def found(request, outputs, tmp_path_factory):
    reader, python = READERS[request.param]
    result = tmp_path_factory.mktemp("found") / "found.json"
    folders = [folder for folder, _ in outputs.values()]
    subprocess.run([python, Path(__file__).with_name("read_with.py"), reader, result, *folders], check=True)
    return json.loads(result.read_text())


@pytest.mark.parametrize("case", CASES)
def test_a_reader_finds_the_same_rows(outputs, found, case):
    folder, expected = outputs[case]
    is_same = found[folder] == expected  # pytest would take minutes to show a difference
    assert is_same
