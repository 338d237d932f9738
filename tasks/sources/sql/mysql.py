"""What MariaDB and MySQL need of a reader: values as they are stored, and keys that compare as they are sorted."""

from datetime import datetime, time, timedelta
from typing import Any

import numpy as np
import pyarrow as pa
import sqlalchemy
from sqlalchemy.dialects import mysql

LARGEST_INT64 = 2**63 - 1


class Float32(sqlalchemy.TypeDecorator):
    """A FLOAT, as the shortest decimal that gives the stored number. The server would round it to six digits."""

    impl, cache_ok = sqlalchemy.Float, True

    def process_result_value(self, value: float | None, dialect: Any) -> float | None:
        """Turn 0.10000000149011612 into 0.1."""
        return None if value is None else float(str(np.float32(value)))


class Time(sqlalchemy.TypeDecorator):
    """A TIME, which may be negative or over 24 hours. SQLAlchemy would wrap those around, and here they are text."""

    impl, cache_ok = sqlalchemy.String, True

    def process_result_value(self, value: timedelta | None, dialect: Any) -> time | str | None:
        """A time of day, or text such as -30:00:00."""
        if value is None:
            return None
        clock = (datetime.min + abs(value) % timedelta(days=1)).time()
        if not value.days:
            return clock
        return f"{'-' * (value.days < 0)}{24 * abs(value).days + clock.hour:02}{str(clock)[2:]}"


def select_value(column: Any) -> Any:
    """What to select for a column's value as it is stored, under the column's name."""
    match column.type:
        case mysql.FLOAT():
            value = sqlalchemy.type_coerce(_as_number(column), Float32())
        case sqlalchemy.Float():  # SQLAlchemy would make it a decimal of ten places
            value = sqlalchemy.type_coerce(column, sqlalchemy.Float())
        case mysql.SET() | mysql.ENUM():  # a Python set has no fixed order, and an ENUM may hold ''
            value = sqlalchemy.type_coerce(column, sqlalchemy.String())
        case mysql.TIME():
            value = sqlalchemy.type_coerce(column, Time())
        case _:
            return column
    return value.label(column.name)


def select_key(column: Any) -> Any:
    """What to select for a key's value, so that comparing the column with it agrees with `ORDER BY`."""
    is_number = isinstance(column.type, mysql.ENUM | mysql.SET | mysql.BIT | sqlalchemy.Float)
    return _as_number(column) if is_number else select_value(column)


def _as_number(column: Any) -> Any:
    zero = "0e0" if isinstance(column.type, sqlalchemy.Float) else "0"
    return _untyped(column).op("+")(sqlalchemy.literal_column(zero))


def _untyped(column: Any) -> Any:
    return sqlalchemy.type_coerce(column, sqlalchemy.types.NullType())


def compare_key(column: Any, operator: Any, cell: Any) -> Any:
    """The condition that compares a column with a value of `select_key`, in a form for which the index is used."""
    if isinstance(column.type, mysql.ENUM):  # its index serves only equality
        numbers = range(len(column.type.enums) + 1)
        return _untyped(column).in_([number for number in numbers if operator(number, cell)])
    is_converted = select_key(column) is not column
    return operator(_untyped(column), sqlalchemy.literal(cell, None if is_converted else column.type))


def tie_breakers(column: Any) -> list[Any]:
    """More keys for a column that no index holds unique. Its collation may take 'a', 'A' and 'a ' for one value."""
    is_text = isinstance(column.type, sqlalchemy.String) and not isinstance(column.type, mysql.ENUM | mysql.SET)
    return [sqlalchemy.cast(column, mysql.BINARY())] * is_text


def wider_type(column: Any) -> tuple[Any, pa.DataType] | None:
    """The condition for a value that the column's usual Arrow type cannot hold, and a type that holds all."""
    kind, value = column.type, _untyped(column)
    if isinstance(kind, sqlalchemy.Date | sqlalchemy.DateTime):  # such as 0000-00-00, which comes as text
        parts = (sqlalchemy.func.year(value), sqlalchemy.func.month(value), sqlalchemy.func.dayofmonth(value))
        return sqlalchemy.func.least(*parts) == 0, pa.string()
    if isinstance(kind, mysql.TIME):
        return ~value.between("00:00:00", "23:59:59.999999"), pa.string()
    if (isinstance(kind, mysql.BIGINT) and kind.unsigned) or (isinstance(kind, mysql.BIT) and kind.length == 64):
        return value > LARGEST_INT64, pa.uint64()
    return None
