"""The one routine by which every flow maps a task over a bag of partitions, and tries the failed ones again."""

import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import Generic, Protocol, Self, TypeVar

import cloudpickle
from dask.bag import Bag
from distributed import Client, KilledWorker, futures_of

from tokenmill.flows.runtime.pool import WorkerPool
from tokenmill.flows.runtime.retries import (
    TRIES,
    FailureStreak,
    describe_failure,
    give_up_error,
    is_retryable,
    raise_if_fatal,
)
from tokenmill.flows.runtime.waves import ClusterExecutor, UpstreamBag, make_bag
from tokenmill.flows.runtime.worker import (
    Outcome,
    SinglePartition,
    T,
    TaskResult,
    W,
    WorkerRequirements,
    supervise_task,
)
from tokenmill.tasks.chat.render_process import stop_render_process
from tokenmill.tasks.common.memory import OutOfMemory, ReportProgress, TaskMemory, clear_thread_cache
from tokenmill.tasks.common.units import MB

U = TypeVar("U")

BACKLOG = 1000  # partitions in flight, which cost the scheduler about 10 KB each
TASK_COPIES_BYTES = 32 * MB  # in the scheduler. A task is large if it carries the files of a function.


class Executor(Protocol[W, T]):
    """Runs one task on partitions, in this process or on a cluster."""

    def run_partitions(self, partitions: Iterator[W]) -> Iterator[tuple[W, Outcome[T]]]:
        """Try each partition once, and yield it with its result or its failure. A fatal failure is raised."""

    def use_one_large_worker(self) -> bool:
        """Give all the memory to one task at a time. False if that gains nothing."""


def run_bag(
    pool: WorkerPool,
    name: str,
    task: Callable[..., T],
    partitions: Iterable[W],
    *,
    upstream: UpstreamBag | None = None,
    backlog: int = BACKLOG,
    inline: bool = False,
) -> Iterator[tuple[W, T]]:
    """Call `task(partition, memory, report)` on the workers, and yield the results in the order in which they end.

    With an `upstream` bag, the task gets that bag's partition of the same index as a fourth argument. With
    `inline`, the tasks run in this process, as all those of a small input do.

    A partition that fails waits until the rest are done, and is then tried again. One that is too large for its
    worker, or kills it, runs alone, and on a local cluster in one worker that has all the memory.
    """
    partitions = iter(partitions)
    if not (first := list(islice(partitions, pool.worker_limit))):
        return
    streak = FailureStreak()
    executor: Executor[W, T] = InlineExecutor(pool, name, task)
    if not (inline or pool.is_inline):
        pool.client(len(first))
        if upstream is None:  # a slow plan gives each partition a wave of its own, and each wave has a copy of the task
            backlog = min(backlog, TASK_COPIES_BYTES // len(cloudpickle.dumps(task)))
        executor = ClusterExecutor(pool, name, task, upstream, backlog, streak)
    loop = _RetryLoop(pool, executor, streak)
    yield from loop.run(chain(first, partitions))
    for _ in range(TRIES - 1):
        yield from loop.retry([partition for partition, failure in loop.failed if is_retryable(failure)])

    too_large = [entry for entry in loop.failed if isinstance(entry[1], OutOfMemory | KilledWorker)]
    is_widened = bool(too_large) and executor.use_one_large_worker()
    for partition, failure in too_large:
        # Dask blames a death on every task that the worker held, so each gets a try by itself.
        if is_widened or isinstance(failure, KilledWorker):
            yield from loop.retry([partition])
    if loop.failed:
        raise give_up_error(pool, loop.failed)


def check_cluster(pool: WorkerPool) -> None:
    """Check the cluster by running an empty task, which succeeds only on a worker that passes every check."""
    list(run_bag(pool, "check", lambda *_: None, [SinglePartition("the check of the cluster")]))


@dataclass
class InlineExecutor(Generic[W, T]):
    """Runs bags on Dask's synchronous scheduler, for an input that would be done before a cluster had started."""

    pool: WorkerPool
    name: str
    task: Callable[..., T]

    def run_partitions(self, partitions: Iterator[W]) -> Iterator[tuple[W, Outcome[T]]]:
        """Run one partition after the other. There are few, so it does not back off after a failure."""
        try:
            for partition in partitions:
                self.pool.progress.start_partition(partition.index)
                try:
                    bag = make_bag(self.name, self._run, [partition], is_inline=True)
                    [outcome] = bag.compute(scheduler="synchronous")
                except Exception as failure:
                    raise_if_fatal(partition, failure, has_upstream=False)
                    traceback.clear_frames(failure.__traceback__)  # they could keep a long record alive
                    outcome = failure
                yield partition, outcome
        finally:
            clear_thread_cache()
            stop_render_process()

    def use_one_large_worker(self) -> bool:
        """Return False, since a task in this process has all the memory already."""
        return False

    def _run(self, partition: W) -> list[TaskResult[T]]:
        tokens = 0

        def report(done_bytes: int, done_tokens: int) -> None:
            nonlocal tokens
            tokens = done_tokens
            self.pool.progress.update_partition(partition.index, done_bytes, tokens)

        result = self.task(partition, self.pool.widest_task_memory, report)
        return [TaskResult(result, tokens, retries=0)]


@dataclass
class _RetryLoop(Generic[W, T]):
    """Runs partitions on an executor, counts their progress, and keeps the failed ones for another try."""

    pool: WorkerPool
    executor: Executor[W, T]
    streak: FailureStreak
    failed: list[tuple[W, Exception]] = field(default_factory=list)

    def run(self, partitions: Iterator[W]) -> Iterator[tuple[W, T]]:
        progress = self.pool.progress
        for partition, outcome in self.executor.run_partitions(partitions):
            if isinstance(outcome, TaskResult):
                progress.finish_partition(partition.index, partition.size, outcome.tokens, outcome.retries)
                self.streak.add_success()
                yield partition, outcome.result
            else:
                progress.finish_partition(partition.index, 0, 0)
                self._add_failure(partition, outcome)

    def retry(self, partitions: list[W]) -> Iterator[tuple[W, T]]:
        if not partitions:
            return
        indices = {partition.index for partition in partitions}
        self.failed = [entry for entry in self.failed if entry[0].index not in indices]
        self.pool.progress.retries += len(partitions)
        yield from self.run(iter(partitions))

    def _add_failure(self, partition: W, failure: Exception) -> None:
        pool, streak = self.pool, self.streak
        self.failed.append((partition, failure))
        if isinstance(failure, OutOfMemory):
            return
        if streak.add_failure(time.monotonic()):
            name = str(partition)
            cause = describe_failure(failure)
            pool.progress.say(f"{name[0].upper()}{name[1:]} failed and will be retried after the others: {cause}.")
        if streak.is_hopeless:
            raise give_up_error(pool, self.failed, "The partitions that were done are kept.")


class PersistedResults(Generic[W, T]):
    """A bag of results that Dask holds between two passes. It spills them as it must, and makes a lost one again.

    `make` gives each partition's result. The partitions' indices must be 0, 1, 2 and so on.
    """

    def __init__(
        self, pool: WorkerPool, name: str, make: Callable[[W, ReportProgress], T], partitions: Sequence[W]
    ) -> None:
        self._pool = pool
        self._partitions = partitions
        self._bag = make_bag(name, partial(_make_result, make, pool.requirements), partitions)
        self._persisted: tuple[Client, Bag] | None = None

    def map(self, name: str, function: Callable[[T], U]) -> Iterator[tuple[W, U]]:
        """Call a function on each result, where that result lies. The answers come in any order."""
        task = partial(_apply_to_result, function)
        return run_bag(
            self._pool, name, task, self._partitions, upstream=self._persist_on, backlog=len(self._partitions)
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for future in futures_of(self._persisted[1]) if self._persisted else ():
            future.release()

    def _persist_on(self, client: Client) -> Bag:
        if not self._persisted or self._persisted[0] is not client:
            self._persisted = client, client.persist(self._bag, optimize_graph=False, retries=TRIES - 1)
        return self._persisted[1]


def _make_result(make: Callable[[W, ReportProgress], T], requirements: WorkerRequirements, partition: W) -> list[T]:
    with supervise_task(str(partition), requirements) as heartbeat:
        return [make(partition, lambda *_: heartbeat())]


def _apply_to_result(
    function: Callable[[T], U], partition: object, memory: TaskMemory, report: ReportProgress, items: list[T]
) -> U:
    return function(items[0])
