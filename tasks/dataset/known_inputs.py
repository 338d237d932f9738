"""Know today's input files as those that earlier runs have read, by their content.

A file whose path, size, mtime and ctime are those in a receipt has the content that the receipt says. Any other file
is known only once it has been hashed.
"""

import os
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from tokenmill.tasks.common.hashing import HashedRange
from tokenmill.tasks.common.units import MB
from tokenmill.tasks.dataset.receipts import PieceEntry, Receipt
from tokenmill.tasks.io.files import File, FileVersion
from tokenmill.tasks.sources.content import ContentHash, HashedFile, join_hashed_ranges
from tokenmill.tasks.sources.plan import UNGROUPED_FILES

SMALL_BYTES = 1 * MB  # among many files, a copy of a smaller one shares a partition, so knowing it saves nothing


class KnownInputs:
    """The content of each file that some receipts have read, and of each file that has been hashed since.

    Attributes:
        contents: The whole content of each version of a file.
        beginnings: For a hashed file, the known contents that it begins with.
    """

    def __init__(self, receipts: Iterable[Receipt] = ()) -> None:
        self.contents: dict[FileVersion, ContentHash] = {}
        self.beginnings: dict[FileVersion, list[ContentHash]] = {}
        self._begun: dict[FileVersion, ContentHash] = {}  # of a file that was not read to its end, the part that was
        self._continued: dict[
            FileVersion, ContentHash
        ] = {}  # the content of a hashed file that begins as that one does
        self._blank: set[ContentHash] = set()  # contents with no record, such as a header alone
        self._first_records: dict[FileVersion, int] = {}  # where that of a hashed file ends
        spans, have_records = defaultdict[FileVersion, list[HashedRange]](list), set[FileVersion]()
        for receipt in receipts:
            for piece in (piece for piece in receipt.get("pieces", ()) if piece["span"]):
                spans[version := FileVersion(*piece["file"])].append(HashedRange(*piece["span"] or ()))
                if piece["span"] and piece["span"][1] and _count_records(receipt):
                    have_records.add(version)
        while spans:
            version, parts = spans.popitem()
            if joined := join_hashed_ranges(parts):
                (self.contents if joined.is_last else self._begun)[version] = ContentHash(joined.end, joined.digest)
                if joined.is_last and version not in have_records:
                    self._blank.add(self.contents[version])

    @property
    def begun_contents(self) -> frozenset[ContentHash]:
        """The starts of the files that were not read to their ends, as under `--limit` or in a stopped run."""
        return frozenset(self._begun.values())

    def likely_copies(self, files: Sequence[File]) -> list[File]:
        """The files of unknown content that have the size of a known one, or its path but for a suffix."""
        present = {file.version for file in files}
        sizes, stems = Counter[int](), set[str]()
        for version, content in (*self.contents.items(), *self._begun.items()):
            if version not in present or version.bytes >= SMALL_BYTES or len(files) <= UNGROUPED_FILES:
                sizes.update({version.bytes, content.length})
                stems.add(version.path)
        return [
            file
            for file in files
            if file.version not in self.contents
            and (sizes[file.size] > (file.version in self._begun) or os.path.splitext(file.path)[0] in stems)
        ]

    def add(self, file: File, hashed: HashedFile) -> None:
        """Note what a file holds."""
        self.contents[file.version] = hashed.content
        self.beginnings[file.version] = hashed.begins_with
        self._first_records[file.version] = hashed.first_record
        for version in self._begun if hashed.begins_with else ():
            is_alike = version.bytes == file.size and self._begun[version] in hashed.begins_with
            if is_alike and (version not in self._continued or version.path == file.path):
                self._continued[version] = hashed.content

    def earlier_states(self, version: FileVersion) -> list[ContentHash]:
        """The known contents that a hashed file begins with, and that hold a whole record of it.

        Any file may begin with a header, or with the first letters of another's line, so those tell nothing.
        """
        beginnings = (content for content in self.beginnings.get(version, ()) if content not in self._blank)
        return [content for content in beginnings if content.length >= self._first_records[version]]

    def content_with_records(self, version: FileVersion) -> ContentHash | None:
        """The content of a file, unless it is unknown or has no record."""
        return None if (content := self.contents.get(version)) in self._blank else content

    def content_read(self, version: FileVersion) -> ContentHash | None:
        """The content of a file, or else that of a hashed file which equals it as far as it was read."""
        return self.contents.get(version) or self._continued.get(version)

    def content_behind(self, piece: PieceEntry) -> ContentHash | None:
        """The content of any file of which this piece of a receipt would be a piece too."""
        version = FileVersion(*piece["file"])
        if version in self.contents:
            return self.contents[version]
        is_checked = version in self._continued and piece["span"] and piece["span"][1] <= self._begun[version].length
        return self._continued[version] if is_checked else None


@dataclass(frozen=True)
class InputMatches:
    """Which of today's files each earlier input has become. A file succeeds one input at most."""

    same: dict[FileVersion, File] = field(default_factory=dict)  # the file has the input's content
    grown: dict[FileVersion, File] = field(default_factory=dict)  # the file begins with it
    lost: list[FileVersion] = field(default_factory=list)
    new: list[File] = field(default_factory=list)


def match_inputs(
    earlier: Iterable[FileVersion], missing: Collection[FileVersion], files: Sequence[File], known: KnownInputs
) -> InputMatches:
    """Pair the earlier inputs with today's files. Of the `earlier`, the `missing` were gone on the last run already."""
    left, free = dict.fromkeys(earlier), {file.version: file for file in files}
    same = {version: free.pop(version) for version in left if version in free}
    grown: dict[FileVersion, File] = {}

    def pair(olds: Iterable[FileVersion], place: Callable[[FileVersion], Hashable], *, may_grow: bool = False) -> None:
        waiting = defaultdict[Hashable, deque[FileVersion]](deque)
        for version in free:
            starts = known.beginnings.get(version, ()) if place is _key_by_path else known.earlier_states(version)
            for content in starts if may_grow else [known.contents.get(version)]:
                waiting[place(version), content].append(version)
        for old in olds:
            content = (known.contents.get if may_grow else known.content_read)(old)
            if content and old not in same and old not in grown:
                candidates = waiting.get((place(old), content), deque())
                while candidates and candidates[0] not in free:
                    candidates.popleft()
                if candidates:
                    (grown if may_grow else same)[old] = free.pop(candidates.popleft())

    live = [old for old in left if old not in same and old not in missing]
    returned = [old for old in left if old not in same and old in missing]
    for place in (_key_by_path, _key_by_name, _key_by_nothing):
        pair(live, place)
    pair(live, _key_by_path, may_grow=True)
    for place in (_key_by_path, _key_by_name, _key_by_nothing):
        pair(returned, place)
    for olds in (live, returned):
        pair(sorted(olds, key=lambda old: known.contents.get(old, (0,)), reverse=True), _key_by_nothing, may_grow=True)

    # An input that was never hashed is known by its path, its size and its stamp.
    unhashed = {old[:3]: old for old in (*returned, *live) if old not in known.contents and old not in same}
    same |= {unhashed[version[:3]]: free.pop(version) for version in list(free) if version[:3] in unhashed}
    return InputMatches(same, grown, [old for old in left if old not in same and old not in grown], list(free.values()))


def _count_records(receipt: Receipt) -> int:
    return receipt["counts"].get("records", 0) - receipt["skipped"].get("empty", 0)


def _key_by_path(version: FileVersion) -> str:
    return version.path


def _key_by_name(version: FileVersion) -> str:
    return os.path.basename(version.path).partition(".")[0]


def _key_by_nothing(version: FileVersion) -> None:
    return None
