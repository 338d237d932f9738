"""From an archive to the files in it that are to be read."""

import posixpath
from collections.abc import Callable

from tokenmill.tasks.errors import InputError
from tokenmill.tasks.io.files import File
from tokenmill.tasks.io.members import KEPT_BYTES
from tokenmill.tasks.sources.archives import tar, zip
from tokenmill.tasks.sources.archives.entry import Entry
from tokenmill.tasks.sources.kinds import FORMATS
from tokenmill.tasks.sources.walk import is_matched

ENTRIES = {"tar": tar.entries, "zip": zip.entries}


def files_in(archive: File, pattern: str, format_of: Callable[[str], str | None]) -> tuple[list[File], list[str]]:
    """The members that match a glob and have a format, and the names of those that match and are left out.

    They come in the order of their names, as a folder's files do. A compressed tar can only give them in its own.
    """
    # As in unpacking, the last of several members with one name stands.
    entries = {_tidy(entry.name): entry for entry in ENTRIES[archive.format](archive)}
    folder = "" if archive.path == archive.found_in else f"{archive.name}/"
    files, left_out = [], []
    for name, entry in sorted(entries.items(), key=_place):
        if pattern and not is_matched(name, pattern):
            continue
        if entry.member and (format := format_of(name)):
            path = f"{archive.path}/{name.encode(errors='backslashreplace').decode()}"
            place = archive.url, archive.options, archive.found_in
            files.append(file := File(path, folder + name, entry.size, archive.stamp, format, *place, (), entry.member))
            if obstacle := entry.obstacle or _obstacle(file):
                raise InputError(f"{path} {obstacle}.")
        else:
            left_out.append(folder + name)
    return files, left_out


def _tidy(name: str) -> str:
    """Without `./`, `../` or a first slash."""
    return posixpath.normpath(f"/{name}").lstrip("/")


def _place(item: tuple[str, Entry]) -> tuple[int, str]:
    name, member = item[0], item[1].member
    return member.offset if member and member.compression and not member.zipped else 0, name


def _obstacle(file: File) -> str:
    if file.format == "sqlite":
        return "is a database, which SQLite cannot open inside an archive. Unpack it"
    if not FORMATS[file.format].is_text and not file.can_seek and file.size > KEPT_BYTES:
        return f"is compressed by its archive, and {file.format} is not read in order. Unpack it, or use a plain tar"
    return ""
