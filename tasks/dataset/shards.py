"""Write a partition's rows as Parquet shards.

A shard's name is its place in the input and the start of its checksum. So sorted names give input order, a name
never stands for two contents, and a shard can be found again when new inputs have moved its place.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any, Literal, NotRequired, TypedDict, cast

import pyarrow as pa

from tokenmill.tasks.common.units import MiB
from tokenmill.tasks.dataset.lineage import LINEAGE, LINEAGE_COST, LINEAGE_SUFFIX, LineageWriter
from tokenmill.tasks.dataset.parquet_file import (
    NO_PAGES,
    SplicedParquetWriter,
    StoredPages,
    StoredRows,
    id_page_writers,
    long_columns,
    write_long_row,
)
from tokenmill.tasks.dataset.parts import HashingSink, Part, new_sink, part_path
from tokenmill.tasks.io.folder import Folder

ROW_GROUP_BYTES = 4 * MiB  # in memory; small, so that a loader can hold many at once
MOST_ROW_GROUPS = 1000  # in a shard. Padding compresses to almost nothing, but the footer is in memory until the end.
MOST_HELD_BATCHES = 500  # each costs some KB, however few rows it has
TRIM_EVERY_GROUPS = 8

SHARD_SUFFIXES = r"parquet|bin|idx|ds|ds\.index|ds\.metadata|jsonl|npy|csv\.gz|mask"  # the others are of exports
SHARD_NAME = re.compile(rf"part-\d{{7,}}-\d{{5,}}-([0-9a-f]{{16}}\.(?:{SHARD_SUFFIXES}))")
# Two columns of batches go to parts, and not to the shard. So does LINEAGE.
RECORD = ".record"  # the hash of each row's text, which `split` goes by
CONTINUES = ".continues"  # whether a row is a further window of the record before it, which `dedup` goes by
RECORDS_SUFFIX = ".records"  # of those parts
WriteGroup = Callable[[pa.Table, StoredPages], None]
PartKey = Literal["records", "windows"]
HIDDEN_COLUMNS: dict[PartKey, pa.Field] = {
    "records": pa.field(RECORD, pa.uint32()),
    "windows": pa.field(CONTINUES, pa.uint8()),
}


class Shard(TypedDict):
    """A shard as a receipt lists it. It has no name, since that depends on its place in the dataset."""

    rows: int
    tokens: int
    bytes: int
    sha256: str
    row_groups: NotRequired[list[tuple[int, int]]]  # the rows of each, and its bytes in memory
    group_tokens: NotRequired[list[int]]  # the tokens of each row group
    records: NotRequired[Part]  # the column RECORD
    windows: NotRequired[Part]  # the column CONTINUES
    lineage: NotRequired[Part]  # the column LINEAGE
    continues: NotRequired[bool]  # its first row is a window of a record that the shard before it begins
    ending: NotRequired[str]  # for an export, whose files share a stem


class ShardEntry(Shard):
    """A shard as the manifest lists it."""

    name: str
    first_file: NotRequired[int]  # is added to the numbers of the files in its lineage


def hidden_parts(shard: Shard) -> list[Part]:
    """The parts that hold a shard's hidden columns."""
    parts = [shard[key] for key in HIDDEN_COLUMNS if key in shard]
    return [*parts, shard["lineage"]] if "lineage" in shard else parts


def identify_lineage(shard: ShardEntry) -> list[object]:
    """All that decides a shard's lineage, for the key of a receipt."""
    return [shard.get("lineage"), shard.get("first_file")]


def estimate_lineage_bytes(shards: Iterable[Shard]) -> int:
    """The memory for the lineage of one row group, which counts only if the records are very short."""
    most = 0
    for shard in (shard for shard in shards if "lineage" in shard):
        # A packed row has many entries. Each takes at least the bytes of its id in the part.
        groups = shard["row_groups"]
        entries = max(shard["rows"], shard["lineage"]["bytes"] // 8) * max(rows for rows, _ in groups) // shard["rows"]
        most = max(most, entries)
    return most * LINEAGE_COST


def have_lineage(shards: Iterable[Shard]) -> bool:
    """Whether all the rows of these shards have lineage."""
    return all("lineage" in shard for shard in shards if shard["rows"])


def content_suffix(shard: Shard) -> str:
    """The part of a shard's name that does not depend on its place."""
    return shard.get("ending") or f"{shard['sha256'][:16]}.parquet"


def shard_name(partition: int, number: int, shard: Shard) -> str:
    """The file name of a partition's shard with this number."""
    return f"part-{partition:07d}-{0 if 'ending' in shard else number:05d}-{content_suffix(shard)}"


def name_shard(partition: int, number: int, shard: Shard) -> ShardEntry:
    """The manifest's entry for a partition's shard with this number."""
    return cast(ShardEntry, {"name": shard_name(partition, number, shard), **shard})


def write_shards(
    folder: Folder, partition: int, schema: pa.Schema, batches: Iterable[tuple[pa.RecordBatch, int]], shard_bytes: int
) -> list[Shard]:
    """Write a partition's batches as Parquet shards, and return those. Each batch comes with its count of tokens."""
    with ExitStack() as stack:
        writer = ShardWriter(folder, partition, schema, shard_bytes, stack)
        for batch, tokens in batches:
            writer.add(StoredRows(batch), tokens)
            del batch  # it may be one long row, and the next may be another
        writer.finish()
    return writer.shards


def write_empty_shard(folder: Folder, schema: pa.Schema) -> ShardEntry:
    """Write a shard with no rows, so that readers of an empty dataset find its columns. Returns its manifest entry."""
    with ExitStack() as stack:
        writer = ShardWriter(folder, 0, schema, 0, stack)
        writer.begin()
        writer.finish()
    return name_shard(0, 0, writer.shards[0])


class ShardWriter:
    """Writes one partition's shards. A shard ends once it has `shard_bytes`, and no rows give no shard.

    If the task fails, `stack` closes the open files.
    """

    def __init__(self, folder: Folder, partition: int, schema: pa.Schema, shard_bytes: int, stack: ExitStack) -> None:
        self._folder, self._partition, self._schema, self._shard_bytes = folder, partition, schema, shard_bytes
        self._stack = stack.enter_context(ExitStack())
        self._open: tuple[HashingSink, WriteGroup] | None = None
        self._held: list[pa.RecordBatch] = []
        self._held_bytes = self._tokens = 0
        self._groups: list[tuple[int, int]] = []
        self._group_tokens: list[int] = []
        self._hidden: dict[PartKey, HashingSink] = {}
        self._lineage: LineageWriter | None = None
        self._continues = False
        self.shards: list[Shard] = []

    def add(self, stored: StoredRows, tokens: int) -> None:
        """Add the next rows. If they are enough for a row group they become one, with their pages as they are."""
        batch, pages = stored
        is_group = any(pages.values()) and batch.nbytes >= ROW_GROUP_BYTES // 2
        if is_long := len(batch) == 1 and long_columns(pa.Table.from_batches([batch])):
            self.finish()
        elif is_group and self._held:
            self._end_group()
        batch = self._without_hidden(batch)
        if is_long:
            sink, self._groups, self._group_tokens = self._new_sink(), [(1, batch.nbytes)], [tokens]
            write_long_row(sink.write, pa.Table.from_batches([batch], self._schema), pages)
            self._publish(sink)
            return
        self._held.append(batch)
        self._held_bytes += batch.nbytes
        self._tokens += tokens
        if is_group or self._held_bytes >= ROW_GROUP_BYTES:
            self._end_group(pages if is_group else NO_PAGES)
        elif len(self._held) == MOST_HELD_BATCHES:
            self._held = [pa.concat_batches(self._held)]

    def begin(self) -> tuple[HashingSink, WriteGroup]:
        """Open a shard, unless one is open."""
        if not self._open:
            sink = self._new_sink()
            self._open = sink, self._stack.enter_context(_parquet_file(sink, self._schema))
        return self._open

    def finish(self) -> None:
        """Write the rows that are held, and end the open shard."""
        if self._held:
            self._write_group()
        if self._open:
            self._publish(self._open[0])

    def _without_hidden(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Write the batch's hidden columns to their parts, and return the others."""
        if LINEAGE.name in batch.schema.names:
            self._lineage = self._lineage or self._stack.enter_context(closing(LineageWriter(self._new_sink())))
            self._lineage.add(batch)
            batch = batch.drop_columns(LINEAGE.name)
        for key, field in HIDDEN_COLUMNS.items():
            if field.name not in batch.schema.names:
                continue
            values = batch[field.name].to_numpy()
            if key not in self._hidden:
                self._hidden[key] = self._new_sink()
                self._continues |= field.name == CONTINUES and bool(values[0])
            self._hidden[key].write(values.data)
            batch = batch.drop_columns(field.name)
        return batch

    def _new_sink(self) -> HashingSink:
        return self._stack.enter_context(new_sink(self._folder))

    def _end_group(self, pages: StoredPages = NO_PAGES) -> None:
        sink = self._write_group(pages)
        if sink.size >= self._shard_bytes or len(self._groups) == MOST_ROW_GROUPS:
            self.finish()

    def _write_group(self, pages: StoredPages = NO_PAGES) -> HashingSink:
        sink, write_group = self.begin()
        table = pa.Table.from_batches(self._held, self._schema)
        self._group_tokens.append(self._tokens)
        self._held, self._held_bytes, self._tokens = [], 0, 0
        write_group(table, pages)
        if self._lineage:
            self._lineage.flush()  # so that a reader of this group reads the entries of no other
        self._groups.append((len(table), table.nbytes))
        if len(self._groups) % TRIM_EVERY_GROUPS == 0:
            # Each group's metadata pins the freed buffers around it in the heap, so the process would grow with each.
            pa.default_memory_pool().release_unused()
        return sink

    def _publish(self, sink: HashingSink) -> None:
        if self._lineage:
            self._lineage.flush()
        self._stack.close()
        shard = Shard(
            rows=sum(rows for rows, _ in self._groups),
            tokens=sum(self._group_tokens),
            bytes=sink.size,
            sha256=sink.digest.hexdigest(),
        )
        shard["row_groups"] = self._groups
        shard["group_tokens"] = self._group_tokens
        drafts = []
        for key, hidden in self._hidden.items():
            shard[key] = hidden.as_part(RECORDS_SUFFIX)
            drafts.append((hidden.draft, part_path(shard[key])))
        if self._lineage:
            shard["lineage"] = self._lineage.sink.as_part(LINEAGE_SUFFIX)
            drafts.append((self._lineage.sink.draft, part_path(shard["lineage"])))
        if self._continues:
            shard["continues"] = True
        self._folder.publish_all([*drafts, (sink.draft, shard_name(self._partition, len(self.shards), shard))])
        self.shards.append(shard)
        self._open, self._groups, self._group_tokens = None, [], []
        self._hidden, self._lineage, self._continues = {}, None, False


@contextmanager
def _parquet_file(sink: HashingSink, schema: pa.Schema) -> Iterator[WriteGroup]:
    file = SplicedParquetWriter(sink.write, schema, parquet_options(schema))
    yield lambda table, pages: file.add_group(table, id_page_writers(table, pages))
    file.close()


def parquet_options(schema: pa.Schema) -> dict[str, Any]:
    """The keywords with which pyarrow writes a shard that has these columns."""
    lists = {f"{field.name}.list.element": field.type.value_type for field in schema if pa.types.is_list(field.type)}
    masks = [path for path, kind in lists.items() if kind == pa.int8()]
    options = {"compression": "zstd", "compression_level": 1, "use_dictionary": masks, "write_statistics": False}
    return options | {"data_page_version": "1.0"}  # fastparquet cannot read lists from pages of version 2
