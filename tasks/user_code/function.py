"""A user's function as a setting: named for messages, fingerprinted for reruns, and ready to send to a worker.

The driver and the scheduler never import or unpickle it, since its libraries would count against their memory.
"""

import ast
import hashlib
import io
import json
import os
import pickle
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial, reduce
from importlib import import_module
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import psutil

from tokenmill.tasks.common.errors import InputError, did_you_mean
from tokenmill.tasks.user_code.bundle import (
    CodeBundle,
    ModuleLocation,
    UserFile,
    find_bytecode_imports,
    find_module,
    find_source_imports,
    find_user_modules,
    is_installed,
)
from tokenmill.tasks.user_code.fingerprint import (
    fingerprint_callable,
    fingerprint_module,
    fingerprint_source,
    is_users_module,
)
from tokenmill.tasks.user_code.importer import BundleImporter, call_with_bundle

CACHED_FUNCTIONS = 8
IMPORT_BY_PATH = re.compile(rb"^[^#\n]*\b(spec_from_file_location|SourceFileLoader|run_path)\(", re.MULTILINE)
SPEC_REMEDY = "give FILE.py:FUNCTION or MODULE:FUNCTION, or in Python the function itself"

Function = Callable[[Any], Any]


@dataclass(frozen=True)
class UserFunction:
    """One `--map` function, which is called as the function itself is."""

    name: str
    fingerprint: str  # of its own file, or of its bytecode
    imports: tuple[tuple[str, str], ...]  # the name and the fingerprint of each of the user's other modules
    bundle: CodeBundle = field(repr=False, compare=False)
    target: tuple[str, str] | bytes = field(repr=False, compare=False)  # its module and its name there, or its pickle

    def __call__(self, batch: Any) -> Any:
        """What the function returns for a batch."""
        if not isinstance(self.target, bytes):
            return call_with_bundle(self.bundle, partial(_import_function, *self.target), batch)
        if self.bundle.is_in_calling_process:  # where its modules are loaded already
            return _unpickle_in_calling_process(self.target)(batch)
        return call_with_bundle(self.bundle, partial(_unpickle_on_worker, self.target), batch)


def parse_user_function(value: Any) -> UserFunction:
    """Make a `UserFunction` from a callable, or from the text of the flag. Raises ValueError with the remedy."""
    if callable(value):
        return _from_callable(value)
    place, _, name = str(value).rpartition(":")
    if not place or not all(part.isidentifier() for part in name.split(".")):
        raise ValueError(SPEC_REMEDY)
    if place.endswith(".py"):
        return _from_file(Path(os.path.abspath(os.path.expanduser(place))), name)
    return _from_module(place, name)


def share_code_bundle(
    functions: Sequence[UserFunction], depends: tuple[UserFile, ...], version: str | None
) -> list[UserFunction]:
    """Give the functions of one run the same modules, the files of `--map-depends` and the `--map-version`."""
    bundles = [function.bundle for function in functions]
    for bundle in bundles if not depends and version is None else ():
        _refuse_imports_by_path(bundle)
    shared = (reduce(CodeBundle.merge, bundles, bundle) for bundle in bundles)
    return [
        replace(function, bundle=replace(bundle, depends=depends, version=version, read_at=bundles[0].read_at))
        for function, bundle in zip(functions, shared, strict=True)
    ]


def _refuse_imports_by_path(bundle: CodeBundle) -> None:
    """Raise InputError for an import by path, which passes no finder, so nothing would show which file it runs."""
    project = (bundle.working_folder, *bundle.folders[:1])  # and no library that is installed as editable
    for source in bundle.sources.values():
        if source.path.startswith(project) and (call := IMPORT_BY_PATH.search(source.content or b"")):
            raise InputError(
                f"{source.path} runs a file through {call[1].decode()}, so a rerun would not notice a change to that "
                "file.",
                "Name it with --map-depends.",
            )


def _from_callable(function: Function) -> UserFunction:
    inner = function.func if isinstance(function, partial) else function
    name = getattr(inner, "__name__", type(inner).__name__)
    pickler = _pickle_function(function, sys.modules.get(getattr(inner, "__module__", None) or ""))
    bundle = _add_changed_constants(CodeBundle.read(find_user_modules(pickler.imports, ()), _list_user_folders()))
    return UserFunction(
        name, fingerprint_callable(function), _fingerprint_imports(bundle), bundle, pickler.file.getvalue()
    )


def _add_changed_constants(bundle: CodeBundle) -> CodeBundle:
    """Make each module end by setting the constants that this process has changed, as in `config.N = 5`."""
    sources = dict(bundle.sources)
    for name, file in bundle.sources.items():
        if file.content and (changed := "".join(_find_changed_constants(name, file.path, file.content))):
            content = file.content + changed.encode()
            sources[name] = UserFile(file.path, hashlib.sha256(content).hexdigest(), content)
    return replace(bundle, sources=sources)


def _find_changed_constants(module: str, path: str, source: bytes) -> Iterator[str]:
    """An assignment for each global of a loaded module whose value is plain data, and not the literal in its file."""
    # In a file that has been edited since the import, it is the literal that is the newer.
    if module not in sys.modules or not path.endswith(".py") or os.stat(path).st_ctime > psutil.Process().create_time():
        return
    for node in ast.parse(source).body:
        match node:
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=value)
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
            ):
                with suppress(ValueError, TypeError, AttributeError):  # no literal, or no plain data
                    literal, live = ast.literal_eval(value), getattr(sys.modules[module], name)
                    plain = json.loads(json.dumps(live, allow_nan=False))
                    if plain == live != literal and literal not in ({}, []):  # an empty one is mostly a cache
                        yield f"\n{name} = {plain!a}\n"


class _ImportTrackingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles a function, and then the list of what went with it by value. It notes what a worker will import."""

    def __init__(self, function: Function) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file)
        self.imports: set[str] = set()
        self._by_value: list[Any] = []
        self.dump(function)
        self.dump(self._by_value.copy())

    def reducer_override(self, value: Any) -> Any:
        recipe = super().reducer_override(value)
        if isinstance(value, ModuleType):
            self.imports.add(value.__name__)
        elif recipe is not NotImplemented:
            if is_users_module(value.__module__):
                self._by_value.append(value)
            if isinstance(value, FunctionType):
                self.imports.update(find_bytecode_imports(value.__code__, value.__globals__.get("__package__") or ""))
        elif isinstance(value, type | FunctionType) or (callable(value) and hasattr(value, "__wrapped__")):
            self.imports.add(getattr(value, "__module__", None) or "")
        return recipe


def _pickle_function(function: Function, module: ModuleType | None) -> _ImportTrackingPickler:
    """Pickle a function. One from the user's own module goes with its code, since that may be a whole script."""
    is_own = module is not None and is_users_module(module.__name__)
    if module and is_own and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
        cloudpickle.register_pickle_by_value(module)
        try:
            with suppress(Exception):  # it uses a global such as a lock, so workers must import the module
                return _ImportTrackingPickler(function)
        finally:
            cloudpickle.unregister_pickle_by_value(module)
    try:
        return _ImportTrackingPickler(function)
    except Exception as error:
        raise ValueError(
            f"it cannot be sent to the workers ({error}). Open connections, files and locks inside the function"
        ) from None


def _from_file(path: Path, name: str) -> UserFunction:
    source = _read_source_file(path)
    fingerprint, tree = fingerprint_source(source, path, name), ast.parse(source)
    levels = max((node.level for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)), default=0)
    # Its package starts at the first folder that is none, or as far up as its relative imports go.
    root = next((up for up in path.parents[levels:] if not (up / "__init__.py").exists()), path.parent)
    folders = list(dict.fromkeys(map(str, (path.parent, root))))
    module = ".".join(path.relative_to(root).with_suffix("").parts) if levels else path.stem
    if not (found := find_module(module, folders)) or found.file != str(path) or not found.is_user_code:
        module = f"_map_{path.stem}".replace(".", "_")  # since its own name is that of another module, or of none
    package = module.rpartition(".")[0]
    modules = find_user_modules([package, *find_source_imports(tree, package)], folders)
    bundle = CodeBundle.read({module: ModuleLocation(module, str(path))} | modules, [*folders, *_list_user_folders()])
    return UserFunction(
        f"{path.name}:{name}", fingerprint, _fingerprint_imports(bundle, module), bundle, (module, name)
    )


def _from_module(module: str, name: str) -> UserFunction:
    folder = os.getcwd()
    if (file := Path(folder, f"{module}.py")).is_file():
        return _from_file(file, name)
    modules = find_user_modules([module], [folder])
    if not (found := find_module(module, [folder])):
        raise ValueError(f"there is no module {module!r}. Install it, or {SPEC_REMEDY}")
    path = Path(found.file or "")
    fingerprint = fingerprint_source(_read_source_file(path) if path.suffix == ".py" else b"", path, name)
    bundle = CodeBundle.read(modules, [folder, *_list_user_folders()])
    return UserFunction(f"{module}:{name}", fingerprint, _fingerprint_imports(bundle, module), bundle, (module, name))


def _fingerprint_imports(bundle: CodeBundle, own_module: str = "") -> tuple[tuple[str, str], ...]:
    files = {name: file for name, file in bundle.sources.items() if name != own_module}
    return tuple(
        (name, fingerprint_module(name, file.content or Path(file.path).read_bytes())) for name, file in files.items()
    )


def _list_user_folders() -> list[str]:
    return [folder for folder in map(os.path.abspath, sys.path) if not is_installed(f"{folder}/")]


def _read_source_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ValueError(f"the file {path} cannot be read ({error.strerror}). Check the path") from None


@lru_cache(CACHED_FUNCTIONS)
def _unpickle_in_calling_process(data: bytes) -> Function:
    function: Function = pickle.loads(data)
    return function


def _unpickle_on_worker(data: bytes, importer: BundleImporter) -> Function:
    if data not in importer.unpickled:
        unpickler = pickle.Unpickler(io.BytesIO(data))
        importer.unpickled[data] = unpickler.load(), unpickler.load()
    function: Function = importer.unpickled[data][0]
    for value in importer.unpickled[data][1]:
        # A pool sends a function or a class to its processes by name, and these have no module here.
        if value.__qualname__.isidentifier():
            value.__module__ = "__main__"
            setattr(sys.modules["__main__"], value.__qualname__, value)
    return function


def _import_function(module_name: str, name: str, importer: BundleImporter) -> Function:
    found: Any
    module = found = import_module(module_name)
    for part in name.split("."):
        found = getattr(found, part, None)
    if not callable(found):
        remedy = did_you_mean(name, vars(module)) or " Check --map."
        raise InputError(f"{getattr(module, '__file__', None) or module_name} has no function {name!r}.", remedy)
    function: Function = found
    return function
