"""Parts: the hidden files that a partition leaves for a later step or a later run, such as its word counts."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import groupby
from operator import attrgetter
from typing import IO, Any, NamedTuple, NotRequired, TypedDict

import orjson

from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.dataset.locate import output_root, read_ahead_in_any_version, read_in_any_version
from tokenmill.tasks.io.folder import HIDDEN, DraftFile, Folder
from tokenmill.tasks.io.prefetch import map_concurrently

PARTS = f"{HIDDEN}/parts"


class Part(TypedDict):
    """A part, as a receipt lists it."""

    name: str
    bytes: int
    rows: NotRequired[int]
    weight: NotRequired[int]  # about what its rows take in memory
    # Of a bucket file, as `tasks/sort.py` describes it:
    schema: NotRequired[str]
    offsets: NotRequired[str]
    first_row: NotRequired[int]


class PartRange(NamedTuple):
    """Some of a part's bytes."""

    part: Part
    start: int
    end: int

    @property
    def size(self) -> int:
        """How many."""
        return self.end - self.start


class HashingSink:
    """A file that has no name yet, with its checksum so far."""

    closed = False

    def __init__(self, draft: DraftFile) -> None:
        self.draft, self.digest, self.size = draft, hashlib.sha256(), 0

    def write(self, data: bytes | memoryview) -> None:
        """Append bytes to the file, and update its checksum and size."""
        self.draft.write(data)
        self.digest.update(data)
        self.size += memoryview(data).nbytes

    def close(self) -> None:
        """Do nothing. Arrow closes a file that it has wrapped, and this one is closed by `new_sink`."""

    def as_part(self, suffix: str) -> Part:
        """Name the file by its content, so that a task which runs twice leaves the same files."""
        return Part(name=f"{self.digest.hexdigest()[:32]}{suffix}", bytes=self.size)


@contextmanager
def new_sink(folder: Folder) -> Iterator[HashingSink]:
    """Open a sink in the folder. It is closed when the block ends."""
    with folder.drafting() as draft:
        yield HashingSink(draft)


def commit_part(sink: HashingSink, suffix: str) -> Part:
    """Make a part of a closed sink."""
    sink.draft.publish(part_path(part := sink.as_part(suffix)))
    return part


def commit_parts(folder: Folder, sinks: Iterable[tuple[HashingSink, str]]) -> list[Part]:
    """Make a part of each closed sink and its suffix, several at once behind a URL."""
    parts, names = list[Part](), set[str]()

    def distinct_drafts() -> Iterator[tuple[DraftFile, str]]:
        for sink, suffix in sinks:
            parts.append(part := sink.as_part(suffix))
            if part["name"] in names:  # as many may be empty
                sink.draft.discard()
            else:
                names.add(part["name"])
                yield sink.draft, part_path(part)

    folder.publish_all(distinct_drafts())
    return parts


def write_part(folder: Folder, data: bytes, suffix: str) -> Part:
    """Write bytes as a part, named by their checksum."""
    with new_sink(folder) as sink:
        sink.write(data)
    return commit_part(sink, suffix)


def parts_with_suffix(parts: Iterable[Part], suffix: str) -> list[Part]:
    """The parts whose names end with this suffix."""
    return [part for part in parts if part["name"].endswith(suffix)]


def part_path(part: Part) -> str:
    """A part's path within the output folder."""
    return f"{PARTS}/{part['name']}"


def has_sound_content(folder: Folder, part: Part) -> bool:
    """Whether a part still has the checksum that it is named by. This reads all of it."""
    return folder.checksum(part_path(part)).startswith(part["name"].partition(".")[0])


def damaged_part_error(folder: Folder, part: Part) -> InputError:
    """The error for a part that does not hold what was written."""
    return output_root(folder).damaged(part_path(part))


def open_part(folder: Folder, part: Part) -> AbstractContextManager[IO[bytes]]:
    """Open a part to read all of it. In a staging folder, it may be one that the finished output holds."""
    return read_ahead_in_any_version(folder, part_path(part), part["bytes"])


def read_part_ranges(folder: Folder, ranges: Iterable[PartRange]) -> Iterator[tuple[PartRange, bytes]]:
    """Read ranges of some parts, in order. Behind a URL each takes one request, and many are made at once."""

    def checked(wanted: PartRange, data: bytes) -> tuple[PartRange, bytes]:
        if len(data) != wanted.size:
            raise damaged_part_error(folder, wanted.part)
        return wanted, data

    def fetch(wanted: PartRange) -> tuple[PartRange, bytes]:
        return checked(wanted, read_in_any_version(folder, part_path(wanted.part), wanted.start, wanted.end))

    if folder.is_distant:
        yield from map_concurrently(fetch, ranges, distant=True, weigh=attrgetter("size"))
        return
    for part, own in groupby(ranges, attrgetter("part")):
        with open_part(folder, part) as handle:
            for wanted in own:
                handle.seek(wanted.start)
                yield checked(wanted, handle.read(wanted.size))


def read_json_part(folder: Folder, part: Part) -> Any:
    """A part parsed as JSON."""
    with open_part(folder, part) as handle:
        data = handle.read()
    try:
        return orjson.loads(data)
    except ValueError:
        raise damaged_part_error(folder, part) from None
