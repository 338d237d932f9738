"""Files on a disk or behind a URL. Credentials are used here, and go no further."""

import errno
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple, cast

import fsspec

from tokenmill.tasks.common.errors import InputError, StorageError, TokenmillError
from tokenmill.tasks.io import s3
from tokenmill.tasks.io.prefetch import BLOCK_BYTES, ReadAheadFile, is_distant

OnRead = Callable[[int, bytes], None]  # gets some of a file's decompressed bytes, after their offset

# The packages whose errors pass through fsspec as they are.
HTTP_CLIENTS = (
    *("botocore", "aiobotocore", "gcsfs", "google", "grpc", "azure", "adlfs"),
    *("aiohttp", "httpx", "httpcore", "requests", "urllib3"),
)
GCSFS_REFUSALS = ("Forbidden: ", "Bad Request: ", "Bucket is requester pays")  # how its plain errors start
NO_CREDENTIALS = re.compile("Credential|Authentication")  # in the name of an error's class
HUB = "hf://"
HUB_REMEDY = "Check the name. For a private or gated dataset, set HF_TOKEN to a token that has access"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

LOCAL_SCHEME = re.compile(r"^(file://(localhost(?=/))?|local://)")
SCHEME_ALIASES = {"s3a": "s3", "gcs": "gs", "abfs": "az", "abfss": "az"}
CHAIN = re.compile(r"^\w+::|::\w+://")  # of file systems, as in simplecache::s3://bucket/key
DATABASE_SCHEME = r"(?:postgres|postgresql|mysql|mariadb|mssql|oracle)(?:\+\w+)?"
DATABASE_URL = re.compile(rf"\b({DATABASE_SCHEME}://)(?:\S*@)?([^\s?]*)\S*")  # its password may hold a slash
SECRET_PARAMETER = re.compile(r"[?&](password|pwd|odbc_connect)=\S*", re.IGNORECASE)
# Surrogates from DC80 to DCFF stand for the bytes of a name that is not UTF-8.
IMPOSSIBLE_CHARACTER = re.compile(r"[\x00\ud800-\udc7f\udd00-\udfff]")


def is_local(url: str) -> bool:
    """Whether this is a local path, and not a URL."""
    return "://" not in url


def check_path(url: str) -> str:
    """Return the path or URL, or raise InputError if it holds a character that no file's name can."""
    if found := IMPOSSIBLE_CHARACTER.search(url):
        raise InputError(
            f"a path cannot hold the character {found[0]!r}.", "Remove it.", place=f"{redact_credentials(url)!r:.200}"
        )
    return url


def absolute_url(url: str) -> str:
    """A path or a `file://` URL as an absolute path, or another URL without its last slash."""
    url = LOCAL_SCHEME.sub("", check_path(url))
    if not is_local(url):
        return url.rstrip("/")
    path = os.path.expanduser(url)
    # After a link, `..` is the parent of the link's target, which `abspath` cannot know.
    if ".." in path.split("/") and os.path.realpath(path) != os.path.realpath(os.path.abspath(path)):
        return os.path.realpath(path)
    return os.path.abspath(path)


def canonical_url(url: str) -> str:
    """One spelling for all the paths or URLs that lead to a place. It is for comparing them, and not for opening."""
    url = absolute_url(url)
    if is_local(url):
        return os.path.realpath(url)
    scheme, _, path = url.partition("://")
    scheme = scheme.rpartition("::")[2].lower()  # a cache in front of a store is no other place
    return f"{SCHEME_ALIASES.get(scheme, scheme)}://{posixpath.normpath(path.lstrip('/'))}"


def is_within(url: str, folder: str) -> bool:
    """Whether a path or a URL is that folder or lies inside it, however the two are spelt or linked."""
    return f"{canonical_url(url)}/".startswith(f"{canonical_url(folder).rstrip('/')}/")


def redact_credentials(text: str) -> str:
    """Text with the user, password and query taken out of each URL in it."""
    text = DATABASE_URL.sub(r"\1\2", SECRET_PARAMETER.sub("", text))
    return re.sub(r"(https?://[^\s?]*)\?[^\s'\"]*", r"\1", re.sub(r"://[^/\s]*@", "://", text))


def filesystem(url: str, options: Mapping[str, Any]) -> tuple[Any, str]:
    """The fsspec file system of a URL, and the path within it. A `::` in a name is part of that name."""
    if is_local(url):
        return fsspec.filesystem("file"), url
    # A cached listing would hide what other clients have written since.
    defaults = {"use_listings_cache": False, **(s3.OPTIONS if url.startswith(s3.SCHEMES) else {})}
    unchained = url if CHAIN.search(url) else url.partition("::")[0]
    try:
        system, path = fsspec.url_to_fs(unchained, **{**defaults, **options})
        if unchained != url:
            path = fsspec.core.strip_protocol(url)
        if s3.is_s3(system):
            system = s3.shared_filesystem(system)
    except (ImportError, ValueError, TypeError) as error:
        raise InputError(
            f"{redact_credentials(str(error))}.", "Check the URL and --storage-option.", place=redact_credentials(url)
        ) from None
    return system, path


@contextmanager
def storage_errors(url: str) -> Iterator[None]:
    """Turn a failure of storage into an error that says where. It is never taken for a bad record."""
    try:
        yield
    except Exception as error:
        remote = not is_local(url) and _is_client_error(error)
        if isinstance(error, ValueError) and "range requests" in str(error):
            raise InputError(
                "the server cannot send part of a file.", "Download it first.", place=redact_credentials(url)
            ) from None
        if not isinstance(error, OSError) and not remote:
            raise
        text = getattr(error, "strerror", None) or str(error) or type(error).__name__
        cause, status = redact_credentials(" ".join(text.split())).rstrip("."), _http_status(error)
        if url.startswith(HUB) and (isinstance(error, FileNotFoundError) or status in (401, 403, 404)):
            raise InputError(
                "the Hub does not have it, or does not let you read it.", f"{HUB_REMEDY}.", place=url
            ) from None
        if isinstance(error, PermissionError) or status in (401, 403) or NO_CREDENTIALS.search(type(error).__name__):
            remedy = "the permissions" if is_local(url) else "the credentials, or pass --storage-option anon=true"
            raise InputError(f"{cause}.", f"Check {remedy}.", place=redact_credentials(url)) from None
        if isinstance(error, FileNotFoundError | NotADirectoryError | FileExistsError) or status == 404:
            is_file = isinstance(error, NotADirectoryError | FileExistsError)
            cause = "a file is where a folder should be" if is_file else "not found"
            raise InputError(
                f"{cause}.", "Check the path, and that all workers can reach it.", place=redact_credentials(url)
            ) from None
        if (number := getattr(error, "errno", None)) in NO_ROOM:
            raise _disk_full_error(url, cause) from None
        kind = TokenmillError if number == errno.EROFS else StorageError
        raise kind(f"{cause}.", "Once that is fixed, rerun the command to resume.", redact_credentials(url)) from None


def _is_client_error(error: BaseException) -> bool:
    """Whether an error is from a store's client. adlfs wraps those of an upload in a RuntimeError."""
    if type(error) is RuntimeError and error.__cause__:
        return isinstance(error.__cause__, OSError) or _is_client_error(error.__cause__)
    is_refusal = type(error) in (OSError, ValueError) and str(error).startswith(GCSFS_REFUSALS)
    return is_refusal or type(error).__module__.partition(".")[0] in HTTP_CLIENTS


def _http_status(error: BaseException) -> Any:
    """The HTTP status behind an error, wherever its client has put that."""
    if type(error) is RuntimeError and error.__cause__:
        return _http_status(error.__cause__)
    if str(error).startswith(GCSFS_REFUSALS[0]):
        return 403
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status or (getattr(error, "code", None) if type(error).__module__.startswith(("gcsfs", "google")) else None)


def is_storage_failure(error: Exception) -> bool:
    """Whether an error that came through pyarrow is the storage's fault, and not that of the file's content.

    pyarrow's own complaints are plain OSErrors with no number, and a damaged offset makes a seek invalid.
    """
    if not isinstance(error, OSError) or _is_client_error(error):
        return _is_client_error(error)
    return type(error) is not OSError or error.errno not in (None, 0, errno.EINVAL)


@contextmanager
def full_disk_errors(scratch: os.PathLike[str] | str) -> Iterator[None]:
    """Turn a full disk into an error that says where.

    It is for code that writes to a scratch folder, or through libraries, and so not under `storage_errors`.
    """
    try:
        yield
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise _disk_full_error(str(error.filename or scratch), os.strerror(error.errno)) from None


def _disk_full_error(place: str, cause: str) -> TokenmillError:
    return TokenmillError(
        f"{cause}.", "Make room there, and rerun the command to resume.", place=redact_credentials(place)
    )


class ZipMemberInfo(NamedTuple):
    """How a zip holds one member."""

    method: int
    size: int
    checksum: int
    name_checksum: int  # the name stands twice, so that damage to it shows


class ArchiveMember(NamedTuple):
    """Where a file lies in an archive."""

    open: Callable[["File", "ArchiveMember"], IO[bytes]]  # `members.open_member`, which opens the archive as a `File`
    archive: "File"
    offset: int  # of its header in a zip, or of its bytes in a tar once that is decompressed
    compression: str | None = None  # of the whole tar, or of this member of a zip
    zipped: ZipMemberInfo | None = None


class FileVersion(NamedTuple):
    """What tells, without reading a file, that it is the one which a run has read."""

    path: str
    bytes: int
    stamp: str
    ctime: int


class _ObservedFile:
    """A file whose reads are passed on, each with its offset."""

    def __init__(self, handle: IO[bytes], on_read: OnRead) -> None:
        self._handle, self._on_read = handle, on_read

    def __getattr__(self, name: str) -> Any:
        return getattr(self._handle, name)

    def read(self, size: int = -1) -> bytes:
        offset, data = self._handle.tell(), self._handle.read(size)
        if data:
            self._on_read(offset, data)
        return data


@dataclass(frozen=True)
class File:
    """An input file, as it was when it was found, and what is needed to open it."""

    path: str  # as shown and stored
    name: str  # relative to the input that it was found in
    size: int
    stamp: str  # changes when the content does
    format: str
    url: str = field(repr=False)
    options: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    found_in: str = field(default="", compare=False)  # the input, as shown
    path_columns: tuple[tuple[str, str | None], ...] = ()  # wanted columns whose values its folders give, as in lang=en
    member: ArchiveMember | None = None  # the stamp, the URL and the options are then those of the archive
    ctime: int = 0  # on a disk, in nanoseconds. It moves with any write, and also with a copy or a new owner.
    on_read: OnRead | None = field(default=None, repr=False, compare=False)

    @property
    def version(self) -> FileVersion:
        """Its path, size and times."""
        return FileVersion(self.path, self.size, self.stamp, self.ctime)

    def observe(self, handle: IO[bytes]) -> IO[bytes]:
        """A handle of this file that passes what it reads to `on_read`. It is for a format with no compression."""
        return cast(IO[bytes], _ObservedFile(handle, self.on_read)) if self.on_read else handle

    @property
    def can_seek(self) -> bool:
        """Whether going to any of its bytes is quick, as it is unless an archive has compressed it."""
        return not (self.member and self.member.compression)

    def open(self, block_bytes: int = BLOCK_BYTES) -> IO[bytes]:
        """Open the file for reading bytes. Behind a URL, it is fetched `block_bytes` at a time."""
        if self.member:
            return self.member.open(self, self.member)
        if is_local(self.url):
            return open(self.url, "rb")
        system, path = filesystem(self.url, self.options)
        handle: IO[bytes] = system.open(path, "rb", block_size=block_bytes)
        return handle

    @contextmanager
    def read_ahead(self, start: int = 0, end: int | None = None) -> Iterator[IO[bytes]]:
        """Open the file for reading a range in order. A distant store sends the next block meanwhile."""
        extent = range(start, self.size if end is None else end)
        if not is_distant(self.url) or self.member or len(extent) <= BLOCK_BYTES:
            with self.open(BLOCK_BYTES if end is None else min(len(extent) + 1, BLOCK_BYTES)) as handle:
                yield handle
            return

        def fetch(first: int, last: int) -> bytes:
            handle.seek(first)
            return handle.read(last - first)

        system, path = filesystem(self.url, self.options)
        # Unlike separate requests, one open file notices if the object is replaced.
        with system.open(path, "rb", cache_type="none") as handle, ReadAheadFile(fetch, extent, threads=1) as ahead:
            yield cast(IO[bytes], ahead)
