"""A lease keeps a second run out of an output folder, on any storage whose listings are up to date.

A run writes its lease and then looks for others, so of two that start together at least one sees the other. It
renews the lease every few seconds. A lease is dead once its process is gone, or when it has not changed for a
minute. Only the storage's clock is compared with itself. The file's name and the messages call it a claim.
"""

import os
import random
import re
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from itertools import count
from typing import Self

import psutil

from tokenmill.tasks.common.errors import InputError, TokenmillError
from tokenmill.tasks.common.system import host_identity, process_start_time
from tokenmill.tasks.common.units import format_seconds
from tokenmill.tasks.io.folder import HIDDEN, Folder

BEAT_SECONDS, LEASE_SECONDS = 5.0, 60.0
RELEASE_SECONDS = 3  # an outage must not hold up a run that is told to stop

# The file's name holds all the facts, since a name is written whole even on a full disk.
NAME = re.compile(r"claim-(?P<host>.*)-(?P<machine>\w+)-(?P<pid>\d+)-(?P<born>\d+)-\w+")

_held: set[str] = set()  # by this process


def lease_wait_seconds() -> int:
    """How long to wait for another run on the same output to end, which TOKENMILL_CLAIM_WAIT_SECONDS sets."""
    given = os.environ.get("TOKENMILL_CLAIM_WAIT_SECONDS") or "0"
    if not given.isdecimal():
        raise InputError(f"TOKENMILL_CLAIM_WAIT_SECONDS is {given!r}.", "Give a whole number of seconds.")
    return int(given)


def is_leased(folder: Folder) -> bool:
    """Whether a folder has a lease, living or dead."""
    return any(map(NAME.fullmatch, folder.list(HIDDEN)))


class Lease:
    """A lease on an output folder, held and renewed for as long as its `with` block lasts."""

    def __init__(self, folder: Folder, say: Callable[[str], None]) -> None:
        self._folder, self._say = folder, say
        host = re.sub(r"[^\w.-]", "_", socket.gethostname())
        self._name = (
            f"claim-{host}-{_machine_id()}-{os.getpid()}-{process_start_time(os.getpid())}-{os.urandom(4).hex()}"
        )
        self.path = f"{HIDDEN}/{self._name}"
        self._is_lost, self._renewed, self._stop = False, 0.0, threading.Event()
        self._renewer = threading.Thread(target=self._renew_until_stopped, name="tokenmill-lease", daemon=True)

    def __enter__(self) -> Self:
        _held.add(self._name)
        self._renewer.start()
        try:
            self._acquire()
        except BaseException as error:
            self.__exit__(type(error))
            raise
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        _held.discard(self._name)
        self._stop.set()
        # A finished run waits out an outage, since no rerun will come to remove its lease from the output.
        self._renewer.join(RELEASE_SECONDS if failure else None)

    def check(self, *, look: bool = False) -> None:
        """Raise if the lease has been lost. With `look`, ask the storage instead of trusting the last renewal."""
        if self._is_lost or (look and self._name not in self._folder.list(HIDDEN)):
            raise TokenmillError(
                f"This run has lost its claim on {self._folder}: another run took it for dead, or the folder was "
                "removed.",
                "Once no other is running, rerun the command to resume.",
            )

    def _acquire(self) -> None:
        seconds = lease_wait_seconds()
        deadline = time.monotonic() + seconds
        for tries in count():
            if not (rival := self._find_rival()):
                return
            self._folder.remove(self.path)
            holder = f"{self._folder} is being written by another run: process {rival['pid']} on {rival['host']}."
            if not tries:  # it may have started in the same instant, and stepped back as we do
                time.sleep(random.uniform(0, 0.5))
            elif not seconds:
                raise InputError(holder, "Let it end, stop it, or choose another --output.")
            elif time.monotonic() > deadline:
                raise TokenmillError(f"{holder} It has not ended in {format_seconds(seconds)}.", "Rerun once it has.")
            else:
                if tries == 1:
                    self._say(f"{holder} Waiting up to {format_seconds(seconds)} for it to end.")
                time.sleep(random.uniform(0.5, 1) * BEAT_SECONDS)

    def _write(self) -> None:
        try:
            with self._folder.writing(self.path) as handle:
                handle.write(f"{time.time()}\n".encode())
        except TokenmillError:
            # An empty lease lets the run go on to remove what fills the disk.
            if self._folder.is_remote or self._name not in self._folder.list(HIDDEN):
                raise

    def _find_rival(self) -> re.Match[str] | None:
        """A living rival, if there is one. Dead ones are removed."""
        self._write()
        entries = self._folder.list(HIDDEN)
        now, listed = entries[self._name].modified if self._name in entries else 0, time.monotonic()
        for rival in filter(None, map(NAME.fullmatch, entries.keys() - {self._name})):
            left = LEASE_SECONDS - max(now - entries[rival[0]].modified, 0) - (time.monotonic() - listed)
            if _is_alive_here(rival, left > 0) if rival["machine"] == _machine_id() else self._is_renewed(rival, left):
                return rival
            self._folder.remove(f"{HIDDEN}/{rival[0]}")
        self._write()
        self._renewed = time.time()
        return None

    def _is_renewed(self, rival: re.Match[str], seconds: float) -> bool:
        path, end = f"{HIDDEN}/{rival[0]}", time.monotonic() + seconds
        first = seen = self._folder.read(path)
        if seconds > 0:
            self._say(f"A run on {rival['host']} has claimed the output. Waiting up to {format_seconds(seconds)}.")
        while seen is not None and seen == first and time.monotonic() < end:
            time.sleep(BEAT_SECONDS / 5)
            self._write()
            seen = self._folder.read(path)
        return seen not in (first, None)

    def _renew_until_stopped(self) -> None:
        while not self._stop.wait(BEAT_SECONDS):
            with suppress(Exception):  # the run's own writes will say what is wrong
                if self._renewed and not self._is_lost:
                    self._renew()
        with suppress(Exception):
            self._folder.remove(self.path)
            self._folder.remove_if_empty(HIDDEN)

    def _renew(self) -> None:
        self._is_lost = self._name not in self._folder.list(HIDDEN)
        if not self._is_lost:
            self._write()
            # A write that was held up for so long may have brought back a lease that another run had removed.
            if time.time() - self._renewed > LEASE_SECONDS:
                self._is_lost = any(map(NAME.fullmatch, self._folder.list(HIDDEN).keys() - {self._name}))
            self._renewed = time.time()


def _is_alive_here(rival: re.Match[str], is_fresh: bool) -> bool:
    """Whether a lease taken on this machine is still in force.

    A living process is not proof: one that has outlived its run, such as a notebook's, may have failed to remove it.
    """
    if (pid := int(rival["pid"])) == os.getpid():
        return rival[0] in _held
    try:
        status = psutil.Process(pid).status()
        is_same = status != psutil.STATUS_ZOMBIE and process_start_time(pid) == int(rival["born"])
    except (psutil.NoSuchProcess, FileNotFoundError):
        # Where /proc hides the processes of other users, a signal still finds them.
        return is_fresh and psutil.pid_exists(pid)
    except (psutil.AccessDenied, PermissionError):
        return is_fresh
    return is_same and (is_fresh or status == psutil.STATUS_STOPPED)


def _machine_id() -> str:
    return sha256(repr(host_identity()).encode()).hexdigest()[:12]
