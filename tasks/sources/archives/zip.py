"""List a zip, from the directory at its end."""

import stat
import zipfile
from collections.abc import Iterator

from tokenmill.tasks.io.files import File, Member, Zipped, naming
from tokenmill.tasks.io.members import damaged
from tokenmill.tasks.sources.archives.entry import Entry

ENCRYPTED_FLAG = 1
# Python's readers of the other methods cannot be held to a budget of memory.
METHODS = {zipfile.ZIP_STORED: None, zipfile.ZIP_DEFLATED: "deflate"}
OTHER_METHODS = {9: "Deflate64", 12: "bzip2", 14: "LZMA", 93: "zstd", 95: "xz", 98: "PPMd"}


def entries(archive: File) -> Iterator[Entry]:
    """The members in the order of the directory."""
    with naming(archive.url), archive.open() as handle:
        try:
            infos = zipfile.ZipFile(handle).infolist()
        except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError) as error:
            raise damaged(archive, error) from None
    infos.reverse()
    while infos:
        info = infos.pop()  # so that each is freed once it is listed
        name = info.filename.replace("\\", "/")  # as some tools on Windows write it
        if info.header_offset < 0:
            raise damaged(archive, "its start is missing")
        if not name.endswith("/"):
            zipped = Zipped(info.compress_type, info.compress_size, info.CRC)
            member = Member(archive, info.header_offset, METHODS.get(info.compress_type), zipped)
            yield Entry(
                name, info.file_size, None if stat.S_ISLNK(info.external_attr >> 16) else member, _obstacle(info)
            )


def _obstacle(info: zipfile.ZipInfo) -> str:
    if info.flag_bits & ENCRYPTED_FLAG:
        return "is encrypted. Unpack the zip with its password, and read the folder"
    if info.compress_type in METHODS:
        return ""
    method = OTHER_METHODS.get(info.compress_type, f"method {info.compress_type}")
    return f"is compressed with {method}, and only Deflate is read in place. Unpack the zip, and read the folder"
