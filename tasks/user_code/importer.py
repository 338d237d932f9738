"""Let a user's function import its bundle's modules and open its bundle's files, for the length of one call.

A worker may outlive many runs, each with its own `helpers.py`. So a bundle's modules are in `sys.modules` only during a
call, and are run from the text that was fingerprinted, whatever is on the disk by then.
"""

import hashlib
import linecache
import multiprocessing
import os
import shutil
import sys
import tempfile
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, chdir, contextmanager
from functools import lru_cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from cachetools import LRUCache

from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.system import can_fork
from tokenmill.tasks.common.units import format_bytes
from tokenmill.tasks.user_code.bundle import SENT_BYTES, CodeBundle, ModuleLocation, UserFile

KEPT_BUNDLES = 4  # in each worker, so that a model which a module loads is loaded once
KEPT_FUNCTIONS = 8


class BundleImporter:
    """One bundle in one process: a finder for `sys.meta_path`, and the modules that it has loaded."""

    def __init__(self, bundle: CodeBundle) -> None:
        self._bundle, self.read_at = bundle, bundle.read_at
        self.unpickled: LRUCache[bytes, Any] = LRUCache(KEPT_FUNCTIONS)  # they refer to this bundle's modules
        self._modules: dict[str, ModuleType] = {}
        self._names: set[str] = set()
        self._root = ""
        files = [*bundle.sources.values(), *bundle.depends]
        if not all(os.path.exists(file.path) for file in files):
            self._root = tempfile.mkdtemp(prefix="tokenmill-code-")
            weakref.finalize(self, _remove_copied_files, self._root, os.getpid())
            for file in {file.path: file for file in files}.values():
                _write_file_copy(file, Path(self._root + file.path))
            os.makedirs(self._root + bundle.working_folder, exist_ok=True)
        self._own_path = [folder for folder in sys.path if os.path.abspath(folder) not in bundle.folders]
        # At the end, so that a user's file never hides a module of the standard library.
        self._path = [*sys.path, *(self._root + folder for folder in bundle.folders)]

    def find_spec(self, name: str, path: Sequence[str] | None, _: object = None) -> ModuleSpec | None:
        """The spec of one of the user's modules, or None to leave the import to Python."""
        if not (module := self._bundle.modules.get(name)):
            return self._find_unbundled_module(name, path)
        self._names.add(name)
        folders = [self._root + folder for folder in module.folders] or None
        if not module.file:
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = folders
            return spec
        if (source := self._bundle.sources[name]).content is None or not source.path.endswith(".py"):
            _check_unchanged(source)
        return _spec_for_file(name, self._root + source.path, source.content, folders)

    def _find_unbundled_module(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        """Refuse a module of the user's that a rerun would not look at, such as one whose name is computed."""
        if not self._is_users_import() or not (spec := PathFinder.find_spec(name, path)):
            return None
        module, top = ModuleLocation.from_spec(name, spec), name.partition(".")[0]
        if not module.is_user_code or (top not in self._names and PathFinder.find_spec(top, self._own_path)):
            return None
        self._names.add(name)
        if not module.file:
            return spec
        declared = {os.path.realpath(self._root + file.path) for file in self._bundle.depends}
        if self._bundle.version is None and os.path.realpath(module.file) not in declared:
            raise InputError(
                f"A --map function imports {name!r} by a computed name or path, so a rerun would not notice a change "
                "to it.",
                f"Pass --map-depends {os.path.abspath(module.file).removeprefix(self._root)}.",
            )
        return _spec_for_file(name, module.file, None, list(module.folders) or None)

    def _is_users_import(self) -> bool:
        """Whether the function has led to this import, by itself or through a library. Other threads import too."""
        frames = (frame for frame, _ in traceback.walk_stack(None))
        return any(
            one.f_code is call_with_bundle.__code__ or one.f_globals.get("__name__") in self._names for one in frames
        )

    def check_files(self) -> None:
        """Raise InputError if a file of `--map-depends` is here, and is not the one that the run has recorded."""
        for file in self._bundle.depends:
            if not self._root or os.path.exists(file.path):
                _check_unchanged(file)

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Give the process this bundle's modules, import path and working folder, and take them back afterwards."""
        tops = {name.partition(".")[0] for name in (*self._bundle.modules, *self._names)} & sys.modules.keys()
        hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if tops and name.partition(".")[0] in tops}
        sys.modules.update(self._modules)
        sys.path, path = self._path, sys.path
        sys.meta_path.insert(0, self)
        try:
            with ExitStack() as stack:
                if not self._bundle.is_in_calling_process:
                    stack.enter_context(_allow_process_pools())
                    if self._bundle.depends and os.path.isdir(folder := self._root + self._bundle.working_folder):
                        stack.enter_context(chdir(folder))
                yield
        finally:
            sys.meta_path.remove(self)
            sys.path, self._path = path, sys.path
            self._modules = {name: sys.modules.pop(name) for name in self._names if name in sys.modules}
            sys.modules.update(hidden)


class _BundleLock:
    """Lets threads call functions of one bundle at the same time, while those of another bundle wait."""

    def __init__(self) -> None:
        self._importers: LRUCache[str, BundleImporter] = LRUCache(KEPT_BUNDLES)
        self._changed, self._stack = threading.Condition(), ExitStack()
        self._key, self._calls = "", 0

    def after_fork(self) -> None:
        """Forget the calls of other threads, which never end in a fork. The modules stay, for a pool's process."""
        self._changed, self._calls = threading.Condition(), 0

    @contextmanager
    def hold(self, bundle: CodeBundle) -> Iterator[BundleImporter]:
        """Install a bundle for the length of one call, once no call of another bundle is going on."""
        if not self._importers:  # the first call, so that a process which calls no function has no hook
            os.register_at_fork(after_in_child=self.after_fork)
        with self._changed:
            self._changed.wait_for(lambda: not self._calls or self._key == bundle.key)
            importer = self._importers.get(bundle.key)
            if not importer or (importer.read_at < bundle.read_at and not self._calls):
                importer = self._importers[bundle.key] = BundleImporter(bundle)
            if not self._calls:
                self._stack.close()  # of a call that was going on at a fork
                self._stack.enter_context(importer.installed())
            self._key, self._calls = bundle.key, self._calls + 1
        try:
            yield importer
        finally:
            with self._changed:
                self._calls -= 1
                if not self._calls:
                    self._stack.close()
                    self._changed.notify_all()


_bundle_lock = _BundleLock()


def call_with_bundle(bundle: CodeBundle, load: Callable[[BundleImporter], Callable[[Any], Any]], batch: Any) -> Any:
    """Call the function that `load` gives on a batch, with the bundle's modules and files at hand."""
    with _bundle_lock.hold(bundle) as importer:
        importer.check_files()
        result = load(importer)(batch)
        importer.check_files()
        return result


class _SourceTextLoader(SourceFileLoader):
    """Compiles a module from its text. Cached bytecode would miss an edit that keeps a file's size and second."""

    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self._source = source

    def get_code(self, fullname: str) -> CodeType:
        lines = self._source.decode(errors="replace").splitlines(keepends=True)
        linecache.cache[self.path] = (len(self._source), None, lines, self.path)  # for tracebacks
        return compile(self._source, self.path, "exec", dont_inherit=True)


def _spec_for_file(name: str, path: str, content: bytes | None, folders: list[str] | None) -> ModuleSpec | None:
    source = Path(path).read_bytes() if content is None and path.endswith(".py") else content or b""
    loader = _SourceTextLoader(name, path, source) if path.endswith(".py") else None
    return spec_from_file_location(name, path, loader=loader, submodule_search_locations=folders)


def _write_file_copy(file: UserFile, copy: Path) -> None:
    copy.parent.mkdir(parents=True, exist_ok=True)
    if file.content is not None:
        copy.write_bytes(file.content)
    elif os.path.exists(file.path):
        copy.symlink_to(file.path)
    else:
        raise InputError(
            f"A worker lacks {file.path}, and a function's files are sent only up to {format_bytes(SENT_BYTES)} in "
            "all.",
            "Put it on a shared disk that has the same path everywhere.",
        )


def _remove_copied_files(folder: str, owner: int) -> None:
    if owner == os.getpid():  # and not a fork of it
        shutil.rmtree(folder, ignore_errors=True)


def _check_unchanged(file: UserFile) -> None:
    try:
        stat = os.stat(file.path)
        is_same = _hash_file(file.path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) == file.sha256
    except OSError:
        is_same = False
    if not is_same:
        raise InputError(
            f"{file.path}, which a --map function uses, has changed since the run began, or a worker has another "
            "version of it.",
            "Make it the same everywhere, and rerun.",
        )


@lru_cache(1024)
def _hash_file(path: str, *stamp: int) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def _allow_process_pools() -> Iterator[None]:
    """Let the user's function start a process pool, which a daemon, as Dask's workers are by default, may not.

    The pool is forked, since only a fork has the user's functions.
    """
    process, method = multiprocessing.current_process(), multiprocessing.get_start_method(allow_none=True)
    was_daemon, process.daemon = process.daemon, False
    multiprocessing.set_start_method("fork" if can_fork() else method, force=True)
    try:
        yield
    finally:
        process.daemon = was_daemon
        multiprocessing.set_start_method(method, force=True)
