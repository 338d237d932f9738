"""The user's input, checked and ready to be planned: files, a record stream, a server's table or a Dask collection."""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar

from tokenmill.tasks.common.digest import stable_hash
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.memory import UNLIMITED, ReportProgress, TaskMemory
from tokenmill.tasks.common.units import plural
from tokenmill.tasks.config.settings import Settings
from tokenmill.tasks.dataset.check import check_inputs_complete
from tokenmill.tasks.io.files import File, storage_errors
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.pipeline.reader import RecordReader, add_source_column, convert_batch
from tokenmill.tasks.pipeline.spec import RecordSpec, build_record_spec
from tokenmill.tasks.sources.batches import batch_bytes
from tokenmill.tasks.sources.find import find_files
from tokenmill.tasks.sources.in_memory import items_to_columns
from tokenmill.tasks.sources.overlap import OutputGuard
from tokenmill.tasks.sources.partition import Partition, RawBatch
from tokenmill.tasks.sources.plan import UNGROUPED_FILES, check_files, check_format_flags, plan_files
from tokenmill.tasks.sources.protocol import IN_MEMORY, find_stream_kind
from tokenmill.tasks.sources.request import ReadRequest
from tokenmill.tasks.sources.spool import placeholder_piece, spool, spool_whole
from tokenmill.tasks.sources.sql.connect import SQLITE_URL, check_url, redact_database_url
from tokenmill.tasks.sources.sql.query import HOLDS_LOCKS, find_server_url, holds_locks
from tokenmill.tasks.sources.streams import OpenStream, column_types, raw_batches
from tokenmill.tasks.user_code.tracebacks import running_user_code

if TYPE_CHECKING:
    from tokenmill.tasks.sources.sql.ranges import OpenTable

NO_KEY = (
    "The table has no primary key, so one connection read all of it, in an order that may differ the next time. "
    "Name a unique column with --key."
)
HASHED_FILES, HASHED_BYTES = 8, 65_536  # how many files a stream's identity looks into, and how far

log = logging.getLogger("tokenmill")

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Source(ABC):
    """An input that can be planned into partitions."""

    spec: RecordSpec
    notes: Sequence[str] = ()  # warnings for the user
    files: Sequence[File] = ()
    path: str = IN_MEMORY.path  # stands for a file's path in receipts and messages, if it has no files

    @abstractmethod
    def partitions(self, size: int, folder: Folder) -> Iterator[Partition]:
        """Partitions of about `size` bytes, made as they are asked for. Temporary files go to `folder`."""

    @property
    def paths(self) -> list[str]:
        """The names by which receipts list its files, or one stand-in name if it has none."""
        return [file.path for file in self.files] or [self.path]

    @property
    def size(self) -> int | None:
        """The total bytes of its files, or None if it is not files."""
        return sum(file.size for file in self.files) if self.files else None

    @property
    def is_spooled(self) -> bool:
        """Whether the driver copies its records to temporary files, as it plans the partitions."""
        return False

    @property
    def needs_schema_sample(self) -> bool:
        """Whether the spec depends on records that only a worker can get, such as those of a user's function."""
        return bool(self.spec.settings.read.keep and self.spec.settings.transform.map)

    def size_up_to(self, most: int) -> int | None:
        """Its bytes, or some number over `most` if it has more. None if only a worker could tell."""
        return self.size


@dataclass(frozen=True, kw_only=True)
class FileSource(Source):
    """Files on a disk or behind URLs."""

    ungrouped: int = UNGROUPED_FILES  # how many files, from the first, get a partition of their own
    unread: frozenset[str] = frozenset()  # the paths of files whose rows are carried over, and so get no partition
    text_datasets: frozenset[str] = frozenset()  # the paths of those whose shards are among the files
    extracted: File | None = None  # a file that is split by copying its pieces to temporary files

    def partitions(self, size: int, folder: Folder) -> Iterator[Partition]:
        """Split the large files, and group the small ones."""
        extracts = {self.extracted.path: folder} if self.extracted else {}
        return plan_files(
            self.files, self.spec.request, size, ungrouped=self.ungrouped, extracts=extracts, unread=self.unread
        )

    @property
    def is_spooled(self) -> bool:
        """Whether the driver copies the pieces of a file that can only be read from its start."""
        return self.extracted is not None

    def open(self, partition: Partition, *, peek: bool = False) -> RecordReader:
        """Read a partition in this process. A file can be read again, so `peek` changes nothing."""
        return RecordReader(partition, self.spec, UNLIMITED)

    def identity(self) -> str:
        """Describe the files for a saved state. Their times are left out, so that a copy is the same input."""
        files, heads = self.files, []
        for file in files[:: len(files) // HASHED_FILES + 1]:
            with storage_errors(file.url), file.open(HASHED_BYTES) as handle:
                heads.append(handle.read(HASHED_BYTES))
        return f"{plural(len(files), 'file')} ({stable_hash([(file.name, file.size) for file in files], heads)[:16]})"


@dataclass(frozen=True, kw_only=True)
class StreamSource(Source):
    """A Python object or a query, which one process reads from start to end."""

    stream: OpenStream

    def partitions(self, size: int, folder: Folder) -> Iterator[Partition]:
        """Spool the records to files, for the workers to read."""
        batches = self.stream.batches()
        if not self.spec.transforms:  # converted batches are cheaper to write and to read
            batches = map(
                partial(convert_batch, self.spec), map(partial(add_source_column, self.spec, self.path), batches)
            )
        return spool(batches, self.path, size, folder)

    @property
    def is_spooled(self) -> bool:
        """A stream always is."""
        return True

    def size_up_to(self, most: int) -> int:
        """Peek at the records until they end, or have more than `most` bytes."""
        size, batches = 0, self.stream.peek()
        while size <= most and (batch := next(batches, None)):
            size += batch_bytes(batch)
        return size

    def open(self, partition: Partition, *, peek: bool = False) -> RecordReader:
        """Read the stream in this process, as the one partition. With `peek`, an iterator loses no record by that."""
        peeks = peek and isinstance(self.stream.data, Iterator)
        return RecordReader(partition, self.spec, UNLIMITED, self.stream.peek() if peeks else self.stream.batches())

    def identity(self) -> str:
        """Describe the object for a saved state."""
        data = self.stream.data
        if self.stream.kind != IN_MEMORY:
            identity = redact_database_url(url) if (url := find_server_url(data)) else getattr(data, "identity", "")
            return f"{self.path} ({stable_hash(identity)[:16]})"
        column = next(iter(data.values())) if isinstance(data, Mapping) else data
        return f"{plural(len(column), 'record')} in memory" if isinstance(column, Sized) else "an iterator"


@dataclass(frozen=True, kw_only=True)
class TableSource(Source):
    """A table with a key on a database server, which the workers read through connections of their own."""

    table: "OpenTable"

    def partitions(self, size: int, folder: Folder) -> Iterator[Partition]:
        """Split the table into ranges of its key."""
        return self.table.partitions(size)


@dataclass(frozen=True, kw_only=True)
class DaskSource(Source):
    """A Dask collection, whose partitions are computed on the workers that read them."""

    bag: Any  # the collection as a Bag

    def partitions(self, size: int, folder: Folder) -> Iterator[Partition]:
        """The bag's own partitions. Their bytes are not known, so each counts as one."""
        return (Partition(index, (placeholder_piece(self.path, 1, (index,)),)) for index in range(self.bag.npartitions))

    @property
    def needs_schema_sample(self) -> bool:
        """Whether the spec depends on the columns, which are not known until a partition is computed."""
        return bool(self.spec.settings.read.keep or self.spec.settings.transform.where)


LocalSource = FileSource | StreamSource  # those that `stream` and `read` can read with no cluster


def open_source(
    data: Any,
    settings: Settings,
    guard: OutputGuard | None,
    warn: Callable[[str], None] = log.warning,
) -> LocalSource:
    """Find the files or start the stream, and check that it has the columns which the settings name."""
    if holds_locks(data, settings.read.query):
        warn(HOLDS_LOCKS)
    is_server = find_server_url(data) is not None
    if is_server or (paths := _as_paths(data)) is None:
        kind = find_stream_kind(data)
        spec = build_record_spec(settings, keeps_empty=kind.keeps_empty)
        check_format_flags(settings.read, (), is_server=is_server)
        stream = OpenStream(kind, data, spec.request)
        return StreamSource(spec=spec.for_input([stream.types]), path=kind.path, stream=stream)
    spec = build_record_spec(settings, keeps_empty=False)
    found = find_files(paths, spec.request, settings.run.storage_option, guard, may_be_empty=settings.run.keep_missing)
    text_datasets = check_inputs_complete(found.files)
    check_format_flags(settings.read, {file.format for file in found.files})
    heads, notes = check_files(found.files, spec.request)
    spec = spec.for_input(heads)
    return FileSource(spec=spec, files=found.files, notes=found.notes + notes, text_datasets=text_datasets)


def open_server_table(url: str, settings: Settings, stack: ExitStack) -> Source:
    """Open a server's table as ranges of its key, for the workers to read. One with no key is a stream."""
    spec = build_record_spec(settings, keeps_empty=False)
    check_format_flags(settings.read, (), is_server=True)
    check_url(url)
    from tokenmill.tasks.sources.sql.ranges import open_table  # it needs SQLAlchemy

    if not (table := open_table(url, spec.request, stack)):
        return replace(open_source(url, settings, None), notes=[NO_KEY])
    if settings.run.dry_run:  # it looks only at the start
        return replace(open_source(url, settings, None), path=table.file.path)
    return TableSource(spec=spec.for_input([table.column_types()]), path=table.file.path, table=table)


def is_dask_collection(data: Any) -> bool:
    """Whether it is a Dask collection, or a list of them. This does not import Dask."""
    items = data if isinstance(data, list | tuple) else [data]
    return bool(items) and all(hasattr(type(item), "__dask_graph__") for item in items)


def _as_paths(data: Any) -> list[str] | None:
    items = data if isinstance(data, list | tuple) else [data]
    if not items:
        raise InputError("There is no input.", "Pass paths, or data such as a frame, a series or an iterator.")
    if not all(isinstance(item, str | os.PathLike) for item in items):
        return None
    paths = [os.fspath(item).removeprefix(SQLITE_URL) for item in items]
    for path in paths:
        is_text = "\0" in path or (
            ("\n" in path or len(path) > 500) and "://" not in path[:20] and not os.path.lexists(path)
        )
        if not path or is_text or (" " in path and "://" not in path and not _is_path_like(path)):
            raise InputError(f"{path!r:.80} is no file.", "A string is a path: pass texts as iter(texts) or a Series.")
    return paths


def _is_path_like(text: str) -> bool:
    return os.path.lexists(text) or "/" in text or "*" in text or bool(os.path.splitext(text)[1][1:].isalnum())


def run_on_bag_items(
    task: Callable[[Partition, TaskMemory, ReportProgress], T],
    request: ReadRequest,
    partition: Partition,
    items: Iterable[Any],
    scratch: Folder,
    memory: TaskMemory,
    report: ReportProgress,
) -> T:
    """Call `task` with a partition that holds these items. They are one partition of the user's Dask collection.

    The records are spooled to `scratch`, a folder on this worker. That gives their hash, by which a rerun recognizes
    them, before any is tokenized, and a partition that is a generator is never in memory whole.
    """

    def reported(batch: RawBatch) -> RawBatch:
        report(0, 0)
        return batch

    [stand_in] = partition.pieces
    batches = map(reported, bag_items_to_batches(partition.index, items, request, partition.limit))
    piece = replace(spool_whole(batches, stand_in.file.path, scratch), keys=stand_in.keys)
    # A bag's progress is counted in partitions, so the task's bytes are left out.
    return task(replace(partition, pieces=(piece,)), memory, lambda _, tokens: report(0, tokens))


def bag_items_to_batches(
    index: int | None, items: Iterable[Any], request: ReadRequest, limit: int | None
) -> Iterator[RawBatch]:
    """The items of a bag's partition as raw batches. It stops once it has `limit` records."""
    name = "a partition" if index is None else f"partition {index}"
    parts = items_to_columns(_compute_bag_items(name, items), request)
    if (first := next(parts, None)) is None:
        return
    request.require_columns(f"{name.capitalize()} of the collection", column_types(first), is_sparse=True)
    for batch in raw_batches(chain([first], parts), request):
        yield replace(batch, unit=f"{name} row")
        if limit and batch.positions[-1] >= limit:
            return


def _compute_bag_items(name: str, items: Iterable[Any]) -> Iterator[Any]:
    """Dask runs a bag's functions only as its items are drawn."""
    with running_user_code(f"Computing {name} of the collection"):
        yield from items
