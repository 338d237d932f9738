"""The `export` flow: a set of files for each range of shards, so that a rerun writes only those that have changed."""

from collections.abc import Iterable
from dataclasses import astuple, replace
from functools import partial

from tokenmill.flows.command import Command, DatasetRequest, StepForecast
from tokenmill.flows.context import FlowContext
from tokenmill.flows.incremental import run_missing_partitions
from tokenmill.flows.planning.derive import (
    Derivation,
    check_can_concatenate,
    check_rows_are_documents,
    prepare_derivation,
)
from tokenmill.flows.transaction import ManifestDraft, Plan
from tokenmill.tasks.common.errors import InputError, quote_names
from tokenmill.tasks.config.groups import ExportSettings
from tokenmill.tasks.config.settings import dataset_schema
from tokenmill.tasks.dataset.shards import ShardEntry
from tokenmill.tasks.dataset.summary import DryRun
from tokenmill.tasks.derive.export import ExportFormat, export_shards, plan_export_files
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.shape.columns import ColumnRole

DATA_PATH = "data-path.txt"  # the value of Megatron's --data-path
LOST_ROLES = (ColumnRole.LABELS, ColumnRole.SEGMENTS, ColumnRole.RECORD)


def plan(context: FlowContext, request: DatasetRequest) -> Plan:
    """Check that the dataset suits the format."""
    derivation, to = prepare_derivation(context, request.dataset), context.settings[ExportSettings].to
    warnings = [] if to == "jsonl" else _check_for_trainer(derivation, to)

    def dry_run() -> DryRun:
        files = sum(1 for _ in plan_export_files(to, derivation.shards))
        return context.dry_run(files, derivation.size, context.facts(warnings))

    return replace(derivation, warnings=warnings, files=[DATA_PATH] * (to == "megatron")).as_plan(run, dry_run)


def _check_for_trainer(derivation: Derivation, to: str) -> list[str]:
    """Raise InputError unless the rows are documents that can stand back to back. Returns warnings."""
    source, warnings = derivation.source, check_rows_are_documents(derivation, keeps_masks=to == "olmo")
    if to == "nanogpt" and (size := derivation.manifest["vocab_size"]) > 2**16:
        raise InputError(
            f"nanoGPT reads ids of 16 bits, and the tokenizer of {source.folder} has {size:,} tokens.", "Use --to llmc."
        )
    lost = [column for column in source.columns if column.role in LOST_ROLES]
    if names := [column.name for column in lost if not (source.objective and column.role is ColumnRole.LABELS)]:
        warnings.append(f"An export holds only the ids, so these columns are left out: {quote_names(names)}.")
    return warnings


def _check_forecast(forecast: StepForecast) -> None:
    if (to := forecast.settings[ExportSettings].to) != "jsonl":
        check_can_concatenate("export", forecast.dataset, keeps_masks=to == "olmo")


def run(derivation: Derivation) -> ManifestDraft:
    """Write the dataset in the other format."""
    context, ledger, manifest = derivation.context, derivation.ledger, derivation.manifest
    to, tokenizer = context.settings[ExportSettings].to, manifest.get("tokenizer", {})
    target = ExportFormat(to, manifest.get("vocab_size", 0), tokenizer.get("name", ""))
    spec = derivation.spec(*astuple(target))
    context.progress.begin("Exporting", derivation.size)
    task = partial(export_shards, spec, target)
    partitions = plan_export_files(to, derivation.shards)
    done = run_missing_partitions(context, ledger, "export", task, spec.receipt_key, partitions)
    files, lists = ledger.finalize_shards(done.receipts), []
    if to == "megatron":
        lists.append(ledger.put(DATA_PATH, _format_megatron_data_path(context.output, files).encode()))
    return derivation.draft(done, files, {"files": lists})


def _format_megatron_data_path(output: Folder, files: Iterable[ShardEntry]) -> str:
    """A line for each pair of files. megatron-core repeats several pairs only if they have weights."""
    tokens = {f"{output}/{file['name'][:-4]}": file["tokens"] for file in files if file["name"].endswith(".bin")}
    if len(tokens) > 1:
        return "".join(f"{count} {prefix}\n" for prefix, count in tokens.items())
    return "".join(f"{prefix}\n" for prefix in tokens)


COMMAND = Command(dataset_schema("export", ExportSettings), DatasetRequest, plan, check_forecast=_check_forecast)
