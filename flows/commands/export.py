"""The `export` flow: a set of files for each range of shards, so that a rerun writes only those that have changed."""

from collections.abc import Iterable, Iterator
from dataclasses import astuple, replace
from functools import partial

from tokenmill.flows.command import Command, DatasetRequest
from tokenmill.flows.context import FlowContext
from tokenmill.flows.incremental import run_missing_partitions
from tokenmill.flows.planning.derive import (
    Derivation,
    check_can_concatenate,
    check_rows_are_documents,
    prepare_derivation,
)
from tokenmill.flows.transaction import ManifestDraft, Plan
from tokenmill.tasks.common.errors import quote_names
from tokenmill.tasks.config.groups import ExportSettings
from tokenmill.tasks.config.settings import dataset_schema
from tokenmill.tasks.dataset.shards import ShardEntry
from tokenmill.tasks.dataset.summary import DryRun
from tokenmill.tasks.derive.export import ExportFormat, export_shards, plan_megatron_pairs
from tokenmill.tasks.derive.spec import ShardRange
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.shape.columns import ColumnRole

DATA_PATH = "data-path.txt"  # the value of Megatron's --data-path
LOST_ROLES = (ColumnRole.LABELS, ColumnRole.SEGMENTS, ColumnRole.RECORD)


def plan(context: FlowContext, request: DatasetRequest) -> Plan:
    """Check that the dataset's rows are documents that can stand back to back."""
    derivation, to = prepare_derivation(context, request.dataset), context.settings[ExportSettings].to
    warnings = check_rows_are_documents(derivation)
    if dropped := [column.name for column in derivation.source.columns if column.role in LOST_ROLES]:
        warnings.append(f"An export holds only the ids, so these columns are left out: {quote_names(dropped)}.")

    def dry_run() -> DryRun:
        return context.dry_run(sum(1 for _ in _plan_partitions(derivation)), derivation.size, context.facts(warnings))

    return replace(derivation, warnings=warnings, files=[DATA_PATH] * (to == "megatron")).as_plan(run, dry_run)


def run(derivation: Derivation) -> ManifestDraft:
    """Write the dataset in Megatron's or datatrove's format."""
    context, ledger, manifest = derivation.context, derivation.ledger, derivation.manifest
    target = ExportFormat(
        to := context.settings[ExportSettings].to, manifest["vocab_size"], manifest["tokenizer"]["name"]
    )
    spec = derivation.spec(*astuple(target))
    context.progress.begin("Exporting", derivation.size)
    task = partial(export_shards, spec, target)
    done = run_missing_partitions(context, ledger, "export", task, spec.receipt_key, _plan_partitions(derivation))
    files, lists = ledger.finalize_shards(done.receipts), []
    if to == "megatron":
        lists.append(ledger.put(DATA_PATH, _format_megatron_data_path(context.output, files).encode()))
    return derivation.draft(done, files, {"files": lists})


def _plan_partitions(derivation: Derivation) -> Iterator[ShardRange]:
    is_megatron = derivation.context.settings[ExportSettings].to == "megatron"
    return plan_megatron_pairs(derivation.shards) if is_megatron else derivation.partitions()


def _format_megatron_data_path(output: Folder, files: Iterable[ShardEntry]) -> str:
    """A line for each pair of files. megatron-core repeats several pairs only if they have weights."""
    tokens = {f"{output}/{file['name'][:-4]}": file["tokens"] for file in files if file["name"].endswith(".bin")}
    if len(tokens) > 1:
        return "".join(f"{count} {prefix}\n" for prefix, count in tokens.items())
    return "".join(f"{prefix}\n" for prefix in tokens)


COMMAND = Command(
    dataset_schema("export", ExportSettings),
    DatasetRequest,
    plan,
    check_forecast=lambda forecast: check_can_concatenate("export", forecast.dataset),
)
