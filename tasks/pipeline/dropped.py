"""What a run keeps of the records that it drops: a funnel of counts and samples, and under `--dropped` all of them.

Those go to a part of the output, so that they resume and are reused with the partition's rows. Once all partitions are
done, each such part is written as shards of the dataset that `--dropped` names.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from tokenmill.tasks.cleaning.redact import redact
from tokenmill.tasks.common.arrays import Bools, Ints
from tokenmill.tasks.common.digest import stable_hash
from tokenmill.tasks.common.memory import ReportProgress, TaskMemory
from tokenmill.tasks.config.cleaning import FILTERS, RULES
from tokenmill.tasks.dataset.lineage import LINEAGE
from tokenmill.tasks.dataset.parts import Part, commit_part, damaged_part_error, new_sink, open_part
from tokenmill.tasks.dataset.receipts import Receipt, SampledDrop, sum_counts, write_receipt
from tokenmill.tasks.dataset.shards import HIDDEN_COLUMNS, write_shards
from tokenmill.tasks.dataset.summary import DropSample, FunnelStep, Totals
from tokenmill.tasks.dataset.text import REASON, TEXT, build_text_rows
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.pipeline.spec import RecordSpec
from tokenmill.tasks.shape.fit import NOTHING_TO_TRAIN
from tokenmill.tasks.sources.cells import convert_kept_column
from tokenmill.tasks.sources.formats.html import PAGE_REASONS
from tokenmill.tasks.sources.partition import Cells
from tokenmill.tasks.transform.clean import CONTAMINATED, LANGUAGE
from tokenmill.tasks.transform.where import FILTERED

DROPPED_SUFFIX = ".dropped"
SAMPLE_CHARS = 240
REDACTED_CHARS = 100 * SAMPLE_CHARS  # for a sample, so that it does not end in half an address
WRITING_COST = 8  # of a long row's bytes, as it is read, joined, encoded and compressed
SAMPLES = 3  # for each reason

# The reasons of each step, in the order of the steps. A function may give any reason, so its own are counted apart.
FUNNEL_REASONS = {
    "read": (*PAGE_REASONS, "bad_record", "empty"),
    "where": (FILTERED.cause,),
    "map": (),
    "language": (LANGUAGE,),
    **{name: tuple(rule for rule in RULES if rule.startswith(f"{name}.")) for name in FILTERS},
    "decontaminate": (CONTAMINATED,),
    "shape": ("too_short", "too_long", NOTHING_TO_TRAIN),
}


def dropped_schema(spec: RecordSpec) -> pa.Schema:
    """The columns of the dataset of `--dropped`."""
    return pa.schema([TEXT, *((name, kind) for name, kind in spec.kept if name != TEXT.name), (REASON, pa.string())])


class DropLog:
    """Takes the dropped records of one partition. It keeps samples, and with a writer all of them."""

    def __init__(self, spec: RecordSpec, writer: pa.ipc.RecordBatchStreamWriter | None = None) -> None:
        self._spec, self._writer = spec, writer
        self._sampled = Counter[str]()
        self.keeps_all = writer is not None
        self.samples: list[SampledDrop] = []
        self.parts: list[Part] = []

    def choose_rows(self, reasons: Mapping[int, str]) -> list[int]:
        """Choose the dropped rows to `add`, in order: all of them, or those that are still needed as samples."""
        rows, seen = [], self._sampled.copy()
        for row in sorted(reasons):
            seen[reasons[row]] += 1
            rows += [row] * (self.keeps_all or seen[reasons[row]] <= SAMPLES)
        return rows

    def add(
        self,
        reasons: Sequence[str],
        texts: Sequence[str],
        kept: Mapping[str, Cells | None],
        places: tuple[Ints, Ints, Bools],
        memory: TaskMemory,
    ) -> None:
        """Add some records. `places` has each one's piece and position, and whether that position is its own."""
        spec, kinds = self._spec, self._spec.settings.cleaning.redact
        if not self.keeps_all:
            texts = [text[:REDACTED_CHARS] for text in texts]
        memory.require(max(map(len, texts)) * WRITING_COST, "a long dropped record")
        texts = [redact(text, kinds, Counter()) for text in texts]
        for reason, text, piece, position in zip(reasons, texts, places[0].tolist(), places[1].tolist(), strict=True):
            self._sampled[reason] += 1
            if self._sampled[reason] <= SAMPLES:
                # `--where` may be what keeps private records out, and their text would not show its reason.
                self.samples.append((reason, piece, position, "" if reason == FILTERED.cause else text[:SAMPLE_CHARS]))
        if self._writer:
            others = {
                field.name: pa.nulls(len(texts), field.type)
                if (cells := kept[field.name]) is None
                else convert_kept_column(field.name, cells, field.type, {})
                for field in list(dropped_schema(spec))[1:-1]
            }
            for name in others.keys() & spec.redacted_columns:
                others[name] = spec.text.redact_cells(kinds, Counter(), (), others[name])
            others[REASON] = pa.array(reasons, pa.string())
            self._writer.write_batch(build_text_rows(pa.array(texts, pa.string()), others, *places))


@contextmanager
def logging_drops(spec: RecordSpec, folder: Folder) -> Iterator[DropLog | None]:
    """Yield the log for a partition of a run that cleans, or else None. Its part is there once the block has ended."""
    if not spec.settings.dropped:
        yield DropLog(spec) if spec.settings.has_funnel else None
        return
    schema = pa.schema([*dropped_schema(spec), HIDDEN_COLUMNS["records"], LINEAGE])
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with new_sink(folder) as sink, pa.ipc.new_stream(sink, schema, options=options) as writer:
        yield (log := DropLog(spec, writer))
    log.parts.append(commit_part(sink, DROPPED_SUFFIX))


@dataclass(frozen=True)
class DroppedPart:
    """The dropped records of one partition, as a partition of the task that writes them as shards."""

    index: int
    folder: Folder
    part: Part
    inputs: list[str]
    units: list[str]

    @property
    def size(self) -> int:
        """The bytes of its part."""
        return self.part["bytes"]

    @property
    def key(self) -> str:
        """The key of its receipt."""
        return stable_hash(self.part["name"], self.inputs, self.units)

    def __str__(self) -> str:
        return f"the dropped records of {self.inputs[0]}"


def write_dropped_shards(
    output: Folder,
    schema: pa.Schema,
    shard_bytes: int,
    partition: DroppedPart,
    memory: TaskMemory,
    report: ReportProgress,
) -> Receipt:
    """The task that writes one partition's dropped records as shards, and then its receipt."""

    def checked(rows: pa.RecordBatch) -> tuple[pa.RecordBatch, int]:
        report(handle.tell(), 0)
        memory.require(rows.nbytes * WRITING_COST, "a long dropped record")
        return rows, 0

    with open_part(partition.folder, partition.part) as handle:
        try:
            batches = pa.ipc.open_stream(handle, options=pa.ipc.IpcReadOptions(use_threads=False))
            shards = write_shards(output, partition.index, schema, map(checked, batches), shard_bytes)
        except pa.ArrowInvalid:
            raise damaged_part_error(partition.folder, partition.part) from None
    rows = sum(shard["rows"] for shard in shards)
    counts = {"records": rows, "rows": rows, "tokens": 0}
    return write_receipt(
        output, partition.key, partition.inputs, partition.size, counts=counts, shards=shards, units=partition.units
    )


def build_funnel(settings: Mapping[str, Any], totals: Totals, receipts: Sequence[Receipt]) -> list[FunnelStep]:
    """The steps that a run with these recorded settings has, and those that have dropped a record."""
    samples, map_drops = _collect_samples(receipts), sum_counts(receipt.get("map_drops", {}) for receipt in receipts)
    others = Counter(totals["skipped"]) - Counter(map_drops)
    funnel, records = list[FunnelStep](), totals["records"]
    for step, known in FUNNEL_REASONS.items():
        reasons = map_drops if step == "map" else {reason: others[reason] for reason in known if reason in others}
        if reasons or step == "read" or settings.get(step) or step in settings["filter"]:
            left = records - sum(reasons.values()) + (step == "map") * totals.get("added_by_map", 0)
            shown = {reason: samples[reason] for reason in reasons}
            funnel.append(FunnelStep(step=step, records=records, left=left, skipped=reasons, samples=shown))
            records = left
    return funnel


def _collect_samples(receipts: Iterable[Receipt]) -> Mapping[str, list[DropSample]]:
    samples = defaultdict[str, list[DropSample]](list)
    for receipt in receipts:
        for reason, piece, position, text in receipt.get("samples", ()):
            if len(samples[reason]) < SAMPLES:
                source = f"{receipt['inputs'][piece]}:{receipt['units'][piece]} {position}"
                samples[reason].append(DropSample(source=source, text=text))
    return samples
