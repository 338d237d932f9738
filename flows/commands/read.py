"""Dask collections that we hand to the user: the records of any input, and the rows of a dataset."""

import logging
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

from dask.bag import Bag, from_sequence

from tokenmill.flows.runtime.collections import open_collection
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.memory import UNLIMITED
from tokenmill.tasks.common.units import plural
from tokenmill.tasks.config.settings import Settings
from tokenmill.tasks.dataset.stored import RowGroup, StoredDataset
from tokenmill.tasks.pipeline.prescan import prescan_locally
from tokenmill.tasks.pipeline.reader import RecordReader, require_column
from tokenmill.tasks.pipeline.source import FileSource, bag_items_to_batches, is_dask_collection, open_source
from tokenmill.tasks.pipeline.spec import RecordSpec
from tokenmill.tasks.sources.fingerprints import checking_unchanged
from tokenmill.tasks.sources.partition import Partition, RawBatch
from tokenmill.tasks.sources.plan import plan_files
from tokenmill.tasks.sources.protocol import IN_MEMORY, StreamKind
from tokenmill.tasks.sources.request import missing_column_error
from tokenmill.tasks.sources.spool import placeholder_piece
from tokenmill.tasks.sources.streams import OpenStream, column_types
from tokenmill.tasks.transform.map import as_lists

if TYPE_CHECKING:
    from dask.dataframe import DataFrame

Record = dict[str, Any]

log = logging.getLogger("tokenmill")


def bag_of_records(data: Any, settings: Settings) -> Bag:
    """An input as a bag of dicts. A partition is a generator, which stays one while Dask can fuse what follows."""
    if is_dask_collection(data):
        if settings.read.limit:
            raise InputError("read() takes no limit= for a Dask collection.", "Use its own take() or head().")
        collection = open_collection(data, settings)
        return _flatten(collection.bag.map_partitions(partial(_records_of_items, collection.spec)))
    source = open_source(data, settings, None)
    _check_conditions(source.spec, source.paths[0])
    for note in source.notes:
        log.warning(note)
    spec = source.spec
    if isinstance(source, FileSource):
        partitions = plan_files(source.files, spec.request, settings.run.partition_size)
        planned = prescan_locally(source, partitions)[0] if settings.read.limit else partitions
        return _flatten(from_sequence(planned, partition_size=1).map(partial(_records_of_files, spec)))
    if source.stream.kind is IN_MEMORY:
        parts = _within_limit(source.stream.batches(), settings.read.limit)
        return _flatten(from_sequence(parts, partition_size=1).map(partial(_records_of_batch, spec)))
    return _flatten(from_sequence([data]).map(partial(_records_of_stream, spec, source.stream.kind)))


def bag_of_rows(dataset: StoredDataset, groups: Iterable[RowGroup]) -> Bag:
    """A dataset as a bag of dicts, with a partition for each row group."""
    return _flatten(from_sequence(groups, partition_size=1).map(partial(_read_row_dicts, dataset)))


def frame_of_rows(dataset: StoredDataset, urls: list[str]) -> "DataFrame":
    """A dataset as a Dask DataFrame, with a partition for each of these shards."""
    from dask.dataframe import read_parquet

    options = dict(dataset.folder.options) or None
    # A folder such as lang=en above the dataset would otherwise become a column.
    frame: DataFrame = read_parquet(
        urls, storage_options=options, split_row_groups=False, dataset={"partitioning": None}
    )
    return frame


def _flatten(bag: Bag) -> Bag:
    flat: Bag = bag.flatten()
    return flat


def _read_row_dicts(dataset: StoredDataset, group: RowGroup) -> list[Record]:
    rows: list[Record] = dataset.read(group).to_pylist()
    return rows


def _check_conditions(spec: RecordSpec, place: str) -> None:
    """With all columns wanted, the source has not checked for any, and a misspelt one would filter out everything."""
    if spec.input_columns and spec.missing_columns and not spec.function_names:
        raise missing_column_error(place, spec.missing_columns[0], "--where", spec.input_columns)


def _within_limit(batches: Iterable[RawBatch], limit: int | None) -> Iterator[RawBatch]:
    for batch in batches:
        if limit and batch.positions[-1] >= limit:
            yield batch.slice(0, limit - batch.positions[0] + 1)
            return
        yield batch


def _records_of_files(spec: RecordSpec, partition: Partition) -> Iterator[Record]:
    with checking_unchanged(partition):
        yield from _read_record_dicts(RecordReader(partition, spec, UNLIMITED))


def _records_of_batch(spec: RecordSpec, batch: RawBatch) -> Iterator[Record]:
    return _records_of_batches(spec, IN_MEMORY, iter([batch]))


def _records_of_stream(spec: RecordSpec, kind: StreamKind, data: Any) -> Iterator[Record]:
    return _records_of_batches(spec, kind, OpenStream(kind, data, spec.request).batches())


def _records_of_items(spec: RecordSpec, items: Iterable[Any]) -> list[Iterator[Record]]:
    batches = bag_items_to_batches(None, items, spec.request, None)
    if (first := next(batches, None)) is None:
        return []
    spec = spec.for_input([column_types(first.columns)])
    _check_conditions(spec, "A partition of the collection")
    return [_records_of_batches(spec, IN_MEMORY, chain([first], batches))]


def _records_of_batches(spec: RecordSpec, kind: StreamKind, batches: Iterator[RawBatch]) -> Iterator[Record]:
    partition = Partition(0, (placeholder_piece(kind.path),), spec.settings.read.limit)
    return _read_record_dicts(RecordReader(partition, spec, UNLIMITED, batches))


def _read_record_dicts(reader: RecordReader) -> Iterator[Record]:
    spec = reader.spec
    chosen = [*spec.request.text_columns, *spec.settings.read.keep] if spec.settings.read.names_columns else None
    for batch in reader.transformed():
        if not batch.size:
            continue
        columns = as_lists({name: require_column(spec, batch, name) for name in chosen} if chosen else batch.columns)
        texts = spec.request.text_columns if chosen else columns
        for values in zip(*columns.values(), strict=True):
            record = dict(zip(columns, values, strict=True))
            if not spec.request.skip_empty or any(record[name] not in (None, "") for name in texts):
                yield record
    if bad := reader.bad_records:
        first = f"{bad[0]['file']}, {bad[0]['position']}: {bad[0]['reason']}"
        log.warning(f"Skipped {plural(len(bad), 'bad record')} in {reader.partition}. The first is at {first}.")
