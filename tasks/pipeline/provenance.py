"""Read a partition for its receipt, which says what files it read, so that a rerun can reuse it for equal content."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from tokenmill.tasks.common.digest import stable_hash
from tokenmill.tasks.common.hashing import HashedRange
from tokenmill.tasks.common.memory import ReportProgress, TaskMemory
from tokenmill.tasks.config.formats import FORMATS
from tokenmill.tasks.dataset.parts import Part
from tokenmill.tasks.dataset.receipts import PieceEntry, Provenance, Receipt, partition_key, write_receipt
from tokenmill.tasks.dataset.shards import Shard
from tokenmill.tasks.io.files import File
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.pipeline.dropped import logging_drops
from tokenmill.tasks.pipeline.reader import RecordReader
from tokenmill.tasks.pipeline.spec import RecordSpec
from tokenmill.tasks.sources.content import PieceHasher
from tokenmill.tasks.sources.fingerprints import checking_unchanged
from tokenmill.tasks.sources.partition import Partition
from tokenmill.tasks.sources.request import SOURCE


class ReadingSpec(ABC):
    """The spec of a pass over the input: cleaning, tokenizing, counting words or prescanning."""

    records: RecordSpec

    @abstractmethod
    def settings_key(self, partition: Partition) -> str:
        """All that the pass's settings contribute to the partition's output."""

    def receipt_key(self, partition: Partition) -> str:
        """The key of the partition's receipt."""
        return partition_key(partition, self.settings_key(partition))


@dataclass(frozen=True)
class PartitionRead:
    """A partition as a task reads it, and what its receipt is to say of that."""

    reader: RecordReader
    folder: Folder
    key: str
    provenance: Provenance = field(default_factory=Provenance)

    def write_receipt(
        self,
        counts: Mapping[str, int],
        *,
        skipped: Mapping[str, int] | None = None,
        shards: Sequence[Shard] = (),
        parts: Sequence[Part] = (),
    ) -> Receipt:
        """Record that the partition is done. `skipped` is needed only if a later stage than the reader drops too."""
        reader, partition, log = self.reader, self.reader.partition, self.reader.drop_log
        return write_receipt(
            self.folder,
            self.key,
            partition.paths,
            partition.size,
            counts={**reader.counts(), **counts},
            skipped=reader.skipped if skipped is None else skipped,
            bad_records=reader.bad_records,
            shards=shards,
            parts=[*parts, *(log.parts if log else ())],
            units=[reader.units.get(number, "") for number in range(len(partition.pieces))],
            samples=log.samples if log else (),
            map_drops=reader.map_drops,
            provenance=self.provenance,
        )


@contextmanager
def read_for_receipt(
    spec: ReadingSpec, folder: Folder, partition: Partition, memory: TaskMemory, report: ReportProgress
) -> Iterator[PartitionRead]:
    """Yield a partition to read within the block. Write its receipt after that."""
    with (
        hash_while_reading(spec, partition, report) as (observed, provenance),
        logging_drops(spec.records, folder) as log,
    ):
        reader = RecordReader(observed, spec.records, memory, on_read=lambda done: report(done, 0), drop_log=log)
        yield PartitionRead(reader, folder, spec.receipt_key(partition), provenance)


@contextmanager
def hash_while_reading(
    spec: ReadingSpec, partition: Partition, report: ReportProgress
) -> Iterator[tuple[Partition, Provenance]]:
    """Yield the partition to read, and its provenance, which is filled in once the block has read it.

    Raises if one of its files has changed meanwhile.
    """
    provenance = Provenance()
    hashers = [PieceHasher(piece, spec.records.request) for piece in partition.pieces if reads_files(partition)]
    with checking_unchanged(partition):
        yield replace(partition, pieces=tuple(one.observed_piece for one in hashers) or partition.pieces), provenance
        spans = [hasher.finish(report, is_limited=partition.limit is not None) for hasher in hashers]
    provenance.update(build_provenance(spec, partition, spans))


def reads_files(partition: Partition) -> bool:
    """Whether its pieces are of input files, and not of a stream, a collection or a table on a server."""
    return partition.pieces[0].file.format in FORMATS


def build_provenance(spec: ReadingSpec, partition: Partition, spans: Sequence[HashedRange | None] = ()) -> Provenance:
    """The provenance of a partition whose pieces have these spans, if they were hashed. Only files have one."""
    if not reads_files(partition):
        return {}
    files = [piece.file for piece in partition.pieces]
    paths = partition.paths if SOURCE in spec.records.settings.read.keep else None
    from_paths = [(file.format, file.path_columns) for file in files]
    pieces = [
        PieceEntry(
            file=list(piece.file.version),
            range=[piece.start, piece.end, stable_hash(piece.keys) if piece.keys else None],
            layout=partitioning_facts(piece.file),
            span=list(span) if span else None,
        )
        for piece, span in zip(partition.pieces, spans or [None] * len(files), strict=True)
    ]
    return {"context": stable_hash(spec.settings_key(partition), partition.limit, paths, from_paths), "pieces": pieces}


def partitioning_facts(file: File) -> list[int]:
    """What, beside its content, decides how a file is cut, and last what decides which files it is grouped with."""
    return [file.size, int(file.can_seek), zlib.crc32(file.name.encode(errors="surrogateescape"))]
