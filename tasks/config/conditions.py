"""The conditions of `--where`, such as `lang in en,de`, and how they are parsed."""

import re
from typing import NamedTuple

NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
INTEGER = re.compile(r"[+-]?\d{1,100}", re.ASCII)
CONDITION = re.compile(r"(?P<column>[^=!<>]+)(?P<operator>==|!=|<=|>=|<|>|=)(?P<value>.+)", re.DOTALL)
QUOTED = re.compile(r"'[^']*'|\"[^\"]*\"")
LIST_ITEM = re.compile(rf"\s*({QUOTED.pattern}|[^,=!<>]+?)\s*(?:,|$)")
MEMBERSHIP = re.compile(
    r"(?P<column>[^=!<>]+?)\s+(?P<operator>in|not\s+in)(?:\s*[\[(](?P<listed>.*)[\])]|\s+(?P<bare>.+))",
    re.IGNORECASE | re.DOTALL,
)
LOOKS_COMPOUND = re.compile(r"^['\"]|[=<>]|\s(and|or|&&?|\|\|?)\s", re.IGNORECASE)
CONSTANTS = {"true": True, "false": False, "null": None, "None": None}

Value = bool | int | float | str | None


class Condition(NamedTuple):
    """A comparison of one column with a constant, or with several for `in` and `not in`."""

    column: str
    operator: str
    value: Value | tuple[Value, ...]


def parse_condition(text: str) -> Condition:
    """Parse `COLUMN OP VALUE`. Raises ValueError with the remedy."""
    if membership := _parse_membership(text.strip()):
        return membership
    match = CONDITION.fullmatch(text.strip())
    if not match or match["value"][0] in "=<>":
        raise ValueError('give COLUMN OP VALUE, such as "lang == en", where OP is one of == != < <= > >= in')
    operator = "==" if match["operator"] == "=" else match["operator"]
    value = _parse_value(match["value"].strip())
    if (value is None or isinstance(value, bool)) and operator not in ("==", "!="):
        raise ValueError("true, false and null go only with == and !=")
    return Condition(match["column"].strip(), operator, value)


def _parse_membership(text: str) -> Condition | None:
    """Parse `COLUMN in A,B`. None if the text is no such list, as `price in usd > 5` is not."""
    if not (match := MEMBERSHIP.fullmatch(text)):
        return None
    items = (match["bare"] or match["listed"]).strip()
    if not items or LIST_ITEM.sub("", items):
        return None
    operator = " ".join(match["operator"].lower().split())
    return Condition(match["column"], operator, tuple(map(_parse_value, LIST_ITEM.findall(items))))


def parse_number(text: str) -> int | float | None:
    """The number that a text spells, or None. An integer stays exact."""
    if INTEGER.fullmatch(text):
        return int(text)
    return float(text) if NUMBER.fullmatch(text) else None


def _parse_value(text: str) -> Value:
    if QUOTED.fullmatch(text):
        return text[1:-1]
    if LOOKS_COMPOUND.search(text):
        raise ValueError("give one comparison, and repeat --where for more; if all of that is the value, quote it")
    for spelling in (text, text.lower()):
        if spelling in CONSTANTS:
            return CONSTANTS[spelling]
    number = parse_number(text)
    return text if number is None else number
