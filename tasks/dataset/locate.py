"""Find a shard or a part by its name, wherever in the output folder it lies now.

A finished output is never changed in place. Its replacement is built in the staging folder, and what it replaces may
be kept as an earlier version. Each of those is laid out like an output folder, but holds only the shards and parts
that the output itself lacks. Their names follow from their content, so any file of the right name is the right file.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import IO, TypeVar, cast

from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.io.folder import HIDDEN, Folder
from tokenmill.tasks.io.prefetch import BLOCK_BYTES, ReadAheadFile

T = TypeVar("T")

STAGING = f"{HIDDEN}/next"
VERSIONS = f"{HIDDEN}/versions"

_INNER_FOLDER = re.compile(rf"/({re.escape(STAGING)}|{re.escape(VERSIONS)}/\d+)$")


def output_root(folder: Folder) -> Folder:
    """The output that a staging folder or a kept version belongs to. Any other folder is its own."""
    return Folder(_INNER_FOLDER.sub("", folder.url), folder.options)


def old_version_folder(output: Folder, version: int) -> Folder:
    """Where an earlier version of the output is kept."""
    return output / f"{VERSIONS}/{version}"


def old_version_numbers(output: Folder) -> list[int]:
    """The numbers of the kept versions' folders, the oldest first."""
    return sorted(int(name) for name, _ in output.scan(VERSIONS) if name.isdecimal())


@contextmanager
def open_in_any_version(folder: Folder, name: str, block_bytes: int = BLOCK_BYTES) -> Iterator[IO[bytes]]:
    """Open one of a folder's shards or parts for reading bytes."""
    with ExitStack() as stack:
        yield _search_versions(folder, lambda place: stack.enter_context(place.reading(name, block_bytes)))


def read_ahead_in_any_version(folder: Folder, name: str, size: int) -> AbstractContextManager[IO[bytes]]:
    """Open a shard or a part of this size, to read all of it. A distant store sends it ahead of its reader."""
    if not folder.is_distant:
        return open_in_any_version(folder, name)
    return cast(IO[bytes], ReadAheadFile(partial(read_in_any_version, folder, name), range(size), threads=2))


def read_in_any_version(folder: Folder, name: str, start: int, end: int) -> bytes:
    """Read some of the bytes of a shard or a part."""
    return _search_versions(folder, lambda place: place.read_range(name, start, end))


def locate_shard_urls(folder: Folder, shards: Iterable[str]) -> list[str]:
    """The path or URL of each of a folder's shards."""
    if folder == output_root(folder):
        return [folder.url_of(name) for name in shards]
    found = {name: place for place in _folders_to_search(folder) for name, _ in place.scan()}
    return [found.get(name, folder).url_of(name) for name in shards]


def _search_versions(folder: Folder, read: Callable[[Folder], T]) -> T:
    failures = []
    for place in _folders_to_search(folder):
        try:
            return read(place)
        except InputError as error:
            failures.append(error)
    raise failures[0]


def _folders_to_search(folder: Folder) -> Iterator[Folder]:
    """A file only ever moves forward through these, so a search that runs beside a swap cannot miss it."""
    output = output_root(folder)
    yield from dict.fromkeys([folder, output])
    for version in old_version_numbers(output):
        yield old_version_folder(output, version)
