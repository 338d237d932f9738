"""Submit partitions to the cluster as Dask bags, a wave at a time, and collect their outcomes.

The scheduler remembers every bag, so waves are few and large. The next one is sent while the last is still running.
Dask queues the tasks, which keeps the workers' memory flat and lets an adaptive cluster see the backlog.
"""

import queue
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic

import cloudpickle
from dask.bag import Bag
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task, TaskRef
from distributed import Client, Future, futures_of

from tokenmill.flows.runtime.pool import WorkerPool
from tokenmill.flows.runtime.retries import MOST_STALLS, FailureStreak, TaskStalled, raise_if_fatal
from tokenmill.flows.runtime.supervisor import CONNECTION_LOST
from tokenmill.flows.runtime.worker import Outcome, T, W, WorkerTask, call_pickled, earliest_first
from tokenmill.tasks.common.errors import InputError, TokenmillError

POLL_SECONDS = 1.0
GATHERED, GATHER_SECONDS = 100, 0.2  # with a long backlog, results are left to pile up, and fetched together
DRAW_SECONDS = 0.5  # for one wave, since planning a large CSV file or spooling a stream takes time

# Gives the bag whose partition i is passed to the task of the descriptor with index i. A local cluster can be
# replaced during a run, so it is asked anew for each wave.
UpstreamBag = Callable[[Client], Bag]


def make_bag(
    name: str,
    function: Callable[..., Any],
    partitions: Sequence[W],
    upstream: Bag | None = None,
    *,
    is_inline: bool = False,
) -> Bag:
    """Make a bag with one task for each partition.

    `from_sequence(...).map(function)` would give the scheduler two tasks for each, in an arbitrary order.
    A cluster's scheduler unpickles the graph, so the function and the partitions lie in it as bytes. That spares it
    the 15 MB of importing the stages.
    """
    name = f"{name}-{uuid.uuid4().hex}"  # Dask would answer an equal name with the old result
    tasks: dict[Any, Task] = {}
    call = function if is_inline else partial(call_pickled, cloudpickle.dumps(function))
    for number, partition in enumerate(partitions):
        data = [] if upstream is None else [TaskRef((upstream.name, partition.index))]
        tasks[name, number] = Task(
            (name, number), call, partition if is_inline else cloudpickle.dumps(partition), *data
        )
    if upstream is None:
        priority = partial(earliest_first, [partition.index for partition in partitions])
        graph = HighLevelGraph.from_collections(name, MaterializedLayer(tasks, {"priority": priority}))
    else:
        graph = HighLevelGraph.from_collections(name, tasks, [upstream])  # type: ignore[list-item]
    return Bag(graph, name, len(partitions))


@dataclass
class ClusterExecutor(Generic[W, T]):
    """Runs a task on a cluster, a wave of partitions at a time."""

    pool: WorkerPool
    name: str
    task: Callable[..., T]
    upstream: UpstreamBag | None
    backlog: int  # how many partitions may be in flight while all goes well
    streak: FailureStreak
    _running: dict["Future[Outcome[T]]", W] = field(default_factory=dict)
    _finished: "queue.SimpleQueue[Future[Outcome[T]]]" = field(default_factory=queue.SimpleQueue)

    def run_partitions(self, partitions: Iterator[W]) -> Iterator[tuple[W, Outcome[T]]]:
        """Try each partition once, and yield it with its result or its failure, in the order in which they end."""
        client = self.pool.client(1)
        topic = f"{self.name}-{uuid.uuid4().hex}"
        worker_task: WorkerTask[W, T] = WorkerTask(self.task, self.pool.needs, self.pool.requirements, topic)
        client.subscribe_topic(topic, lambda event: self.pool.progress.update_partition(*event[1]))
        has_more = True
        try:
            while self._running or has_more:
                size = self._next_wave_size()
                wave, has_more = self._take_wave(partitions, size) if has_more else ([], False)
                if wave:
                    self._submit(client, worker_task, wave)
                wants_more = has_more and len(wave) < size
                yield from self._collect(client, wait=not wants_more and bool(self._running or has_more))
        finally:
            with suppress(Exception):  # the cluster may be why we are leaving
                client.unsubscribe_topic(topic)
                for future in self._running:
                    future.release()

    def use_one_large_worker(self) -> bool:
        """Restart a local cluster with one worker that has all the memory. False if that gains nothing."""
        return self.pool.use_one_large_worker()

    def _next_wave_size(self) -> int:
        threads = self.pool.count_threads()
        in_flight = len(self._running)
        if time.monotonic() < self.streak.backoff_until:
            return 0
        if self.upstream:  # its partitions may share work, as after a shuffle, which a second wave would repeat
            return self.backlog
        # Until a task succeeds, only enough are sent to keep the workers busy, so that an outage fails few.
        enough = 2 * threads + 1
        most = max(self.backlog, enough) if self.streak.follows_success else enough
        return most - in_flight if in_flight < max(most // 2, enough - 1, 1) else 0

    def _take_wave(self, partitions: Iterator[W], size: int) -> tuple[list[W], bool]:
        """Take up to `size` partitions, and say whether more may follow."""
        wave: list[W] = []
        deadline = time.monotonic() + DRAW_SECONDS
        while len(wave) < size and (self.upstream or time.monotonic() < deadline):
            if (partition := next(partitions, None)) is None:
                return wave, False
            wave.append(partition)
        return wave, True

    def _submit(self, client: Client, worker_task: WorkerTask[W, T], wave: list[W]) -> None:
        upstream = self.upstream(client) if self.upstream else None
        bag = make_bag(self.name, worker_task, wave, upstream)
        # Optimizing fuses our task with those that make its data, so that the data never leaves their worker.
        try:
            persisted = client.persist(bag, optimize_graph=upstream is not None)
        except TypeError as error:  # how Dask reports a graph that it cannot pickle
            if upstream is None or not error.__cause__:
                raise
            raise InputError(
                f"The collection cannot be sent to the workers ({error.__cause__}).",
                "Open connections, files and locks inside its functions.",
            ) from None
        futures = {future.key: future for future in futures_of(persisted)}
        for number, partition in enumerate(wave):
            future = futures[bag.name, number]
            self._running[future] = partition
            self.pool.progress.start_partition(partition.index)
            future.add_done_callback(self._finished.put)

    def _collect(self, client: Client, *, wait: bool) -> Iterator[tuple[W, Outcome[T]]]:
        ready = []
        for future in filter(self._running.__contains__, self._take_finished(wait)):
            if future.done() and future.status != "lost":
                ready.append(future)
            else:  # its result has gone with its worker, and Dask runs it again
                time.sleep(GATHER_SECONDS)  # until that has begun, the callback comes at once
                future.add_done_callback(self._finished.put)
        stalled = {label for label, count in self.pool.stall_counts.copy().items() if count >= MOST_STALLS}
        for future in list(self._running) if stalled else ():
            if future not in ready and str(self._running[future]) in stalled:
                future.release()
                yield self._running.pop(future), TaskStalled()
        for future, outcome in zip(ready, _fetch_outcomes(client, ready), strict=True):
            partition = self._running.pop(future)
            if isinstance(outcome, Exception):
                raise_if_fatal(partition, outcome, has_upstream=self.upstream is not None)
            yield partition, outcome

    def _take_finished(self, wait: bool) -> "list[Future[Outcome[T]]]":
        try:
            first = self._finished.get(wait, POLL_SECONDS)
        except queue.Empty:
            return []
        if self.upstream:  # its results may be large, so the driver holds one at a time
            return [first]
        if len(self._running) > GATHERED and self._finished.qsize() < GATHERED:
            time.sleep(GATHER_SECONDS)
        return [first, *(self._finished.get() for _ in range(min(self._finished.qsize(), GATHERED)))]


def _fetch_outcomes(client: Client, futures: "list[Future[Outcome[T]]]") -> list[Outcome[T]]:
    """Fetch the results in one request, unless a task has failed."""
    try:
        if futures and all(future.status == "finished" for future in futures):
            with suppress(Exception):  # one has failed since, and asking for each tells which
                return list(client.gather(futures))
        return [_fetch_outcome(future) for future in futures]
    finally:
        for future in futures:
            future.release()  # else a finished task would run again if its worker died


def _fetch_outcome(future: "Future[Outcome[T]]") -> Outcome[T]:
    try:
        if future.status == "error":  # `result` would add our own frames to the traceback
            failure: Exception = future.exception()
            return failure.with_traceback(future.traceback())
        outcome: Outcome[T] = future.result()
    except CancelledError:
        raise TokenmillError(*CONNECTION_LOST) from None
    except Exception as error:
        return error
    return outcome
