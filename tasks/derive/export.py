"""Write shards in another tool's format. A trainer's is the ids back to back, and most have an index beside them."""

import base64
import gzip
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import orjson
import pyarrow as pa

from tokenmill.tasks.common.arrays import Ints, cell_sizes, lengths_to_offsets, split_by_weight, tokens_from_arrow
from tokenmill.tasks.common.digest import stable_hash
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.memory import ReportProgress, TaskMemory
from tokenmill.tasks.common.units import KiB
from tokenmill.tasks.dataset.lineage import LINEAGE, Lineage
from tokenmill.tasks.dataset.parts import HashingSink, new_sink
from tokenmill.tasks.dataset.receipts import Receipt
from tokenmill.tasks.dataset.shards import Shard, ShardEntry, shard_name
from tokenmill.tasks.derive.spec import DeriveSpec, ShardRange, WrittenShards
from tokenmill.tasks.shape.columns import DOCUMENT_LENGTHS, IGNORED_LABEL, INPUT_IDS, LABELS, Objective

MEGATRON_MAGIC, MEGATRON_VERSION, MEGATRON_CODES = b"MMIDIDX\0\0", 1, {"<u2": 8, "<i4": 4}
LLMC_MAGIC_AND_VERSION, LLMC_HEADER_INTS = {"<u2": (20240520, 1), "<u4": (20240801, 7)}, 256
# The least tokens in a file, unless it is the only one. megatron-core fails if a split of a file is empty, and llm.c
# if a file has less than a batch.
FILE_TOKENS, FILE_ROWS = {"megatron": 10**9, "llmc": 10**8}, 1000
MOST_SHARDS = 10_000  # end a file however small they are, since a task is sent the list of its shards
INDEXED_ROWS = 2**18  # at a time
JSON_BYTES, TEXT_COST, ID_COST = 256 * KiB, 10, 30  # of rows at a time, and what a byte of them costs in Python


@dataclass(frozen=True)
class ExportFormat:
    """The format to export to, and what it needs to know of the tokenizer."""

    format: str
    vocab_size: int
    tokenizer_name: str

    @property
    def dtype(self) -> str:
        """The NumPy type in which that format stores the ids of this vocabulary."""
        if self.format == "megatron":
            return "<u2" if self.vocab_size < 65_500 else "<i4"
        if self.format == "olmo" and self.vocab_size <= 256:
            return "u1"
        return "<u2" if self.vocab_size <= 65_536 else "<u4"


def plan_export_files(format: str, shards: Iterable[ShardEntry]) -> Iterator[ShardRange]:
    """The shards of each file, or of each set of files that belong together.

    Shards that are added at the end change only the last. That is never small, as what is left joins it.
    """
    if format == "nanogpt":  # it reads one file
        yield from (_make_shard_range(0, listed) for listed in [list(shards)] if listed)
        return
    if format not in FILE_TOKENS:
        yield from (_make_shard_range(index, [shard]) for index, shard in enumerate(shards))
        return
    index = tokens = rows = 0
    last: list[ShardEntry] = []
    waiting: list[ShardEntry] = []
    for shard in shards:
        waiting.append(shard)
        tokens += shard["tokens"]
        rows += shard["rows"]
        if (tokens >= FILE_TOKENS[format] and rows >= FILE_ROWS) or len(waiting) == MOST_SHARDS:
            if last:
                yield _make_shard_range(index, last)
                index += 1
            last, waiting = waiting, []
            tokens = rows = 0
    if last or waiting:
        yield _make_shard_range(index, last + waiting)


def _make_shard_range(index: int, shards: Sequence[ShardEntry]) -> ShardRange:
    return ShardRange(index, tuple(shards), sum(shard["bytes"] for shard in shards))


def export_shards(
    spec: DeriveSpec, target: ExportFormat, partition: ShardRange, memory: TaskMemory, report: ReportProgress
) -> Receipt:
    """The task of `export`: write some shards in the target's format."""
    export, key = _Export(spec, target, partition, memory, report), spec.receipt_key(partition)
    if not export.tokens and target.format != "jsonl":  # no trainer can map an empty file
        return spec.receipt(key, partition.size, WrittenShards([]), export.rows, skipped={"empty": export.rows})
    files = WRITERS[target.format](export)
    files[0]["rows"], files[0]["tokens"] = export.rows, export.tokens
    return spec.receipt(key, partition.size, WrittenShards(files))


@dataclass(frozen=True)
class _Export:
    """One task's shards, and the ways to read them and to write a file."""

    spec: DeriveSpec
    target: ExportFormat
    partition: ShardRange
    memory: TaskMemory
    report: ReportProgress

    @property
    def rows(self) -> int:
        return sum(shard["rows"] for shard in self.partition.shards)

    @property
    def tokens(self) -> int:
        return sum(shard["tokens"] for shard in self.partition.shards)

    def read(self, columns: Sequence[str], *, with_lineage: bool = False) -> Iterator[pa.RecordBatch]:
        """Some columns, a row group at a time."""
        source, done_bytes = self.spec.source if with_lineage else self.spec.source.without_lineage(), 0

        def report_shard(shard_bytes: int, tokens: int) -> None:
            self.report(done_bytes + shard_bytes, tokens)

        for shard in self.partition.shards:
            yield from source.groups(shard, self.memory, report_shard, columns)
            done_bytes += shard["bytes"]

    def read_ids(self, lengths: HashingSink | None = None) -> Iterator[Ints]:
        """The ids in the target's type. The length of each row is written to `lengths`."""

        def ids_in(rows: pa.RecordBatch) -> Ints:
            tokens = tokens_from_arrow(rows[INPUT_IDS.name])
            if lengths:
                lengths.write(tokens.lengths.astype("<i4").data)
            return np.asarray(tokens.ids, self.target.dtype)

        return map(ids_in, self.read([INPUT_IDS.name]))

    def write(self, suffix: str, *streams: Iterable[Ints | bytes]) -> Shard:
        """Write a file from some streams of blocks. All the files of a task have one stem."""
        with new_sink(self.spec.output) as sink:
            for stream in streams:
                for block in stream:
                    sink.write(block if isinstance(block, bytes) else block.data)
                    del block  # it may be one long row, and the next may be another
        file = Shard(rows=0, tokens=0, bytes=sink.size, sha256=sink.digest.hexdigest(), ending=self._stem + suffix)
        sink.draft.publish(shard_name(self.partition.index, 0, file))
        return file

    @property
    def _stem(self) -> str:
        """Name the files by their content. Formats that share the suffix `.bin` with Megatron's add their settings."""
        if self.target.format not in ("megatron", "datatrove"):
            return self.spec.receipt_key(self.partition)[:16]
        checksums = [shard["sha256"] for shard in self.partition.shards]
        return (checksums[0] if len(checksums) == 1 else stable_hash(checksums))[:16]


def _write_with_index(
    suffix: str, write_index: Callable[[_Export, Callable[[], Iterator[Ints]]], list[Shard]], export: _Export
) -> list[Shard]:
    """Write the ids and then their index. The rows' lengths wait on disk, since they may not fit in memory."""
    with new_sink(export.spec.output) as spool:
        ids = export.write(suffix, export.read_ids(spool))

    def read_lengths() -> Iterator[Ints]:
        with spool.draft.read_back() as handle:
            while block := handle.read(4 * INDEXED_ROWS):
                export.report(export.partition.size, 0)
                yield np.frombuffer(block, "<i4")

    files = [ids, *write_index(export, read_lengths)]
    spool.draft.discard()
    return files


def _write_megatron_index(export: _Export, read_lengths: Callable[[], Iterator[Ints]]) -> list[Shard]:
    """Each row is a document of one sequence."""
    dtype, rows = export.target.dtype, export.rows
    header = MEGATRON_MAGIC + struct.pack("<QBQQ", MEGATRON_VERSION, MEGATRON_CODES[dtype], rows, rows + 1)
    pointers = (bounds[:-1] * np.dtype(dtype).itemsize for bounds in _accumulate_offsets(read_lengths()))
    documents = (bounds[1:] for bounds in _accumulate_offsets(map(np.ones_like, read_lengths())))
    return [export.write(".idx", [header], read_lengths(), pointers, [bytes(8)], documents)]


def _write_datatrove_index(export: _Export, read_lengths: Callable[[], Iterator[Ints]]) -> list[Shard]:
    target, tokens = export.target, export.tokens
    metadata = f"{target.tokenizer_name}|{np.dtype(target.dtype).itemsize}\n{tokens}\n{_format_si(tokens)}T"
    ends = (bounds[1:] for bounds in _accumulate_offsets(read_lengths()))
    return [export.write(".ds.index", ends), export.write(".ds.metadata", [metadata.encode()])]


def _accumulate_offsets(lengths: Iterable[Ints]) -> Iterator[Ints]:
    start = 0
    for part in lengths:
        yield (bounds := (start + lengths_to_offsets(part)).astype("<i8"))
        start = bounds[-1]


def _format_si(count: int) -> str:
    """Format a count to three digits, as in "1.23 M"."""
    power = (len(str(count)) - 1) // 3
    return f"{count / 1000**power:.{2 - (len(str(count)) - 1) % 3}f} {['', 'k', 'M', 'G', 'T'][power]}"


def _write_nanogpt(export: _Export) -> list[Shard]:
    return [export.write(".bin", export.read_ids())]


def _write_llmc(export: _Export) -> list[Shard]:
    if export.tokens >= 2**31:
        raise InputError(
            f"{export.partition} has {export.tokens:,} tokens, and a file of llm.c holds under 2**31.",
            "Pack the dataset with a smaller --partition-size first.",
        )
    header = np.zeros(LLMC_HEADER_INTS, "<i4")
    header[:3] = *LLMC_MAGIC_AND_VERSION[export.target.dtype], export.tokens
    return [export.write(".bin", [header], export.read_ids())]


def _write_olmo(export: _Export) -> list[Shard]:
    files = [export.write(".npy", export.read_ids()), export.write(".csv.gz", _list_olmo_documents(export))]
    if export.spec.source.objective is Objective.MASKED:
        labels = (tokens_from_arrow(rows[LABELS.name]).ids for rows in export.read([LABELS.name]))
        files.append(export.write(".mask", ((values != IGNORED_LABEL).view(np.uint8) for values in labels)))
    return files


def _list_olmo_documents(export: _Export) -> Iterator[bytes]:
    """Each document's start and end, its record's id if that is known, and the shard and the row that have it."""
    is_packed, [shard] = export.spec.source.is_packed, export.partition.shards
    start = first_row = 0
    for rows in export.read([DOCUMENT_LENGTHS.name if is_packed else INPUT_IDS.name], with_lineage=True):
        cells = tokens_from_arrow(rows.column(0))
        bounds = start + lengths_to_offsets(cells.ids if is_packed else cells.lengths)
        numbers = first_row + np.repeat(np.arange(len(rows)), cells.lengths if is_packed else 1)
        has_ids = LINEAGE.name in rows.schema.names
        ids = Lineage.from_arrow(rows[LINEAGE.name]).entries["id"] if has_ids else np.zeros(len(numbers), np.uint64)
        for at in range(0, len(numbers), INDEXED_ROWS // 8):
            columns = (
                values[at : at + INDEXED_ROWS // 8].tolist() for values in (bounds[:-1], bounds[1:], ids, numbers)
            )
            lines = (
                f"{first},{end},{record:016x},{shard['sha256'][:16]},{row}\n"
                for first, end, record, row in zip(*columns, strict=True)
                if end > first
            )
            yield gzip.compress("".join(lines).encode(), 6, mtime=0)
        start, first_row = bounds[-1], first_row + len(rows)


def _write_jsonl(export: _Export) -> list[Shard]:
    cost = TEXT_COST if export.spec.source.is_text else ID_COST

    def encode(rows: pa.RecordBatch) -> Iterator[bytes]:
        sizes = sum(map(cell_sizes, rows.columns), np.full(len(rows), 32))
        for start, end in split_by_weight(sizes, JSON_BYTES):
            export.memory.require(int(sizes[start:end].sum()) * cost, "a long row as JSON")
            records = rows[start:end].to_pylist()
            yield b"".join(orjson.dumps(record, _to_json, orjson.OPT_APPEND_NEWLINE) for record in records)

    return [
        export.write(
            ".jsonl", (block for rows in export.read(export.spec.source.schema.names) for block in encode(rows))
        )
    ]


def _to_json(value: object) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


WRITERS: dict[str, Callable[[_Export], list[Shard]]] = {
    "jsonl": _write_jsonl,
    "megatron": partial(_write_with_index, ".bin", _write_megatron_index),
    "datatrove": partial(_write_with_index, ".ds", _write_datatrove_index),
    "nanogpt": _write_nanogpt,
    "llmc": _write_llmc,
    "olmo": _write_olmo,
}
