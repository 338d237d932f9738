import sys

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support import read

from tokenmill import InputError

TEXTS = ["a", None, "é", "", "last"]
COLUMNS = {"text": TEXTS, "id": [5, 4, 3, 2, 1]}
RECORDS = [{"text": text, "id": number} for text, number in zip(*COLUMNS.values(), strict=True)]
WANTED = ["a", "", "é", "", "last"]

TABLES = {
    "pandas": lambda: pd.DataFrame(COLUMNS, index=[9, 9, 7, 1, 0]),
    "pandas objects": lambda: pd.DataFrame(COLUMNS, dtype=object),
    "pandas categories": lambda: pd.DataFrame(COLUMNS).astype("category"),
    "pandas nullable": lambda: pd.DataFrame(COLUMNS).astype({"text": "string[python]", "id": "Int64"}),
    "dict of series": lambda: {name: pd.Series(cells) for name, cells in COLUMNS.items()},
    "dict of lists": lambda: COLUMNS,
    "dict of arrays": lambda: {"text": np.array(TEXTS, object), "id": np.array(COLUMNS["id"])},
    "polars": lambda: pl.DataFrame(COLUMNS),
    "arrow": lambda: pa.concat_tables([pa.table(COLUMNS)[:2], pa.table(COLUMNS)[2:]]),
    "datasets": lambda: datasets.Dataset.from_list(RECORDS[::-1]).select(range(4, -1, -1)),
    "records": lambda: RECORDS,
    "generator of records": lambda: (record for record in RECORDS),
    "generator of frames": lambda: (pd.DataFrame(RECORDS[at : at + 2]) for at in (0, 2, 4)),
}
SERIES = {
    "pandas": lambda: pd.Series(TEXTS, name="other"),
    "pandas NaN": lambda: pd.Series([float("nan") if text is None else text for text in TEXTS], dtype=object),
    "polars": lambda: pl.Series(TEXTS),
    "arrow": lambda: pa.array(TEXTS),
    "iterator": lambda: iter(TEXTS),
    "generator of lists": lambda: (part for part in (TEXTS[:3], [], TEXTS[3:])),
}


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_keeps_its_rows_in_line(tmp_path, kind):
    found = read(TABLES[kind](), tmp_path, keep="id")
    assert (found.texts, found.kept("id")) == (WANTED, COLUMNS["id"])


@pytest.mark.parametrize("kind", SERIES)
def test_a_series_is_the_text(tmp_path, kind):
    assert read(SERIES[kind](), tmp_path).texts == WANTED


@pytest.mark.parametrize("make", [pd.Series, pl.Series, iter])
def test_long_rows_after_short_ones_come_in_small_batches(tmp_path, make):
    texts = ["ten bytes."] * 20_000 + ["long " * 40_000] * 100
    found = read(make(texts), tmp_path, partition_size="4MB")
    assert found.texts == texts
    assert found.batch_bytes < 4e6
    assert len(found.partitions) > 3


def test_the_callers_strings_do_not_grow(tmp_path):
    frame = pd.DataFrame({"text": ["é" * 1000 + str(n) for n in range(5)]}, dtype=object)
    before = list(map(sys.getsizeof, frame["text"]))
    read(frame, tmp_path, keep="text")
    assert list(map(sys.getsizeof, frame["text"])) == before


def test_partitions_are_stamped_by_their_own_content(tmp_path):
    def stamps(texts):
        found = read(pa.array(texts), tmp_path, partition_size=1)
        return [partition.pieces[0].file.stamp for partition in found.partitions]

    texts = [f"{n:09}" for n in range(40_000)]
    first, second = stamps(texts), stamps([*texts[:-1], "changed"])
    assert (first[:-1], len(first)) == (second[:-1], 3)
    assert first[-1] != second[-1]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"body": ["a"]}, "no column 'text'. Its columns are: 'body'"),
        ([{"body": "a"}], "no column 'text'. Its columns are: 'body'"),
        ({"text": "one string"}, "is a str"),
        ({"text": ["a", ["b", "c"]]}, r"<memory>, row 2: 'text' holds a list"),
        ({"text": ["a", "\ud83e"]}, "row 2: 'text' holds half of a surrogate pair"),
        (["Some text here", "And more"], r"iter\(texts\)"),
        (iter([]), "pass a fresh one"),
        (7, "no input"),
    ],
)
def test_a_wrong_source_is_refused(tmp_path, source, message):
    with pytest.raises(InputError, match=message):
        read(source, tmp_path)


def test_columns_of_different_lengths_are_refused(tmp_path):
    with pytest.raises(InputError, match="differ in length"):
        read({"text": ["a"], "id": [1, 2]}, tmp_path, keep="id")
