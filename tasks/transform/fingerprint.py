"""A hash of a function's code, by which a rerun notices that the function has changed.

Comments, layout and the file's place do not count. Neither does the code of other modules.
"""

import ast
import dis
import hashlib
import inspect
import re
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

CONSTANTS = (str, bytes, int, float, complex, range, PurePath, type(None))


def fingerprint_of_source(source: bytes, path: Path, name: str) -> str:
    """The hash of a function that is named in a file. The whole file counts. Raises ValueError if it is not Python."""
    try:
        tree = ast.parse(source)
    except SyntaxError as error:
        raise ValueError(f"line {error.lineno} of {path} is not valid Python ({error.msg}). Fix it") from None
    return fingerprint_of_text(f"{name}\n{ast.unparse(tree)}")


def fingerprint_of_callable(function: Any) -> str:
    """The hash of a callable: its bytecode, and the plain values and the helpers from its own module that it uses."""
    inner = function.func if isinstance(function, partial) else function
    walker = _Walker(getattr(inspect.unwrap(inner), "__module__", None))
    return fingerprint_of_text(repr(walker.describe(function)))


def fingerprint_of_text(text: str) -> str:
    """The SHA-256 of a text."""
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


class _Walker:
    """Describes values as nested lists of strings that are the same in every process."""

    def __init__(self, module: str | None) -> None:
        self._module = module
        self._path: list[int] = []  # the values that are being described, since one may refer to itself

    def describe(self, value: Any) -> Any:
        if isinstance(value, CONSTANTS):
            return repr(value)
        if id(value) in self._path:
            return "recursion"
        self._path.append(id(value))
        description = self._describe_object(value)
        self._path.pop()
        return description

    def _describe_object(self, value: Any) -> Any:
        match value:
            case list() | tuple():
                return [self.describe(item) for item in value]
            case set() | frozenset():
                return sorted(repr(self.describe(item)) for item in value)
            case dict():
                return self.describe(list(value.items()))
            case re.Pattern():
                return self.describe([value.pattern, value.flags])
            case ModuleType():
                return value.__name__
            case partial():
                return self.describe([value.func, value.args, value.keywords])
            case MethodType():
                return self.describe([value.__func__, value.__self__])
            case CodeType():
                return self.describe([value.co_code, value.co_names, value.co_consts])
            case FunctionType() if value.__module__ == self._module:
                return self._describe_function(value)
            case type() if value.__module__ == self._module:
                members = {name: member for name, member in vars(value).items() if name != "__slotnames__"}
                return self.describe([value.__bases__, members])
        if type(value).__module__ == self._module:
            return self.describe([type(value), getattr(value, "__dict__", None)])
        if callable(value) and hasattr(value, "__wrapped__"):
            return self.describe(value.__wrapped__)
        return getattr(value, "__qualname__", None) if inspect.isroutine(value) else type(value).__qualname__

    def _describe_function(self, function: FunctionType) -> Any:
        captured = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # the variable has no value yet
                captured.append(cell.cell_contents)
        names = _names_in(function.__code__)
        used = {name: function.__globals__[name] for name in sorted(names) if name in function.__globals__}
        return self.describe([function.__code__, function.__defaults__, function.__kwdefaults__, captured, used])


def _names_in(code: CodeType) -> set[str]:
    """The globals that it loads, also in the functions and comprehensions inside it."""
    names = {step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return names.union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
