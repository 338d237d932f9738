"""A table behind a SQLAlchemy connection: its wanted columns, its key, and its rows in the order of that key."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import sqlalchemy

from tokenmill.tasks.common.errors import InputError, did_you_mean, quote_names
from tokenmill.tasks.sources.batches import fetch_rows
from tokenmill.tasks.sources.request import ReadRequest, missing_column_error
from tokenmill.tasks.sources.sql import mysql
from tokenmill.tasks.sources.sql.connect import MYSQL_DIALECTS, closing_cursor, database_errors

Key = tuple[Any, ...]

COMPARE_ROWS = ("postgresql", "sqlite")  # the databases that use an index for (a, b) > (x, y)


@dataclass(frozen=True)
class Table:
    """What to read of a table or a view. The columns are SQLAlchemy's."""

    columns: list[Any]
    keys: list[Any]  # none if it has no key
    dialect: str

    @property
    def is_mysql(self) -> bool:
        """Whether it is on MariaDB or MySQL."""
        return self.dialect in MYSQL_DIALECTS

    @property
    def names(self) -> list[str]:
        """The names of the wanted columns."""
        return [str(column.name) for column in self.columns]

    @property
    def key_columns(self) -> list[Any]:
        """The keys that are columns of the table, and not there only to break ties."""
        return [key for key in self.keys if isinstance(key, sqlalchemy.ColumnClause)]

    @property
    def has_integer_key(self) -> bool:
        """Whether the key is one column of signed integers."""
        kind = self.keys[0].type
        return len(self.keys) == 1 and isinstance(kind, sqlalchemy.Integer) and not getattr(kind, "unsigned", False)

    def select_values(self, columns: Sequence[Any]) -> list[Any]:
        """What to select for the values of these columns."""
        return [mysql.select_value(column) if self.is_mysql else column for column in columns]

    def select_keys(self) -> list[Any]:
        """What to select for a row's key, as `rows` takes it for a bound."""
        return [mysql.select_key(column) if self.is_mysql else column for column in self.keys]

    @contextmanager
    def rows(
        self,
        connection: Any,
        values: Sequence[Any],
        after: Key = (),
        through: Key = (),
        step: int | None = None,
        limit: int | None = None,
    ) -> Iterator[Iterator[Any]]:
        """These values of the rows whose keys are over `after` and up to `through`, in that order.

        `step` is how many rows to fetch at a time, if it is known that they fit.
        """
        # With labels, a column can be both a key and wanted.
        select = sqlalchemy.select(*(value.label(None) for value in values)).order_by(*self.keys).limit(limit)
        if after:
            select = select.where(self._compare(after, operator.gt, operator.gt))
        if through:
            select = select.where(self._compare(through, operator.lt, operator.le))
        result = connection.execute(select, execution_options={"yield_per": step} if step else {"stream_results": True})
        with closing_cursor(result):
            yield iter(result) if step else fetch_rows(result.fetchmany)

    def _compare(self, key: Key, strictly: Any, lastly: Any) -> Any:
        """The condition that compares the keys with a bound. `lastly` is the operator for the last column."""
        pairs = list(zip(self.keys, key, strict=True))
        if len(pairs) > 1 and self.dialect in COMPARE_ROWS:
            bound = (sqlalchemy.literal(cell, column.type) for column, cell in pairs)
            return lastly(sqlalchemy.tuple_(*self.keys), sqlalchemy.tuple_(*bound))
        compare = mysql.compare_key if self.is_mysql else _compare_key
        condition = compare(pairs[-1][0], lastly, key[-1])
        for column, cell in reversed(pairs[:-1]):
            condition = compare(column, strictly, cell) | (compare(column, operator.eq, cell) & condition)
        return condition


def _compare_key(column: Any, compare: Any, cell: Any) -> Any:
    return compare(column, sqlalchemy.literal(cell, column.type))


def find_table(connection: Any, place: str, request: ReadRequest) -> Table:
    """The table that `--table` names, or the only one. Raises InputError if it or a column is missing.

    On PostgreSQL the transaction then holds a lock on all that the table is made of, such as its partitions.
    """
    inspector, key, dialect = sqlalchemy.inspect(connection), request.settings.key, connection.dialect.name
    schema, name = _resolve_table_name(inspector, place, request.settings.table)
    place = f"The table {name!r} of {place}"
    unreadable = f"{place} cannot be read. Check that the user has the SELECT privilege"
    if dialect == "postgresql":  # planning a query takes its locks, after any ALTER that is under way
        whole = sqlalchemy.select(sqlalchemy.literal_column("1")).select_from(sqlalchemy.table(name, schema=schema))
        with database_errors(InputError, unreadable):
            connection.exec_driver_sql(f"EXPLAIN {whole.compile(connection)}", {}).close()
    described = [sqlalchemy.column(found["name"], found["type"]) for found in inspector.get_columns(name, schema)]
    columns = {str(column.name): column for column in sqlalchemy.table(name, *described, schema=schema).columns}
    nested = [wanted for wanted in request.columns if wanted.partition(".")[0] in columns]
    request.require_columns(place, dict.fromkeys([*columns, *nested]))
    if key and key not in columns:
        raise missing_column_error(place, key, "--key", columns)
    primary = inspector.get_pk_constraint(name, schema)["constrained_columns"]
    keys = [columns[own] for own in ([key] if key else primary)]
    if key and dialect in MYSQL_DIALECTS:
        unique = [index["column_names"] for index in inspector.get_indexes(name, schema) if index["unique"]]
        keys += [] if [key] in (primary, *unique) else mysql.tie_breakers(columns[key])
    table = Table([column for own, column in columns.items() if request.reads(own)], keys, dialect)
    with database_errors(InputError, unreadable):
        values = (value.label(None) for value in (*table.keys, *table.columns))
        connection.execute(sqlalchemy.select(*values).where(sqlalchemy.false())).close()
    return table


def _resolve_table_name(inspector: Any, place: str, wanted: str | None) -> tuple[str | None, str]:
    """A table's schema and its name, in whatever case they were given."""
    names, schema, bare = _names_in(inspector, None), None, wanted
    if wanted and "." in wanted and wanted not in names:
        schema, _, bare = wanted.partition(".")
        names = _names_in(inspector, schema)
    alike = [name for name in names if not bare or name.casefold() == bare.casefold()]
    if bare in alike or len(alike) == 1:
        return schema, bare if bare and bare in alike else alike[0]
    cause = f"has no table {wanted!r}" if wanted else "does not hold exactly one table"
    remedy = did_you_mean(bare or "", names) or " Name one with --table, as TABLE or SCHEMA.TABLE."
    raise InputError(f"{place} {cause}. The tables there are: {quote_names(names)}.", remedy)


def _names_in(inspector: Any, schema: str | None) -> list[str]:
    stored = inspector.get_materialized_view_names(schema) if inspector.dialect.name == "postgresql" else []
    return sorted({*inspector.get_table_names(schema), *inspector.get_view_names(schema), *stored})
