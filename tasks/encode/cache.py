"""Where this machine keeps compiled kernels and Unicode tables. Deleting the folder costs only time."""

import hashlib
import os
import sys
import tempfile
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path


@cache
def cache_folder() -> Path:
    """A folder for this installation.

    Numba notices an edit only in a kernel's own file, not in those of the kernels it calls, so the
    name covers them all.
    """
    sources = sorted((Path(__file__).parent / "compiled").glob("*.py"))
    stamps = [(str(path), path.stat().st_mtime_ns) for path in sources]
    name = hashlib.sha256(repr((stamps, sys.version, version("numba"), version("tokenizers"))).encode()).hexdigest()
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    folder = Path(os.environ.get("TOKENMILL_CACHE") or home / "tokenmill") / name[:16]
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    # Kernels are code, so with no home to write to they go to a private folder and never a shared one.
    return folder if os.access(folder, os.W_OK) else Path(tempfile.mkdtemp(prefix="tokenmill-"))
