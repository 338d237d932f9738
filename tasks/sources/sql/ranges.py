"""Read a table on a server as ranges of its key. The driver finds them, and workers read them on their own connections.

Each range has a checksum, by which a rerun knows it. A range ends where a hash of the key says, so that a new or
deleted row leaves the other ranges as they are.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa
import sqlalchemy
import xxhash

from tokenmill.tasks.common.errors import InputChanged, InputError, TokenmillError
from tokenmill.tasks.common.memory import TaskMemory
from tokenmill.tasks.config.formats import TABLE_RANGE
from tokenmill.tasks.io.files import File
from tokenmill.tasks.sources.batches import FETCHED_BYTES, batch_bytes, estimate_size, rows_to_columns
from tokenmill.tasks.sources.partition import (
    BATCH_ROWS,
    LONGEST_RECORD_BYTES,
    SAMPLE_ROWS,
    TOO_LONG,
    Partition,
    Piece,
    RawBatch,
)
from tokenmill.tasks.sources.request import SOURCE, ReadRequest
from tokenmill.tasks.sources.sql import mysql
from tokenmill.tasks.sources.sql.connect import (
    ConnectionLost,
    database_errors,
    open_connection,
    redact_database_url,
    sql_state,
)
from tokenmill.tasks.sources.sql.postgres import (
    CONNECTIONS_TRIED,
    LOCK_NOT_AVAILABLE,
    Snapshot,
    begin_read_transaction,
    describe_lock_wait,
    export_snapshot,
    join_snapshot,
    snapshot_lost_error,
    yielding_locks,
)
from tokenmill.tasks.sources.sql.table import Key, Table, find_table
from tokenmill.tasks.sources.streams import column_types, raw_batches

ROW_OVERHEAD_BYTES = 32
DIGESTS_AT_ONCE = 10_000  # of about 200 bytes each

COST = 10  # the driver's two buffers, a Python string of up to 4 bytes a character, and its copies on the way to Arrow
UNDEFINED = ("42P01", "42703", "42883")  # PostgreSQL's states for a table, a column or an operator that is not there


class KeyRange(NamedTuple):
    """The rows whose keys are over `after` and up to `through`."""

    after: Key
    through: Key
    rows: int
    longest: int  # the bytes of its longest row
    checksum: str


class RowDigest(NamedTuple):
    """What is known of a row before it is read."""

    key: Key
    size: int
    content: Key  # its values, or hashes of them


@dataclass(frozen=True, kw_only=True)
class TableFile(File):
    """Stands for a table in its pieces, and takes to the workers what they need to read it."""

    table: Table = field(repr=False, compare=False)
    snapshot: Snapshot | None


@dataclass(frozen=True)
class OpenTable:
    """A table with a key, and the driver's connection, which holds the snapshot."""

    file: TableFile
    connection: Any
    request: ReadRequest

    def column_types(self) -> dict[str, pa.DataType]:
        """The types of the wanted columns, by the first rows. Those that only give text are not fetched for it."""
        texts = set(self.request.text_columns).difference(self.request.settings.keep)
        table = self.file.table
        types = dict.fromkeys(table.names, pa.string())
        if not (others := [column for column in table.columns if column.name not in texts]):
            return types
        with database_errors(InputError, "Check --table"):
            with table.rows(self.connection, table.select_values(others), limit=SAMPLE_ROWS) as rows:
                types |= column_types(next(rows_to_columns([str(column.name) for column in others], rows)))
                if table.is_mysql:  # its connection takes no other query while rows are left
                    deque(rows, maxlen=0)
            return types | (self._wider_types() if table.is_mysql else {})

    def _wider_types(self) -> dict[str, pa.DataType]:
        """The types of the kept columns that hold, anywhere in the table, a value which needs a wider one."""
        kept = (column for column in self.file.table.columns if column.name in self.request.settings.keep)
        return {
            str(column.name): wider[1]
            for column in kept
            if (wider := mysql.wider_type(column))
            and self.connection.execute(sqlalchemy.select(sqlalchemy.exists().where(wider[0]))).scalar()
        }

    def partitions(self, size: int) -> Iterator[Partition]:
        """Ranges of about `size` bytes. They are found in one pass over the table, as they are asked for."""
        # A row's number changes with each row before it, so a receipt depends on it only if the output does.
        is_numbered = SOURCE in self.request.settings.keep and not self.file.table.has_integer_key
        rows = 0
        try:
            for index, (keys, weight) in enumerate(split_into_key_ranges(self._digests(), size)):
                yield Partition(index, (Piece(self.file, weight, rows * is_numbered, keys=keys),))
                rows += keys.rows
        except ConnectionLost:
            with open_connection(self.file.url, is_patient=True):
                raise snapshot_lost_error(self.file.path) from None

    def _digests(self) -> Iterator[RowDigest]:
        table, count, last = self.file.table, len(self.file.table.keys), None
        is_on_server = self.file.snapshot is not None
        values = _digest_on_server(table) if is_on_server else table.select_values(table.columns)
        step = DIGESTS_AT_ONCE if is_on_server else None
        with (
            database_errors(TokenmillError, "Once that is fixed, rerun to resume"),
            table.rows(self.connection, [*table.select_keys(), *values], step=step) as rows,
        ):
            for row in rows:
                key, content = row[:count], row[count:]
                if key == last or None in key or (float in map(type, key) and not table.is_mysql):
                    raise self._no_key(key, is_repeated=key == last)
                yield RowDigest(last := key, content[0] if is_on_server else estimate_size(content), content)
        if not is_on_server:
            self.connection.invalidate()  # it has no snapshot to hold, and its transaction would keep an ALTER waiting

    def _no_key(self, key: Key, *, is_repeated: bool) -> InputError:
        cause = f"holds {key[0]!r:.60}{' twice' * is_repeated}"
        return InputError(
            f"the key {self.file.table.keys[0].name!r} {cause}.",
            "Give --key a column whose values are unique, never null and no floats, or read the table with --query.",
            place=self.file.path,
        )


def open_table(url: str, request: ReadRequest, stack: ExitStack) -> OpenTable | None:
    """The table that the settings name, or None if it has no key. Its snapshot lasts until the stack is closed."""
    with ExitStack() as own:
        connection = own.enter_context(open_connection(url))
        with database_errors(InputError, "Check --table"):
            if connection.dialect.name == "postgresql":
                table, snapshot = _find_with_snapshot(connection, url, request, own)
            else:
                table, snapshot = find_table(connection, redact_database_url(url), request), None
        if not table.keys:
            return None
        stack.enter_context(own.pop_all())
    file = TableFile(
        redact_database_url(url), redact_database_url(url), 0, "", TABLE_RANGE, url, table=table, snapshot=snapshot
    )
    return OpenTable(file, connection, request)


def _find_with_snapshot(connection: Any, url: str, request: ReadRequest, stack: ExitStack) -> tuple[Table, Snapshot]:
    # An ALTER that is under way has to end before the snapshot is taken.
    with yielding_locks(connection, url, InputChanged), database_errors(InputError, "Check --table"):
        find_table(connection, redact_database_url(url), request)
    begin_read_transaction(connection)
    watch = stack.enter_context(yielding_locks(connection, url, InputChanged))
    table = find_table(connection, redact_database_url(url), request)
    return table, export_snapshot(connection, watch, redact_database_url(url))


def has_same_rows(connection: Any, table: Table, keys: KeyRange) -> bool:
    """Whether a range on PostgreSQL has, in this connection's transaction, the checksum that the driver found."""
    checksum, count = xxhash.xxh3_128(), len(table.keys)
    values = [*table.select_keys(), *_digest_on_server(table)]
    with table.rows(connection, values, keys.after, keys.through, DIGESTS_AT_ONCE) as rows:
        for row in rows:
            add_to_checksum(checksum, row[:count], row[count:])
    return checksum.hexdigest() == keys.checksum


def _digest_on_server(table: Table) -> list[Any]:
    """A row's bytes and a hash of each cell, which PostgreSQL works out, so that the driver gets no text."""
    texts = [sqlalchemy.cast(column, sqlalchemy.Text).collate("C") for column in table.columns]
    sizes = (sqlalchemy.func.coalesce(sqlalchemy.func.octet_length(text), 0) for text in texts)
    total = sum(sizes, sqlalchemy.cast(0, sqlalchemy.BigInteger))
    return [total, *(sqlalchemy.func.hashtextextended(text, sqlalchemy.literal_column("0")) for text in texts)]


def add_to_checksum(checksum: xxhash.xxh3_128, key: Key, content: Key) -> None:
    """Add one row to the checksum of its range."""
    checksum.update(repr((key, content)).encode())


def split_into_key_ranges(digests: Iterable[RowDigest], size: int) -> Iterator[tuple[KeyRange, int]]:
    """Each range with its bytes. Past half of `size`, each row ends a range with a chance in step with its own."""
    after: Key = ()
    last: Key = ()
    checksum, rows, weight, longest = xxhash.xxh3_128(), 0, 0, 0
    is_full = False
    for key, row_bytes, content in digests:
        is_too_long = row_bytes > LONGEST_RECORD_BYTES  # it gets a range of its own, which is never fetched
        if rows and (is_full or is_too_long):
            yield KeyRange(after, last, rows, longest, checksum.hexdigest()), weight
            checksum, rows, weight, longest, after = xxhash.xxh3_128(), 0, 0, 0, last
        add_to_checksum(checksum, key, content)
        share = row_bytes + ROW_OVERHEAD_BYTES
        rows, weight, longest, last = rows + 1, weight + share, max(longest, row_bytes), key
        is_drawn = 2 * weight >= size and xxhash.xxh3_64_intdigest(repr(key).encode()) * size < 2**65 * share
        is_full = is_drawn or is_too_long or weight >= 4 * size
    if rows:
        yield KeyRange(after, last, rows, longest, checksum.hexdigest()), weight


def read(piece: Piece, request: ReadRequest, memory: TaskMemory) -> Iterator[RawBatch]:
    """The wanted columns of the range's rows. A row's position is its key if that is an integer."""
    table = _table_file(piece).table
    keys, done_bytes = cast(KeyRange, piece.keys), 0
    unit = str(table.keys[0].name) if table.has_integer_key else "row"
    if keys.longest > LONGEST_RECORD_BYTES:
        position = keys.through[0] if table.has_integer_key else piece.start + 1
        nulls = {name: [None] for name in request.wanted(table.names)}
        yield RawBatch(nulls, np.array([position]), piece.size, {0: TOO_LONG}, unit)
        return
    memory.require_for_record(keys.longest, COST)
    positions: list[int] = []  # of the rows that are fetched, and in no batch yet
    for batch in raw_batches(rows_to_columns(table.names, _read_checked_rows(piece, positions)), request):
        own, positions[:] = positions[: batch.size], positions[batch.size :]
        done_bytes = min(done_bytes + batch_bytes(batch), piece.size)
        yield replace(batch, positions=np.array(own), done_bytes=done_bytes, unit=unit)


def _read_checked_rows(piece: Piece, positions: list[int]) -> Iterator[Key]:
    """With no snapshot the rows may have changed since the driver saw them, and their checksum shows that."""
    table = _table_file(piece).table
    keys, width, is_integer = cast(KeyRange, piece.keys), len(table.keys), table.has_integer_key
    checksum = None if _table_file(piece).snapshot else xxhash.xxh3_128()
    step, count = min(FETCHED_BYTES // max(keys.longest, 1) + 1, BATCH_ROWS), 0
    with _fetch_range(piece, [*table.select_keys(), *table.select_values(table.columns)], step) as rows:
        for count, row in enumerate(rows, 1):
            positions.append(row[0] if is_integer else piece.start + count)
            if checksum:
                add_to_checksum(checksum, row[:width], row[width:])
            yield row[width:]
    if count != keys.rows or (checksum and checksum.hexdigest() != keys.checksum):
        raise _table_changed_error(piece)


def locate(piece: Piece, request: ReadRequest, positions: Sequence[int]) -> list[str]:
    """Describe positions by their rows' keys."""
    table = _table_file(piece).table
    columns = table.key_columns
    name, wanted = ", ".join(key.name for key in columns), set(positions)
    if table.has_integer_key:
        return [f"{name} {position}" for position in positions]
    with _fetch_range(piece, table.select_values(columns), BATCH_ROWS) as rows:
        keys = {
            number: ", ".join(map(str, row)) for number, row in enumerate(rows, piece.start + 1) if number in wanted
        }
    return [f"{name} {keys.get(position, '?')!r:.200}" for position in positions]


@contextmanager
def _fetch_range(piece: Piece, values: Sequence[Any], step: int) -> Iterator[Iterator[Any]]:
    file, keys = _table_file(piece), cast(KeyRange, piece.keys)
    for tries in range(CONNECTIONS_TRIED):
        with ExitStack() as stack:
            connection = stack.enter_context(open_connection(file.url, is_patient=True))
            with database_errors(TokenmillError, "Once that is fixed, rerun to resume"), _detect_table_changes(piece):
                if file.snapshot and not join_snapshot(connection, file.snapshot, file.path):
                    if tries:  # one replica has other rows, so only the driver's own is worth looking for
                        continue
                    stack.enter_context(yielding_locks(connection, file.url, InputChanged))
                    if not has_same_rows(connection, file.table, keys):
                        continue
                with file.table.rows(connection, values, keys.after, keys.through, step) as rows:
                    yield rows
                return
    raise _table_changed_error(piece)


@contextmanager
def _detect_table_changes(piece: Piece) -> Iterator[None]:
    """Raise InputChanged for PostgreSQL's errors that come of a change to the table's definition."""
    try:
        yield
    except Exception as error:
        if sql_state(error) == LOCK_NOT_AVAILABLE:
            raise InputChanged(describe_lock_wait(piece.file.path)) from None
        if sql_state(error) in UNDEFINED:
            raise _table_changed_error(piece) from None
        raise


def _table_changed_error(piece: Piece) -> InputChanged:
    return InputChanged(f"The table in {piece.file.path} changed while it was read.")


def _table_file(piece: Piece) -> TableFile:
    return cast(TableFile, piece.file)
