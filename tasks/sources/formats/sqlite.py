"""SQLite. A table is split into ranges of its real keys. A view or a query has none, so its rows are copied."""

import sqlite3
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import reduce
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill.tasks.common.errors import InputError, StorageError, TokenmillError, did_you_mean, quote_names
from tokenmill.tasks.common.memory import WORKING_BYTES, OutOfMemory, TaskMemory
from tokenmill.tasks.common.units import format_bytes
from tokenmill.tasks.io.files import File, is_local
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.sources import spool
from tokenmill.tasks.sources.cells import infer_arrow_type
from tokenmill.tasks.sources.partition import (
    BATCH_BYTES,
    BATCH_ROWS,
    LONGEST_RECORD_BYTES,
    SAMPLE_ROWS,
    TOO_LONG,
    Extract,
    Piece,
    RawBatch,
)
from tokenmill.tasks.sources.protocol import FileHead, locate_rows
from tokenmill.tasks.sources.request import ReadRequest

COST = 4  # SQLite's copy of a cell, Python's, and Arrow's while it grows
SIZING_ROWS = 200  # at the start of each piece, to learn how long rows are there
ROW_OVERHEAD_BYTES = 32
BUSY_SECONDS = 30  # how long to wait for a writer's lock
PASSING_ERRORS = ("SQLITE_BUSY", "SQLITE_IOERR", "SQLITE_LOCKED", "SQLITE_PROTOCOL")

Key = tuple[Any, ...]


@dataclass(frozen=True)
class Relation:
    """What to read, as SQL."""

    source: str  # a quoted table or view, or the user's query
    columns: list[str]
    keys: list[str]  # quoted, or none
    has_rowid: bool = False

    def select(self, columns: Sequence[str], after: Key = (), through: Key = ()) -> tuple[str, Key]:
        """The SQL and its parameters for the rows whose keys are over `after` and up to `through`, in key order."""
        keys = ", ".join(self.keys)
        bounds = [
            f"({keys}) {sign} ({', '.join('?' * len(key))})" for sign, key in ((">", after), ("<=", through)) if key
        ]
        where = f" WHERE {' AND '.join(bounds)}" if bounds else ""
        order = f" ORDER BY {keys}" if keys else ""
        return f"SELECT {', '.join(columns)} FROM {self.source}{where}{order}", after + through


def is_retryable(error: Exception) -> bool:
    """Whether an error says that a SQLite database is busy or that its disk failed, so that a retry may work."""
    return _error_name(error).startswith(PASSING_ERRORS)


def _error_name(error: Exception) -> str:
    return str(getattr(error, "sqlite_errorname", ""))


def _quote_identifier(name: str) -> str:
    # In double quotes, a name that does not exist would pass for a string.
    return "`" + name.replace("`", "``") + "`"


@contextmanager
def _open_relation(
    file: File, request: ReadRequest, longest_cell: int
) -> Iterator[tuple[sqlite3.Connection, Relation]]:
    if not is_local(file.url):
        raise InputError("SQLite reads only local files.", "Copy it to a disk that all workers share.", place=file.path)
    try:
        # Read-only, but not immutable: that would miss the rows still in the write-ahead log.
        with closing(
            sqlite3.connect(
                f"{Path(file.url).as_uri()}?mode=ro", uri=True, timeout=BUSY_SECONDS, check_same_thread=False
            )
        ) as db:
            db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, longest_cell)
            yield db, _find_relation(db, file, request)
    except sqlite3.Error as error:
        if is_retryable(error) or _error_name(error) == "SQLITE_FULL":
            kind = StorageError if is_retryable(error) else TokenmillError
            raise kind(f"{error}.", "Once that is fixed, rerun the command to resume.", file.path) from None
        remedy = "Check --query" if request.settings.query else "Check that it is a whole SQLite database"
        raise InputError(f"{error}.", f"{remedy}.", place=file.path) from None


def _find_relation(db: sqlite3.Connection, file: File, request: ReadRequest) -> Relation:
    if query := request.settings.query:
        source = f"({query.strip().rstrip(';')}\n)"
        return Relation(source, _column_names(db.execute(f"SELECT * FROM {source} LIMIT 0")), [])
    listed = (
        "SELECT name, type FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT LIKE 'sqlite!_%' ESCAPE '!'"
    )
    tables = dict(db.execute(listed))
    wanted = request.settings.table or (next(iter(tables)) if len(tables) == 1 else None)
    name = next((name for name in tables if wanted and name.lower() == wanted.lower()), None)
    if name is None:
        cause = f"has no table {wanted!r}" if wanted else "does not hold exactly one table"
        remedy = did_you_mean(wanted or "", tables) or " Name one with --table."
        raise InputError(f"{file.path} {cause}. Its tables are: {quote_names(tables)}.", remedy)
    source = _quote_identifier(name)
    columns = _column_names(db.execute(f"SELECT * FROM {source} LIMIT 0"))
    if tables[name] == "view":
        return Relation(source, columns, [])
    for rowid in (alias for alias in ("rowid", "_rowid_", "oid") if alias not in map(str.lower, columns)):
        try:
            db.execute(f"SELECT {rowid} FROM {source} LIMIT 0")
            return Relation(source, columns, [rowid], has_rowid=True)
        except sqlite3.OperationalError as error:
            if is_retryable(error):  # any other means that the table is WITHOUT ROWID
                raise
        primary = db.execute("SELECT name FROM pragma_table_info(?) WHERE pk ORDER BY pk", (name,))
        return Relation(source, columns, [_quote_identifier(key) for (key,) in primary])
    return Relation(source, columns, [])


def _column_names(cursor: sqlite3.Cursor) -> list[str]:
    return [column[0] for column in cursor.description]


def _wanted_columns(file: File, request: ReadRequest, relation: Relation) -> list[str]:
    """SQL ignores the case of a name, and so do we."""
    spelling = {name.lower(): name for name in request.columns}
    request.require_columns(file.path, [spelling.get(name.lower(), name) for name in relation.columns])
    return [_quote_identifier(name) for name in request.wanted(relation.columns)]


def _row_bytes(row: Sequence[Any]) -> int:
    return ROW_OVERHEAD_BYTES + sum([len(cell) for cell in row if type(cell) in (bytes, bytearray)])


def head(file: File, request: ReadRequest) -> FileHead:
    """The wanted columns. If any column is kept, their types come from the first rows."""
    with _open_relation(file, request, WORKING_BYTES // COST) as (db, relation):
        names = request.wanted(relation.columns)
        wanted = _wanted_columns(file, request, relation)
        # Only types matter, so cells stand in for their kind and no text is loaded.
        kinds = {"integer": 0, "real": 0.0, "text": "", "blob": b"", "null": None}
        rows: list[Key] = []
        if request.settings.keep:
            with suppress(sqlite3.DataError):
                rows += islice(db.execute(*relation.select([f"typeof({name})" for name in wanted])), SAMPLE_ROWS)
    return FileHead({name: infer_arrow_type(kinds[row[at]] for row in rows) for at, name in enumerate(names)})


def split(file: File, request: ReadRequest, size: int) -> Iterator[Piece]:
    """Split a table into ranges of keys of about `size` bytes. Without keys, it is one piece or extracts."""
    if request.extract_to:
        return _extracted_pieces(file, request, size, request.extract_to)
    return (_split_roughly if request.splits_roughly else _split_evenly)(file, request, size)


def _split_evenly(file: File, request: ReadRequest, size: int) -> Iterator[Piece]:
    with _open_relation(file, request, WORKING_BYTES // COST) as (db, relation):
        wanted, after, start, left = _wanted_columns(file, request, relation), (), 0, file.size
        while relation.keys:
            count = max(size // _mean_row_bytes(db, *relation.select(wanted, after), size), 1)
            sql, bounds = relation.select(relation.keys, after)
            last = db.execute(f"{sql} LIMIT 2 OFFSET {count - 1}", bounds).fetchall()
            if len(last) < 2:
                break
            yield Piece(file, min(size, left), start, keys=(after, last[0]))
            after, start, left = last[0], start + count, max(left - size, 0)
        yield Piece(file, left, start, keys=(after, ()))


def needs_extracts(file: File, request: ReadRequest) -> bool:
    """Whether what is to be read has no keys to be split by."""
    with _open_relation(file, request, WORKING_BYTES // COST) as (_, relation):
        return not relation.keys


def _extracted_pieces(file: File, request: ReadRequest, size: int, folder: Folder) -> Iterator[Piece]:
    """A query may give other rows each time, so the hash of an extract is part of its piece's key."""
    rows, left, checksum = 0, file.size, 0

    def batches() -> Iterator[RawBatch]:
        nonlocal rows, checksum
        for batch in read(Piece(file, file.size), request, TaskMemory(0)):
            rows += batch.size
            checksum = reduce(_add_row_to_checksum, zip(*batch.columns.values(), strict=True), checksum)
            yield batch

    start, start_checksum, has_rest = 0, 0, True
    with suppress(OutOfMemory):
        for partition in spool.spool(batches(), file.path, size, folder):
            copy = partition.pieces[0].file
            yield Piece(file, min(copy.size, left), start, rows, (copy.stamp,), Extract(copy))
            start, start_checksum, left = rows, checksum, max(left - copy.size, 0)
        has_rest = False
    if has_rest or not rows:  # after a cell that is too long for the driver, a worker reads on
        yield Piece(file, left, start, keys=(start_checksum,) if start else ())


def _add_row_to_checksum(earlier: int, row: Key) -> int:
    return reduce(
        lambda crc, cell: zlib.crc32(cell if isinstance(cell, bytes | bytearray) else repr(cell).encode(), crc),
        row,
        earlier,
    )


def _rows_after(rows: Iterator[Key], piece: Piece) -> Iterator[Key]:
    """The rest of a query whose first rows the driver has extracted, unless it now starts with other rows."""
    if piece.start and (reduce(_add_row_to_checksum, islice(rows, piece.start), 0),) != piece.keys:
        raise InputError(
            f"{piece.file.path} has to be read twice because of a long cell, and gave its rows in another order.",
            "Give the query an ORDER BY that does not change, or copy its result into a table.",
        )
    return rows


def _split_roughly(file: File, request: ReadRequest, size: int) -> Iterator[Piece]:
    """Equal ranges of rowids, if they have few gaps. That takes two lookups, however large the table is."""
    with _open_relation(file, request, WORKING_BYTES // COST) as (db, relation):
        ends = (f"SELECT {end}({key}) FROM {relation.source}" for key in relation.keys for end in ("min", "max"))
        low, high = (db.execute(sql).fetchone()[0] or 0 for sql in ends) if relation.has_rowid else (0, file.size)
    if high - low >= file.size:  # more rowids than bytes
        return _split_evenly(file, request, size)
    count = min(-(-file.size // size), high - low + 1)
    bounds: list[Key] = [(), *((low - 1 + (high - low + 1) * n // count,) for n in range(1, count)), ()]
    return (Piece(file, file.size // count, keys=keys) for keys in pairwise(bounds))


def _mean_row_bytes(db: sqlite3.Connection, sql: str, bounds: Key, size: int) -> int:
    total = count = 0
    db.text_factory = bytes
    try:
        for row in islice(db.execute(sql, bounds), SIZING_ROWS):
            total, count = total + _row_bytes(row), count + 1
            if total >= size:
                break
    except sqlite3.DataError:  # a cell too long for the driver to look at
        total, count = total + size, count + 1
    finally:
        db.text_factory = str
    return max(total // max(count, 1), 1)


def read(piece: Piece, request: ReadRequest, memory: TaskMemory) -> Iterator[RawBatch]:
    """The wanted columns of the rows in the piece's range of keys."""
    # Later stages check the UTF-8, cell by cell. A user's function must be able to tell text from a blob.
    text_type = bytearray if request.reads_all else bytes
    if piece.extract:
        for batch in spool.read(Piece(piece.extract.file, piece.extract.file.size), request, memory):
            yield replace(batch, done_bytes=min(batch.done_bytes, piece.size), text_type=text_type)
        return
    longest = int(min(max(memory.free_bytes, WORKING_BYTES) / COST, LONGEST_RECORD_BYTES))
    with _open_relation(piece.file, request, longest) as (db, relation):
        columns = _wanted_columns(piece.file, request, relation) + (relation.keys if relation.has_rowid else [])
        names = request.wanted(relation.columns)
        db.text_factory = text_type
        held: list[Key] = []
        unit = "rowid" if relation.has_rowid else "row"
        count = done = size = 0

        def release() -> RawBatch:
            cells = [list(column) for column in zip(*held, strict=True)]
            numbers = np.arange(count - len(held), count) + piece.start + 1
            held.clear()
            positions = np.array(cells.pop()) if relation.has_rowid else numbers
            columns = dict(zip(names, cells, strict=True))
            return RawBatch(columns, positions, min(done, piece.size), {}, unit, text_type)

        try:
            rows = db.execute(*relation.select(columns, *piece.keys if relation.keys else ()))
            for row in rows if relation.keys else _rows_after(rows, piece):
                held.append(row)
                count, size = count + 1, size + _row_bytes(row)
                del row
                if size >= BATCH_BYTES or len(held) == BATCH_ROWS:
                    done, size = done + size, 0
                    yield release()
        except sqlite3.DataError:
            # SQLite refuses a long cell without telling its length, and cannot step past it.
            if longest < LONGEST_RECORD_BYTES:
                raise OutOfMemory(LONGEST_RECORD_BYTES * COST, f"a cell of over {format_bytes(longest)}") from None
            raise TOO_LONG.as_error(f"{piece.file.path}, just after row {piece.start + count}") from None
        if held:
            yield release()


def locate(piece: Piece, request: ReadRequest, positions: Sequence[int]) -> list[str]:
    """Describe positions by their rowid, or by their row number where there is none."""
    with _open_relation(piece.file, request, WORKING_BYTES // COST) as (_, relation):
        return (
            [f"rowid {rowid}" for rowid in positions] if relation.has_rowid else locate_rows(piece, request, positions)
        )
