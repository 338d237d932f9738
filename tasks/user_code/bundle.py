"""Find the user's own modules that some code imports, without running any of it, and bundle them with their files.

A bundle holds them as they were when the run began, and goes to the workers with each task.
"""

import ast
import dis
import hashlib
import importlib
import os
import sys
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import distributions
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple, Self

from tokenmill.tasks.common.digest import stable_hash
from tokenmill.tasks.common.units import MB

NEVER_USER_CODE = frozenset(("tokenmill", "__main__", *sys.stdlib_module_names))

SENT_BYTES = 8 * MB  # of the modules, and again of the other files. The workers need their own copy of the rest.
THIS_PROCESS = uuid.uuid4().hex  # which a fork of it shares


class ModuleLocation(NamedTuple):
    """Where a module lies."""

    name: str
    file: str | None  # a namespace package has none
    folders: tuple[str, ...] = ()  # in which a package's modules lie

    @classmethod
    def from_spec(cls, name: str, spec: ModuleSpec) -> "ModuleLocation":
        """The module that a finder has described."""
        return cls(name, spec.origin if spec.has_location else None, tuple(spec.submodule_search_locations or ()))

    @property
    def is_user_code(self) -> bool:
        """Whether it is the user's, and not installed. One that is installed as editable is the user's."""
        places = [self.file] if self.file else self.folders
        return self.name.partition(".")[0] not in NEVER_USER_CODE and not all(map(is_installed, places))


def is_installed(path: str) -> bool:
    """Whether a file belongs to Python or to an installed package, which `pip install --target` may put anywhere."""
    if path.startswith((f"{sys.prefix}/lib/python", f"{sys.base_prefix}/lib/python")):
        return True
    if not {"site-packages", "dist-packages"}.isdisjoint(path.split("/")):
        return True
    return any(path.startswith(folder) and path in _installed_files(folder) for folder in sys.path if folder)


@cache
def _installed_files(folder: str) -> frozenset[str]:
    packages = (package for package in distributions(path=[folder]) if package.read_text("RECORD"))
    return frozenset(str(file.locate()) for package in packages for file in package.files or ())


def find_module(name: str, folders: Sequence[str]) -> ModuleLocation | None:
    """Look for a module, and import no parent of it. `folders` come before `sys.path`, but hide nothing installed."""
    parent, _, last = name.rpartition(".")
    if parent:
        package = find_module(parent, folders)
        spec = PathFinder.find_spec(last, package.folders) if package and last else None
        return ModuleLocation.from_spec(name, spec) if spec else None
    if not name.isidentifier():
        return None
    # With no folders, the code is this process's, and may have imported the module from a path that is gone.
    loaded = None if folders else getattr(sys.modules.get(name), "__spec__", None)
    on_path = loaded or next(filter(None, (finder.find_spec(name, None) for finder in sys.meta_path)), None)
    found = [ModuleLocation.from_spec(name, spec) for spec in (PathFinder.find_spec(name, folders), on_path) if spec]
    return min(found, key=lambda module: (module.is_user_code, module.file is None), default=None)


def find_user_modules(names: Iterable[str], folders: Sequence[str]) -> dict[str, ModuleLocation]:
    """The user's modules among these, with their packages and all of the user's that they import."""
    importlib.invalidate_caches()
    found: dict[str, ModuleLocation] = {}
    waiting, seen = list(names), set[str]()
    while waiting:
        if (name := waiting.pop()) in seen or name.partition(".")[0] in NEVER_USER_CODE:
            continue
        seen.add(name)
        waiting.append(name.rpartition(".")[0])
        if not (module := find_module(name, folders)) or not module.is_user_code:
            continue
        found[name] = module
        if module.file and module.file.endswith(".py"):
            package = name if module.folders else name.rpartition(".")[0]
            with suppress(OSError, SyntaxError, ValueError):  # importing it will say so, if the code gets that far
                waiting += find_source_imports(ast.parse(Path(module.file).read_bytes()), package)
    # A folder of data may have the name of a library that only the workers have.
    used = {name.partition(".")[0] for name, module in found.items() if module.file}
    return {name: found[name] for name in sorted(found) if name.partition(".")[0] in used}


def find_source_imports(tree: ast.AST, package: str) -> Iterator[str]:
    """The names that a file may import as modules, wherever in it that happens."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module=module, names=aliases, level=level):
                yield from _resolve_imports("." * level + (module or ""), [alias.name for alias in aliases], package)
            case ast.Call(func=function, args=[ast.Constant(value=str(name)), *_]):
                if ast.unparse(function).rpartition(".")[2] in ("import_module", "__import__"):
                    yield from _resolve_imports(name, (), package)


def find_bytecode_imports(code: CodeType, package: str) -> Iterator[str]:
    """The names that a function's body may import as modules."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":  # the two steps before it load its arguments
            yield from _resolve_imports("." * level.argval + step.argval, members.argval or (), package)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from find_bytecode_imports(inner, package)


def _resolve_imports(module: str, members: Iterable[str], package: str) -> list[str]:
    """List the absolute names that `from module import members` may import, since a member may be a module too."""
    try:
        module = resolve_name(module, package)
    except ImportError:
        return []
    return [module, *(f"{module}.{member}" for member in members)]


@dataclass(frozen=True)
class UserFile:
    """A file's place and hash, and its content if that is sent."""

    path: str
    sha256: str
    content: bytes | None = field(repr=False)


def read_user_files(paths: Iterable[Any]) -> tuple[UserFile, ...]:
    """Hash the files, and read those that fit the budget. Raises ValueError with the remedy."""
    files, room = [], SENT_BYTES
    for given in paths:
        path = os.path.abspath(os.path.expanduser(str(given)))
        try:
            with open(path, "rb") as file:
                content = file.read() if os.path.getsize(path) <= room else None
                digest = hashlib.file_digest(file, "sha256") if content is None else hashlib.sha256(content)
        except OSError as error:
            raise ValueError(f"the file {path} cannot be read ({error.strerror}). Check the path") from None
        room -= len(content or b"")
        files.append(UserFile(path, digest.hexdigest(), content))
    return tuple(files)


@dataclass(frozen=True)
class CodeBundle:
    """All that a function needs beside the installed packages."""

    modules: Mapping[str, ModuleLocation] = field(default_factory=dict)
    sources: Mapping[str, UserFile] = field(default_factory=dict)  # by the name of the module
    folders: tuple[str, ...] = ()  # that the user's modules are imported from
    depends: tuple[UserFile, ...] = ()
    version: str | None = None  # `--map-version`, with which the user answers for any other module
    working_folder: str = field(default_factory=os.getcwd)
    calling_process: str = THIS_PROCESS
    read_at: float = field(default_factory=time.time)  # a later run loads the same modules anew

    @classmethod
    def read(cls, modules: Mapping[str, ModuleLocation], folders: Iterable[str]) -> Self:
        """The bundle of these modules, as their files are now."""
        paths = {name: module.file for name, module in modules.items() if module.file}
        return cls(modules, dict(zip(paths, read_user_files(paths.values()), strict=True)), tuple(folders))

    @property
    def is_in_calling_process(self) -> bool:
        """Whether this is the process in which the user called tokenmill."""
        return self.calling_process == THIS_PROCESS

    @cached_property
    def key(self) -> str:
        """A hash that differs between any two bundles that could behave differently."""
        files = [(file.path, file.sha256) for file in (*self.sources.values(), *self.depends)]
        place = self.working_folder if self.depends else None
        return stable_hash(list(self.modules), files, self.folders, self.version, place)

    def merge(self, other: "CodeBundle") -> Self:
        """Both bundles as one, so that a module which both have is loaded once. If they disagree, this one alone."""
        if any(self.modules.get(name, module) != module for name, module in other.modules.items()):
            return self
        return replace(
            self,
            modules=dict(sorted({**other.modules, **self.modules}.items())),
            sources=dict(sorted({**other.sources, **self.sources}.items())),
            folders=tuple(sorted({*self.folders, *other.folders})),
        )
