"""The task of `mix`: write a stretch of a mixture that has a single lane."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tokenmill.tasks.common.arrays import split_by_weight
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.memory import ReportProgress, TaskMemory, thread_cached
from tokenmill.tasks.common.units import MiB
from tokenmill.tasks.dataset.lineage import ENTRY, LINEAGE
from tokenmill.tasks.dataset.locate import output_root
from tokenmill.tasks.dataset.receipts import Receipt
from tokenmill.tasks.derive.spec import DeriveSpec, take_in_batches
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.mix.lane import WINDOW_TOKENS, Lane
from tokenmill.tasks.mix.mixture import SourceDataset
from tokenmill.tasks.mix.reader import PlannedRowReader
from tokenmill.tasks.mix.stream import split_into_streams

GATHERED_BYTES = 4 * MiB


@dataclass(frozen=True)
class MixSpec:
    """All that decides the order of a stored mixture. A worker reads the manifests itself, as they can be large."""

    folders: Mapping[str, Folder]
    identities: Mapping[str, str]
    shares: Mapping[str, float]
    seed: int

    @property
    def key_fields(self) -> tuple[object, ...]:
        """The values that a receipt's key depends on."""
        return list(self.identities.items()), list(self.shares.values()), self.seed

    def build_lane(self) -> Lane:
        """Open the datasets, and build the mixture's one lane."""
        streams = []
        for name, identity in self.identities.items():
            source = SourceDataset.open(self.folders[name], name)
            if source.table.identity != identity:
                raise InputError(f"{output_root(self.folders[name])} has changed during the run.", "Rerun the command.")
            streams += split_into_streams(source, 1, (self.seed, name))
        return Lane(streams, list(self.shares.values()))


@dataclass(frozen=True)
class TokenRange:
    """A partition of a mixture: the rows from about one count of tokens to another."""

    index: int
    start: int
    end: float
    size: int  # about the bytes of the files that hold its rows

    def key(self, spec: DeriveSpec) -> str:
        """The key of its receipt."""
        return spec.key(self.start, self.end)

    def __str__(self) -> str:
        return f"partition {self.index} (from token {self.start:,})"


def dataset_count_key(dataset: str, count: str) -> str:
    """The key under which a receipt counts the "rows" or the "tokens" of one dataset."""
    return f"{count} of {dataset}"


def mix_rows(
    spec: DeriveSpec, mix: MixSpec, partition: TokenRange, memory: TaskMemory, report: ReportProgress
) -> Receipt:
    """Write a partition's rows, and count them by dataset."""
    lane = thread_cached(("lane", mix.key_fields, [folder.url for folder in mix.folders.values()]), mix.build_lane)
    counts = Counter[str]()

    def mixed() -> Iterator[pa.RecordBatch]:
        cursors, schema = lane.cursors_at(partition.start), spec.source.schema
        reader = PlannedRowReader(
            lane.streams, cursors, schema.append(LINEAGE) if spec.source.has_lineage else schema, memory
        )
        for time in range(partition.start, int(np.ceil(partition.end)), WINDOW_TOKENS):
            report(int(partition.size * (time - partition.start) / (partition.end - partition.start)), 0)
            later = lane.cursors_at(min(time + WINDOW_TOKENS, partition.end))
            picks, cursors = lane.plan_rows_between(cursors, later), later
            for start, end in split_by_weight(picks["bytes"] + ENTRY.itemsize, GATHERED_BYTES):
                rows, order = reader.read_rows(picks[start:end])
                lengths = spec.source.lengths_in(rows)[order]
                for number, name in enumerate(mix.identities):
                    own = lengths[picks["stream"][start:end] == number]
                    counts.update(
                        {dataset_count_key(name, "rows"): len(own), dataset_count_key(name, "tokens"): int(own.sum())}
                    )
                yield from take_in_batches(rows, order)

    written = spec.write(partition.index, spec.source.schema, mixed())
    return spec.receipt(partition.key(spec), partition.size, written._replace(counts={**written.counts, **counts}))
