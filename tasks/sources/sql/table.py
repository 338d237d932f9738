"""A table behind a SQLAlchemy connection: its wanted columns, its key, and its rows in the order of that key."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import sqlalchemy

from tokenmill.tasks.errors import InputError, did_you_mean, listing
from tokenmill.tasks.sources.request import ReadRequest, missing_column
from tokenmill.tasks.sources.sql.connect import close_quietly, failing_as
from tokenmill.tasks.sources.sql.rows import fetched

Key = tuple[Any, ...]


@dataclass(frozen=True)
class Table:
    """What to read of a table or a view. The columns are SQLAlchemy's."""

    columns: list[Any]
    keys: list[Any]  # none if it has no key

    @property
    def names(self) -> list[str]:
        """The names of the wanted columns."""
        return [str(column.name) for column in self.columns]

    @property
    def has_integer_key(self) -> bool:
        """Whether the key is one column of signed integers."""
        kind = self.keys[0].type
        return len(self.keys) == 1 and isinstance(kind, sqlalchemy.Integer) and not getattr(kind, "unsigned", False)

    @contextmanager
    def rows(
        self, connection: Any, values: Sequence[Any], after: Key = (), through: Key = (), step: int | None = None
    ) -> Iterator[Iterator[Any]]:
        """These values of the rows whose keys are over `after` and up to `through`, in that order.

        `step` is how many rows to fetch at a time, if it is known that they fit.
        """
        # With labels, a column can be both a key and wanted.
        select = sqlalchemy.select(*(value.label(None) for value in values)).order_by(*self.keys)
        if after:
            select = select.where(self._compared(self.keys) > self._bound(after))
        if through:
            select = select.where(self._compared(self.keys) <= self._bound(through))
        result = connection.execute(select, execution_options={"yield_per": step} if step else {"stream_results": True})
        try:
            yield iter(result) if step else fetched(result.fetchmany)
        finally:
            close_quietly(result)

    def _bound(self, key: Key) -> Any:
        return self._compared([sqlalchemy.literal(cell, own.type) for cell, own in zip(key, self.keys, strict=True)])

    def _compared(self, values: list[Any]) -> Any:
        return values[0] if len(values) == 1 else sqlalchemy.tuple_(*values)


def find_table(connection: Any, place: str, request: ReadRequest) -> Table:
    """The table that `--table` names, or the only one. Raises InputError if it or a column is missing."""
    inspector, key = sqlalchemy.inspect(connection), request.settings.key
    schema, name = _name_of(inspector, place, request.settings.table)
    described = [sqlalchemy.column(found["name"], found["type"]) for found in inspector.get_columns(name, schema)]
    columns = {str(column.name): column for column in sqlalchemy.table(name, *described, schema=schema).columns}
    place = f"The table {name!r} of {place}"
    nested = [wanted for wanted in request.columns if wanted.partition(".")[0] in columns]
    request.require_columns(place, dict.fromkeys([*columns, *nested]))
    if key and key not in columns:
        raise missing_column(place, key, "--key", columns)
    keys = [key] if key else inspector.get_pk_constraint(name, schema)["constrained_columns"]
    table = Table([column for own, column in columns.items() if request.reads(own)], [columns[own] for own in keys])
    with failing_as(InputError, f"{place} cannot be read. Check that the user has the SELECT privilege"):
        connection.execute(sqlalchemy.select(*table.keys, *table.columns).where(sqlalchemy.false())).close()
    return table


def _name_of(inspector: Any, place: str, wanted: str | None) -> tuple[str | None, str]:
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
    raise InputError(f"{place} {cause}. The tables there are: {listing(names)}.{remedy}")


def _names_in(inspector: Any, schema: str | None) -> list[str]:
    stored = inspector.get_materialized_view_names(schema) if inspector.dialect.name == "postgresql" else []
    return sorted({*inspector.get_table_names(schema), *inspector.get_view_names(schema), *stored})
