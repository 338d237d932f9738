"""List a tar or a zip, whose members are read in place as if they were the files of a folder."""

import posixpath
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing
from typing import IO, NamedTuple

from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.units import MiB
from tokenmill.tasks.config.formats import FORMATS
from tokenmill.tasks.io.compression import MAGIC_BYTES, detect_compression
from tokenmill.tasks.io.files import ArchiveMember, File, ZipMemberInfo, storage_errors
from tokenmill.tasks.io.members import KEPT_BYTES, ArchiveReader, damaged_archive_error, open_member

END_MARK = bytes(tarfile.BLOCKSIZE)
TAR_NAME, TAR_MAGIC = slice(0, 100), slice(257, 263)  # in a header
# These kinds of header describe the next member, or the archive.
GNU_FIELDS = {tarfile.GNUTYPE_LONGNAME: "path", tarfile.GNUTYPE_LONGLINK: "linkpath"}
ARCHIVE_HEADERS = (tarfile.XGLTYPE, b"V")
LONGEST_EXTENSION_BYTES = 1 * MiB  # of a header that holds the long name or the pax fields of the next member
IS_SPARSE = "is stored as a sparse file. Unpack it, or make the tar without --sparse"

ENCRYPTED_FLAG, UTF8_FLAG = 1, 0x800
ZIP_END_MARK, LONGEST_END_BYTES = b"PK\5\6", 22 + 2**16  # the last record, which may have a comment
UNSTATED = 0xFFFF
# Python's readers of the other methods cannot be held to a budget of memory.
ZIP_METHODS = {zipfile.ZIP_STORED: None, zipfile.ZIP_DEFLATED: "deflate"}
OTHER_METHODS = {9: "Deflate64", 12: "bzip2", 14: "LZMA", 93: "zstd", 95: "xz", 98: "PPMd"}


class ArchiveEntry(NamedTuple):
    """A member that is no folder."""

    name: str
    size: int
    member: ArchiveMember | None  # None for one with no content of its own, such as a symbolic link
    obstacle: str = ""  # why it cannot be read, and the remedy


class ArchiveContents(NamedTuple):
    """An archive's members, each under the path that it would have if the archive were a folder."""

    archive: File
    entries: dict[str, ArchiveEntry]  # in the order in which they are to be read
    replaced: list[str]  # the paths that several members have. As in unpacking, the last of them stands.

    def file(self, path: str, format: str) -> File:
        """One member. Raises InputError if it cannot be read in place, in this format."""
        archive, entry = self.archive, self.entries[path]
        name = path[len(archive.path) + 1 :]
        name = name if archive.path == archive.found_in else f"{archive.name}/{name}"
        shown = path.encode(errors="backslashreplace").decode()  # a name need not be UTF-8
        place = archive.url, archive.options, archive.found_in
        file = File(shown, name, entry.size, archive.stamp, format, *place, member=entry.member, ctime=archive.ctime)
        if obstacle := entry.obstacle or _why_unreadable(file):
            raise InputError(f"{shown} {obstacle}.")
        return file

    def read(self, path: str) -> bytes:
        """The bytes of a small member."""
        if path not in self.entries or not self.entries[path].member:
            raise FileNotFoundError(path)
        with self.file(path, "text").open() as handle:
            return handle.read(KEPT_BYTES)


def list_archive(archive: File) -> ArchiveContents:
    """The members in the order of their paths, as a folder's files are. A compressed tar has only its own order."""
    entries: dict[str, ArchiveEntry] = {}
    replaced = []
    for entry in (_tar_entries if archive.format == "tar" else _zip_entries)(archive):
        path = archive.path + posixpath.normpath(f"/{entry.name.lstrip('/')}")  # without `./` and `../`
        if path in entries:
            replaced.append(path)
        entries[path] = entry
    return ArchiveContents(archive, dict(sorted(entries.items(), key=_member_sort_key)), replaced)


def _member_sort_key(item: tuple[str, ArchiveEntry]) -> tuple[int, str]:
    path, member = item[0], item[1].member
    return member.offset if member and member.compression and not member.zipped else 0, path


def _why_unreadable(file: File) -> str:
    if FORMATS[file.format].is_database:
        return "is a database, which SQLite cannot open inside an archive. Unpack it"
    is_read_in_order = FORMATS[file.format].is_text or file.format == "xlsx"  # which is copied to a temporary file
    if not is_read_in_order and not file.can_seek and file.size > KEPT_BYTES:
        return f"is compressed by its archive, and {file.format} is not read in order. Unpack it, or use a plain tar"
    return ""


def _tar_entries(archive: File) -> Iterator[ArchiveEntry]:
    """List a tar's members in the order in which they lie. A compressed tar is read to its end for that."""
    with storage_errors(archive.url), archive.open(tarfile.BLOCKSIZE) as handle:
        compression = detect_compression(handle.read(MAGIC_BYTES))
    earlier: dict[str, ArchiveEntry] = {}
    with closing(ArchiveReader(archive, compression)) as reader:
        for info in _tar_headers(reader):
            name = info.pax_headers.get("path", info.name)
            if info.isdir() or name.endswith("/"):
                continue
            if info.islnk() and (target := earlier.get(info.pax_headers.get("linkpath", info.linkname))):
                yield target._replace(name=name)
                continue
            is_sparse = info.type == tarfile.GNUTYPE_SPARSE or any("GNU.sparse" in key for key in info.pax_headers)
            member = ArchiveMember(open_member, archive, info.offset_data, compression) if info.isreg() else None
            earlier[name] = ArchiveEntry(name, info.size, member, IS_SPARSE if is_sparse else "")
            yield earlier[name]


def _tar_headers(reader: ArchiveReader) -> Iterator[tarfile.TarInfo]:
    """Each member's header, with the fields that earlier headers gave it as `pax_headers`.

    `TarInfo` parses a header, but `TarFile` cannot walk them: it stops in silence at a damaged header or pax field,
    and at the first end mark of tars that were joined.
    """
    offset, has_ended, fields = 0, False, dict[str, str]()
    while block := reader.read_at(offset, tarfile.BLOCKSIZE):
        start = offset = offset + tarfile.BLOCKSIZE
        if has_ended := block == END_MARK:
            continue
        try:
            info = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
            info.size = int(fields.get("size", info.size))
            is_extension = info.type == tarfile.XHDTYPE or info.type in GNU_FIELDS
            if info.size < 0 or (is_extension and info.size > LONGEST_EXTENSION_BYTES):
                raise ValueError
            if is_extension:
                text = reader.read_at(start, info.size)
                fields |= {GNU_FIELDS[info.type]: _tar_text(text)} if info.type in GNU_FIELDS else _pax_fields(text)
        except InputError:
            raise
        except (tarfile.HeaderError, ValueError):
            cause = f"there is no tar header at byte {start - tarfile.BLOCKSIZE:,}"
            raise damaged_archive_error(reader.archive, cause) from None
        if not (info.isdir() or info.islnk() or info.issym() or info.isdev()):
            offset += -(-info.size // tarfile.BLOCKSIZE) * tarfile.BLOCKSIZE
        if not is_extension and info.type not in ARCHIVE_HEADERS:
            if block[TAR_MAGIC] != b"ustar\0":  # GNU tar may keep times where `TarInfo` looks for the name's start
                info.name = _tar_text(block[TAR_NAME])
            info.offset_data, info.pax_headers, fields = start, fields, {}
            yield info
    if not has_ended:
        raise damaged_archive_error(reader.archive, "it has no end mark")


def _tar_text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode(errors="surrogateescape")


def _pax_fields(text: bytes) -> dict[str, str]:
    """Parse pax fields, each of which is its length, a space, `key=value` and a line feed."""
    fields, start = {}, 0
    while start < len(text):
        space = text.index(b" ", start)
        end = start + int(text[start:space])
        key, value = text[space + 1 : max(end - 1, 0)].split(b"=", 1)
        fields[_tar_text(key)], start = _tar_text(value), end
    return fields


def _zip_entries(archive: File) -> Iterator[ArchiveEntry]:
    """List a zip's members, from the directory at its end."""
    with storage_errors(archive.url), archive.open() as handle:
        try:
            infos = zipfile.ZipFile(handle).infolist()
        except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError) as error:
            raise damaged_archive_error(archive, error) from None
        if _stated_member_count(handle, archive.size) not in (len(infos) % 2**16, UNSTATED):
            raise damaged_archive_error(archive, "its directory lacks some members")
    infos.reverse()
    while infos:
        info = infos.pop()  # so that each is freed once it is listed
        name = info.filename.replace("\\", "/")  # as some tools on Windows write it
        if info.header_offset < 0:
            raise damaged_archive_error(archive, "its start is missing")
        if not name.endswith("/"):
            stored_name = info.orig_filename.encode("utf-8" if info.flag_bits & UTF8_FLAG else "cp437")
            zipped = ZipMemberInfo(info.compress_type, info.compress_size, info.CRC, zlib.crc32(stored_name))
            member = ArchiveMember(
                open_member, archive, info.header_offset, ZIP_METHODS.get(info.compress_type), zipped
            )
            yield ArchiveEntry(
                name,
                info.file_size,
                None if stat.S_ISLNK(info.external_attr >> 16) else member,
                _why_zip_member_unreadable(info),
            )


def _stated_member_count(handle: IO[bytes], size: int) -> int:
    """How many members the last record counts. `zipfile` does not look, and damage can hide some from it."""
    handle.seek(max(size - LONGEST_END_BYTES, 0))
    return int.from_bytes(handle.read().rpartition(ZIP_END_MARK)[2][6:8], "little")


def _why_zip_member_unreadable(info: zipfile.ZipInfo) -> str:
    if info.flag_bits & ENCRYPTED_FLAG:
        return "is encrypted. Unpack the zip with its password, and read the folder"
    if info.compress_type in ZIP_METHODS:
        return ""
    method = OTHER_METHODS.get(info.compress_type, f"method {info.compress_type}")
    return f"is compressed with {method}, and only Deflate is read in place. Unpack the zip, and read the folder"
