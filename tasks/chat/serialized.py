"""Parse lists and objects that are stored as text: JSON, or the `repr` that pandas writes to a CSV file."""

import ast
import re
from contextlib import suppress
from itertools import chain
from typing import Any

import orjson

from tokenmill.tasks.chat.conversation import BadChat

# A string that is never closed runs to the end of its line, so that it is passed only once.
STRING = r"""'(?:[^'\\\n]++|\\.)*+'?|"(?:[^"\\\n]++|\\.)*+"?"""
# pandas holds a list from Parquet as a NumPy array, whose text lacks commas or says `array([...], dtype=object)`.
NUMPY_SYNTAX = re.compile(
    rf"""(?P<item>{STRING}|[]}}]|,\s*+dtype=\w+\))(?P<gap>\s++(?=['"{{[]|array\())?|(?P<call>array\()|\bnan\b|,"""
)
MOST_PYTHON_ITEMS = 40_000  # strings, commas and brackets. Python's parser takes up to 1 KB for each.
MOST_DEPTH = 100


def parse_serialized(text: str, what: str) -> Any:
    """Parse JSON or a Python `repr`. Raises BadChat, in which `what` names the text, if it is neither."""
    try:
        value = orjson.loads(text)
    except ValueError:
        value = _parse_python_repr(text, what)
    if text.count("{") + text.count("[") > MOST_DEPTH and _is_too_deep(value):
        raise BadChat(f"{what} is nested more than {MOST_DEPTH} levels deep", "Flatten it")
    return value


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MOST_DEPTH):
        nested = (one.values() if type(one) is dict else one for one in level if type(one) in (dict, list))
        if not (level := list(chain.from_iterable(nested))):
            return False
    return True


def _parse_python_repr(text: str, what: str) -> Any:
    source, items = NUMPY_SYNTAX.subn(_rewrite_numpy_syntax, text := text.strip())
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if items <= MOST_PYTHON_ITEMS and isinstance(value := ast.literal_eval(source), list | tuple | dict):
            value = orjson.loads(orjson.dumps(value))  # tuples become lists, and sets fail
            return value if source == text else drop_nulls(value)
    raise BadChat(f"{what} holds {text!r:.60}, which is not JSON or is cut off", "Write it as json.dumps does")


def deserialize(value: Any, what: str) -> Any:
    """Parse a value for as long as it is text, since it may have been serialized several times."""
    while isinstance(value, str):
        value = parse_serialized(value, what)
    return value


def drop_nulls(value: Any) -> Any:
    """A value less its null fields. Arrow gives each object of a column all the fields that any of them has."""
    if type(value) is dict:
        return {
            name: item if type(item) is str else drop_nulls(item) for name, item in value.items() if item is not None
        }
    is_list = isinstance(value, list) or getattr(value, "ndim", 0) > 0  # pandas has NumPy arrays for lists
    return list(map(drop_nulls, value)) if is_list else value


def _rewrite_numpy_syntax(found: re.Match[str]) -> str:
    if not (item := found["item"]):
        return "(" if found["call"] else found[0].replace("nan", "None")
    return (")" if item.startswith(",") else item) + ("," if found["gap"] else "")
