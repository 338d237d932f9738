"""A file's size and stamp tell whether it has changed: a run checks that they still hold once it has read the file."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

from tokenmill.tasks.common.errors import TokenmillError
from tokenmill.tasks.config.formats import FORMATS
from tokenmill.tasks.io.files import File, filesystem, is_local, storage_errors
from tokenmill.tasks.io.prefetch import is_distant, map_concurrently
from tokenmill.tasks.sources.partition import Partition

Info = Mapping[str, Any]

STAMP_KEYS = ("ETag", "etag", "mtime", "LastModified", "Last-Modified", "created", "blob_id")  # the last is the Hub's
CTIME = "ctime_ns"
UNKNOWN = "?"


def stat_file(url: str, options: Mapping[str, Any]) -> Info:
    """A file's size and the facts that its stamp is made from, as the disk or the server gives them now."""
    with storage_errors(url):
        if is_local(url):
            status = os.stat(url)
            return {"size": status.st_size, "mtime": str(status.st_mtime_ns), CTIME: status.st_ctime_ns}
        system, path = filesystem(url, options)
        info: Info = system.info(path)
        return info


def file_fingerprint(url: str, info: Info) -> str:
    """A text that changes when a file does, such as its ETag or its modification time.

    It is not the ctime, which each machine that mounts a volume may see otherwise.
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
    distant = any(is_distant(file.url) for file in files)
    for file in filter(None, map_concurrently(_if_changed, files, distant=distant)):
        raise file_changed_error(file)


def file_changed_error(file: File) -> TokenmillError:
    """The error for a file that is no longer as it was when it was read."""
    return TokenmillError(
        f"{file.path} changed during the run, so its rows could mix two versions.",
        "Once it is at rest, rerun the command, which reads it again.",
    )


def find_touched_files(files: Iterable[File]) -> list[File]:
    """The files on a disk whose ctime has moved since they were found. Their content may or may not be the same."""
    ctime_now = lru_cache(1)(lambda url: stat_file(url, {})[CTIME])  # the members of an archive share it
    return [file for file in files if file.ctime and ctime_now(file.url) != file.ctime]


def _stored_files(files: Iterable[File]) -> list[File]:
    """Each file once, with an archive in place of its members."""
    return list({file.url: file.member.archive if file.member else file for file in files}.values())


def _if_changed(file: File) -> File | None:
    info = stat_file(file.url, file.options)
    # Some stores quote an ETag in one kind of answer and not in another.
    stamps = {stamp.strip('"') for stamp in (file.stamp, file_fingerprint(file.url, info))}
    is_same = len(stamps) == 1 or any(stamp.startswith(UNKNOWN) for stamp in stamps)
    return None if is_same and info["size"] == file.size else file


@contextmanager
def checking_unchanged(partition: Partition) -> Iterator[None]:
    """Check, after a block that reads a partition, that its files have not changed.

    The check also follows a failure, since a file that is rewritten meanwhile can fail in any way, and the change is
    then the cause.
    """
    files = _stored_files(piece.file for piece in partition.pieces if piece.file.format in FORMATS)
    try:
        yield
    except Exception:
        check_unchanged(files)
        raise
    check_unchanged(files)
