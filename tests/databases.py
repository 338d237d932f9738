"""What the tests of each database server share."""

import sqlite3
from contextlib import closing

from support import GPT2, PROSE, read_rows

import tokenmill
from tokenmill.flows import incremental


def after_partitions(monkeypatch, count, action):
    """Call `action` once, when the run has done so many partitions."""
    add, done = incremental._ReceiptCollector.add, []

    def adding(*arguments):
        add(*arguments)
        done.append(None)
        if len(done) == count:
            action()

    monkeypatch.setattr(incremental._ReceiptCollector, "add", adding)
    monkeypatch.setattr(incremental, "BACKLOG", 2)


def check_job_3(server, run, tmp_path):
    """Job 3 gives the ids that it gives from SQLite, through a table, a query and a connection factory."""

    def join(batch):
        return batch.assign(total_text=batch["title"].fillna("") + " " + batch["text"].fillna(""))

    records = [(n, text[:20] if n % 3 else None, text if n % 7 else None) for n, text in enumerate(PROSE * 3)]
    create = "CREATE TABLE articles (id integer PRIMARY KEY, title text, text text)"
    with closing(sqlite3.connect(path := tmp_path / "docs.sqlite")) as db, db:
        db.execute(create)
        db.executemany("INSERT INTO articles VALUES (?, ?, ?)", records)
    with server.connect() as db:
        db.cursor().execute(create)
        db.cursor().executemany("INSERT INTO articles VALUES (%s, %s, %s)", records[::-1])
    job = {"map": join, "batch_format": "pandas", "text": "total_text", "tokenizer": GPT2, "max_length": 64}
    job |= {"overflow": "window", "emit": "length,labels", "keep": "id", "partition_size": "50KB"}
    query = "SELECT * FROM articles ORDER BY id"
    expected = read_rows(run(path, **job))
    assert len(expected) > len(records)
    assert read_rows(run(server.url, table="articles", output=tmp_path / "table", **job)) == expected
    assert read_rows(run(server.url, query=query, output=tmp_path / "query", **job)) == expected
    assert read_rows(run(tokenmill.sql(query, server.connect), output=tmp_path / "factory", **job)) == expected
