"""The user's Dask collections as input: a Bag, a DataFrame or a Series, or delayed frames."""

import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from dask.bag import Bag, from_delayed
from dask.delayed import Delayed, delayed
from distributed import Client, futures_of, get_worker

from tokenmill.flows.runtime.worker import T, Task
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.memory import ReportProgress, TaskMemory
from tokenmill.tasks.config.groups import RunSettings
from tokenmill.tasks.config.settings import Settings
from tokenmill.tasks.io.files import full_disk_errors
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.pipeline.source import DaskSource, is_dask_collection, run_on_bag_items
from tokenmill.tasks.pipeline.spec import build_record_spec
from tokenmill.tasks.sources.partition import Partition
from tokenmill.tasks.sources.plan import check_format_flags
from tokenmill.tasks.sources.request import ReadRequest


def open_collection(collection: Any, settings: Settings) -> DaskSource:
    """Open a Dask collection as a source, without computing any of it."""
    spec = build_record_spec(settings, keeps_empty=True)
    check_format_flags(settings.read, ())
    return DaskSource(spec=spec, bag=as_bag(_with_wanted_columns(collection, spec.request)))


def as_bag(collection: Any) -> Bag:
    """Convert a collection to a bag of its partitions. An item is a text, a dict, a list of either, or a frame."""
    if isinstance(collection, Bag):
        return collection
    parts = collection if isinstance(collection, list | tuple) else [collection]
    if len(parts) == 1 and _is_frame(parts[0]):
        parts = parts[0].to_delayed()
    if not all(isinstance(part, Delayed) for part in parts):
        raise InputError(
            "Of Dask's collections, tokenmill reads one Bag, one DataFrame, one Series, or a list of delayed frames.",
            "Convert this one, or join several with concat.",
        )
    bag: Bag = from_delayed([delayed(_as_items)(part) for part in parts])
    return bag


def run_on_bag_partition(
    task: Task[Partition, T],
    request: ReadRequest,
    persisted: frozenset[Any],
    partition: Partition,
    memory: TaskMemory,
    report: ReportProgress,
    items: Iterable[Any],
) -> T:
    """On a worker: run a task on one partition of a bag."""
    worker = get_worker()
    inputs = (other.key for other in worker.state.tasks[worker.get_current_task()].dependencies)
    if any(_collection_name(key) in persisted and isinstance(worker.data.get(key), Iterator) for key in inputs):
        raise InputError(
            "The bag was persisted with generators as its partitions, which can be read only once.",
            "Call map_partitions(list) on it before persist().",
        )
    parent = worker.local_directory
    with full_disk_errors(parent), tempfile.TemporaryDirectory(prefix="tokenmill-", dir=parent) as scratch:
        return run_on_bag_items(task, request, partition, items, Folder(scratch), memory, report)


def persisted_names(bag: Bag) -> frozenset[Any]:
    """The names of the persisted collections that a bag is made from."""
    return frozenset(_collection_name(future.key) for future in futures_of(bag))


@dataclass(frozen=True)
class ItemsInOrder:
    """For `stream`: a collection's items, computed one partition at a time."""

    bag: Bag

    def __iter__(self) -> Iterator[Any]:
        # With no client, a bag would start a pool of processes for each partition.
        scheduler = None if default_client() or futures_of(self.bag) else "synchronous"
        for partition in self.bag.to_delayed():
            yield from partition.compute(scheduler=scheduler)


def choose_client(data: Any, run: RunSettings) -> Client | None:
    """The client for a run that names no cluster, or None for a local cluster.

    Only a Dask collection runs on the user's own cluster without being asked to.
    """
    if not is_dask_collection(data):
        return None
    if futures := futures_of(data):  # it is persisted, and no other cluster can reach its partitions
        client: Client = futures[0].client
        return client
    return None if run.workers or run.worker_memory else default_client()


def default_client() -> Client | None:
    """The client that Dask would use, if it is one that we can use too."""
    try:
        client: Client = Client.current()
    except ValueError:
        return None
    return client if client.status == "running" and not client.asynchronous else None


def _collection_name(key: Any) -> Any:
    return key[0] if isinstance(key, tuple) else key


def _is_frame(collection: Any) -> bool:
    """Whether it is a Dask DataFrame or Series. Importing their classes would load pandas."""
    return type(collection).__module__.startswith("dask.dataframe") and hasattr(type(collection), "map_partitions")


def _with_wanted_columns(collection: Any, request: ReadRequest) -> Any:
    """Select the columns of a DataFrame that are read, so that Dask can skip the others."""
    if not _is_frame(collection) or collection.ndim == 1 or request.reads_all:
        return collection
    present = list(map(str, collection.columns))
    nested = [name for name in request.columns if name.partition(".")[0] in present]
    request.require_columns("The Dask DataFrame", dict.fromkeys([*present, *nested]))
    return collection[[name for name in collection.columns if request.inspects(str(name))]]


def _as_items(partition: Any) -> list[Any]:
    return [partition]
