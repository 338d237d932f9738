"""A SQL query as a record stream, read through one cursor a batch at a time."""

import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenmill.tasks.errors import InputError, StorageError, TokenmillError, listing
from tokenmill.tasks.io.files import redacted
from tokenmill.tasks.sources.batches import size_of
from tokenmill.tasks.sources.formats.sqlite import may_pass
from tokenmill.tasks.sources.partition import BATCH_BYTES, BATCH_ROWS, Columns
from tokenmill.tasks.sources.request import ReadRequest
from tokenmill.tasks.user_code import running_user_code

SQLITE_URL = "sqlite:///"
BUFFERED_ROWS = 256  # that a server sends at a time

Row = Sequence[Any] | Mapping[str, Any]
Result = tuple[list[str], Iterator[Row]]  # the names of the columns, and the rows


@dataclass(frozen=True)
class SqlQuery:
    """A query, and the way to its database. Nothing is opened until it is read."""

    query: str
    connection: Callable[[], Any] | str = field(repr=False)  # a URL may hold a password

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
    """Whether it is what `tokenmill.sql` returns."""
    return isinstance(data, SqlQuery)


def read(data: SqlQuery, request: ReadRequest) -> Iterator[Columns]:
    """The query's rows. The last part may be empty, so that a result with no rows still has its columns."""
    with ExitStack() as stack:
        connection = _connect(data.connection, stack)
        with _failing_as(InputError, "Check the query"):
            names, rows = _execute(connection, data.query)
        if repeated := sorted({name for name in names if names.count(name) > 1 and request.reads(name)}):
            raise InputError(f"The query has several columns named {listing(repeated)}. Rename them with AS.")
        with _failing_as(TokenmillError, "Once that is fixed, rerun to resume"):
            yield from _in_parts(names, rows)


def _connect(connection: Callable[[], Any] | str, stack: ExitStack) -> Any:
    if isinstance(connection, str):
        with _failing_as(InputError, f"Check the URL {redacted(connection)}"):
            return stack.enter_context(closing(_open_url(connection)))
    with running_user_code("The connection factory"):
        opened = connection()
    if not hasattr(opened, "cursor") and not hasattr(opened, "exec_driver_sql"):
        raise InputError(f"The connection factory returned a {type(opened).__name__}. Return a DB-API connection.")
    return stack.enter_context(closing(opened))


def _open_url(url: str) -> Any:
    if url.startswith(SQLITE_URL):
        path = Path(url.removeprefix(SQLITE_URL)).absolute()
        return sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)
    try:
        import sqlalchemy
    except ImportError:
        raise InputError(f"{redacted(url)} needs SQLAlchemy. Run: pip install sqlalchemy") from None
    return sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool).connect()


def _execute(connection: Any, query: str) -> Result:
    """Ask for a cursor on the server wherever the driver would otherwise load the whole result."""
    if hasattr(connection, "exec_driver_sql"):
        options = {"stream_results": True, "max_row_buffer": BUFFERED_ROWS, "no_parameters": True}
        result = connection.exec_driver_sql(query, execution_options=options)
        return list(result.keys()), iter(result)
    if type(connection).__module__.startswith("psycopg"):
        cursor = connection.cursor(name="tokenmill", withhold=connection.autocommit)
        step = BUFFERED_ROWS
    else:
        cursor = connection.cursor()
        step = 1  # no row count bounds the bytes
    cursor.execute(query)
    first = cursor.fetchmany(step)  # a cursor on the server has no description until then
    if cursor.description is None:
        raise InputError("The query returns no table. Pass a SELECT statement.")
    return [column[0] for column in cursor.description], _rows_of(cursor, first, step)


def _rows_of(cursor: Any, fetched: Sequence[Row], step: int) -> Iterator[Row]:
    while fetched:
        yield from fetched
        fetched = cursor.fetchmany(step)


def _in_parts(names: list[str], rows: Iterator[Row]) -> Iterator[Columns]:
    part: list[tuple[Any, ...]] = []
    size = 0
    for row in rows:
        cells = tuple(row.values() if isinstance(row, Mapping) else row)
        part.append(cells)
        size += size_of(cells)
        if size >= BATCH_BYTES or len(part) == BATCH_ROWS:
            yield _as_columns(names, part)
            part, size = [], 0
    yield _as_columns(names, part)


def _as_columns(names: list[str], rows: list[tuple[Any, ...]]) -> Columns:
    return {name: [row[place] for row in rows] for place, name in enumerate(names)}


@contextmanager
def _failing_as(kind: type[TokenmillError], remedy: str) -> Iterator[None]:
    """Each driver has exceptions of its own, with no common base."""
    try:
        yield
    except TokenmillError:
        raise
    except Exception as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        if may_pass(error):
            raise StorageError(f"The database failed: {cause}. Once that is fixed, rerun to resume.") from None
        raise kind(f"The database failed: {redacted(cause)}. {remedy}.") from None
