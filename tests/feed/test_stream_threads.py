"""Sources that only the thread which opened them may use."""

import gc
import sqlite3
import sys
from contextlib import closing

import pandas as pd
import pytest
from support import flat, ids_in, word_tokenizer

import tokenmill

COUNT = 300
QUERY = "SELECT id, text FROM documents"


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr("tokenmill.tasks.sources.in_memory.BATCH_ROWS", 50)
    with closing(sqlite3.connect(tmp_path / "in.db")) as db:
        pd.DataFrame({"id": range(COUNT), "text": "w1"}).to_sql("documents", db)
    return tmp_path / "in.db"


def streamed(source):
    return flat(ids_in(tokenmill.stream(source, tokenizer=word_tokenizer(), keep="id", engine="reference")))


def test_a_generator_that_opens_a_connection(path):
    def records():
        with closing(sqlite3.connect(path)) as db:
            yield from ({"id": number, "text": text} for number, text in db.execute(QUERY))

    assert streamed(records()) == list(range(COUNT))


def test_chunks_from_the_callers_connection(path):
    with closing(sqlite3.connect(path)) as db:
        assert streamed(pd.read_sql(QUERY, db, chunksize=50)) == list(range(COUNT))


@pytest.mark.parametrize("by_url", [True, False])
def test_a_failed_stream_of_a_query_leaves_no_traceback_behind(path, monkeypatch, by_url):
    monkeypatch.setattr("tokenmill.tasks.sources.batches.BATCH_ROWS", 50)
    monkeypatch.setattr(sys, "unraisablehook", (ignored := []).append)
    source = tokenmill.sql(QUERY, f"sqlite:///{path}" if by_url else lambda: sqlite3.connect(path))
    with pytest.raises(tokenmill.InputError, match="ZeroDivisionError"):
        list(tokenmill.stream(source, tokenizer=word_tokenizer(), engine="reference", map=lambda batch: 1 / 0))
    gc.collect()
    assert [one.exc_value for one in ignored if not isinstance(one.exc_value, ResourceWarning)] == []
