"""A user's function as a setting: named for messages, fingerprinted for reruns, and ready to send to a worker.

The driver and the scheduler never import or unpickle it, since its libraries would count against their memory.
"""

import linecache
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from tokenmill.tasks.errors import InputError, did_you_mean
from tokenmill.tasks.transform.fingerprint import fingerprint_of_callable, fingerprint_of_source, is_users_module

CACHED_FUNCTIONS = 8  # in each worker, so that a model which a function loads is loaded once
SPEC_REMEDY = "give FILE.py:FUNCTION or MODULE:FUNCTION, or in Python the function itself"

Function = Callable[[Any], Any]


@dataclass(frozen=True)
class UserFunction:
    """One `--map` function. Calling `load` gives the function itself."""

    name: str
    fingerprint: str
    load: Callable[[], Function] = field(repr=False, compare=False)


def user_function(value: Any) -> UserFunction:
    """Make a `UserFunction` from a callable, or from the text of the flag. Raises ValueError with the remedy."""
    if callable(value):
        return _from_callable(value)
    place, _, name = str(value).rpartition(":")
    if not place or not all(part.isidentifier() for part in name.split(".")):
        raise ValueError(SPEC_REMEDY)
    if place.endswith(".py"):
        return _from_file(Path(place).expanduser().absolute(), name)
    return _from_module(place, name)


def _from_callable(function: Function) -> UserFunction:
    inner = function.func if isinstance(function, partial) else function
    name = getattr(inner, "__name__", type(inner).__name__)
    module = sys.modules.get(getattr(inner, "__module__", None) or "")
    return UserFunction(name, fingerprint_of_callable(function), partial(_unpickle, _pickled(function, module)))


def _pickled(function: Function, module: ModuleType | None) -> bytes:
    """A function from the user's own module is sent with its code, since workers may not have that module."""
    import cloudpickle

    is_own = module is not None and is_users_module(module.__name__)
    if module and is_own and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
        cloudpickle.register_pickle_by_value(module)
        try:
            with suppress(Exception):  # it uses a global such as a lock, so workers must import the module
                return bytes(cloudpickle.dumps(function))
        finally:
            cloudpickle.unregister_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(function))
    except Exception as error:
        raise ValueError(
            f"it cannot be sent to the workers ({error}). Open connections, files and locks inside the function"
        ) from None


def _from_file(path: Path, name: str) -> UserFunction:
    """The file's text goes with each task, so it also reaches workers that share no disk with the driver."""
    source = _read(path)
    load = partial(_run_source, source, str(path), name, str(path.parent), "")
    return UserFunction(f"{path.name}:{name}", fingerprint_of_source(source, path, name), load)


def _from_module(module: str, name: str) -> UserFunction:
    folder = os.getcwd()
    if (file := Path(folder, f"{module}.py")).is_file():
        return _from_file(file, name)
    search: list[str] = [folder, *sys.path]
    origin = None
    for part in module.split("."):  # unlike importlib.util.find_spec, this imports no parent
        spec = PathFinder.find_spec(part, search) or _installed_spec(part, module)
        if not spec:
            raise ValueError(f"there is no module {module!r}. Install it, or {SPEC_REMEDY}")
        search, origin = list(spec.submodule_search_locations or ()), spec.origin
    path = Path(origin or "")
    source = _read(path) if path.suffix == ".py" else b""
    load = partial(_import, module, folder, name)
    if source and path.is_relative_to(folder) and "-packages/" not in str(path):
        # A worker that has imported it before would go on with the old code, so its text is sent as a file's is.
        package = module if path.stem == "__init__" else module.rpartition(".")[0]
        load = partial(_run_source, source, str(path), name, folder, package)
    return UserFunction(f"{module}:{name}", fingerprint_of_source(source, path, name), load)


def _installed_spec(part: str, module: str) -> Any:
    """A package that is installed as editable is on no path."""
    from importlib.util import find_spec

    return find_spec(part) if part and part == module.partition(".")[0] else None


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ValueError(f"the file {path} cannot be read ({error.strerror}). Check the path") from None


@lru_cache(CACHED_FUNCTIONS)
def _unpickle(data: bytes) -> Function:
    function: Function = pickle.loads(data)
    return function


@lru_cache(CACHED_FUNCTIONS)
def _run_source(source: bytes, path: str, name: str, folder: str, package: str) -> Function:
    _add_to_import_path(folder)
    module = ModuleType(f"_map_{Path(path).stem}")
    module.__file__ = path
    module.__package__ = package
    sys.modules[module.__name__] = module  # dataclasses look their module up there
    # So that a traceback shows the lines where the file itself is not.
    linecache.cache[path] = (len(source), None, source.decode(errors="replace").splitlines(keepends=True), path)
    exec(compile(source, path, "exec"), vars(module))
    return _attribute(module, name, path)


def _import(module: str, folder: str, name: str) -> Function:
    _add_to_import_path(folder)
    return _attribute(import_module(module), name, module)


def _add_to_import_path(folder: str) -> None:
    """At the end, so that a user's file never hides a module of the standard library."""
    if folder not in sys.path:
        sys.path.append(folder)


def _attribute(module: ModuleType, name: str, place: str) -> Function:
    found: Any = module
    for part in name.split("."):
        found = getattr(found, part, None)
    if not callable(found):
        remedy = did_you_mean(name, vars(module)) or " Check --map."
        raise InputError(f"{place} has no function {name!r}.{remedy}")
    function: Function = found
    return function
