"""A SQL query, or a whole table, as a record stream, read through one cursor a batch at a time."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from tokenmill.tasks.errors import InputChanged, InputError, TokenmillError, listing
from tokenmill.tasks.sources.partition import Columns
from tokenmill.tasks.sources.request import ReadRequest
from tokenmill.tasks.sources.sql.connect import (
    SQLITE_URL,
    ConnectionLost,
    Connector,
    close_quietly,
    connected,
    failing_as,
    is_database_url,
    shown,
)
from tokenmill.tasks.sources.sql.rows import BUFFERED_ROWS, Row, fetched, in_parts

TRIES = 3
LOOKED_AT = 100  # of the items of a list, which may be millions of records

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
        raise InputError(f"sql() got {query!r:.60} as its query. Pass a SELECT statement, and then the connection.")
    is_url = isinstance(connection, str) and "://" in connection
    is_factory = callable(connection) and not hasattr(connection, "cursor")  # a sqlite3 connection is callable too
    if not is_url and not is_factory:
        given = "text that is no URL" if isinstance(connection, str) else f"a {type(connection).__name__}"
        raise InputError(
            f"sql() got {given} as its second argument, the connection. Pass a function that opens one, such as "
            "lambda: sqlite3.connect(path), or a URL such as sqlite:///docs.sqlite."
        )
    return SqlQuery(query, connection)


def accepts(data: Any) -> bool:
    """Whether it is what `tokenmill.sql` returns, or a database's URL."""
    return isinstance(data, SqlQuery) or url_in(data) is not None


def url_in(data: Any) -> str | None:
    """The URL of a database, if the input is one. A SQLite file is no such input, since it is read as a file."""
    items = data if isinstance(data, list | tuple) else [data]
    if not items or not any(is_database_url(item) and not item.startswith(SQLITE_URL) for item in items[:LOOKED_AT]):
        return None
    if len(items) > 1:
        raise InputError("A database server has to be the only input. Tokenize each by itself, and mix the results.")
    return str(items[0])


def read(data: Any, request: ReadRequest) -> Iterator[Columns]:
    """The rows of a query, or of a URL's `--table` or `--query`.

    After a lost connection the query is run again, and goes on if it starts with the rows that it has given.
    """
    connector: Connector = url_in(data) or data.connection
    hashes: list[int] = []  # of the parts so far
    for tries in range(1, TRIES + 1):
        with connected(connector, is_patient=tries > 1) as connection:
            try:
                yield from _new_parts(_parts(connection, data, request), hashes)
                return
            except ConnectionLost:
                if tries == TRIES:
                    raise


def _new_parts(parts: Iterator[Columns], hashes: list[int]) -> Iterator[Columns]:
    for number, part in enumerate(parts):
        mark = hash(tuple(tuple(map(_hashable, cells)) for cells in part.values()))
        if number == len(hashes):
            hashes.append(mark)
            yield part
        elif mark != hashes[number]:
            raise InputChanged("The connection to the database was lost, and the query now starts with other rows.")


def _hashable(cell: Any) -> str | bytes:
    return bytes(cell) if isinstance(cell, bytes | bytearray | memoryview) else str(cell)


def _parts(connection: Any, data: Any, request: ReadRequest) -> Iterator[Columns]:
    with ExitStack() as stack:
        with failing_as(InputError, "Check the query", connection):
            if query := data.query if isinstance(data, SqlQuery) else request.settings.query:
                names, rows = _execute(connection, query, stack)
            else:
                names, rows = _select(connection, shown(url_in(data) or ""), request, stack)
        if repeated := sorted({name for name in names if names.count(name) > 1 and request.reads(name)}):
            raise InputError(f"The query has several columns named {listing(repeated)}. Rename them with AS.")
        with failing_as(TokenmillError, "Once that is fixed, rerun to resume", connection):
            yield from in_parts(names, rows)


def _select(connection: Any, place: str, request: ReadRequest, stack: ExitStack) -> Result:
    from tokenmill.tasks.sources.sql.table import find_table  # it needs SQLAlchemy

    table = find_table(connection, place, request)
    return table.names, stack.enter_context(table.rows(connection, table.columns))


def _execute(connection: Any, query: str, stack: ExitStack) -> Result:
    """Ask for a cursor on the server wherever the driver would otherwise load the whole result."""
    if hasattr(connection, "exec_driver_sql"):
        options = {"stream_results": True, "no_parameters": True}
        result = connection.exec_driver_sql(query, execution_options=options)
        stack.callback(close_quietly, result)
        return list(result.keys()), fetched(result.fetchmany)
    if type(connection).__module__.startswith("psycopg"):
        cursor = connection.cursor(name="tokenmill", withhold=connection.autocommit)
        most = BUFFERED_ROWS
    else:
        cursor = connection.cursor()
        most = 1  # no row count bounds the bytes, and with no server to wait for, more would gain nothing
    stack.callback(close_quietly, cursor)
    cursor.execute(query)
    first = cursor.fetchmany(1)  # a cursor on the server has no description until then
    if cursor.description is None:
        raise InputError("The query returns no table. Pass a SELECT statement.")
    return [column[0] for column in cursor.description], fetched(cursor.fetchmany, first, most)
