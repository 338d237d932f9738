"""The transactions in which a PostgreSQL table is read: they share a snapshot, and give way to other sessions.

The snapshot lets the driver and all workers see one state of the database. No other server can share one.

A reader holds a lock until its transaction ends. An `ALTER TABLE` waits for that lock, and every later query waits for
the `ALTER`. So a second connection watches the readers, and ends their sessions once one is in somebody's way. The
watch runs on the server, so it also works while our own process is busy, suspended or dead.
"""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

from tokenmill.tasks.common.errors import InputChanged, StorageError, TokenmillError
from tokenmill.tasks.sources.sql.connect import (
    ConnectionLost,
    database_errors,
    open_connection,
    redact_database_url,
    sql_state,
)

CONNECTIONS_TRIED = 50  # to reach one server, at an address that has several behind it
LOCK_NOT_AVAILABLE = "55P03"
ENDING_SECONDS = 2  # that a watch may take to end, once its reader has

WATCH_SETUP = (
    "SET TRANSACTION ISOLATION LEVEL READ COMMITTED",
    "SET LOCAL statement_timeout = 0",
    "SET LOCAL ROLE NONE",  # only the role that logged in may end its sessions
)
READERS = "pg_stat_activity WHERE application_name = '{name}' AND usename = session_user"
WATCH = """
DO $$
DECLARE
    is_wanted boolean := false;
    looks integer := 0;
BEGIN
    -- tokenmill ends its own readers here, if another session waits for one of their locks.
    WHILE NOT is_wanted AND EXISTS (SELECT FROM {readers} AND pid = {leader}) LOOP
        PERFORM pg_sleep(0.1), pg_stat_clear_snapshot();
        looks := mod(looks + 1, 10);
        CONTINUE WHEN looks > 0;
        is_wanted := EXISTS (
            SELECT FROM pg_locks WHERE NOT granted AND (
                -- CREATE INDEX CONCURRENTLY waits for every older snapshot, and this watch has one too.
                pg_blocking_pids(pid) && (ARRAY(SELECT pid FROM {readers}) || pg_backend_pid())
                -- That function does not know the process that replays the log on a replica.
                OR mode = 'AccessExclusiveLock' AND (database, relation) IN (
                    SELECT database, relation FROM pg_locks WHERE granted AND pid IN (SELECT pid FROM {readers})
                )
            )
        );
    END LOOP;
    PERFORM pg_terminate_backend(pid) FROM {readers};
    IF is_wanted THEN
        RAISE lock_not_available USING MESSAGE = 'tokenmill has ended its readers, which another session waited for';
    END IF;
END $$
"""

SNAPSHOT_GONE = ("22023", "42704")  # the states with which PostgreSQL refuses a snapshot, before version 17 and since
SNAPSHOT_SETUP = (
    "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY",
    "SET LOCAL idle_in_transaction_session_timeout = 0",  # the driver's connection waits until the run ends
)
SERVER = "SELECT extract(epoch FROM pg_postmaster_start_time())::text"  # replicas share every identifier but this
# The catalog's rows are those of the snapshot, while the function looks at the present.
REWRITTEN = """
SELECT relation FROM pg_locks LEFT JOIN pg_class ON pg_class.oid = relation
WHERE pid = pg_backend_pid() AND locktype = 'relation'
    AND (pg_class.oid IS NULL OR (relfilenode <> 0 AND relfilenode <> pg_relation_filenode(relation)))
"""


class Snapshot(NamedTuple):
    """A state of the database that lasts as long as the driver's transaction does."""

    name: str
    server: str  # the only one on which it exists
    watch: str  # the name of the `LockYielder` over its readers


def begin_read_transaction(connection: Any) -> None:
    """Start a new transaction, all of whose queries see one state."""
    connection.rollback()
    for statement in SNAPSHOT_SETUP:
        connection.exec_driver_sql(statement)


def export_snapshot(connection: Any, watch: str, place: str) -> Snapshot:
    """The snapshot of a transaction that has locked its tables.

    Raises InputChanged if one was rewritten before it got the lock, since the snapshot would find no rows in that one.
    """
    if connection.exec_driver_sql(REWRITTEN).first():
        raise InputChanged(f"The table in {place} was rewritten as the run began.")
    name = connection.exec_driver_sql("SELECT pg_export_snapshot()").scalar()
    return Snapshot(name, connection.exec_driver_sql(SERVER).scalar(), watch)


def join_snapshot(connection: Any, snapshot: Snapshot, place: str) -> bool:
    """Make a new connection see the snapshot. Raises InputChanged if that has ended.

    Returns False if the connection has reached another server, where it then sees a state of its own.
    """
    assert re.fullmatch(r"[0-9A-F-]+", snapshot.name)  # the statement takes no parameter
    begin_read_transaction(connection)
    name_session(connection, snapshot.watch)
    is_found = True
    try:
        connection.exec_driver_sql(f"SET TRANSACTION SNAPSHOT '{snapshot.name}'")
    except Exception as error:
        if sql_state(error) not in SNAPSHOT_GONE:
            raise
        is_found = False
        begin_read_transaction(connection)
    # A worker that waited behind an ALTER would wait for the driver, which waits for that worker.
    connection.exec_driver_sql("SET LOCAL lock_timeout = '100ms'")
    if connection.exec_driver_sql(SERVER).scalar() != snapshot.server:  # it may have another snapshot of that name
        return False
    if not is_found:
        raise snapshot_lost_error(place)
    return True


def snapshot_lost_error(place: str) -> InputChanged:
    """The error for a snapshot that has ended with the driver's connection."""
    return InputChanged(f"The connection to {place} was lost, and with it the state of the table that the run read.")


def name_session(connection: Any, name: str) -> None:
    """Put a connection under the watch with this name, until its transaction ends."""
    connection.exec_driver_sql(f"SET LOCAL application_name = '{name}'")


class LockYielder:
    """Watches a connection's transaction, and the others on its server that take the same `name`.

    It ends by itself with that transaction, and then ends the others.
    """

    def __init__(self, connection: Any, url: str) -> None:
        self.name, self._url, self._has_let_go = f"tokenmill {os.urandom(8).hex()}", url, False
        name_session(connection, self.name)
        self._leader = int(connection.exec_driver_sql("SELECT pg_backend_pid()").scalar())
        self._readers = READERS.format(name=self.name)
        self._is_over = threading.Event()
        self._thread = threading.Thread(
            target=self._keep_watching, args=self._connect(), name="tokenmill-locks", daemon=True
        )
        self._thread.start()

    def end(self) -> None:
        """Say that the reading is over, so that a watch which is cut off is not started again."""
        self._is_over.set()

    def has_let_go(self) -> bool:
        """Whether the watch is what has ended the readers. Ask once one of them has failed."""
        self._thread.join(ENDING_SECONDS)
        return self._has_let_go

    def _connect(self) -> tuple[Any, ExitStack]:
        """A connection to the reader's server, and what closes it."""
        for _ in range(CONNECTIONS_TRIED):
            with ExitStack() as stack, database_errors(TokenmillError, "Once that is fixed, rerun to resume"):
                connection = stack.enter_context(open_connection(self._url))
                for statement in WATCH_SETUP:
                    connection.exec_driver_sql(statement)
                if connection.exec_driver_sql(f"SELECT pid FROM {self._readers}").first():
                    return connection, stack.pop_all()
        raise StorageError(
            f"of {CONNECTIONS_TRIED} connections, none reached the server that the first one did.",
            "Give the address of one server.",
            place=redact_database_url(self._url),
        )

    def _keep_watching(self, connection: Any, stack: ExitStack) -> None:
        with suppress(TokenmillError):  # the server or the reader is gone, and so are its locks
            while not self._watch(connection, stack) and not self._is_over.wait(1):
                connection, stack = self._connect()

    def _watch(self, connection: Any, stack: ExitStack) -> bool:
        """Whether the watch ran to its end. It does not if an administrator ends long queries."""
        with stack:
            try:
                connection.exec_driver_sql(WATCH.format(readers=self._readers, leader=self._leader))
            except Exception as error:
                self._has_let_go = sql_state(error) == LOCK_NOT_AVAILABLE
                return self._has_let_go
        return True


@contextmanager
def yielding_locks(connection: Any, url: str, kind: type[TokenmillError]) -> Iterator[str]:
    """Watch the connection's transaction, and yield the name with which other connections join the watch.

    If the block fails since the watch has ended them, this raises `kind` with that cause.
    """
    with database_errors(TokenmillError, "Once that is fixed, rerun to resume"):
        watch = LockYielder(connection, url)
    try:
        yield watch.name
    except (ConnectionLost, InputChanged):
        watch.end()
        if watch.has_let_go():
            raise kind(describe_lock_wait(redact_database_url(url))) from None
        raise
    finally:
        watch.end()


def describe_lock_wait(place: str) -> str:
    """Why a reader has given up its transaction, as a sentence."""
    return f"Another session needed a lock on {place}, so tokenmill let go of the table."
