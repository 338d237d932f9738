"""Write a shard in Megatron's or datatrove's format. Both are the ids back to back, and an index beside them."""

import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from tokenmill.tasks.arrays import Ints, offsets_of, tokens_of
from tokenmill.tasks.dataset.parts import new_sink
from tokenmill.tasks.dataset.receipts import Receipt
from tokenmill.tasks.dataset.shards import Shard, shard_name
from tokenmill.tasks.derive.spec import DeriveSpec, ShardRange
from tokenmill.tasks.memory import ReportProgress, TaskMemory
from tokenmill.tasks.shape.columns import INPUT_IDS

MEGATRON_MAGIC, MEGATRON_VERSION, MEGATRON_CODES = b"MMIDIDX\0\0", 1, {"<u2": 8, "<i4": 4}


@dataclass(frozen=True)
class Target:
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


def export_shards(
    spec: DeriveSpec, target: Target, partition: ShardRange, memory: TaskMemory, report: ReportProgress
) -> Receipt:
    """The task of `export`: write one shard's ids and their index in the target's format."""
    [shard], lengths = partition.shards, list[Ints]()

    def ids() -> Iterator[Ints]:
        for rows in spec.source.groups(shard, memory, report, [INPUT_IDS.name]):
            tokens = tokens_of(rows[INPUT_IDS.name])
            lengths.append(tokens.lengths.astype("<i4"))
            yield tokens.ids.astype(target.dtype, copy=False)

    def write(suffix: str, blocks: Iterable[Ints | bytes]) -> Shard:
        with new_sink(spec.output) as sink:
            for block in blocks:
                sink.write(block if isinstance(block, bytes) else block.data)
        ending = shard["sha256"][:16] + suffix
        file = Shard(rows=0, tokens=0, bytes=sink.size, sha256=sink.digest.hexdigest(), ending=ending)
        spec.output.move(sink.name, shard_name(partition.index, 0, file))
        return file

    if not shard["tokens"]:  # neither tool can map an empty file
        return spec.receipt(spec.key_of(partition), partition.size, [], shard["rows"], skipped={"empty": shard["rows"]})
    if target.format == "megatron":
        files = [write(".bin", ids()), write(".idx", _megatron_index(lengths, target.dtype))]
    else:
        width, count = np.dtype(target.dtype).itemsize, shard["tokens"]
        metadata = f"{target.tokenizer_name}|{width}\n{count}\n{_with_prefix(count)}T".encode()
        ends = (bounds[1:] for bounds in _bounds(lengths))
        files = [write(".ds", ids()), write(".ds.index", ends), write(".ds.metadata", [metadata])]
    files[0]["rows"], files[0]["tokens"] = shard["rows"], shard["tokens"]
    return spec.receipt(spec.key_of(partition), partition.size, files)


def _bounds(lengths: Iterable[Ints]) -> Iterator[Ints]:
    start = 0
    for part in lengths:
        yield (bounds := (start + offsets_of(part)).astype("<i8"))
        start = bounds[-1]


def _megatron_index(lengths: list[Ints], dtype: str) -> Iterator[Ints | bytes]:
    """Each row is a document of one sequence."""
    count = sum(map(len, lengths))
    yield MEGATRON_MAGIC + struct.pack("<QBQQ", MEGATRON_VERSION, MEGATRON_CODES[dtype], count, count + 1)
    yield from lengths
    yield from (bounds[:-1] * np.dtype(dtype).itemsize for bounds in _bounds(lengths))
    yield bytes(8)
    yield from (bounds[1:] for bounds in _bounds(map(np.ones_like, lengths)))


def _with_prefix(count: int) -> str:
    """To three digits, as in "1.23 M"."""
    power = (len(str(count)) - 1) // 3
    return f"{count / 1000**power:.{2 - (len(str(count)) - 1) % 3}f} {['', 'k', 'M', 'G', 'T'][power]}"
