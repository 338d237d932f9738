"""What runs around each task on its worker: checks before it, and signs of life while it lasts."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.metadata import version
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

import dask
from distributed import Worker, get_worker

from tokenmill.flows.budget import KILL_SHARE, Needs, room_in
from tokenmill.tasks import s3
from tokenmill.tasks.errors import InputError, TokenmillError
from tokenmill.tasks.room import UNLIMITED, OutOfRoom, Report, Room
from tokenmill.tasks.store.folder import Folder
from tokenmill.tasks.store.ledger import LIBRARIES


class Work(Protocol):
    """A partition of any kind: a small descriptor, never data. Its `str` names it in messages."""

    @property
    def index(self) -> int: ...

    @property
    def size(self) -> int: ...


T = TypeVar("T")
W = TypeVar("W", bound=Work)
Task = Callable[[W, Room, Report], T]

REPORT_SECONDS = 0.25
STALLED = "tokenmill_stalled"  # in a worker's heartbeat: its tasks that have been silent for too long

_deadlines: dict[tuple[str, str], float] = {}  # for the next sign of life, by worker and task


class Expected(NamedTuple):
    """What a worker must have in common with the driver. One that joins midway is held to it too."""

    versions: dict[str, str]
    stall_seconds: float
    output: Folder | None = None
    claim: str = ""  # a file in the output


@cache
def own_versions() -> dict[str, str]:
    return {name: version(name) for name in LIBRARIES}


def check_versions(place: str, found: dict[str, Any], wanted: dict[str, str]) -> None:
    for name in (name for name in wanted if found.get(name) != wanted[name]):
        has = f"{name} {found[name]}" if isinstance(found.get(name), str) else f"no {name}"
        raise InputError(f"{place} has {has}, and the driver has {wanted[name]}. Install the same one everywhere.")


@lru_cache(16)
def _check_reach(worker: str, output: Folder, claim: str) -> None:
    """A worker with a disk of its own would write there, and see no error."""
    try:
        if output.read(claim) is not None:
            return
    except TokenmillError as error:
        raise type(error)(f"The worker {worker} cannot reach the output. {error}") from None
    raise InputError(
        f"The worker {worker} cannot reach the output: it does not see what the driver wrote to {output}. "
        "Give --output a shared disk that has the same path everywhere, or a URL."
    )


@contextmanager
def attended(label: str, expected: Expected) -> Iterator[Callable[[], None]]:
    """Yields what the task calls to show that it is alive. That also ends a task which the driver has given up."""
    worker = get_worker()
    key, state = (worker.address, label), worker.state.tasks[worker.get_current_task()]

    def pulse() -> None:
        _deadlines[key] = time.monotonic() + expected.stall_seconds
        if state.state == "cancelled":
            raise CancelledError

    worker.metrics[STALLED] = _stalled_on
    try:
        pulse()
        check_versions(f"The worker {worker.address}", own_versions(), expected.versions)
        if expected.output:
            _check_reach(worker.address, expected.output, expected.claim)
        yield pulse
    finally:
        _deadlines.pop(key, None)


def _stalled_on(worker: Worker) -> list[str]:
    now = time.monotonic()
    return [label for (address, label), due in _deadlines.copy().items() if address == worker.address and due < now]


@dataclass(frozen=True)
class Success(Generic[T]):
    result: T
    tokens: int
    retries: int


Outcome: TypeAlias = Success[T] | Exception


@dataclass
class OnWorker(Generic[W, T]):
    """A task, told how much room its worker has and where to report."""

    task: Task[W, T]
    needs: Needs
    expected: Expected
    topic: str  # names its tasks too; new for each attempt, since Dask would answer an equal call with the old result

    def __call__(self, partition: W) -> Outcome[T]:
        worker, last, tokens = get_worker(), time.monotonic(), 0

        def report(done_bytes: int, done_tokens: int) -> None:
            nonlocal last, tokens
            pulse()
            tokens = done_tokens
            if time.monotonic() - last > REPORT_SECONDS:
                last = time.monotonic()
                worker.log_event(self.topic, (partition.index, done_bytes, tokens, s3.take_retries()))

        try:
            with attended(str(partition), self.expected) as pulse:
                return Success(self.task(partition, self._room(worker), report), tokens, s3.take_retries())
        except (TokenmillError, OutOfRoom, CancelledError) as error:
            # As a result, it puts no traceback in the cluster's log, and its frames keep no record alive.
            return type(error)(*error.args)

    def _room(self, worker: Worker) -> Room:
        if not (limit := worker.memory_manager.memory_limit):
            return UNLIMITED
        share = dask.config.get("distributed.worker.memory.terminate") or KILL_SHARE
        return Room(room_in(limit, worker.state.nthreads, self.needs, share))
