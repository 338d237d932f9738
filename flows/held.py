"""Results that Dask holds between two passes. It spills them as it must, and makes a lost one again."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, Self, TypeVar

from distributed import Future

from tokenmill.flows.cluster import Cluster
from tokenmill.flows.on_worker import Expected, T, W, attended
from tokenmill.flows.runner import POLL_SECONDS
from tokenmill.flows.troubles import MOST_STALLS, TRIES, Stalled, failure_of
from tokenmill.flows.watch import LOST
from tokenmill.tasks.errors import StorageError, TokenmillError
from tokenmill.tasks.room import Report

U = TypeVar("U")


def make_held(make: Callable[[W, Report], T], partition: W, expected: Expected) -> T:
    with attended(str(partition), expected) as pulse:
        return make(partition, lambda *_: pulse())


def use_held(function: Callable[[T], U], held: T, label: str, expected: Expected) -> U:
    with attended(label, expected):
        return function(held)


class Held(Generic[W, T]):
    def __init__(self, cluster: Cluster, make: Callable[[W, Report], T], partitions: Sequence[W]) -> None:
        self._cluster, self._partitions = cluster, partitions
        self._make, self._futures = make, list[Future[T]]()

    def map(self, function: Callable[[T], U]) -> Iterator[U]:
        """Results in order. Only a few are asked for ahead, so that the driver takes them as they come."""
        waiting: deque[tuple[W, Future[U]]] = deque()
        for number, partition in enumerate(self._partitions):
            submit, expected = self._cluster.client(len(self._partitions)).submit, self._cluster.expected
            if number == len(self._futures):
                self._futures.append(submit(make_held, self._make, partition, expected, pure=False, retries=TRIES - 1))
            held = self._futures[number]
            waiting.append((partition, submit(use_held, function, held, str(partition), expected, pure=False)))
            if len(waiting) > 2 * self._cluster.threads():
                yield self._result(*waiting.popleft())
        while waiting:
            yield self._result(*waiting.popleft())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for future in self._futures:
            future.release()

    def _result(self, partition: W, future: "Future[U]") -> U:
        while self._cluster.stalls[str(partition)] < MOST_STALLS:
            try:
                result: U = future.result(POLL_SECONDS)
            except Exception as error:
                if isinstance(error, TokenmillError) and not isinstance(error, StorageError):
                    raise
                if future.status == "error" and (cause := future.exception()):
                    raise failure_of(self._cluster, [(partition, cause)], "The counts are kept.") from cause
                if not isinstance(error, TimeoutError):
                    raise TokenmillError(LOST) from error
                self._cluster.threads()  # raises if the cluster is gone
            else:
                self._cluster.progress.finish(partition.index, partition.size, 0)
                return result
        raise failure_of(self._cluster, [(partition, Stalled())], "The counts are kept.")
