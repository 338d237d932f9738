"""A SQL query, or a whole table, as a record stream, read through one cursor a batch at a time."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from tokenmill.tasks.common.errors import InputChanged, InputError, TokenmillError, quote_names
from tokenmill.tasks.sources.batches import BUFFERED_ROWS, Row, fetch_rows, rows_to_columns
from tokenmill.tasks.sources.partition import Columns
from tokenmill.tasks.sources.request import ReadRequest
from tokenmill.tasks.sources.sql.connect import (
    SQLITE_URL,
    ConnectionLost,
    Connector,
    closing_cursor,
    database_errors,
    dialect_name,
    driver_name,
    is_database_url,
    is_mysql,
    open_connection,
    redact_database_url,
)
from tokenmill.tasks.sources.sql.postgres import yielding_locks

TRIES = 3  # in a row that give no new rows
LOOKED_AT = 100  # of the items of a list, which may be millions of records
MYSQL_BIT = 16  # the type code of a column
HOLDS_LOCKS = (
    "The query is read through one cursor, and holds its locks until the last row is read. "
    "An ALTER TABLE waits for that, and other queries wait behind the ALTER. Use --table to read in ranges."
)

Result = tuple[list[str], Iterator[Row]]  # the names of the columns, and the rows


@dataclass(frozen=True)
class SqlQuery:
    """A query, and the way to its database. Nothing is opened until it is read."""

    query: str
    connection: Connector = field(repr=False)  # a URL may hold a password

    @property
    def identity(self) -> str:
        """What the state of a `stream` is checked against."""
        return self.query


def sql(query: str, connection: Callable[[], Any] | str) -> SqlQuery:
    """Make a SQL query into an input for `tokenize`, `train`, `stream` or `read`.

    The rows are fetched a batch at a time, so the result may be of any size.

    Args:
        query: A `SELECT` statement. End it with `ORDER BY` on a server, so that each run gets the same order.
        connection: A function that opens a new DB-API connection, which tokenmill closes. Or a database URL.
            URLs other than `sqlite:///PATH` need SQLAlchemy.

    Example:
        >>> source = tokenmill.sql("SELECT title, text FROM documents", lambda: sqlite3.connect("docs.sqlite"))
        >>> data = tokenmill.tokenize(source, text="{title} {text}", tokenizer="openai-community/gpt2", output="ids")
    """
    if not isinstance(query, str) or not query.strip():
        raise InputError(f"sql() got {query!r:.60} as its query.", "Pass a SELECT statement, and then the connection.")
    is_url = isinstance(connection, str) and "://" in connection
    is_factory = callable(connection) and not hasattr(connection, "cursor")  # a sqlite3 connection is callable too
    if not is_url and not is_factory:
        given = "text that is no URL" if isinstance(connection, str) else f"a {type(connection).__name__}"
        raise InputError(
            f"sql() got {given} as its second argument, the connection.",
            "Pass a function that opens one, such as lambda: sqlite3.connect(path), or a URL such as "
            "sqlite:///docs.sqlite.",
        )
    return SqlQuery(query, connection)


def accepts(data: Any) -> bool:
    """Whether it is what `tokenmill.sql` returns, or a database's URL."""
    return isinstance(data, SqlQuery) or find_server_url(data) is not None


def find_server_url(data: Any) -> str | None:
    """The URL of a database, if the input is one. A SQLite file is no such input, since it is read as a file."""
    items = data if isinstance(data, list | tuple) else [data]
    if not items or not any(is_database_url(item) and not item.startswith(SQLITE_URL) for item in items[:LOOKED_AT]):
        return None
    if len(items) > 1:
        raise InputError("A database server has to be the only input.", "Tokenize each by itself, and mix the results.")
    return str(items[0])


def holds_locks(data: Any, query: str | None) -> bool:
    """Whether the input is a query on a server, which is read to its end whoever waits for its tables."""
    if isinstance(data, SqlQuery):
        return isinstance(data.connection, str) and not data.connection.startswith("sqlite")
    return bool(query and find_server_url(data))


def read(data: Any, request: ReadRequest) -> Iterator[Columns]:
    """The rows of a query, or of a URL's `--table` or `--query`.

    After a lost connection the query is run again, and goes on if it starts with the rows that it has given.
    """
    connector: Connector = find_server_url(data) or data.connection
    hashes: list[int] = []  # of the parts so far
    failures = 0
    while True:
        with open_connection(connector, is_patient=failures > 0) as connection:
            given = len(hashes)
            try:
                yield from _skip_given_batches(_fetch_column_batches(connection, data, request), hashes)
                return
            except ConnectionLost:
                if (failures := 1 if len(hashes) > given else failures + 1) == TRIES:
                    raise


def _skip_given_batches(parts: Iterator[Columns], hashes: list[int]) -> Iterator[Columns]:
    for number, part in enumerate(parts):
        mark = hash(tuple(tuple(map(_hashable, cells)) for cells in part.values()))
        if number == len(hashes):
            hashes.append(mark)
            yield part
        elif mark != hashes[number]:
            raise InputChanged(
                "The reading of the database was interrupted, and its result now starts with other rows."
            )


def _hashable(cell: Any) -> str | bytes:
    return bytes(cell) if isinstance(cell, (bytes, bytearray, memoryview)) else str(cell)


def _fetch_column_batches(connection: Any, data: Any, request: ReadRequest) -> Iterator[Columns]:
    with ExitStack() as stack:
        with database_errors(InputError, "Check the query", connection):
            if query := data.query if isinstance(data, SqlQuery) else request.settings.query:
                names, rows = _execute_query(connection, query, stack)
            else:
                names, rows = _select_table(connection, find_server_url(data) or "", request, stack)
        if repeated := sorted({name for name in names if names.count(name) > 1 and request.reads(name)}):
            raise InputError(f"The query has several columns named {quote_names(repeated)}.", "Rename them with AS.")
        with database_errors(TokenmillError, "Once that is fixed, rerun to resume", connection):
            yield from rows_to_columns(names, rows)


def _select_table(connection: Any, url: str, request: ReadRequest, stack: ExitStack) -> Result:
    from tokenmill.tasks.sources.sql.table import find_table  # it needs SQLAlchemy

    if dialect_name(connection) == "postgresql":
        stack.enter_context(yielding_locks(connection, url, ConnectionLost))
        # A table with no key then starts with the same rows when it is read again.
        connection.exec_driver_sql("SET LOCAL synchronize_seqscans = off")
    table = find_table(connection, redact_database_url(url), request)
    return table.names, stack.enter_context(table.rows(connection, table.select_values(table.columns)))


def _execute_query(connection: Any, query: str, stack: ExitStack) -> Result:
    """Ask for a cursor on the server wherever the driver would otherwise load the whole result."""
    if dialect_name(connection):
        options = {"stream_results": True, "no_parameters": True}
        result = connection.exec_driver_sql(query, execution_options=options)
        stack.enter_context(closing_cursor(result))
        names = list(result.keys())
        return names, _with_numbers_for_bits(connection, result.cursor.description, fetch_rows(result.fetchmany))
    if driver_name(connection).startswith("psycopg"):
        cursor = connection.cursor(name="tokenmill", withhold=connection.autocommit)
        most = BUFFERED_ROWS
    else:
        kinds = [import_module(f"{driver_name(connection)}.cursors").SSCursor] if is_mysql(connection) else []
        cursor = connection.cursor(*kinds)
        most = 1  # no row count bounds the bytes, and with no request for each fetch, more would gain nothing
    stack.enter_context(closing_cursor(cursor))
    cursor.execute(query)
    first = cursor.fetchmany(1)  # a cursor on the server has no description until then
    if cursor.description is None:
        raise InputError("The query returns no table.", "Pass a SELECT statement.")
    rows = _with_numbers_for_bits(connection, cursor.description, fetch_rows(cursor.fetchmany, first, most))
    return [column[0] for column in cursor.description], rows


def _with_numbers_for_bits(connection: Any, description: Any, rows: Iterator[Any]) -> Iterator[Row]:
    """The drivers of MariaDB and MySQL give a BIT as bytes, which `--where "flag == 1"` would never match."""
    bits = {place for place, column in enumerate(description) if column[1] == MYSQL_BIT} if is_mysql(connection) else ()
    if not bits:
        return rows
    return (
        [int.from_bytes(cell) if place in bits and isinstance(cell, bytes) else cell for place, cell in enumerate(row)]
        for row in rows
    )
