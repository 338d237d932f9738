"""The one routine that maps a task over a bag of partitions, a window at a time.

The windows share one name. A `dask.bag` for each would be a task group of its own, and a scheduler keeps every group
and walks them all for each new one.
"""

import queue
import time
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Generic

from distributed import Future, KilledWorker

from tokenmill.flows.cluster import Cluster
from tokenmill.flows.on_worker import OnWorker, Outcome, Success, T, Task, W
from tokenmill.flows.troubles import MOST_STALLS, TRIES, Stalled, Streak, failure_of, is_passing, summary_of
from tokenmill.flows.watch import LOST
from tokenmill.tasks.errors import StorageError, TokenmillError
from tokenmill.tasks.room import OutOfRoom

POLL_SECONDS = 1.0


def run_bag(cluster: Cluster, name: str, task: Task[W, T], partitions: Iterable[W]) -> Iterator[tuple[W, T]]:
    """Results in the order in which they finish. Partitions are drawn only as workers get ready for them.

    One that fails waits until the rest are done, and is then tried again. One that is too large for its worker, or
    kills it, runs alone, on a local cluster with all the memory in one worker.
    """
    partitions = iter(partitions)
    if not (first := list(islice(partitions, cluster.budget.workers if cluster.budget else 1))):
        return
    cluster.client(len(first))
    attempt = _Attempts(cluster, name, task, [], Streak())
    yield from attempt(chain(first, partitions))
    for _ in range(TRIES - 1):
        yield from attempt(attempt.take_back([entry for entry in attempt.failed if is_passing(entry[1])]))

    too_large = [entry for entry in attempt.failed if isinstance(entry[1], OutOfRoom | KilledWorker)]
    widened = bool(too_large) and cluster.widen()
    for entry in too_large:
        # Dask blames a death on every task that the worker held, so each gets a try by itself.
        if widened or isinstance(entry[1], KilledWorker):
            yield from attempt(attempt.take_back([entry]))
    if attempt.failed:
        raise failure_of(cluster, attempt.failed)


def check_cluster(cluster: Cluster) -> None:
    """Run a task that does nothing, which takes a worker that passes every check."""
    list(run_bag(cluster, "check", _do_nothing, [_Check()]))


class _Check:
    index = size = 0

    def __str__(self) -> str:
        return "the check of the cluster"


def _do_nothing(*_: object) -> None:
    pass


@dataclass
class _Attempts(Generic[W, T]):
    cluster: Cluster
    name: str
    task: Task[W, T]
    failed: list[tuple[W, Exception]]
    streak: Streak

    def take_back(self, entries: list[tuple[W, Exception]]) -> Iterator[W]:
        indices = {partition.index for partition, _ in entries}
        self.failed = [entry for entry in self.failed if entry[0].index not in indices]
        self.cluster.progress.retries += len(entries)
        return (partition for partition, _ in entries)

    def __call__(self, partitions: Iterator[W]) -> Iterator[tuple[W, T]]:
        progress = self.cluster.progress
        for partition, outcome in self._outcomes(partitions):
            if isinstance(outcome, Success):
                progress.finish(partition.index, partition.size, outcome.tokens, outcome.retries)
                self.streak = Streak()
                yield partition, outcome.result
                continue
            progress.finish(partition.index, 0, 0)
            self.failed.append((partition, outcome))
            if not isinstance(outcome, OutOfRoom):
                if self.streak.add(time.monotonic()):
                    progress.say(f"Putting off {partition}: {summary_of(outcome)}.")
                if self.streak.is_hopeless:
                    raise failure_of(self.cluster, self.failed, "The partitions that were done are kept.")

    def _outcomes(self, partitions: Iterator[W]) -> Iterator[tuple[W, Outcome[T]]]:
        if (first := next(partitions, None)) is None:
            return
        cluster, client, partitions = self.cluster, self.cluster.client(1), chain([first], partitions)
        on_worker = OnWorker(self.task, cluster.needs, cluster.expected, f"{self.name}-{uuid.uuid4().hex}")
        running: dict[Future[Outcome[T]], W] = {}
        finished: queue.SimpleQueue[Future[Outcome[T]]] = queue.SimpleQueue()
        client.subscribe_topic(on_worker.topic, lambda event: cluster.progress.update(*event[1]))
        is_drawn = False
        try:
            while running or not is_drawn:
                # Two tasks a thread keep workers busy, and bound what the driver and the scheduler hold.
                free = max(2 * cluster.threads() + 1 - len(running), 0)
                if time.monotonic() < self.streak.rest_until:
                    free = 0
                if window := list(islice(partitions, free)):
                    keys = [(on_worker.topic, partition.index) for partition in window]
                    for future, partition in zip(client.map(on_worker, window, key=keys), window, strict=True):
                        running[future] = partition
                        cluster.progress.start(partition.index)
                        future.add_done_callback(finished.put)
                is_drawn |= len(window) < free
                ready = _all_in(finished) if running or not is_drawn else []
                for future in list(running) if cluster.stalls else ():
                    if cluster.stalls[str(running[future])] >= MOST_STALLS:
                        future.release()
                        yield running.pop(future), Stalled()
                for future in filter(running.__contains__, ready):
                    yield running.pop(future), _outcome_of(future)
        finally:
            with suppress(Exception):  # the cluster may be why we are leaving
                client.unsubscribe_topic(on_worker.topic)
                for future in running:
                    future.release()


def _all_in(finished: "queue.SimpleQueue[T]") -> list[T]:
    """Waits a little for the first. Taking all lets the next window go in one message."""
    with suppress(queue.Empty):
        return [finished.get(timeout=POLL_SECONDS), *(finished.get() for _ in range(finished.qsize()))]
    return []


def _outcome_of(future: "Future[Outcome[T]]") -> Outcome[T]:
    """Raises what no second try could mend."""
    try:
        outcome: Outcome[T] = future.result()
    except CancelledError:
        raise TokenmillError(LOST) from None
    except Exception as error:
        return error
    finally:
        future.release()  # else a finished task would run again if its worker died
    if isinstance(outcome, TokenmillError) and not isinstance(outcome, StorageError):
        raise outcome
    return outcome
