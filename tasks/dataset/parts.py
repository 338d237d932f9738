"""Parts: the hidden files that a partition leaves for a later step or a later run, such as its word counts."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import IO, Any, NotRequired, TypedDict

import orjson

from tokenmill.tasks.dataset.locate import open_in_any_version, output_root
from tokenmill.tasks.io.files import BLOCK_BYTES
from tokenmill.tasks.io.folder import HIDDEN, Folder

PARTS = f"{HIDDEN}/parts"


class Part(TypedDict):
    """A part, as a receipt lists it."""

    name: str
    bytes: int
    rows: NotRequired[int]
    weight: NotRequired[int]  # about what its rows take in memory


class HashingSink:
    """A file under a temporary name, with its checksum so far."""

    closed = False

    def __init__(self, name: str, handle: IO[bytes]) -> None:
        self.name, self._handle = name, handle
        self.digest, self.size = hashlib.sha256(), 0

    def write(self, data: bytes | memoryview) -> None:
        """Append bytes to the file, and update its checksum and size."""
        self._handle.write(data)
        self.digest.update(data)
        self.size += memoryview(data).nbytes

    def close(self) -> None:
        """Do nothing. Arrow closes a file that it has wrapped, and this one is closed by `new_sink`."""


@contextmanager
def new_sink(folder: Folder) -> Iterator[HashingSink]:
    """Open a sink in the folder. It is closed when the block ends."""
    with folder.writing(name := folder.temporary_name()) as handle:
        yield HashingSink(name, handle)


def commit_part(folder: Folder, sink: HashingSink, suffix: str) -> Part:
    """Name a closed sink by its content, so that a task which runs twice leaves the same files."""
    part = Part(name=f"{sink.digest.hexdigest()[:32]}{suffix}", bytes=sink.size)
    folder.move(sink.name, part_path(part))
    return part


def write_part(folder: Folder, data: bytes, suffix: str) -> Part:
    """Write bytes as a part, named by their checksum."""
    with new_sink(folder) as sink:
        sink.write(data)
    return commit_part(folder, sink, suffix)


def parts_with_suffix(parts: Iterable[Part], suffix: str) -> list[Part]:
    """The parts whose names end with this suffix."""
    return [part for part in parts if part["name"].endswith(suffix)]


def part_path(part: Part) -> str:
    """A part's path within the output folder."""
    return f"{PARTS}/{part['name']}"


def open_part(folder: Folder, part: Part, block_bytes: int = BLOCK_BYTES) -> AbstractContextManager[IO[bytes]]:
    """Open a part for reading bytes. In a staging folder, it may be one that the finished output holds."""
    return open_in_any_version(folder, part_path(part), block_bytes)


def read_json_part(folder: Folder, part: Part) -> Any:
    """A part parsed as JSON."""
    with open_part(folder, part) as handle:
        data = handle.read()
    try:
        return orjson.loads(data)
    except ValueError:
        raise output_root(folder).damaged(part_path(part)) from None
