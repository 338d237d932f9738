import sqlite3
from functools import partial

import pytest
import sqlalchemy
from formats import write
from support import read

import tokenmill
from tokenmill import InputError, TokenmillError

RECORDS = [{"id": n, "text": f"row {n}" if n % 10 else None} for n in range(40_000)]
QUERY = "SELECT * FROM documents WHERE text IS NULL OR text LIKE 'row%'"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write("sqlite", tmp_path_factory.mktemp("sql"), RECORDS)


def with_dict_rows(path):
    connection = sqlite3.connect(path)
    connection.row_factory = lambda cursor, row: dict(zip(("id", "text"), row, strict=True))
    return connection


CONNECTIONS = {
    "factory": lambda path: partial(sqlite3.connect, path),
    "dict rows": lambda path: partial(with_dict_rows, path),
    "URL": lambda path: f"sqlite:///{path}",
    "SQLAlchemy URL": lambda path: f"sqlite+pysqlite:///{path}",
    "SQLAlchemy engine": lambda path: (
        sqlalchemy.create_engine(f"sqlite:///{path}", poolclass=sqlalchemy.NullPool).connect
    ),
}


@pytest.mark.parametrize("kind", CONNECTIONS)
def test_a_query_gives_its_rows_in_several_partitions(path, tmp_path, kind):
    found = read(tokenmill.sql(QUERY, CONNECTIONS[kind](path)), tmp_path, keep="id", partition_size="200KB")
    assert found.kept("id") == [record["id"] for record in RECORDS if record["text"]]
    assert (found.skipped, len(found.partitions)) == ({"empty": 4000}, 3)


def test_the_connection_is_closed_and_an_empty_result_is_no_error(path, tmp_path):
    connection = sqlite3.connect(path)
    assert read(tokenmill.sql("SELECT * FROM documents LIMIT 0", lambda: connection), tmp_path).records == 0
    with pytest.raises(sqlite3.ProgrammingError, match="closed"):
        connection.execute("SELECT 1")


@pytest.mark.parametrize(
    ("query", "connection", "message"),
    [
        ("SELECT * FROM docs", None, "no such table: docs. Check the query"),
        ("SELECT id FROM documents", None, "The query has no column 'text'"),
        ("SELECT text, text FROM documents", None, "several columns named 'text'"),
        ("DELETE FROM documents", None, "readonly"),
        (QUERY, "sqlite:///missing.sqlite", "unable to open database file. Check the URL"),
        (QUERY, "nosuch://user:secret@127.0.0.1/db", r"^(?!.*secret).*does not know nosuch://"),
        (QUERY, "docs.sqlite", "Pass a function that opens one"),
        (QUERY, sqlite3.connect(":memory:"), "got a Connection"),
        (QUERY, lambda: None, "returned a NoneType"),
        (QUERY, lambda: 1 / 0, r"(?s)The connection factory raised.*1 / 0.*ZeroDivisionError"),
    ],
)
def test_a_wrong_query_or_connection_is_refused(path, tmp_path, query, connection, message):
    with pytest.raises(InputError, match=message):
        read(tokenmill.sql(query, connection or f"sqlite:///{path}"), tmp_path)


@pytest.mark.parametrize(
    ("scheme", "packages"),
    [("postgresql", " 'psycopg[binary]'"), ("postgres", " 'psycopg[binary]'"), ("mariadb", " pymysql"), ("mssql", "")],
)
def test_a_missing_library_is_named_by_its_own_package(monkeypatch, scheme, packages):
    monkeypatch.setattr("tokenmill.tasks.sources.sql.connect.find_spec", lambda _: None)
    with pytest.raises(InputError) as caught:
        read(f"{scheme}://127.0.0.1:9/corpus")
    assert str(caught.value).endswith(f"Run: pip install sqlalchemy{packages}")


def test_a_failure_midway_stops_the_run(path, tmp_path):
    query = "SELECT CASE WHEN id < 30000 THEN 'a' ELSE abs(-9223372036854775807 - 1) END AS text FROM documents"
    with pytest.raises(TokenmillError, match="The database failed: integer overflow"):
        read(tokenmill.sql(query, f"sqlite:///{path}"), tmp_path)
