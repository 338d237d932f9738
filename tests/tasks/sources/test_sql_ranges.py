"""Ranges of keys, on a database that shares no snapshot. PostgreSQL has its own tests."""

import random
import sqlite3
from contextlib import ExitStack, closing
from itertools import islice

import pytest
from support import read

from tokenmill.tasks.common.errors import InputChanged
from tokenmill.tasks.common.memory import UNLIMITED
from tokenmill.tasks.config.settings import Settings
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.pipeline.reader import RecordReader
from tokenmill.tasks.pipeline.source import open_server_table
from tokenmill.tasks.sources.batches import fetch_rows
from tokenmill.tasks.sources.sql.connect import redact_database_url
from tokenmill.tasks.sources.sql.ranges import RowDigest, split_into_key_ranges


def test_a_new_row_changes_few_ranges_and_they_are_of_about_the_size():
    rng = random.Random(0)
    rows = [RowDigest((n,), rng.randrange(2000), (n,)) for n in range(20_000)]
    whole = dict(split_into_key_ranges(rows, 100_000))
    assert sum(keys.rows for keys in whole) == len(rows)
    assert 0.85 < sum(whole.values()) / len(whole) / 100_000 < 1.15
    for place in rng.sample(range(len(rows)), 10):
        assert (
            1 <= len(dict(split_into_key_ranges(rows[:place] + rows[place + 1 :], 100_000)).keys() - whole.keys()) <= 3
        )


def test_a_worker_notices_a_range_that_has_changed_since_it_was_planned(tmp_path):
    with closing(sqlite3.connect(tmp_path / "in.db", isolation_level=None)) as db, ExitStack() as stack:
        db.execute("CREATE TABLE t (name TEXT PRIMARY KEY, text TEXT)")
        db.executemany("INSERT INTO t VALUES (?, ?)", [(f"k{n:03}", f"text {n}") for n in range(200)])
        source = open_server_table(f"sqlite+pysqlite:///{tmp_path}/in.db", Settings.parse({}), stack)
        first, *others = source.partitions(1000, Folder(""))
        db.execute("UPDATE t SET text = 'text A' WHERE name = 'k000'")

        def count(partition):
            return sum(map(len, RecordReader(partition, source.spec, UNLIMITED).batches()))

        assert sum(map(count, others)) == 200 - first.pieces[0].keys.rows > 0
        with pytest.raises(InputChanged):
            count(first)
    assert read(f"sqlite:///{tmp_path}/in.db").texts[:2] == ["text A", "text 1"]


@pytest.mark.parametrize("rest", ["me:a b@host/db", "me:a/b?c@host/db", "host/db?user=me@corp&sslpassword=x"])
def test_a_url_is_shown_without_its_secrets(rest):
    assert redact_database_url(f"redshift+psycopg2://{rest}") == "redshift+psycopg2://host/db"


def test_long_rows_are_fetched_few_at_a_time():
    rows, steps = iter([("a" * 2**21,)] * 20 + [("b",)] * 20), []
    assert len(list(fetch_rows(lambda step: steps.append(step) or list(islice(rows, step))))) == 40
    assert max(steps) == 2
