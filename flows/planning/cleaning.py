"""What cleaning adds to a command that reads text: its kernels, its funnel, and the dataset of `--dropped`."""

import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from operator import attrgetter

from tokenmill.flows.context import FlowContext
from tokenmill.flows.incremental import run_missing_partitions
from tokenmill.flows.output.ledger import Ledger
from tokenmill.flows.transaction import DROPPED, ManifestDraft, Plan, PlannedOutput
from tokenmill.tasks.cleaning.decontaminate import NGRAM_WORDS
from tokenmill.tasks.common.digest import stable_hash
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.units import plural
from tokenmill.tasks.config.cleaning import FILTERS
from tokenmill.tasks.dataset.manifest import Manifest, ManifestLists
from tokenmill.tasks.dataset.parts import parts_with_suffix
from tokenmill.tasks.dataset.receipts import sum_receipts
from tokenmill.tasks.dataset.shards import write_empty_shard
from tokenmill.tasks.dataset.summary import Totals
from tokenmill.tasks.dataset.text import DROPPED_KIND, build_text_manifest
from tokenmill.tasks.dataset.trace import number_input_files
from tokenmill.tasks.io.files import is_within
from tokenmill.tasks.pipeline.dropped import (
    DROPPED_SUFFIX,
    DroppedPart,
    build_funnel,
    dropped_schema,
    write_dropped_shards,
)
from tokenmill.tasks.pipeline.spec import RecordSpec


def add_cleaning(context: FlowContext, spec: RecordSpec, plan: Plan) -> Plan:
    """Extend the plan of a command that reads text, if its settings clean. Its drafts must have their `input_pass`."""
    if not context.settings.has_funnel:
        return plan
    for output in plan.outputs.values():
        if output.carried and spec.eval_sets:
            output.carried.check_same_in_manifest({"eval_sets": spec.eval_sets.digest})
    dropped = _plan_dropped(context)

    def run() -> dict[str, ManifestDraft]:
        if context.settings.cleaning.filter:
            context.compile_once(FILTERS, _compile_in_child, "the filters")
        drafts = {name: _add_funnel(context, draft) for name, draft in plan.draft_outputs().items()}
        return drafts | ({DROPPED: _write_dropped(context, dropped.ledger, plan, drafts)} if dropped else {})

    return replace(plan, outputs={**plan.outputs, **({DROPPED: dropped} if dropped else {})}, run=run)


def _compile_in_child() -> None:
    from tokenmill.tasks.cleaning.filters import compile_kernels  # the driver does not load Numba

    compile_kernels()


def _add_funnel(context: FlowContext, draft: ManifestDraft) -> ManifestDraft:
    assert draft.input_pass
    (spec, receipts), totals = draft.input_pass, draft.manifest["totals"]
    more: Totals = {"funnel": build_funnel(context.settings.recorded(), totals, receipts)}
    manifest, facts = draft.manifest.copy(), draft.facts.copy()
    if spec.eval_sets:
        manifest["eval_sets"], more["test_items"] = spec.eval_sets.digest, dict(spec.eval_sets.counts)
        facts["warnings"] = [*facts["warnings"], *spec.eval_sets.notes]
        if 2 * (short := spec.eval_sets.counts["short_items"]) > (items := spec.eval_sets.counts["items"]):
            facts["warnings"].append(
                f"{short:,} of {plural(items, 'test item')} have under {NGRAM_WORDS} words, and were not looked for."
            )
    if folder := context.dropped:
        facts["dropped"] = str(folder)
    return draft._replace(manifest=manifest | Manifest(totals=totals | more), facts=facts)


def _plan_dropped(context: FlowContext) -> PlannedOutput | None:
    if not (folder := context.dropped):
        return None
    if is_within(folder.url, context.output.url) or is_within(context.output.url, folder.url):
        raise InputError(f"--dropped {folder} overlaps the output {context.output}.", "Give it a folder of its own.")
    # It belongs to one output, which may move with it.
    origin, marks = str(context.output), [stable_hash(posixpath.relpath(str(context.output), str(folder)))]
    try:
        earlier = context.find_earlier_runs(folder, DROPPED_KIND)
        ledger = Ledger(earlier if context.settings.run.prune else earlier.matching_source(origin, marks))
    except InputError as error:
        cause, remedy, place = error.args
        raise InputError(cause, remedy.replace("--output", "--dropped"), place) from None
    return PlannedOutput(ledger, {"source": origin}, None, source_marks=marks, kind=DROPPED_KIND)


def _write_dropped(
    context: FlowContext, ledger: Ledger, plan: Plan, drafts: Mapping[str, ManifestDraft]
) -> ManifestDraft:
    passes = {name: draft.input_pass for name, draft in drafts.items() if draft.input_pass}

    def list_parts() -> Iterator[DroppedPart]:
        found = (
            (plan.outputs[name].ledger.folder, part, receipt["inputs"], receipt["units"])
            for name, input_pass in passes.items()
            for receipt in input_pass.receipts
            for part in parts_with_suffix(receipt["parts"], DROPPED_SUFFIX)
            if receipt["skipped"]
        )
        return (DroppedPart(index, *fields) for index, fields in enumerate(found))

    schema, *others = (dropped_schema(input_pass.spec) for input_pass in passes.values())
    if any(other != schema for other in others):
        raise InputError("A kept column has other types in the splits, and --dropped is one dataset.", "Drop --keep.")
    context.progress.begin("Writing the dropped records", sum(part.size for part in list_parts()))
    task = partial(write_dropped_shards, ledger.folder, schema, 2 * context.settings.run.partition_size)
    done = run_missing_partitions(context, ledger, "dropped", task, attrgetter("key"), list_parts())
    shards, files = number_input_files(done.receipts, ledger.finalize_shards(done.receipts), context.disk_index)
    shards = shards or [write_empty_shard(ledger.folder, schema)]
    totals = sum_receipts(done.receipts, shards, at_least=("records", "rows", "tokens"))
    if lacking := sum(sum(draft.manifest["totals"]["skipped"].values()) for draft in drafts.values()) - totals["rows"]:
        next(iter(drafts.values())).facts["warnings"].append(
            f"{ledger.output} lacks {plural(lacking, 'record')} of inputs that were gone before --dropped was given."
        )
    lists = ManifestLists(shards, (receipt["key"] for receipt in done.receipts), lineage_files=files)
    manifest = build_text_manifest(schema, {}, totals) | Manifest(kind=DROPPED_KIND, source=str(context.output))
    return ManifestDraft(manifest, lists, context.facts((), done.reused))
