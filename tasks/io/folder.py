"""A dataset's folder, on a disk or behind a URL. A file appears in it whole or not at all."""

import errno
import hashlib
import io
import os
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import IO, Any, NamedTuple, TypeVar

import orjson
from fsspec.asyn import sync

from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.units import KiB, MiB, format_seconds
from tokenmill.tasks.io import s3
from tokenmill.tasks.io.files import (
    filesystem,
    is_local,
    redact_credentials,
    storage_errors,
)
from tokenmill.tasks.io.prefetch import BLOCK_BYTES, is_distant, map_concurrently
from tokenmill.tasks.io.s3 import retry_seconds

# Hidden, because `datasets` takes even files that start with an underscore for data.
HIDDEN = ".tokenmill"
TEMPORARY = f"{HIDDEN}/tmp"
LINES_BYTES, REMOTE_LINES_BYTES = 256 * KiB, 1 * MiB  # that are read at a time
DRAFT_BYTES = 2 * BLOCK_BYTES  # that a draft holds in memory. Most shards have fewer.

T = TypeVar("T")

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.05, 2


class FolderEntry(NamedTuple):
    """A file or a subfolder in a listing."""

    size: int
    modified: float
    is_folder: bool = False


@dataclass(frozen=True)
class Folder:
    """A folder and its storage options. Its methods take names relative to it, and its `str` hides credentials."""

    url: str = field(repr=False)
    options: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    def __str__(self) -> str:
        return redact_credentials(self.url)

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.url_of(name), self.options)

    @property
    def is_remote(self) -> bool:
        """Whether the folder is behind a URL."""
        return not is_local(self.url)

    @property
    def is_distant(self) -> bool:
        """Whether requests for its files should overlap."""
        return is_distant(self.url)

    def url_of(self, name: str) -> str:
        """The full path or URL of a name in the folder."""
        return f"{self.url}/{name}".rstrip("/")

    def temporary_name(self) -> str:
        """A new, random name in the folder's temporary subfolder."""
        return f"{TEMPORARY}/{os.urandom(8).hex()}"

    @contextmanager
    def _resolve(self, name: str) -> Iterator[tuple[Any, str]]:
        with storage_errors(self.url_of(name)):
            yield filesystem(self.url_of(name), self.options)

    def scan(self, name: str = "") -> Iterator[tuple[str, FolderEntry]]:
        """What lies directly in a subfolder, which need not exist. A disk's or S3's listing is never held whole."""
        with self._resolve(name) as (system, path), suppress(FileNotFoundError):
            if not self.is_remote:
                yield from _scan_disk(path)
                return
            for info in s3.list_objects(system, path) if s3.is_s3(system) else system.ls(path, detail=True):
                if (found := info["name"].rstrip("/")) != path:
                    yield (
                        found.rpartition("/")[2],
                        FolderEntry(info["size"], _modified_time(info), info["type"] == "directory"),
                    )
                elif info["size"]:
                    raise NotADirectoryError

    def list(self, name: str = "") -> dict[str, FolderEntry]:
        """What `scan` finds, as a dict by name."""
        return dict(self.scan(name))

    @contextmanager
    def reading(self, name: str, block_bytes: int = BLOCK_BYTES) -> Iterator[IO[bytes]]:
        """Open a file for reading bytes."""
        with self._resolve(name) as (system, path), system.open(path, "rb", block_size=block_bytes) as handle:
            yield handle

    def read(self, name: str) -> bytes | None:
        """A file's bytes, or None if it does not exist."""
        with self._resolve(name) as (system, path), suppress(FileNotFoundError):
            data: bytes = system.cat_file(path)
            return data
        return None

    def read_range(self, name: str, start: int, end: int) -> bytes:
        """Some of a file's bytes, by one request."""
        with self._resolve(name) as (system, path):
            data: bytes = system.cat_file(path, start=start, end=end)
            if len(data) > end - start:  # as fsspec says it for a file that is open
                raise ValueError("The server does not support range requests.")
        return data

    def has(self, name: str) -> bool:
        """Whether a file exists. Unlike fsspec's `exists`, this does not take a failure of the storage for a no."""
        with self._resolve(name) as (system, path), suppress(FileNotFoundError):
            s3.head_object(system, path) if s3.is_s3(system) else system.info(path)
            return True
        return False

    def lines(self, name: str) -> Iterator[bytes]:
        """A file's lines, without their ends. fsspec's own `readline` copies a block for each line."""
        rest = b""
        for block in self._read_blocks(name):
            *lines, rest = (rest + block).split(b"\n")
            yield from lines
        yield from [rest] if rest else []

    def _read_blocks(self, name: str) -> Iterator[bytes]:
        size = REMOTE_LINES_BYTES if self.is_remote else LINES_BYTES
        with self._resolve(name) as (system, path):
            if s3.is_s3(system) and len(start := s3.read_start(system, path, size)) < size:
                yield start  # it is the whole file, which would take another request to open
                return
            with system.open(path, "rb", block_size=size) as handle:
                yield from iter(lambda: handle.read(size), b"")

    def read_json(self, name: str) -> Any:
        """A file parsed as JSON, or None if it does not exist. Raises InputError if it is not JSON."""
        data = self.read(name)
        try:
            return None if data is None else orjson.loads(data)
        except ValueError:
            raise self.damaged(name) from None

    def damaged(self, name: str) -> InputError:
        """The error for one of the folder's own files that cannot be understood."""
        return InputError(f"{self}/{name} is damaged.", "Rerun the command with --overwrite.")

    def checksum(self, name: str) -> str:
        """A file's SHA-256, in hexadecimal."""
        digest = hashlib.sha256()
        with self.reading(name) as handle:
            while block := handle.read(BLOCK_BYTES):
                digest.update(block)
        return digest.hexdigest()

    @contextmanager
    def writing(self, name: str) -> Iterator[IO[bytes]]:
        """Open a file for writing bytes.

        A reader could see half of it, so a file that must appear whole goes through `write` or `move`.
        """
        with self._resolve(name) as (system, path):
            if not self.is_remote:
                os.makedirs(os.path.dirname(path), exist_ok=True)
            with system.open(path, "wb", block_size=BLOCK_BYTES) as handle:
                yield handle

    def write(self, name: str, data: bytes) -> None:
        """Write a file, which appears whole or not at all."""
        if self.is_remote:
            with self._resolve(name) as (system, path):
                system.pipe_file(path, data)
            return
        with self.writing(temporary := self.temporary_name()) as handle:
            handle.write(data)
        self.move(temporary, name)

    def write_lines(self, name: str, lines: Iterable[bytes]) -> None:
        """Write a file of any number of lines, which appears whole or not at all."""
        with self.drafting() as draft:
            for line in lines:
                draft.write(line + b"\n")
        draft.publish(name)

    @contextmanager
    def drafting(self) -> Iterator["DraftFile"]:
        """Open a file for writing bytes, which gets its name after the block."""
        with ExitStack() as stack:
            yield DraftFile(self, stack)

    def publish_all(self, pairs: Iterable[tuple["DraftFile", str]]) -> None:
        """Give these drafts their names, several at once behind a URL."""
        self._for_each(lambda pair: pair[0].publish(pair[1]), pairs, lambda pair: pair[0].held_bytes)

    def write_json(self, name: str, value: Any) -> None:
        """Write a value as indented JSON, which appears whole or not at all."""
        self.write(name, orjson.dumps(value, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))

    def move(self, source: str, name: str) -> None:
        """Rename a file, replacing any that has the new name. Behind a URL, this copies it and removes the old one."""
        with self._resolve(source) as (system, old), self._resolve(name) as (_, new):
            if self.is_remote:
                _copy_object(system, old, new)
                system.rm_file(old)
                return
            os.makedirs(os.path.dirname(new), exist_ok=True)
            with open(old, "rb") as handle:
                os.fsync(handle.fileno())  # else a power cut could leave the name with no content
            os.replace(old, new)

    def move_all(self, pairs: Iterable[tuple[str, str]]) -> None:
        """Rename these files, several at once behind a URL."""
        self._for_each(lambda pair: self.move(*pair), pairs)

    def copy(self, source: str, name: str) -> None:
        """Copy a file within the folder. The copy appears whole or not at all.

        On a disk it is a hard link where that is possible, which is safe since no file is ever changed in place.
        """
        copy = name if self.is_remote else self.temporary_name()
        with self._resolve(source) as (system, old), self._resolve(copy) as (_, new):
            if self.is_remote:
                _copy_object(system, old, new)
                return
            os.makedirs(os.path.dirname(new), exist_ok=True)
            try:
                os.link(old, new)
            except OSError:
                shutil.copyfile(old, new)
        self.move(copy, name)

    def copy_all(self, pairs: Iterable[tuple[str, str]]) -> None:
        """Copy these files, several at once behind a URL."""
        self._for_each(lambda pair: self.copy(*pair), pairs)

    def remove(self, name: str) -> None:
        """Remove a file, if it exists."""
        with self._resolve(name) as (system, path), suppress(FileNotFoundError):
            system.rm_file(path)

    def remove_all(self, names: Iterable[str]) -> None:
        """Remove these files, several at once behind a URL."""
        self._for_each(self.remove, names)

    def remove_if_empty(self, name: str) -> None:
        """Remove a subfolder on a disk, if it is empty. Behind a URL, this does nothing."""
        if not self.is_remote:
            with suppress(OSError):
                os.rmdir(self.url_of(name))

    def remove_tree(self, name: str) -> None:
        """Remove a subfolder and all that it holds, if it exists. fsspec's own `rm` would take the name for a glob."""
        tree, subfolders = self / name, []

        def files() -> Iterator[str]:
            for found, entry in tree.scan():
                if entry.is_folder:
                    subfolders.append(found)
                else:
                    yield found

        tree.remove_all(files())
        for subfolder in subfolders:
            tree.remove_tree(subfolder)
        self.remove_if_empty(name)

    def _for_each(
        self, action: Callable[[T], None], items: Iterable[T], weigh: Callable[[T], int] = lambda _: 0
    ) -> None:
        deque(map_concurrently(action, items, distant=self.is_distant, weigh=weigh), maxlen=0)


class DraftFile:
    """A file that is written before it has a name, such as one that is named by its checksum.

    A store renames a file by copying it, so behind a URL a small draft waits in memory and takes one request. Any other
    is written under a temporary name, and is closed with `stack`.
    """

    def __init__(self, folder: Folder, stack: ExitStack) -> None:
        self._folder, self._stack, self._name = folder, stack, folder.temporary_name()
        self._held = io.BytesIO() if folder.is_remote else None
        self._handle = self._held or stack.enter_context(folder.writing(self._name))

    @property
    def held_bytes(self) -> int:
        """How much of it is in memory."""
        return self._held.tell() if self._held else 0

    def write(self, data: bytes | memoryview) -> None:
        """Append bytes."""
        if self._held and self._held.tell() + memoryview(data).nbytes > DRAFT_BYTES:
            self._handle = self._stack.enter_context(self._folder.writing(self._name))
            held, self._held = self._held.getbuffer(), None
            for start in range(0, len(held), BLOCK_BYTES):  # the file would buffer all that it gets at once
                self._handle.write(held[start : start + BLOCK_BYTES])
        self._handle.write(data)

    def publish(self, name: str) -> None:
        """Have the closed draft appear, whole, under this name."""
        if self._held:
            with self._held:
                self._folder.write(name, self._held.getvalue())
        else:
            self._folder.move(self._name, name)

    def read_back(self) -> AbstractContextManager[IO[bytes]]:
        """Open the closed draft for reading bytes."""
        return io.BytesIO(self._held.getvalue()) if self._held else self._folder.reading(self._name)

    def discard(self) -> None:
        """Remove the closed draft."""
        if not self._held:
            self._folder.remove(self._name)


def _copy_object(system: Any, old: str, new: str) -> None:
    system.cp_file(old, new)
    if not hasattr(system, "service_client"):  # only adlfs returns while a copy may still be pending
        return
    try:
        _wait_for_azure_copy(system, new)
    except BaseException:
        with suppress(Exception):  # a blob has its name before it has its content
            system.rm_file(new)
        raise


def _scan_disk(path: str) -> Iterator[tuple[str, FolderEntry]]:
    with os.scandir(path) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):  # it has just been renamed
                status = entry.stat(follow_symlinks=entry.is_file())
                yield entry.name, FolderEntry(status.st_size, status.st_mtime, entry.is_dir(follow_symlinks=False))


def _modified_time(info: Mapping[str, Any]) -> float:
    time = info.get("mtime") or info.get("LastModified") or info.get("last_modified") or 0
    return time.timestamp() if isinstance(time, datetime) else time if isinstance(time, int | float) else 0


def _wait_for_azure_copy(system: Any, path: str) -> None:
    """Return once the copy to this blob is whole. Raises OSError if it has failed, or has stopped making progress."""
    progress, deadline, pause = None, time.monotonic() + retry_seconds(), FIRST_PAUSE_SECONDS
    while (copy := sync(system.loop, _fetch_copy_state, system, path)).status == "pending":
        if copy.progress != progress:
            progress, deadline = copy.progress, time.monotonic() + retry_seconds()
        elif time.monotonic() >= deadline:
            raise OSError(errno.EIO, f"The copy has made no progress for {format_seconds(retry_seconds())}")
        time.sleep(pause)
        pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
    if copy.status in ("failed", "aborted"):
        raise OSError(errno.EIO, f"The copy has ended as {copy.status}: {copy.status_description or 'no cause given'}")


async def _fetch_copy_state(system: Any, path: str) -> Any:
    container, blob, _ = system.split_path(path)
    async with system.service_client.get_blob_client(container, blob) as client:
        return (await client.get_blob_properties()).copy
