"""What the flows that read a dataset share: their checks, and how their output begins and ends."""

import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import pyarrow as pa

from tokenmill.flows.command import DatasetTraits, StepForecast
from tokenmill.flows.context import FlowContext
from tokenmill.flows.incremental import CompletedPass, run_missing_partitions
from tokenmill.flows.output.ledger import Ledger
from tokenmill.flows.runtime.budget import memory_needs
from tokenmill.flows.transaction import WHOLE, ManifestDraft, Plan, PlannedOutput
from tokenmill.tasks.common.digest import stable_hash
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.dataset.locate import output_root
from tokenmill.tasks.dataset.manifest import (
    Manifest,
    ManifestLists,
    NumberedFiles,
    listed_files,
    listed_receipts,
    listed_shards,
    read_manifest,
    window_info,
)
from tokenmill.tasks.dataset.receipts import Receipt, sum_receipts
from tokenmill.tasks.dataset.shards import (
    ShardEntry,
    estimate_lineage_bytes,
    have_lineage,
    hidden_parts,
    write_empty_shard,
)
from tokenmill.tasks.dataset.stored import StoredDataset
from tokenmill.tasks.dataset.summary import DryRun, Totals
from tokenmill.tasks.dataset.text import not_tokenized_error
from tokenmill.tasks.dedup.records import may_share_boilerplate
from tokenmill.tasks.derive.spec import BatchFunction, DeriveSpec, ShardRange, map_shard
from tokenmill.tasks.io.disk_index import DiskList
from tokenmill.tasks.io.files import is_within
from tokenmill.tasks.io.folder import DRAFT_BYTES, HIDDEN, Folder
from tokenmill.tasks.shape.columns import Objective

# The keys of a manifest that describe its rows, and so also hold for any dataset that is made from them.
INHERITED = (
    *("tokenizer", "pad_id", "eos_id", "vocab_size", "is_padded", "has_separator", "classes", "kept", "splits"),
    *("objective", "pad_side", "is_text"),
)


@dataclass(frozen=True)
class Derivation:
    """A source dataset and the output to be made from it, with the steps that such commands share."""

    context: FlowContext
    manifest: Manifest  # the source's
    source: StoredDataset
    shards: Sequence[ShardEntry]  # those that have rows
    size: int
    ledger: Ledger
    settings: dict[str, Any]  # as the output records them
    origin: str  # what the output records as its source
    source_marks: Sequence[str]
    lineage_files: Sequence[NumberedFiles]
    own_counts: Sequence[str] = ()  # of the receipts, which the flow sums up itself
    files: Sequence[str] = ()  # that will stand beside the shards
    warnings: Sequence[str] = ()

    @property
    def output(self) -> PlannedOutput:
        """What the run saves in the output at its start."""
        settings = {**self.settings, "source": self.origin}
        tokenizer_from = None if self.source.is_text else self.source.folder
        return PlannedOutput(self.ledger, settings, self.size, self.files, self.source_marks, tokenizer_from)

    def as_plan(
        self, run: Callable[["Derivation"], ManifestDraft], dry_run: Callable[[], DryRun] | None = None
    ) -> Plan:
        """The plan that calls `run` with this derivation."""
        return Plan({WHOLE: self.output}, partial(run, self), dry_run or self.dry_run)

    def partitions(self) -> Iterator[ShardRange]:
        """One partition for each shard of the source that has rows."""
        return (ShardRange(index, (shard,), shard["bytes"]) for index, shard in enumerate(self.shards))

    def spec(self, *key: object) -> DeriveSpec:
        """The spec to send with each task. `key` is whatever else decides the output, such as a seed."""
        ledger, partition_size = self.ledger, self.context.settings.run.partition_size
        return DeriveSpec(self.source, ledger.folder, partition_size, key, ledger.earlier.key_salt)

    def dry_run(self) -> DryRun:
        """The result of a dry run."""
        return self.context.dry_run(len(self.shards), self.size, self.context.facts(self.warnings))

    def map_batches(
        self, stage: str, function: BatchFunction, *key: object, dropped_as: str | None = None
    ) -> ManifestDraft:
        """Write the source's rows as `function` returns them, a batch at a time, with the same columns.

        It is the short way to a new command, as docs/architecture.md shows.
        `stage` names the work in the progress bar. `key` is whatever decides the rows beside the source and the
        settings. The rows that go missing are counted under the reason `dropped_as`.
        """
        context, spec = self.context, self.spec(*key)
        task = partial(map_shard, spec, function, dropped_as)
        context.progress.begin(stage, self.size)
        done = run_missing_partitions(
            context, self.ledger, context.settings.command, task, spec.receipt_key, self.partitions()
        )
        return self.draft_dataset(done)

    def receipts_of_identical_run(self, key: str) -> CompletedPass | None:
        """The receipts of an identical run that is already complete, or None.

        A complete sort has removed its bucket files, so it is recognized by the key in its manifest.
        """
        old = self.ledger.earlier.finished_manifest()
        if not old or old["key"] != key:
            return None
        receipts = DiskList[Receipt](self.context.disk_index)
        for receipt in map(self.ledger.reusable, listed_receipts(self.ledger.output)):
            if not receipt:
                return None
            receipts.append(receipt)
        return CompletedPass(receipts, len(receipts))

    def draft_dataset(
        self,
        done: CompletedPass,
        changes: Manifest | None = None,
        schema: pa.Schema | None = None,
        kept: Iterable[Receipt] = (),
    ) -> ManifestDraft:
        """Put the shards in order, and describe the dataset. Its schema is by default the source's.

        `kept` are the receipts of earlier passes that are to stay, with their parts, for a rerun.
        """
        ledger, schema = self.ledger, schema or self.source.schema
        shards = ledger.finalize_shards(done.receipts, kept) or [write_empty_shard(ledger.folder, schema)]
        columns = {field.name: str(field.type).replace("<element:", "<item:") for field in schema}
        draft = self.draft(done, shards, {"columns": columns, "has_lineage": have_lineage(shards), **(changes or {})})
        return draft._replace(lists=draft.lists._replace(lineage_files=self.lineage_files))

    def draft(self, done: CompletedPass, shards: Sequence[ShardEntry], changes: Manifest) -> ManifestDraft:
        """Describe the output as the source's manifest does but for `changes`."""
        inherited = cast(Manifest, {name: self.manifest.get(name) for name in INHERITED if name in self.manifest})
        totals: Totals = {
            **sum_receipts(done.receipts, shards, at_least=("records", "rows", "tokens"), without=self.own_counts),
            "input_bytes": self.size,
            **changes.get("totals", {}),
        }
        manifest: Manifest = {
            **inherited,
            "windows": window_info(self.manifest),
            "settings": self.settings,
            "source": self.origin,
            **changes,
            "totals": totals,
        }
        if not manifest["windows"]:
            del manifest["windows"]
        if may_share_boilerplate(self.manifest):
            manifest["joins_columns"] = True
        warnings = self.warnings if totals["rows"] else [*self.warnings, f"{self.ledger.output} has no rows."]
        lists = ManifestLists(shards, (receipt["key"] for receipt in done.receipts))
        return ManifestDraft(manifest, lists, self.context.facts(warnings, done.reused))


def prepare_derivation(
    context: FlowContext,
    source: Folder,
    *,
    output: Folder | None = None,
    extra_bytes: Callable[[StoredDataset, Sequence[ShardEntry]], int] = lambda source, shards: 0,
    others: Sequence[Folder] = (),
    more_settings: Mapping[str, Any] = {},
    origin: str | None = None,
    has_kernels: bool = False,
) -> Derivation:
    """Check the source and the output, and size the pool. Nothing is written.

    `extra_bytes` says what a task needs for these shards beyond its usual buffers. A flow that reads `others` beside
    its source names them in the `more_settings` or the `origin` that the output is to record.
    """
    output, run = output or context.output, context.settings.run
    manifest = read_manifest(source)
    for folder in (source, *others):
        check_output_is_outside(folder, output)
    settings = {**context.settings.recorded(), **more_settings}
    origin = origin or str(output_root(source))
    earlier = context.find_earlier_runs(output).matching_settings(settings)
    marks = _source_fingerprints([source, *others], output)
    ledger = Ledger(earlier if run.prune else earlier.matching_source(origin, marks))
    shards = DiskList[ShardEntry](context.disk_index, (shard for shard in listed_shards(source) if shard["rows"]))
    stored = StoredDataset.of(source, manifest)
    remote = any(folder.is_remote for folder in (source, output, *others))
    task_bytes = extra_bytes(stored, shards) + stored.has_lineage * estimate_lineage_bytes(shards)
    task_bytes += remote * max(map(_estimate_transfer_bytes, shards), default=0)
    needs = memory_needs(reference_bytes=task_bytes, compiled=has_kernels, remote=remote)
    context.pool.set_budget(needs)
    size = sum(shard["bytes"] for shard in shards)
    files = copy_lineage_files(context, [stored])
    return Derivation(context, manifest, stored, shards, size, ledger, settings, origin, marks, files)


def _estimate_transfer_bytes(shard: ShardEntry) -> int:
    """What a task holds of a shard and its parts behind a URL, as it fetches them and as it drafts their like."""
    return 2 * sum(min(file["bytes"], DRAFT_BYTES) for file in (shard, *hidden_parts(shard)))


def copy_lineage_files(context: FlowContext, sources: Iterable[StoredDataset]) -> Sequence[NumberedFiles]:
    """The files that the sources' lineage names. They are copied at once, since a run may replace a source."""
    files = (listed for source in sources if source.has_lineage for listed in listed_files(source.folder))
    return DiskList[NumberedFiles](context.disk_index, files)


def _source_fingerprints(sources: Sequence[Folder], output: Folder) -> list[str]:
    """What a move leaves of the sources: their shards, and their paths from an output that moves with them."""
    shards = ((shard["sha256"] for shard in listed_shards(source)) for source in sources)
    paths = [posixpath.relpath(str(output_root(source)), str(output)) for source in sources]
    return [stable_hash(*shards), stable_hash(paths)]


def check_output_is_outside(source: Folder, output: Folder) -> None:
    """Raise InputError if the output is the source, or lies inside it."""
    if is_within(output.url, output_root(source).url) or is_within(source.url, output.url_of(HIDDEN)):
        raise InputError(f"{output} is, or is inside, the dataset that is being read.", "Choose another --output.")


def check_rows_are_documents(derivation: Derivation, *, keeps_masks: bool) -> list[str]:
    """Refuse a source whose rows cannot be put back to back, as `pack` and `export` do. Returns warnings."""
    command, source = derivation.context.settings.command, derivation.source
    traits = DatasetTraits(str(source.folder), source.is_packed, source.is_padded, source.objective, source.is_text)
    check_can_concatenate(command, traits, keeps_masks=keeps_masks)
    if source.id_columns != ["input_ids"]:
        raise InputError(
            f"{source.folder} has several texts in a row, and {command} takes one.", "Join them with a template."
        )
    if derivation.manifest["has_separator"]:
        return []
    return ["The documents have no separator, so a model cannot tell where one ends. Tokenize with --append-eos."]


def check_can_concatenate(command: str, dataset: DatasetTraits, *, keeps_masks: bool) -> None:
    """Refuse to put rows back to back if they are text or are padded, or if their labels would not survive it."""
    if dataset.is_text:
        raise not_tokenized_error(dataset.path)
    if dataset.is_padded:
        raise InputError(
            f"{command} takes no padded data, as the padding would pass for text.",
            "Tokenize without --pad.",
            place=dataset.path,
        )
    if dataset.objective and not (keeps_masks and dataset.objective is Objective.MASKED):
        raise InputError(
            f"{dataset.path} is fine-tuning data whose labels {command} would lose.", "Train on it as it is."
        )


def check_unpacked(forecast: StepForecast, remedy: str) -> None:
    """Refuse a job's step that takes no packed rows, if an earlier step will pack them."""
    for dataset in forecast.datasets:
        if dataset.is_packed:
            raise InputError(f"{dataset.path} will be packed already.", remedy)
