"""The `pack` flow: fill rows of one length with a dataset's documents."""

from dataclasses import replace
from functools import partial

import pyarrow as pa

from tokenmill.flows.command import Command, DatasetRequest, StepForecast
from tokenmill.flows.context import FlowContext
from tokenmill.flows.incremental import run_missing_partitions
from tokenmill.flows.planning.derive import (
    Derivation,
    check_can_concatenate,
    check_rows_are_documents,
    check_unpacked,
    prepare_derivation,
)
from tokenmill.flows.transaction import ManifestDraft, Plan
from tokenmill.tasks.common.errors import InputError, quote_names
from tokenmill.tasks.config.groups import PackSettings
from tokenmill.tasks.config.settings import dataset_schema
from tokenmill.tasks.dataset.manifest import Manifest, read_manifest
from tokenmill.tasks.dataset.receipts import sum_counts
from tokenmill.tasks.derive.pack import estimate_pool_bytes, pack_shards, packed_columns, plan_partitions
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.shape.columns import ColumnRole, Objective


def plan(context: FlowContext, request: DatasetRequest) -> Plan:
    """Check that the dataset's rows are documents that can be packed."""
    context = _choose_strategy(context, request.dataset)
    settings = context.settings[PackSettings]
    derivation = prepare_derivation(
        context,
        request.dataset,
        extra_bytes=lambda source, shards: estimate_pool_bytes(
            source, settings, sum(shard["rows"] for shard in shards)
        ),
    )
    source, warnings = derivation.source, check_rows_are_documents(derivation, keeps_masks=True)
    if source.is_packed:
        raise InputError(f"{source.folder} is packed already.", "Pack the dataset that it was made from.")
    lost = (column for column in source.columns if not column.survives_packing)
    if dropped := [column.name for column in lost if column.role is not ColumnRole.MASK]:  # that one is all ones
        warnings.append(f"A packed row holds many documents, so these columns are left out: {quote_names(dropped)}.")
    return replace(derivation, warnings=warnings).as_plan(run)


def run(derivation: Derivation) -> ManifestDraft:
    """Pack the dataset's documents into rows of one length."""
    context, source = derivation.context, derivation.source
    settings = context.settings[PackSettings]
    # Rows that were packed with the labels as they came are wrong, so their receipts must not match.
    has_labels = any(column.role is ColumnRole.LABELS for column in source.columns)
    spec = derivation.spec(settings.length, settings.strategy, *["first labels ignored"] * has_labels)
    context.progress.begin("Packing", derivation.size)
    task = partial(pack_shards, spec, settings)
    done = run_missing_partitions(
        context, derivation.ledger, "pack", task, spec.receipt_key, plan_partitions(derivation.shards, settings)
    )
    counts = sum_counts(receipt["counts"] for receipt in done.receipts)
    waste = 1 - counts["tokens"] / (counts["rows"] * settings.length) if counts.get("rows") else 0.0
    changes: Manifest = {"kept": [], "classes": None, "windows": None, "totals": {"waste": waste}}
    return derivation.draft_dataset(done, changes, pa.schema(column.field for column in packed_columns(source)))


def _choose_strategy(context: FlowContext, dataset: Folder) -> FlowContext:
    """Switch masked data to best fit, since an answer must stay in one row with its prompt."""
    settings = context.settings[PackSettings]
    if read_manifest(dataset).get("objective") != Objective.MASKED or settings.strategy == "best-fit":
        return context
    if "strategy" in settings.model_fields_set:
        raise InputError(f"{dataset} has loss masks, and --strategy concat would cut its rows.", "Drop the flag.")
    return replace(context, settings=context.settings.updated(PackSettings, strategy="best-fit"))


def _check_forecast(forecast: StepForecast) -> None:
    check_unpacked(forecast, "Pack the dataset that it is made from.")
    check_can_concatenate("pack", forecast.dataset, keeps_masks=True)


COMMAND = Command(
    dataset_schema("pack", PackSettings),
    DatasetRequest,
    plan,
    check_forecast=_check_forecast,
    compared_late=["strategy"],
)
