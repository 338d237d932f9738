"""A file's size and stamp stand for its content: a rerun goes by them, and a run checks that they still hold."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from tokenmill.tasks.errors import TokenmillError
from tokenmill.tasks.io.files import HUB, File, concurrently, filesystem, forget_listings, is_local, naming
from tokenmill.tasks.sources.kinds import FORMATS
from tokenmill.tasks.sources.partition import Partition

Info = Mapping[str, Any]

STAMP_KEYS = ("ETag", "etag", "mtime", "LastModified", "Last-Modified", "created", "blob_id")  # the last is the Hub's
UNKNOWN = "?"


def info_of(url: str, options: Mapping[str, Any]) -> Info:
    """A file's size and the facts that its stamp is made from, as the disk or the server gives them now."""
    with naming(url):
        if is_local(url):
            status = os.stat(url)
            return {"size": status.st_size, "mtime": str(status.st_mtime_ns)}
        system, path = filesystem(url, options)
        info: Info = system.info(path)
        return info


def stamp_of(url: str, info: Info) -> str:
    """A text that changes when a file does, such as its ETag or its modification time.

    It is not the ctime or the inode: mounting a volume anew changes those, and a rerun would redo everything.
    """
    # A file whose server gives no stamp may have changed each time.
    stamp = str(next((info[key] for key in STAMP_KEYS if key in info), None) or UNKNOWN + os.urandom(8).hex())
    if is_local(url):
        with suppress(OSError):  # SQLite commits to its log and leaves the database file as it is
            log = os.stat(f"{url}-wal")
            stamp += f"+{log.st_size}@{log.st_mtime_ns}" if log.st_size else ""
    return stamp


def check_unchanged(files: Sequence[File]) -> None:
    """Raise if a file is no longer as it was when it was found."""
    files = _stored_files(files)
    remote = not all(is_local(file.url) for file in files)
    for file in filter(None, concurrently(_if_changed, files, remote=remote)):
        raise TokenmillError(
            f"{file.path} changed during the run, so its rows could mix two versions. "
            "Once it is at rest, rerun the command, which reads it again."
        )


def _stored_files(files: Iterable[File]) -> list[File]:
    """Each file once, with an archive in place of its members."""
    return list({file.url: file.member.archive if file.member else file for file in files}.values())


def _if_changed(file: File) -> File | None:
    info = info_of(file.url, file.options)
    # Some stores quote an ETag in one kind of answer and not in another.
    stamps = {stamp.strip('"') for stamp in (file.stamp, stamp_of(file.url, info))}
    is_same = len(stamps) == 1 or any(stamp.startswith(UNKNOWN) for stamp in stamps)
    if is_same and info["size"] == file.size:
        return None
    forget_listings(file.url)  # so that a rerun on this worker sees what the driver sees
    return file


@contextmanager
def unchanged(partition: Partition) -> Iterator[None]:
    """Check, after a block that reads a partition, that its files have not changed.

    The check also follows a failure, since a file that is rewritten meanwhile can fail in any way, and the change is
    then the cause.
    """
    files = _stored_files(piece.file for piece in partition.pieces if piece.file.format in FORMATS)
    for file in files:
        if file.url.startswith(HUB):  # a listing from an earlier run would give it its old size, and this drops that
            _if_changed(file)
    try:
        yield
    except Exception:
        check_unchanged(files)
        raise
    check_unchanged(files)
