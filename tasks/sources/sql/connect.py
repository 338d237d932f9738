"""Reach a database by its URL or through the user's function, and put its failures into words."""

import re
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import fsspec

from tokenmill.tasks.common.errors import InputError, StorageError, TokenmillError
from tokenmill.tasks.io.files import DATABASE_SCHEME, redact_credentials
from tokenmill.tasks.sources.formats.sqlite import is_retryable
from tokenmill.tasks.user_code.tracebacks import UserCodeError, running_user_code

Connector = Callable[[], Any] | str

SQLITE_URL = "sqlite:///"
PATIENCE_SECONDS = 120  # for a server that has answered before
CONNECT_SECONDS = 30
PACKAGES = {"postgresql": "'psycopg[binary]'", "mysql": "pymysql", "mariadb": "pymysql"}
MYSQL_DIALECTS = ("mysql", "mariadb")
# These servers send a result as fast as it is taken, and would hang up on a reader that waits for slow workers.
MYSQL_SETUP = (
    "SET SESSION net_write_timeout = 31536000, wait_timeout = 2147483, sql_select_limit = 18446744073709551615"
    " /*M!100100 , max_statement_time = 0 */"
)
# A URL that names no driver gets the first of these whose module is installed.
_MYSQL_DRIVERS = {"pymysql": "pymysql", "MySQLdb": "mysqldb"}
DRIVERS = {
    "postgresql": {"psycopg": "psycopg", "psycopg2": "psycopg2"},
    "mysql": _MYSQL_DRIVERS,
    "mariadb": _MYSQL_DRIVERS,
}
REFUSAL = re.compile(r"password|authenticat|access denied|pg_hba|does not exist|unknown database", re.IGNORECASE)
URL = re.compile(r"([\w+]+://)(?:[^:/]*(?::[^@]*)?@)?([^?&]*)")  # as SQLAlchemy reads it
STRAY_AT_SIGN = re.compile(r"://[^@]*:[^@]*@[^?]*@")


class ConnectionLost(StorageError):
    """The connection to a database has broken, or the server does not answer."""


def is_database_url(text: object) -> bool:
    """Whether it is a URL of SQLAlchemy's, and not one of a file system."""
    if not isinstance(text, str) or not (found := re.match(r"(\w+)(\+\w+)?://", text)):
        return False
    if re.fullmatch(DATABASE_SCHEME, found[1]) or found[1] == "sqlite" or found[2]:
        return True
    return found[1] not in fsspec.available_protocols() and found[1] in entry_points(group="sqlalchemy.dialects").names


def redact_database_url(url: str) -> str:
    """A database's URL for messages and receipts: without its user, its password and its options."""
    found = URL.match(url)
    return f"{found[1]}{found[2]}" if found else redact_credentials(url)


@contextmanager
def open_connection(connector: Connector, *, is_patient: bool = False) -> Iterator[Any]:
    """A new connection, of SQLAlchemy's or of the DB-API. `is_patient` waits for a server that is restarting."""
    deadline = time.monotonic() + PATIENCE_SECONDS * is_patient
    with ExitStack() as stack:
        while True:
            try:
                connection = (
                    _open_url(connector, stack)
                    if isinstance(connector, str)
                    else _call_connection_factory(connector, stack)
                )
                break
            except (ConnectionLost, UserCodeError) as error:
                if time.monotonic() >= deadline:
                    raise (TokenmillError(*error.args) if isinstance(error, ConnectionLost) else error) from None
                time.sleep(1)
        if is_mysql(connection):
            _set_up_mysql(connection, stack)
        yield connection


def dialect_name(connection: Any) -> str | None:
    """The kind of database behind a connection of SQLAlchemy's."""
    return connection.dialect.name if hasattr(connection, "exec_driver_sql") else None


def is_mysql(connection: Any) -> bool:
    """Whether a connection, of SQLAlchemy's or of the DB-API, is to MariaDB or MySQL."""
    return dialect_name(connection) in MYSQL_DIALECTS or driver_name(connection) in _MYSQL_DRIVERS


def driver_name(connection: Any) -> str:
    """The package that the class of a connection or a cursor is from."""
    return type(connection).__module__.partition(".")[0]


def _set_up_mysql(connection: Any, stack: ExitStack) -> None:
    with database_errors(InputError, "Check that the server lets a session set its variables"):
        if dialect_name(connection):
            stack.callback(connection.invalidate)  # the user's pool must not get it back with our settings
            connection.exec_driver_sql(MYSQL_SETUP)
        else:
            connection.cursor().execute(MYSQL_SETUP)


def _call_connection_factory(factory: Callable[[], Any], stack: ExitStack) -> Any:
    with running_user_code("The connection factory"):
        opened = factory()
    if not hasattr(opened, "cursor") and not hasattr(opened, "exec_driver_sql"):
        raise InputError(f"The connection factory returned a {type(opened).__name__}.", "Return a DB-API connection.")
    stack.callback(_close, opened)
    return opened


def _close(connection: Any) -> None:
    # After a failure, another thread may collect the reader. sqlite3 refuses that one, and closes as it is freed.
    with suppress(sqlite3.ProgrammingError):
        connection.close()


def _open_url(url: str, stack: ExitStack) -> Any:
    if url.startswith(SQLITE_URL):
        path = Path(url.removeprefix(SQLITE_URL)).absolute()
        with database_errors(InputError, f"Check the URL {url}"):
            stack.callback(_close, opened := sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True))
            return opened
    engine = _create_engine(url)
    try:
        connection = engine.connect()
    except Exception as error:
        cause = f"{redact_database_url(url)}: {_error_cause(error)}"
        if REFUSAL.search(_error_cause(error)):
            elsewhere = ", or set PGPASSWORD" if url.startswith("postgresql") else ""
            raise InputError(
                f"{cause}.", f"Check the user, the password and the database in the URL{elsewhere}."
            ) from None
        raise ConnectionLost(
            f"{cause}.", "Check the URL, and that the server runs and every worker reaches it."
        ) from None
    stack.callback(connection.close)
    stack.callback(connection.invalidate)  # this hangs up, where a rollback would fail on a lost connection
    return connection


def check_url(url: str) -> None:
    """Raise InputError if SQLAlchemy is missing, or would misread the URL."""
    scheme = url.partition("://")[0]
    if not find_spec("sqlalchemy"):
        raise InputError(f"A URL that starts with {scheme}:// needs SQLAlchemy.", f"Run: {_install_command(scheme)}")
    if STRAY_AT_SIGN.search(url):  # the rest of the password would pass for the host, and be shown
        raise InputError(f"The {scheme}:// URL has two @ signs.", "Write the one in the password as %40.")


def _dialect(scheme: str) -> str:
    return "postgresql" if (name := scheme.partition("+")[0]) == "postgres" else name


def _install_command(scheme: str) -> str:
    return f"pip install sqlalchemy {PACKAGES.get(_dialect(scheme), '')}".rstrip()


def _create_engine(url: str) -> Any:
    check_url(url)
    import sqlalchemy

    scheme, _, rest = url.partition("://")
    dialect, drivers = _dialect(scheme), DRIVERS.get(_dialect(scheme), {})
    driver = scheme.partition("+")[2] or next((name for module, name in drivers.items() if find_spec(module)), "")
    options = (
        {"connect_timeout": CONNECT_SECONDS} if driver in drivers.values() and "connect_timeout" not in url else {}
    )
    try:
        full = f"{dialect}+{driver}://{rest}" if driver else f"{dialect}://{rest}"
        return sqlalchemy.create_engine(full, poolclass=sqlalchemy.NullPool, connect_args=options)
    except ImportError as error:
        remedy = _install_command(scheme) if drivers and "+" not in scheme else f"pip install {error.name}"
        raise InputError(
            f"{redact_database_url(url)} needs the driver {error.name}, which is not installed.", f"Run: {remedy}"
        ) from None
    except sqlalchemy.exc.NoSuchModuleError:
        raise InputError(f"SQLAlchemy does not know {scheme}://.", "Check the URL, or install that dialect.") from None
    except (sqlalchemy.exc.ArgumentError, ValueError):  # its message may quote the password
        raise InputError("The URL is not valid.", f"Write it as {scheme}://USER:PASSWORD@HOST:PORT/DATABASE.") from None


@contextmanager
def database_errors(kind: type[TokenmillError], remedy: str, connection: Any = None) -> Iterator[None]:
    """Turn a driver's failure into this kind of error, unless it may pass. Drivers' errors have no common base."""
    try:
        yield
    except TokenmillError:
        raise
    except Exception as error:
        failure = f"The database failed: {_error_cause(error)}."
        is_closed = getattr(connection, "closed", False) in (1, 2) or not getattr(connection, "open", True)
        is_lost = is_closed or getattr(error, "connection_invalidated", False)
        if is_lost or is_retryable(error):
            raise (ConnectionLost if is_lost else StorageError)(
                failure, "Once that is fixed, rerun to resume."
            ) from None
        raise kind(failure, f"{remedy}.") from None


def sql_state(error: Exception) -> str:
    """The SQLSTATE of a PostgreSQL error that SQLAlchemy has wrapped, or an empty string."""
    cause = getattr(error, "orig", None)
    return getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None) or ""


@contextmanager
def closing_cursor(cursor: Any) -> Iterator[None]:
    """Close a cursor or a result after the block, though its connection may be gone.

    If rows are left in it, its connection is of no more use.
    """
    own = getattr(cursor, "cursor", cursor)  # a result forgets the driver's cursor when it fails
    try:
        yield
    finally:
        # PyMySQL fetches all the remaining rows when it closes or collects a cursor, and has no public way to stop.
        if driver_name(own) == "pymysql" and own._result:
            own._result.unbuffered_active = False
        for each in (own, cursor):  # SQLAlchemy would log a traceback if it were the first to find the connection gone
            with suppress(Exception):
                each.close()


def _error_cause(error: Exception) -> str:
    text = str(getattr(error, "orig", None) or error).strip() or type(error).__name__
    return redact_credentials(" ".join(text.splitlines()[0].split()).rstrip("."))
