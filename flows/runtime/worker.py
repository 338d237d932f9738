"""What runs around each task on its worker: checks before it, and heartbeats while it lasts."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

import cloudpickle
import dask
from distributed import Worker, get_worker

from tokenmill.flows.runtime.budget import KILL_SHARE, MemoryNeeds, task_memory_for_limit
from tokenmill.tasks.common.errors import InputError, TokenmillError
from tokenmill.tasks.common.memory import (
    UNLIMITED,
    WORKING_BYTES,
    OutOfMemory,
    ReportProgress,
    TaskMemory,
    release_free_memory,
)
from tokenmill.tasks.common.system import check_versions, installed_versions
from tokenmill.tasks.io import s3
from tokenmill.tasks.io.folder import Folder


class PartitionLike(Protocol):
    """A partition of any kind: a small descriptor, never data. Its `str` names it in messages."""

    @property
    def index(self) -> int:
        """The partition's number within its pass."""

    @property
    def size(self) -> int:
        """The partition's share of the stage's progress, usually in bytes."""


@dataclass(frozen=True)
class SinglePartition:
    """The one partition of a task that reads no input."""

    label: str
    index: int = 0
    size: int = 1

    def __str__(self) -> str:
        return self.label


T = TypeVar("T")
W = TypeVar("W", bound=PartitionLike)
Task = Callable[[W, TaskMemory, ReportProgress], T]

REPORT_SECONDS = 0.25
# What a task may allocate before its first report, and between two later ones.
FIRST_HEADROOM_BYTES, HEADROOM_BYTES = 2 * WORKING_BYTES, WORKING_BYTES // 2
REGROWTH_BYTES = WORKING_BYTES // 20  # below this, another trim would have little to give back
STALLED = "tokenmill_stalled"  # in a worker's heartbeat: its tasks that have been silent for too long

_heartbeat_deadlines: dict[tuple[str, str], float] = {}  # for the next sign of life, by worker and task


class WorkerRequirements(NamedTuple):
    """What a worker must have in common with the driver. One that joins midway is held to it too."""

    versions: dict[str, str]
    stall_seconds: float
    output: Folder | None = None
    lease_path: str = ""


def call_pickled(function: bytes, partition: bytes, *data: Any) -> Any:
    """What a graph calls for each partition. The scheduler unpickles that, and so imports only this module for it."""
    return cloudpickle.loads(function)(cloudpickle.loads(partition), *data)


def earliest_first(indices: list[int], key: tuple[str, int]) -> int:
    """The priority of a task of a bag whose partitions have these indices."""
    return -indices[key[1]]


@lru_cache(16)
def _check_output_is_visible(worker: str, output: Folder, lease_path: str) -> None:
    """Check that this worker sees the output. One with a disk of its own would write there, and see no error."""
    try:
        if output.read(lease_path) is not None:
            return
    except TokenmillError as error:
        raise error.after(f"The worker {worker} cannot reach the output.") from None
    raise InputError(
        f"The worker {worker} cannot reach the output: it does not see what the driver wrote to {output}.",
        "Give --output a shared disk that has the same path everywhere, or a URL.",
    )


@contextmanager
def supervise_task(label: str, requirements: WorkerRequirements) -> Iterator[Callable[[], None]]:
    """Check the worker, and watch the task in the block for stalls.

    It yields a function that the task calls to show that it is alive. That call also ends a task which the driver has
    given up.
    """
    worker = get_worker()
    key, state = (worker.address, label), worker.state.tasks[worker.get_current_task()]

    def heartbeat() -> None:
        _heartbeat_deadlines[key] = time.monotonic() + requirements.stall_seconds
        if state.state == "cancelled":
            raise CancelledError

    worker.metrics[STALLED] = _stalled_tasks
    try:
        heartbeat()
        check_versions(f"The worker {worker.address}", installed_versions(), requirements.versions)
        if requirements.output:
            _check_output_is_visible(worker.address, requirements.output, requirements.lease_path)
        yield heartbeat
    finally:
        _heartbeat_deadlines.pop(key, None)


def _stalled_tasks(worker: Worker) -> list[str]:
    now = time.monotonic()
    return [
        label
        for (address, label), due in _heartbeat_deadlines.copy().items()
        if address == worker.address and due < now
    ]


@dataclass(frozen=True)
class TaskResult(Generic[T]):
    """A task's result, with its count of tokens and the S3 retries that it has not reported yet."""

    result: T
    tokens: int
    retries: int


Outcome: TypeAlias = TaskResult[T] | Exception


@dataclass
class WorkerTask(Generic[W, T]):
    """Wraps a task for a worker: it checks the worker, and gives the task its memory and its progress reporter."""

    task: Callable[..., T]
    needs: MemoryNeeds
    requirements: WorkerRequirements
    topic: str  # of the events by which it reports its progress

    def __call__(self, partition: W, *data: object) -> Outcome[T]:
        """Run the task on one partition. An expected error is returned as the outcome, and not raised."""
        worker, last, tokens = get_worker(), time.monotonic(), 0
        heap = _HeapTrimmer(worker)

        def report(done_bytes: int, done_tokens: int) -> None:
            nonlocal last, tokens
            heartbeat()
            heap.make_room(HEADROOM_BYTES)
            tokens = done_tokens
            if time.monotonic() - last > REPORT_SECONDS:
                last = time.monotonic()
                worker.log_event(self.topic, (partition.index, done_bytes, tokens, s3.take_unreported_retries()))

        memory = self._memory(worker)
        heap.make_room(FIRST_HEADROOM_BYTES)
        try:
            with supervise_task(str(partition), self.requirements) as heartbeat:
                return TaskResult(self.task(partition, memory, report, *data), tokens, s3.take_unreported_retries())
        except (TokenmillError, OutOfMemory, CancelledError) as error:
            # As a result, it puts no traceback in the cluster's log, and its frames keep no record alive.
            return type(error)(*error.args)

    def _memory(self, worker: Worker) -> TaskMemory:
        if not (limit := worker.memory_manager.memory_limit):
            return UNLIMITED
        return task_memory_for_limit(limit, worker.state.nthreads, self.needs, _kill_share())


def _kill_share() -> float:
    return dask.config.get("distributed.worker.memory.terminate") or KILL_SHARE


class _HeapTrimmer:
    """Gives back the heap's free pages before they get the worker restarted. Lasting buffers pin those between them."""

    def __init__(self, worker: Worker) -> None:
        self._measure, self._threads = worker.monitor.get_process_memory, worker.state.nthreads
        self._kill_bytes = (worker.memory_manager.memory_limit or 0) * _kill_share()
        self._least_bytes = 0  # since the last trim

    def make_room(self, size: int) -> None:
        """Trim the heap, unless each thread could allocate this many more bytes."""
        if not self._kill_bytes:
            return
        self._least_bytes = min(self._least_bytes, held := self._measure())
        if held > max(self._kill_bytes - self._threads * size, self._least_bytes + REGROWTH_BYTES):
            release_free_memory()
            self._least_bytes = self._measure()
