"""The `clean` flow: take the input through the transforms, and write its text as a dataset."""

from functools import partial

from tokenmill.flows.command import Command, TextRequest
from tokenmill.flows.context import FlowContext
from tokenmill.flows.output.carry_over import CarriedOverRows
from tokenmill.flows.output.ledger import Ledger
from tokenmill.flows.planning.cleaning import add_cleaning
from tokenmill.flows.planning.inputs import match_inputs_with_output, process_input
from tokenmill.flows.planning.prescan import prescan_input
from tokenmill.flows.planning.source import choose_file_grouping, open_input, run_inline_if_small, size_pool_for
from tokenmill.flows.planning.warnings import skipped_warnings, unsplit_file_warnings
from tokenmill.flows.transaction import WHOLE, InputPass, ManifestDraft, Plan, PlannedOutput
from tokenmill.tasks.clean import CleanSpec, clean_partition
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.units import plural
from tokenmill.tasks.config.settings import CLEAN
from tokenmill.tasks.dataset.manifest import ManifestLists
from tokenmill.tasks.dataset.receipts import sum_receipts
from tokenmill.tasks.dataset.shards import write_empty_shard
from tokenmill.tasks.dataset.summary import DryRun
from tokenmill.tasks.dataset.text import TEXT, build_text_manifest
from tokenmill.tasks.dataset.trace import number_input_files
from tokenmill.tasks.pipeline.source import Source


def plan(context: FlowContext, request: TextRequest) -> Plan:
    """Check the input, the output and the memory."""
    settings, recorded = context.settings, context.settings.recorded()
    if len(settings.read.text) > 1:
        raise InputError("A text dataset has one text.", "Join the columns with a template, or --keep the others.")
    if TEXT.name in settings.read.keep:
        raise InputError(f"Two columns would be named {TEXT.name!r}.", "Drop it from --keep.")
    source = open_input(context, request, settings)
    earlier = context.find_earlier_runs().matching_settings(recorded)
    run_inline_if_small(context, [source])
    size_pool_for(context, [choose_file_grouping(context, source)], tokenizer_bytes=0, compiled=False)
    source, ledger, carried = match_inputs_with_output(context, source, earlier)

    def dry_run() -> DryRun:
        partitions = source.partitions(settings.run.partition_size, context.output)
        count = sum(1 for _ in partitions) if source.files else None
        return context.dry_run(count, source.size, context.facts(source.notes))

    output = PlannedOutput(ledger, recorded, source.size, carried=carried)
    whole = Plan({WHOLE: output}, partial(run, context, source, ledger, carried), dry_run)
    return add_cleaning(context, source.spec, whole)


def run(context: FlowContext, source: Source, ledger: Ledger, carried: CarriedOverRows) -> ManifestDraft:
    """Clean the partitions that have no receipt, and describe the dataset."""
    prescanned = prescan_input(context, ledger, source)
    spec = CleanSpec(prescanned.spec)
    carried.check_same_in_manifest({"columns": {field.name: str(field.type) for field in spec.schema}})
    context.progress.begin("Cleaning", prescanned.total, prescanned.unit)
    task = partial(clean_partition, spec, ledger.folder)
    done, carried = process_input(context, ledger, source, carried, "clean", task, spec, prescanned.partitions)

    receipts = done.receipts
    shards = ledger.finalize_shards(receipts, prescanned.receipts)
    shards, numbered_files = number_input_files(receipts, shards, context.disk_index)
    shards = shards or [write_empty_shard(ledger.folder, spec.schema)]
    totals = sum_receipts(receipts, shards, at_least=("records", "rows", "tokens", "text_bytes")) | carried.totals
    warnings = [
        *source.notes,
        *skipped_warnings(totals, receipts, ledger.output),
        *[f"The dataset has no rows, from {plural(totals['records'], 'record')}."] * (not totals["rows"]),
        *unsplit_file_warnings(context, source, receipts),
    ]
    keys = (receipt["key"] for receipt in receipts)
    return ManifestDraft(
        build_text_manifest(spec.schema, context.settings.recorded(), totals),
        ManifestLists(shards, keys, carried.inputs(source.files), numbered_files),
        context.facts(warnings, done.reused),
        InputPass(spec.records, receipts),
    )


COMMAND = Command(CLEAN, TextRequest, plan)
