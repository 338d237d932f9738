"""A hash of a function's code, by which a rerun notices that the function has changed.

Comments, layout and the file's place do not count. Neither does the code of installed packages.
"""

import ast
import copyreg
import dis
import hashlib
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from tokenmill.tasks.user_code.bundle import is_installed

CONSTANTS = (str, int, float, complex, range, PurePath, type(None))
MOST_DEPTH = 50


def fingerprint_source(source: bytes, path: Path, name: str) -> str:
    """The hash of a function that is named in a file. The whole file counts. Raises ValueError if it is not Python."""
    try:
        tree = ast.parse(source)
    except SyntaxError as error:
        raise ValueError(f"line {error.lineno} of {path} is not valid Python ({error.msg}). Fix it") from None
    return fingerprint_text(f"{name}\n{ast.unparse(tree)}")


def fingerprint_module(name: str, source: bytes) -> str:
    """The hash of a module that a function imports. One that is not valid Python counts by its bytes."""
    try:
        text = ast.unparse(ast.parse(source))
    except (SyntaxError, ValueError):
        text = hashlib.sha256(source).hexdigest()
    return fingerprint_text(f"{name}\n{text}")


def fingerprint_callable(function: Any) -> str:
    """Hash a function object by its bytecode, with the values and the user's other functions that it refers to."""
    return _StableHasher().digest(function)


def is_users_module(name: str | None) -> bool:
    """Whether a module is the user's own: a script, a notebook, or a file that is not installed."""
    if name is None or name.partition(".")[0] in ("tokenmill", *sys.stdlib_module_names):
        return name is None
    return not is_installed(getattr(sys.modules.get(name), "__file__", None) or "")


def fingerprint_text(text: str) -> str:
    """The SHA-256 of a text."""
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


class _StableHasher:
    """Hashes a value by its parts, in a way that is the same in every process. A pickle would not be."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[Any, str]] = {}  # each value is kept alive, so that its id stays its own

    def digest(self, value: Any, depth: int = 0) -> str:
        if isinstance(value, bytes | bytearray):
            return hashlib.sha256(value).hexdigest()
        if isinstance(value, CONSTANTS):
            return repr(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "itself"
            parts = [self.digest(part, depth + 1) for part in _list_hashed_parts(value)] if depth < MOST_DEPTH else []
            ordered = sorted(parts) if isinstance(value, set | frozenset) else parts
            self._seen[id(value)] = value, fingerprint_text(repr([type(value).__name__, ordered]))
        return self._seen[id(value)][1]


def _list_hashed_parts(value: Any) -> Iterable[Any]:
    match value:
        case list() | tuple() | set() | frozenset():
            return value
        case dict():
            return [part for item in value.items() for part in item]
        case ModuleType():
            return [value.__name__]
        case MethodType():
            return [value.__func__, value.__self__]
        case CodeType():
            return [value.co_code, value.co_names, value.co_consts]
        case FunctionType():
            return _list_function_parts(value)
        case type() if is_users_module(value.__module__):
            return [value.__bases__, {name: member for name, member in vars(value).items() if name != "__slotnames__"}]
        case type():
            return [value.__qualname__]
        case property():
            return [value.fget]
        case cached_property():
            return [value.func]
    if callable(value) and hasattr(value, "__wrapped__"):
        return [value.__wrapped__]
    try:
        # What pickle would save of it.
        reduce = copyreg.dispatch_table.get(type(value))
        recipe = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception:
        return []
    return [recipe] if isinstance(recipe, str) else [list(one) if isinstance(one, Iterator) else one for one in recipe]


def _list_function_parts(function: FunctionType) -> list[Any]:
    captured = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable has no value yet
            captured.append(cell.cell_contents)
    if not is_users_module(function.__module__):  # it may still wrap a function of the user's
        return [function.__qualname__, *filter(callable, captured)]
    names = sorted(_find_global_names(function.__code__) & function.__globals__.keys())
    used = {name: function.__globals__[name] for name in names}
    return [function.__code__, function.__defaults__, function.__kwdefaults__, captured, used]


def _find_global_names(code: CodeType) -> set[str]:
    """The globals that it loads, also in the functions and comprehensions inside it."""
    names = {step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return names.union(*(_find_global_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
