"""The last task of `dedup`: write the rows without the duplicates, and list the records that were removed."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

import numpy as np
import orjson
import pyarrow as pa

from tokenmill.tasks.common.arrays import Bools
from tokenmill.tasks.common.memory import ReportProgress, TaskMemory, release_free_memory
from tokenmill.tasks.dataset.decode import read_batches
from tokenmill.tasks.dataset.locate import output_root
from tokenmill.tasks.dataset.manifest import DuplicateSample
from tokenmill.tasks.dataset.parts import Part
from tokenmill.tasks.dataset.profile import SHOWN_BYTES, SHOWN_ROWS, SHOWN_TOKENS
from tokenmill.tasks.dataset.receipts import Receipt
from tokenmill.tasks.dedup.links import PAIR_BYTES, read_pairs
from tokenmill.tasks.dedup.records import ComparedDataset, find_record_borders
from tokenmill.tasks.derive.spec import DeriveSpec, ShardRange, write_selections
from tokenmill.tasks.io.folder import Folder

LISTED_PAIRS = 10_000  # that are Python objects at a time


@dataclass(frozen=True, kw_only=True)
class RemovalPartition(ShardRange):
    """A partition, with the part that lists its duplicates."""

    duplicates: Part

    def key(self, spec: DeriveSpec) -> str:
        """The key of its receipt."""
        return spec.key(spec.receipt_key(self), self.duplicates["name"])


def remove_duplicates(
    spec: DeriveSpec, dataset: ComparedDataset, partition: RemovalPartition, memory: TaskMemory, report: ReportProgress
) -> Receipt:
    """Write the other records' rows. The receipt keeps the list of duplicates, for `duplicates.jsonl`."""
    seen, chunks = Counter[str](), read_pairs(spec.output, [partition.duplicates])
    coming, first_row, is_last_kept = np.zeros((0, 2), np.int64), partition.first_row, True

    def select(rows: pa.RecordBatch) -> Bools:
        nonlocal coming, first_row, is_last_kept
        end = first_row + len(rows)
        while (not len(coming) or coming[-1, 0] < end) and (chunk := next(chunks, None)) is not None:
            coming = np.concatenate([coming, chunk])
        duplicates, coming = np.split(coming, [np.searchsorted(coming[:, 0], end)])
        borders = find_record_borders(rows)
        found_in_against = int(np.count_nonzero(duplicates[:, 1] < dataset.first_row))
        seen.update(records=len(borders) - 1, duplicate=len(duplicates), found_in_against=found_in_against)
        # The rows before the first border are windows of the last batch's last record.
        is_kept = np.append(is_last_kept, ~np.isin(first_row + borders[:-1], duplicates[:, 0]))
        first_row, is_last_kept = end, is_kept[-1]
        return np.repeat(is_kept, np.diff(borders, prepend=0))

    [written] = write_selections([(spec, select)], partition, memory, report)
    if dataset.first_row:
        written = written._replace(counts={**written.counts, "found_in_against": seen["found_in_against"]})
    written = written._replace(parts=[partition.duplicates])
    skipped = dict(+Counter(duplicate=seen["duplicate"]))
    return spec.receipt(partition.key(spec), partition.size, written, seen["records"], skipped)


@dataclass(frozen=True)
class RemovedDuplicates:
    """The records that `dedup` has removed. It also serves as the partition of the task that samples them."""

    folder: Folder
    parts: list[Part]
    datasets: Sequence[ComparedDataset]  # the source is the last
    index: int = 0
    size: int = 0

    def __str__(self) -> str:
        return "the sample of the duplicates"

    def to_json_lines(self) -> Iterator[bytes]:
        """The lines of `duplicates.jsonl`, many at a time, since the driver writes them while the workers wait."""
        first_rows = np.array([dataset.first_row for dataset in self.datasets])
        names = map(self._get_against_name, self.datasets)
        endings = np.array([b',"against":' + orjson.dumps(name) if name else b"" for name in names], object)
        for pairs in read_pairs(self.folder, self.parts):
            for start in range(0, len(pairs), LISTED_PAIRS):
                rows, keepers = pairs[start : start + LISTED_PAIRS].T
                homes = np.searchsorted(first_rows, keepers, "right") - 1
                cells = (
                    values.tolist() for values in (rows - first_rows[-1], keepers - first_rows[homes], endings[homes])
                )
                yield b"\n".join(map(b'{"row":%d,"duplicate_of":%d%b}'.__mod__, zip(*cells, strict=True)))

    def sample(self, memory: TaskMemory, report: ReportProgress) -> list[DuplicateSample]:
        """A few pairs, at even steps through the list."""
        count = sum(part["bytes"] for part in self.parts) // PAIR_BYTES
        wanted = np.unique(np.arange(SHOWN_ROWS) * count // SHOWN_ROWS)
        sample = []
        for pairs in read_pairs(self.folder, self.parts):
            sample += [
                self._build_sample_pair(*pair) for pair in pairs[wanted[(wanted >= 0) & (wanted < len(pairs))]].tolist()
            ]
            wanted -= len(pairs)
            report(0, 0)
        return sample

    def _find_dataset(self, row: int) -> ComparedDataset:
        return self.datasets[bisect_right(self.datasets, row, key=attrgetter("first_row")) - 1]

    def _get_against_name(self, dataset: ComparedDataset) -> str | None:
        return None if dataset is self.datasets[-1] else str(output_root(dataset.stored.folder))

    def _build_sample_pair(self, row: int, first: int) -> DuplicateSample:
        source, home = self.datasets[-1], self._find_dataset(first)
        return DuplicateSample(
            row=row - source.first_row,
            ids=_read_first_ids(source, row),
            duplicate_of=first - home.first_row,
            duplicate_of_ids=_read_first_ids(home, first),
            against=self._get_against_name(home),
        )


def _read_first_ids(dataset: ComparedDataset, row: int) -> list[int]:
    release_free_memory()  # the ids that were read so far pin the freed row groups between them in the heap
    rows = next(read_batches(dataset.stored.folder, row - dataset.first_row))
    most = SHOWN_BYTES if dataset.stored.is_text else SHOWN_TOKENS
    return list(np.concatenate([tokens.ids[:most] for tokens in dataset.extract_texts(rows[:1])])[:most].tolist())
