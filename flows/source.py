"""What the user passed as input, checked and ready to be planned: files, or data in memory."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from tokenmill.tasks.errors import InputError
from tokenmill.tasks.files import File, is_local
from tokenmill.tasks.read.find import find_files
from tokenmill.tasks.read.memory import MEMORY, read_memory
from tokenmill.tasks.read.partition import Partition, Rows
from tokenmill.tasks.read.plan import check_files, check_flags, plan_files
from tokenmill.tasks.read.request import Request, request_of
from tokenmill.tasks.read.spool import spool
from tokenmill.tasks.read.stamps import check_unchanged
from tokenmill.tasks.settings import Settings
from tokenmill.tasks.store.folder import Folder


@dataclass(frozen=True)
class Source:
    request: Request
    files: list[File]  # none for data in memory
    notes: list[str]
    partitions: Callable[[int, Folder], Iterator[Partition]]  # of a size; data in memory passes through the folder
    rows: Iterator[Rows] | None = None  # that data itself, for a caller with no workers

    @property
    def paths(self) -> list[str]:
        return [file.path for file in self.files] or [MEMORY]

    @property
    def size(self) -> int | None:
        return sum(file.size for file in self.files) if self.files else None

    @property
    def fingerprints(self) -> Iterator[dict[str, Any]]:
        return ({"path": file.path, "bytes": file.size, "stamp": file.stamp} for file in self.files)

    @property
    def is_remote(self) -> bool:
        return not all(is_local(file.url) for file in self.files)

    def check_unchanged(self) -> None:
        """Each task has checked its own files. This finds one that changed after it was read."""
        check_unchanged(self.files, remote=self.is_remote)


def paths_of(source: Any) -> list[str] | None:
    """None for data in memory."""
    items = source if isinstance(source, list | tuple) else [source]
    if not items:
        raise InputError("There is no input. Pass paths, or data such as a frame, a series or an iterator.")
    if not all(isinstance(item, str | os.PathLike) for item in items):
        return None
    paths = [os.fspath(item) for item in items]
    for path in paths:
        is_text = "\0" in path or (
            ("\n" in path or len(path) > 500) and "://" not in path[:20] and not os.path.lexists(path)
        )
        if not path or is_text or (" " in path and "://" not in path and not _is_path_like(path)):
            raise InputError(f"{path!r:.80} is no file. A string is a path: pass texts as iter(texts) or a Series.")
    return paths


def _is_path_like(text: str) -> bool:
    return os.path.lexists(text) or "/" in text or "*" in text or bool(os.path.splitext(text)[1][1:].isalnum())


def open_source(source: Any, settings: Settings, output: Folder | None) -> Source:
    paths = paths_of(source)
    request = request_of(settings.read, in_memory=paths is None)
    if paths is None:
        check_flags(settings.read, ())
        request, rows = read_memory(source, request)
        return Source(request, [], [], partial(spool, rows, request), rows)
    found = find_files(paths, request, settings.run.storage_option, output.url if output else None)
    check_flags(settings.read, {file.format for file in found.files})
    request, notes = check_files(found.files, request)
    return Source(request, found.files, found.notes + notes, lambda size, _: plan_files(found.files, request, size))
