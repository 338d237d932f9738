"""Results that Dask holds between two passes. It spills them as it must, and makes a lost one again."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Generic, Self, TypeVar

from distributed import Future, KilledWorker

from tokenmill.flows.cluster import LOST, Cluster
from tokenmill.flows.progress import Progress
from tokenmill.flows.runner import POLL_SECONDS, W
from tokenmill.tasks.errors import TokenmillError

T = TypeVar("T")
U = TypeVar("U")


class Held(Generic[W, T]):
    def __init__(self, cluster: Cluster, make: Callable[[W], T], partitions: Sequence[W]) -> None:
        self._cluster, self._partitions = cluster, partitions
        self._make, self._futures = make, list[Future[T]]()

    def map(self, function: Callable[[T], U], progress: Progress) -> Iterator[U]:
        """Results in order. Only a few are asked for ahead, so that the driver takes them as they come."""
        waiting: deque[tuple[W, Future[U]]] = deque()
        for number, partition in enumerate(self._partitions):
            client = self._cluster.client(len(self._partitions))
            if number == len(self._futures):
                self._futures.append(client.submit(self._make, partition, pure=False))
            waiting.append((partition, client.submit(function, self._futures[number], pure=False)))
            if len(waiting) > 2 * self._cluster.threads():
                yield self._result(*waiting.popleft(), progress)
        while waiting:
            yield self._result(*waiting.popleft(), progress)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for future in self._futures:
            future.release()

    def _result(self, partition: W, future: "Future[U]", progress: Progress) -> U:
        while True:
            try:
                with suppress(TimeoutError):
                    result: U = future.result(POLL_SECONDS)
                    progress.finish(partition.index, partition.size, 0)
                    return result
            except KilledWorker:
                raise TokenmillError(f"A worker died each time it ran {partition}. Rerun with more memory.") from None
            except CancelledError:
                raise TokenmillError(LOST) from None
            self._cluster.threads()  # raises if the cluster is gone
