"""The one routine that runs a task over partitions, as Dask bags of one partition descriptor each."""

import queue
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Generic, Protocol, TypeAlias, TypeVar

import dask.bag
from distributed import Client, Future, KilledWorker, futures_of, get_worker

from tokenmill.flows.budget import Needs, room_in
from tokenmill.flows.cluster import LOST, Cluster
from tokenmill.flows.progress import Progress
from tokenmill.tasks.errors import InputError, TokenmillError
from tokenmill.tasks.room import UNLIMITED, OutOfRoom, Report, Room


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
POLL_SECONDS = 1.0


@dataclass(frozen=True)
class _Done(Generic[T]):
    result: T
    tokens: int


_Outcome: TypeAlias = _Done[T] | Exception


@dataclass
class _OnWorker(Generic[W, T]):
    """A task, told how much room its worker has and where to report."""

    name: str
    task: Task[W, T]
    needs: Needs
    topic: str  # new for each attempt, since Dask would answer an equal call with the old result

    def __post_init__(self) -> None:
        self.__name__ = self.name  # what the dashboard calls it

    def __call__(self, partition: W) -> _Outcome[T]:
        worker, last, tokens = get_worker(), time.monotonic(), 0

        def report(done_bytes: int, done_tokens: int) -> None:
            nonlocal last, tokens
            tokens = done_tokens
            if time.monotonic() - last > REPORT_SECONDS:
                last = time.monotonic()
                worker.log_event(self.topic, (partition.index, done_bytes, tokens))

        limit = worker.memory_manager.memory_limit
        room = Room(room_in(limit, worker.state.nthreads, self.needs)) if limit else UNLIMITED
        try:
            return _Done(self.task(partition, room, report), tokens)
        except (TokenmillError, OutOfRoom) as error:
            # As a result, it puts no traceback in the cluster's log, and its frames keep no record alive.
            return type(error)(*error.args)


def run_bag(
    cluster: Cluster, name: str, task: Task[W, T], partitions: Iterable[W], progress: Progress
) -> Iterator[tuple[W, T]]:
    """Results in the order in which they finish. Partitions are drawn only as workers get ready for them.

    One that is too large for its worker, or kills it, waits until the rest are done. Then it runs alone, on a
    local cluster with all the memory in one worker.
    """
    partitions = iter(partitions)
    if not (first := list(islice(partitions, cluster.budget.workers if cluster.budget else 1))):
        return
    client, put_off = cluster.client(len(first)), []
    outcome: _Outcome[T]
    for partition, outcome in _attempt(cluster, client, name, task, chain(first, partitions), progress):
        if isinstance(outcome, Exception):
            put_off.append((partition, outcome))
        else:
            yield partition, outcome.result

    widened, failed = bool(put_off) and cluster.widen(), []
    for partition, trouble in put_off:
        outcome = trouble
        # Dask blames a death on every task that the worker held, so each gets a try by itself.
        if widened or isinstance(trouble, KilledWorker):
            [(_, outcome)] = _attempt(cluster, cluster.client(1), name, task, iter([partition]), progress)
        if isinstance(outcome, Exception):
            failed.append((partition, outcome))
        else:
            yield partition, outcome.result
    if failed:
        raise _failure(cluster, *max(failed, key=lambda failure: getattr(failure[1], "needed_bytes", 0)))


def _attempt(
    cluster: Cluster, client: Client, name: str, task: Task[W, T], partitions: Iterator[W], progress: Progress
) -> Iterator[tuple[W, _Outcome[T]]]:
    on_worker = _OnWorker(name, task, cluster.needs, topic=f"tokenmill-{uuid.uuid4().hex}")
    running: dict[Future[list[_Outcome[T]]], W] = {}
    finished: queue.SimpleQueue[Future[list[_Outcome[T]]]] = queue.SimpleQueue()
    client.subscribe_topic(on_worker.topic, lambda event: progress.update(*event[1]))
    try:
        while True:
            # Two tasks a thread keep workers busy, and bound what the driver and the scheduler hold.
            if window := list(islice(partitions, max(2 * cluster.threads() + 1 - len(running), 0))):
                bag = dask.bag.from_sequence(window, partition_size=1).map(on_worker)
                for future in futures_of(client.persist(bag)):
                    running[future] = window[future.key[1]]
                    progress.start(running[future].index)
                    future.add_done_callback(finished.put)
            if not running:
                return
            with suppress(queue.Empty):
                future = finished.get(timeout=POLL_SECONDS)
                yield _collect(running.pop(future), future, progress)
    finally:
        with suppress(Exception):  # the cluster may be why we are leaving
            client.unsubscribe_topic(on_worker.topic)
            for future in running:
                future.release()


def _collect(partition: W, future: "Future[list[_Outcome[T]]]", progress: Progress) -> tuple[W, _Outcome[T]]:
    try:
        [outcome] = future.result()
    except KilledWorker as death:
        outcome = death
    except CancelledError:
        raise TokenmillError(LOST) from None
    except Exception as error:
        raise TokenmillError(f"{partition} failed: {error!r}. Rerun the command to resume.") from error
    finally:
        future.release()  # else a finished task would run again if its worker died
    if isinstance(outcome, TokenmillError):
        raise outcome
    progress.finish(partition.index, *((partition.size, outcome.tokens) if isinstance(outcome, _Done) else (0, 0)))
    return partition, outcome


def _failure(cluster: Cluster, partition: Work, trouble: Exception) -> TokenmillError:
    kept = "The other partitions are kept."
    if isinstance(trouble, OutOfRoom):
        remedy = cluster.remedy(trouble.needed_bytes)
        return InputError(f"The memory is too small for {trouble.what} in {partition}. {remedy}. {kept}")
    return TokenmillError(
        f"A worker died each time it ran {partition}, most likely at its memory limit. Rerun with more memory. {kept}"
    )
