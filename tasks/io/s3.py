"""What s3fs lacks for a long run: one client, patience with an outage, and a listing that comes a page at a time."""

import errno
import os
import random
import threading
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any
from weakref import WeakSet

from fsspec.utils import tokenize

from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.units import format_seconds
from tokenmill.tasks.io.prefetch import REQUESTS_AT_ONCE

SCHEMES = ("s3://", "s3a://")
OPTIONS = {
    "fixed_upload_size": True,  # Cloudflare R2 refuses an upload whose parts differ in size
    "max_concurrency": 1,  # else s3fs asks for a file's size before it fetches the file
    "config_kwargs": {"max_pool_connections": REQUESTS_AT_ONCE},
}
RETRY_SECONDS = 60  # botocore alone gives up after about 7
FIRST_CONTACT_SECONDS = 5  # a server that has never taken a connection is more likely misspelt than down
LONGEST_PAUSE_SECONDS = 8
PASSING_STATUSES = (429, 500, 502, 503, 504)

_retries = Counter[str]()  # how many this process has made, and how many of those a task has reported


class _Clients:
    """The S3 file systems of this process, by their options."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Start afresh. A forked process can use neither its parent's connections nor a lock that was held."""
        self.lock = threading.Lock()
        self.systems: dict[str, Any] = {}
        self.patient: WeakSet[Any] = WeakSet()


_clients = _Clients()
os.register_at_fork(after_in_child=_clients.forget)


def is_s3(system: Any) -> bool:
    """Whether an fsspec file system is that of s3fs."""
    return hasattr(system, "call_s3")


def retry_seconds() -> float:
    """How long to keep retrying during an outage. TOKENMILL_RETRY_SECONDS overrides the default."""
    given = os.environ.get("TOKENMILL_RETRY_SECONDS") or str(RETRY_SECONDS)
    if not given.isdecimal():
        raise InputError(f"TOKENMILL_RETRY_SECONDS is {given!r}.", "Give a whole number of seconds.")
    return int(given)


def retry_count() -> int:
    """How many requests this process has repeated."""
    return _retries["made"]


def take_unreported_retries() -> int:
    """On a worker: how many requests it has repeated that no task has reported yet."""
    count = _retries["made"] - _retries["reported"]
    _retries["reported"] += count
    return count


def shared_filesystem(system: Any) -> Any:
    """This process's one S3 file system with the options of `system`, which retries its requests through an outage.

    Some releases of fsspec keep a file system for each thread, and each has a client with its own connections. Each
    request is retried by itself, so an outage costs neither a long read nor an upload in parts.
    """
    with _clients.lock:  # the client is made on first use, and threads would race to make it
        system = _clients.systems.setdefault(tokenize(sorted(system.storage_options.items())), system)
        if system.s3 not in _clients.patient:
            system.s3.meta.events.register("needs-retry.s3", _RetryPolicy().pause, unique_id=__name__)
            _clients.patient.add(system.s3)
    return system


class _RetryPolicy:
    def __init__(self) -> None:
        self._seconds, self._is_reached = retry_seconds(), False

    def pause(self, response: Any, caught_exception: Any, request_dict: Any, **_: Any) -> float | None:
        """botocore asks this after every attempt. None means no retry."""
        from botocore.exceptions import ConnectionClosedError  # s3fs has loaded it by now

        self._is_reached |= response is not None or isinstance(caught_exception, ConnectionClosedError)
        if response is not None and response[0].status_code not in PASSING_STATUSES:
            return None
        now = time.monotonic()
        waited: float = now - request_dict["context"].setdefault("tokenmill_first_failure", now)
        if waited >= (self._seconds if self._is_reached else min(self._seconds, FIRST_CONTACT_SECONDS)):
            cause = caught_exception or f"The server answers with status {response[0].status_code}"
            # s3fs would repeat botocore's own error up to 25 times.
            raise OSError(errno.EIO, f"{str(cause).rstrip('.')} (tried for {format_seconds(waited)})")
        _retries["made"] += 1
        return random.uniform(0.5, 1) * min(1 + waited / 2, LONGEST_PAUSE_SECONDS)


def head_object(system: Any, path: str) -> None:
    """Raise FileNotFoundError unless there is such a file. `system.info` would go on to look for a folder."""
    bucket, key, _ = system.split_path(path)
    system.call_s3("head_object", Bucket=bucket, Key=key, **system.req_kw)


def read_start(system: Any, path: str, size: int) -> bytes:
    """Up to so many of a file's first bytes."""
    try:
        data: bytes = system.cat_file(path, start=0, end=size)
    except OSError as error:
        if error.errno != errno.EINVAL or system.size(path):  # an empty file has no such range
            raise
        return b""
    return data


def list_objects(system: Any, path: str) -> Iterator[dict[str, Any]]:
    """What `system.ls(path, detail=True)` gives for a folder."""
    bucket, key, _ = system.split_path(path)
    query = {"Bucket": bucket, "Prefix": key and f"{key}/", "Delimiter": "/"}
    while True:
        page = system.call_s3("list_objects_v2", **query, **system.req_kw)
        for folder in page.get("CommonPrefixes", ()):
            yield {"name": f"{bucket}/{folder['Prefix']}", "size": 0, "type": "directory"}
        for file in page.get("Contents", ()):
            yield {"name": f"{bucket}/{file['Key']}", "size": file["Size"], "type": "file", **file}
        if not page.get("IsTruncated"):
            return
        query["ContinuationToken"] = page["NextContinuationToken"]
