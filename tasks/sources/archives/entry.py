"""What an archive lists of one member."""

from typing import NamedTuple

from tokenmill.tasks.io.files import Member


class ArchiveEntry(NamedTuple):
    """A member that is no folder."""

    name: str
    size: int
    member: Member | None  # None for one with no content of its own, such as a symbolic link
    obstacle: str = ""  # why it cannot be read, and the remedy
