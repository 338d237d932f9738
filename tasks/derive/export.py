"""Write shards in Megatron's or datatrove's format. Both are the ids back to back, and an index beside them."""

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from tokenmill.tasks.common.arrays import Ints, lengths_to_offsets, tokens_from_arrow
from tokenmill.tasks.common.digest import stable_hash
from tokenmill.tasks.common.memory import ReportProgress, TaskMemory
from tokenmill.tasks.dataset.parts import HashingSink, new_sink
from tokenmill.tasks.dataset.receipts import Receipt
from tokenmill.tasks.dataset.shards import Shard, ShardEntry, shard_name
from tokenmill.tasks.dataset.stored import StoredDataset
from tokenmill.tasks.derive.spec import DeriveSpec, ShardRange, WrittenShards
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.shape.columns import INPUT_IDS

MEGATRON_MAGIC, MEGATRON_VERSION, MEGATRON_CODES = b"MMIDIDX\0\0", 1, {"<u2": 8, "<i4": 4}
PAIR_TOKENS, PAIR_ROWS = 10**9, 1000  # the least for one pair of Megatron's files, unless it is the only one
MOST_SHARDS = 10_000  # end a pair however small they are, since a task is sent the list of its shards
INDEXED_ROWS = 2**18  # at a time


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
        return "<u2" if self.vocab_size <= 65_536 else "<u4"


def plan_megatron_pairs(shards: Iterable[ShardEntry]) -> Iterator[ShardRange]:
    """The shards of each pair of Megatron's files. Shards that are added at the end change only the last pair.

    megatron-core splits each pair by itself, and fails if a split of one is empty. So no pair is small: what is left at
    the end joins the last.
    """
    index = tokens = rows = 0
    last: list[ShardEntry] = []
    waiting: list[ShardEntry] = []
    for shard in shards:
        waiting.append(shard)
        tokens += shard["tokens"]
        rows += shard["rows"]
        if (tokens >= PAIR_TOKENS and rows >= PAIR_ROWS) or len(waiting) == MOST_SHARDS:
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
    """The task of `export`: write some shards' ids and their index in the target's format."""
    rows = sum(shard["rows"] for shard in partition.shards)
    tokens = sum(shard["tokens"] for shard in partition.shards)
    if not tokens:  # neither tool can map an empty file
        return spec.receipt(
            spec.receipt_key(partition), partition.size, WrittenShards([]), rows, skipped={"empty": rows}
        )

    write = partial(_write_file, spec.output, partition)
    # The index takes the lengths twice, and there may be more of them than memory holds.
    with new_sink(spec.output) as spool:
        ids = _read_ids(spec.source, partition, spool, memory, report)
        converted = map(partial(np.asarray, dtype=target.dtype), ids)
        files = [write(".bin" if target.format == "megatron" else ".ds", converted)]

    def lengths() -> Iterator[Ints]:
        with spec.output.reading(spool.name) as handle:
            while block := handle.read(4 * INDEXED_ROWS):
                report(partition.size, 0)
                yield np.frombuffer(block, "<i4")

    if target.format == "megatron":
        files.append(write(".idx", _build_megatron_index(lengths, rows, target.dtype)))
    else:
        metadata = f"{target.tokenizer_name}|{np.dtype(target.dtype).itemsize}\n{tokens}\n{_format_si(tokens)}T"
        files.append(write(".ds.index", (bounds[1:] for bounds in _accumulate_offsets(lengths()))))
        files.append(write(".ds.metadata", [metadata.encode()]))
    spec.output.remove(spool.name)
    files[0]["rows"], files[0]["tokens"] = rows, tokens
    return spec.receipt(spec.receipt_key(partition), partition.size, WrittenShards(files))


def _read_ids(
    source: StoredDataset, partition: ShardRange, lengths: HashingSink, memory: TaskMemory, report: ReportProgress
) -> Iterator[Ints]:
    """The ids, a row group at a time. The length of each row is written to `lengths`."""
    done_bytes = 0

    def report_shard(shard_bytes: int, tokens: int) -> None:
        report(done_bytes + shard_bytes, tokens)

    def ids_in(rows: pa.RecordBatch) -> Ints:
        tokens = tokens_from_arrow(rows[INPUT_IDS.name])
        lengths.write(tokens.lengths.astype("<i4").data)
        return tokens.ids

    for shard in partition.shards:
        yield from map(ids_in, source.without_lineage().groups(shard, memory, report_shard, [INPUT_IDS.name]))
        done_bytes += shard["bytes"]


def _write_file(output: Folder, partition: ShardRange, suffix: str, blocks: Iterable[Ints | bytes]) -> Shard:
    with new_sink(output) as sink:
        for block in blocks:
            sink.write(block if isinstance(block, bytes) else block.data)
            del block  # it may be one long row, and the next may be another
    checksums = [shard["sha256"] for shard in partition.shards]
    stem = checksums[0] if len(checksums) == 1 else stable_hash(checksums)
    file = Shard(rows=0, tokens=0, bytes=sink.size, sha256=sink.digest.hexdigest(), ending=stem[:16] + suffix)
    output.move(sink.name, shard_name(partition.index, 0, file))
    return file


def _accumulate_offsets(lengths: Iterable[Ints]) -> Iterator[Ints]:
    start = 0
    for part in lengths:
        yield (bounds := (start + lengths_to_offsets(part)).astype("<i8"))
        start = bounds[-1]


def _build_megatron_index(lengths: Callable[[], Iterator[Ints]], count: int, dtype: str) -> Iterator[Ints | bytes]:
    """Yield the blocks of Megatron's `.idx` file, in which each row is a document of one sequence."""
    yield MEGATRON_MAGIC + struct.pack("<QBQQ", MEGATRON_VERSION, MEGATRON_CODES[dtype], count, count + 1)
    yield from lengths()
    yield from (bounds[:-1] * np.dtype(dtype).itemsize for bounds in _accumulate_offsets(lengths()))
    yield bytes(8)
    yield from (bounds[1:] for bounds in _accumulate_offsets(map(np.ones_like, lengths())))


def _format_si(count: int) -> str:
    """Format a count to three digits, as in "1.23 M"."""
    power = (len(str(count)) - 1) // 3
    return f"{count / 1000**power:.{2 - (len(str(count)) - 1) % 3}f} {['', 'k', 'M', 'G', 'T'][power]}"
