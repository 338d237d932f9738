"""Where this machine keeps kernels, Unicode tables and loaded tokenizers. Deleting the folder costs only time."""

import fcntl
import hashlib
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

from tokenmill.tasks.common.system import processor_features

KERNEL_SOURCES = (
    "encode/compiled/*.py",
    "encode/regex/*.py",
    "vocab/**/*.py",
    "cleaning/words.py",
    "cleaning/decontaminate.py",
    "dedup/*.py",
    "encode/config.py",
    "encode/load.py",
    "encode/unicode.py",
    "common/arrays.py",
)


def cache_home() -> Path:
    """The folder that holds the cache of each installation."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return Path(os.environ.get("TOKENMILL_CACHE") or caches / "tokenmill")


@cache
def cache_folder() -> Path:
    """Return the cache folder for this installation and this kind of processor.

    Numba notices an edit only in a kernel's own file, not in those of the kernels it calls, so the
    name covers them all.
    """
    sources = sorted(path for glob in KERNEL_SOURCES for path in Path(__file__).parents[1].glob(glob))
    stamps = [(str(path), path.stat().st_mtime_ns, path.read_bytes()) for path in sources]
    versions = (sys.version, version("numba"), version("tokenizers"))
    name = hashlib.sha256(repr((stamps, versions, _identify_processor())).encode()).hexdigest()
    folder = cache_home() / name[:16]
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        return _make_writable_copy(folder)
    return folder


def _make_writable_copy(folder: Path) -> Path:
    """Copy a read-only cache, such as one in an image, since Numba reads only a cache that it can write to."""
    if not (copy := _make_private_temp_folder() / folder.name).exists():
        with tempfile.TemporaryDirectory(dir=copy.parent) as parent, suppress(OSError):  # another may be first
            for path in filter(Path.is_file, folder.rglob("*")):
                (target := Path(parent, "copy", path.relative_to(folder))).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, target)
            Path(parent, "copy").rename(copy)
    copy.mkdir(exist_ok=True)
    return copy


def _identify_processor() -> list[str | None]:
    """Identify this processor without asking LLVM, which the driver never loads."""
    found = [platform.machine(), os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")]
    if None not in found:  # the kernels are for that processor, whichever this is
        return found
    return [*found, *processor_features()]


def is_compiled(kernels: object) -> bool:
    """Whether the kernels and tables with this description are in the cache."""
    return _ready_marker_path(kernels).exists()


def compiling_notice(purpose: str) -> str:
    """What a run tells the user before it compiles."""
    return (
        f"Compiling {purpose} for this processor, which takes up to half a minute. "
        f"Later runs skip this, since the result is kept in {cache_folder().parent}."
    )


@contextmanager
def compile_lock(kernels: object) -> Iterator[None]:
    """Hold this machine's compile lock for the block, unless these kernels are cached already.

    Of the workers that start together on a machine, one compiles, and the others wait and load its work.
    """
    if is_compiled(kernels):
        yield
        return
    with (cache_folder() / "lock").open("w") as lock:
        with suppress(OSError):  # a file system with no locks only costs time
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        _ready_marker_path(kernels).touch()


def _ready_marker_path(kernels: object) -> Path:
    return cache_folder() / f"{hashlib.sha256(repr(kernels).encode()).hexdigest()[:16]}.ready"


def _make_private_temp_folder() -> Path:
    """Return a temporary folder that this user's processes share. Kernels are code, so nobody else may write to it."""
    folder = Path(tempfile.gettempdir()) / f"tokenmill-cache-{os.getuid()}"
    folder.mkdir(0o700, exist_ok=True)
    status = folder.lstat()
    is_ours = status.st_uid == os.getuid() and not status.st_mode & 0o022
    return folder if is_ours else Path(tempfile.mkdtemp(prefix="tokenmill-cache-"))
