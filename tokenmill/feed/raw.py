"""Raw input as a stream reads it: with no cluster and no folder, in partitions that can be shared out and shuffled."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple

from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.units import MB
from tokenmill.tasks.config.settings import Settings
from tokenmill.tasks.pipeline.prescan import SchemaSample, infer_schema, prescan_locally, sample_schema
from tokenmill.tasks.pipeline.source import StreamSource, is_dask_collection, open_source
from tokenmill.tasks.pipeline.spec import RecordSpec
from tokenmill.tasks.render.labels import LabelEncoder, LabelsSeen, build_label_encoder
from tokenmill.tasks.sources.in_memory import is_column, is_frame
from tokenmill.tasks.sources.partition import Partition
from tokenmill.tasks.sources.plan import plan_files
from tokenmill.tasks.sources.spool import placeholder_piece

# Small, so that a shuffled block mixes many places. A larger corpus gets larger ones, to bound their list.
PARTITION_BYTES, MOST_PARTITIONS = 2 * MB, 20_000
PARTITIONS_A_SHARE = 8  # with fewer, one more or less is too uneven a share


class StridedPartition(NamedTuple):
    """Every `stride`-th record of a partition."""

    partition: Partition
    offset: int = 0
    stride: int = 1


class RawInput:
    """A stream's input, which can be read again for each pass unless it is an iterator."""

    def __init__(self, data: Any, settings: Settings) -> None:
        # A generator may hold what only its own thread can use, such as a sqlite3 connection.
        self.needs_callers_thread = _is_lazy(data)
        if is_dask_collection(data):
            from tokenmill.flows.runtime.collections import ItemsInOrder, as_bag

            data = ItemsInOrder(as_bag(data))
        self.source = source = open_source(data, settings, None)
        self.size = source.size or 0
        self.labels: LabelEncoder | None = (
            build_label_encoder(settings, LabelsSeen()) if settings.read.classes else None
        )
        self._plan = None if source.files else [Partition(0, (placeholder_piece(source.path),), settings.read.limit)]
        if settings.prescans_labels and isinstance(data, Iterator):
            raise InputError(
                "label= reads the input twice, to find the classes, and an iterator allows once.",
                "Pass a table, or name the classes.",
            )
        if isinstance(source, StreamSource) and not isinstance(data, Iterator):
            source.stream.close()  # each pass opens it anew, in its own thread or process

        def sample(spec: RecordSpec, partition: Partition) -> SchemaSample:
            return sample_schema(replace(source, spec=spec).open(partition, peek=True))

        if source.needs_schema_sample:
            self.source = replace(source, spec=infer_schema(source.spec, self.partitions(), sample)[0])
        if settings.prescans_labels or (settings.read.limit and source.files):
            self._plan, self.labels = prescan_locally(self.source, self.partitions())
            self.size = sum(partition.size for partition in self._plan)

    def partitions(self) -> Iterator[Partition]:
        """The partitions. The first time, they are planned as they are asked for."""
        if self._plan is not None:
            yield from self._plan
            return
        plan, request = [], replace(self.source.spec.request, splits_roughly=True)
        for partition in plan_files(self.source.files, request, max(PARTITION_BYTES, self.size // MOST_PARTITIONS)):
            plan.append(partition)
            yield partition
        self._plan = plan


def _is_lazy(data: Any) -> bool:
    """Whether drawing records from it runs the user's code."""
    is_stored = isinstance(data, str | list | tuple | Mapping) or is_frame(data) or is_column(data)
    return isinstance(data, Iterable) and not is_stored and not is_dask_collection(data)


def take_share(
    partitions: Iterable[StridedPartition], share: int, shares: int, size: float
) -> Iterator[StridedPartition]:
    """One of several even shares: whole partitions if there are enough, and else some records of each."""
    partitions = iter(partitions)
    if shares == 1:
        return partitions
    first = list(islice(partitions, PARTITIONS_A_SHARE * shares))
    are_small = all(one.partition.size / one.stride <= size / shares / 4 for one in first)
    if len(first) == PARTITIONS_A_SHARE * shares and are_small:
        return islice(chain(first, partitions), share, None, shares)
    return (
        StridedPartition(partition, offset + share * stride, stride * shares)
        for partition, offset, stride in chain(first, partitions)
    )
