"""Let the driver and all workers see one state of a database. Only PostgreSQL can share one between connections."""

import re
from typing import Any

from tokenmill.tasks.errors import InputChanged

GONE = ("22023", "42704")  # the states with which PostgreSQL refuses a snapshot, before version 17 and since
SETUP = (
    "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY",
    "SET LOCAL idle_in_transaction_session_timeout = 0",  # the driver's connection waits until the run ends
)


def take_snapshot(connection: Any) -> str | None:
    """The name of a snapshot that lasts as long as this new connection does, or None on another database."""
    if connection.dialect.name != "postgresql":
        return None
    for statement in SETUP:
        connection.exec_driver_sql(statement)
    return str(connection.exec_driver_sql("SELECT pg_export_snapshot()").scalar())


def join_snapshot(connection: Any, name: str, place: str) -> None:
    """Make a new connection see the snapshot. Raises InputChanged if that has ended."""
    assert re.fullmatch(r"[0-9A-F-]+", name)  # the statement takes no parameter
    for statement in SETUP:
        connection.exec_driver_sql(statement)
    try:
        connection.exec_driver_sql(f"SET TRANSACTION SNAPSHOT '{name}'")
    except Exception as error:
        cause = getattr(error, "orig", None)
        if (getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)) in GONE:
            raise snapshot_lost(place) from None
        raise


def snapshot_lost(place: str) -> InputChanged:
    """The error for a snapshot that has ended with the driver's connection."""
    return InputChanged(f"The connection to {place} was lost, and with it the state of the table that the run read.")
