"""Split a table on a server into ranges of its key, each with a checksum by which a rerun knows it.

A range ends where a hash of the key says, so that a new or deleted row leaves the other ranges as they are.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa
import sqlalchemy
import xxhash

from tokenmill.tasks.errors import InputError, TokenmillError
from tokenmill.tasks.io.files import File
from tokenmill.tasks.sources.batches import size_of
from tokenmill.tasks.sources.kinds import TABLE_RANGE
from tokenmill.tasks.sources.partition import LONGEST_RECORD_BYTES, Partition, Piece
from tokenmill.tasks.sources.request import SOURCE, ReadRequest
from tokenmill.tasks.sources.sql.connect import ConnectionLost, connected, failing_as, shown
from tokenmill.tasks.sources.sql.rows import in_parts
from tokenmill.tasks.sources.sql.snapshot import snapshot_lost, take_snapshot
from tokenmill.tasks.sources.sql.table import Key, Table, find_table
from tokenmill.tasks.sources.streams import column_types

ROW_OVERHEAD_BYTES = 32
DIGESTS_AT_ONCE = 10_000  # of about 200 bytes each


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
    snapshot: str | None


@dataclass(frozen=True)
class OpenTable:
    """A table with a key, and the driver's connection, which holds the snapshot."""

    file: TableFile
    connection: Any
    request: ReadRequest

    def column_types(self) -> dict[str, pa.DataType]:
        """The types of the wanted columns, by the first rows. Those that only give text are not fetched for it."""
        texts = set(self.request.text_columns).difference(self.request.settings.keep)
        types = dict.fromkeys(self.file.table.names, pa.string())
        if others := [column for column in self.file.table.columns if column.name not in texts]:
            with (
                failing_as(InputError, "Check --table"),
                self.file.table.rows(self.connection, others) as rows,
            ):
                types |= column_types(next(in_parts([str(column.name) for column in others], rows)))
        return types

    def partitions(self, size: int) -> Iterator[Partition]:
        """Ranges of about `size` bytes. They are found in one pass over the table, as they are asked for."""
        # A row's number changes with each row before it, so a receipt depends on it only if the output does.
        is_numbered = SOURCE in self.request.settings.keep and not self.file.table.has_integer_key
        rows = 0
        try:
            for index, (keys, weight) in enumerate(ranges_of(self._digests(), size)):
                yield Partition(index, (Piece(self.file, weight, rows * is_numbered, keys=keys),))
                rows += keys.rows
        except ConnectionLost:
            with connected(self.file.url, is_patient=True):
                raise snapshot_lost(self.file.path) from None

    def _digests(self) -> Iterator[RowDigest]:
        table, count, last = self.file.table, len(self.file.table.keys), None
        is_on_server = self.file.snapshot is not None
        values = _digest_on_server(table) if is_on_server else table.columns
        step = DIGESTS_AT_ONCE if is_on_server else None
        with (
            failing_as(TokenmillError, "Once that is fixed, rerun to resume"),
            table.rows(self.connection, [*table.keys, *values], step=step) as rows,
        ):
            for row in rows:
                key, content = row[:count], row[count:]
                if key == last or None in key or float in map(type, key):
                    raise self._no_key(key, is_repeated=key == last)
                yield RowDigest(last := key, content[0] if is_on_server else size_of(content), content)

    def _no_key(self, key: Key, *, is_repeated: bool) -> InputError:
        cause = f"holds {key[0]!r:.60}{' twice' * is_repeated}"
        return InputError(
            f"{self.file.path}: the key {self.file.table.keys[0].name!r} {cause}. Give --key a column whose values are "
            "unique, never null and no floats, or read the table with --query."
        )


def open_table(url: str, request: ReadRequest, stack: ExitStack) -> OpenTable | None:
    """The table that the settings name, or None if it has no key. Its snapshot lasts until the stack is closed."""
    with ExitStack() as own:
        connection = own.enter_context(connected(url))
        with failing_as(InputError, "Check --table"):
            snapshot = take_snapshot(connection)
            table = find_table(connection, shown(url), request)
        if not table.keys:
            return None
        stack.enter_context(own.pop_all())
    file = TableFile(shown(url), shown(url), 0, "", TABLE_RANGE, url, table=table, snapshot=snapshot)
    return OpenTable(file, connection, request)


def _digest_on_server(table: Table) -> list[Any]:
    """A row's bytes and a hash of each cell, which PostgreSQL works out, so that the driver gets no text."""
    texts = [sqlalchemy.cast(column, sqlalchemy.Text).collate("C") for column in table.columns]
    sizes = (sqlalchemy.func.coalesce(sqlalchemy.func.octet_length(text), 0) for text in texts)
    total = sum(sizes, sqlalchemy.cast(0, sqlalchemy.BigInteger))
    return [total, *(sqlalchemy.func.hashtextextended(text, sqlalchemy.literal_column("0")) for text in texts)]


def add_to_checksum(checksum: xxhash.xxh3_128, key: Key, content: Key) -> None:
    """Add one row to the checksum of its range."""
    checksum.update(repr((key, content)).encode())


def ranges_of(digests: Iterable[RowDigest], size: int) -> Iterator[tuple[KeyRange, int]]:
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
