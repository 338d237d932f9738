"""The `tokenize` flow: run the partitions that have no receipt, and write the manifest."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import or_
from typing import Any

from tokenmill.flows.command import Command, TextRequest
from tokenmill.flows.context import FlowContext
from tokenmill.flows.output import migrations
from tokenmill.flows.output.carry_over import CarriedOverRows
from tokenmill.flows.output.ledger import Ledger
from tokenmill.flows.output.resume import EarlierRuns
from tokenmill.flows.planning.cleaning import add_cleaning
from tokenmill.flows.planning.dry_run import dry_run, sum_dry_runs
from tokenmill.flows.planning.inputs import check_no_leak_between_splits, match_inputs_with_output, process_input
from tokenmill.flows.planning.prescan import PrescanResult, prescan_input
from tokenmill.flows.planning.source import (
    choose_file_grouping,
    open_input,
    open_splits,
    run_inline_if_small,
    size_pool_for,
)
from tokenmill.flows.planning.tokenizer import find_room_for_reference, load_tokenizer
from tokenmill.flows.planning.warnings import fine_tuning_warnings, skipped_warnings, unsplit_file_warnings
from tokenmill.flows.transaction import WHOLE, InputPass, ManifestDraft, Plan, PlannedOutput, stale_splits
from tokenmill.tasks.common.units import plural
from tokenmill.tasks.config.settings import TOKENIZE
from tokenmill.tasks.dataset.manifest import TOKENIZER, Manifest, ManifestLists
from tokenmill.tasks.dataset.receipts import TOKENIZE_COUNTS, Receipt, sum_receipts
from tokenmill.tasks.dataset.shards import have_lineage, write_empty_shard
from tokenmill.tasks.dataset.summary import DryRun, Totals
from tokenmill.tasks.dataset.trace import number_input_files
from tokenmill.tasks.encode.load import CONFIG_FILE, TOKENIZER_FILE, get_tokenizer_name
from tokenmill.tasks.encode.tokenizer_info import TokenizerInfo
from tokenmill.tasks.io.files import redact_credentials
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.pipeline.layout import check_shape, plan_layout
from tokenmill.tasks.pipeline.rows import TokenizeSpec
from tokenmill.tasks.pipeline.source import Source
from tokenmill.tasks.render.answers import FORMAT_COUNTS, check_formats_not_mixed, warn_of_mixed_formats
from tokenmill.tasks.render.labels import LabelEncoder, LabelsSeen, build_label_encoder
from tokenmill.tasks.render.side_columns import ignoring_changes_rows
from tokenmill.tasks.shape.columns import Objective, RowLayout
from tokenmill.tasks.shape.fit import check_something_to_train
from tokenmill.tasks.sources.layouts import SPLITS
from tokenmill.tasks.tokenize import tokenize_partition


@dataclass(frozen=True, kw_only=True)
class TokenizeRequest(TextRequest):
    """An input, and the tokenizer for it."""

    tokenizer: Any  # a Hub name, a path or a tokenizer object


@dataclass(frozen=True)
class SplitPlan:
    """What goes into one split, or into the whole output. The tokenizer's files are in the pool's scratch folder."""

    source: Source
    tokenizer: TokenizerInfo
    layout: RowLayout
    ledger: Ledger
    carried: CarriedOverRows
    recorded: dict[str, Any]  # the settings, as the output stores them


def plan(context: FlowContext, request: TokenizeRequest) -> Plan:
    """Check the input, the tokenizer, the output and the memory."""
    plans = _plan_splits(context, request)
    outputs = {
        name: PlannedOutput(one.ledger, one.recorded, one.source.size, carried=one.carried)
        for name, one in plans.items()
    }

    def estimate() -> DryRun:
        return sum_dry_runs([dry_run(context, one.source, one.tokenizer, one.layout) for one in plans.values()])

    stale = [] if WHOLE in plans else stale_splits(context, outputs)
    spec = next(iter(plans.values())).source.spec
    return add_cleaning(context, spec, Plan(outputs, partial(run, context, plans), estimate, stale))


def _plan_splits(context: FlowContext, request: TokenizeRequest) -> dict[str, SplitPlan]:
    """Plan each split, or the whole output. The quick checks come first."""
    settings, pool = context.settings, context.pool
    if settings.tuning.splits:
        sources = open_splits(context, request, settings)
    else:
        sources = {WHOLE: open_input(context, request, settings)}
    found = {name: context.find_earlier_runs(None if name == WHOLE else context.output / name) for name in sources}
    spec = next(iter(sources.values())).spec
    check_shape(settings, spec.renderer)

    run_inline_if_small(context, sources.values())
    context.progress.begin("Loading the tokenizer", None)
    pool.prepare_for_loading(expects_kernels=settings.run.engine != "reference")
    facts = load_tokenizer(
        request.tokenizer,
        spec,
        pool.scratch,
        context.progress.say_once,
        encodes_here=pool.is_inline,
        reference_room=find_room_for_reference(context, sources.values()),
    )
    layout = plan_layout(settings, spec.renderer, facts)

    recorded = _recorded_settings(context, request, facts)
    fitting = {name: _match_settings(context, request, earlier, recorded, facts) for name, earlier in found.items()}
    size_pool_for(
        context,
        [choose_file_grouping(context, sources[name]) for name in sources],
        tokenizer_bytes=facts.resident_bytes,
        loaded_bytes=facts.reference_bytes,
        compiled=facts.engine == "compiled",
    )
    plans = {}
    for name, earlier in fitting.items():
        source, ledger, carried = match_inputs_with_output(context, sources[name], earlier)
        migrations.check_kept_rows(ledger.output, carried.manifest, carried.missing, settings, facts)
        carried.check_same_in_manifest({"tokenizer": recorded["tokenizer"]})
        plans[name] = SplitPlan(source, facts, layout, ledger, carried, recorded)
    for name, plan in plans.items():
        others = [file for other in plans.values() if other is not plan for file in other.carried.succession.new]
        check_no_leak_between_splits(context, name, plan.source, plan.ledger.known, plan.carried, others)
    return plans


def _recorded_settings(context: FlowContext, request: TokenizeRequest, facts: TokenizerInfo) -> dict[str, Any]:
    """The settings as the output stores them."""
    tokenizer, settings = request.tokenizer, context.settings.recorded()
    if facts.chat:
        settings["chat_template"] = facts.chat.recorded
    if facts.target_template is not None:
        settings["tgt_lang"] = facts.tgt_lang
    name = redact_credentials(get_tokenizer_name(tokenizer) or getattr(tokenizer, "name_or_path", "") or "an object")
    return {"tokenizer": {"name": name, "sha256": facts.digest}, **settings}


def _match_settings(
    context: FlowContext, request: TokenizeRequest, earlier: EarlierRuns, recorded: dict[str, Any], facts: TokenizerInfo
) -> EarlierRuns:
    """Rule out the earlier runs with other settings, apart from the changes that need no `--overwrite`."""
    compared, name = {"chat_template": None} | recorded, recorded["tokenizer"]["name"]
    # A tokenizer that a job trains changes with its corpus, which is no change of settings.
    if request.tokenizer_is_trained_by_job and earlier.saved_settings.get("tokenizer", {}).get("name") == name:
        del compared["tokenizer"]
    if _may_ignore_more(context, earlier):
        del compared["ignore"]
    return earlier.matching_settings(compared, migrations.settings_before_prefix_space(name, facts.unspaced_digest))


def _may_ignore_more(context: FlowContext, earlier: EarlierRuns) -> bool:
    """Whether `--ignore` has only gained names, as the remedy for a record that has stopped a run.

    That needs no `--overwrite` of an unfinished output. Rows that cannot be made again must not have used such a field.
    """
    saved, given = {*earlier.saved_settings.get("ignore", ())}, {*context.settings.tuning.ignore}
    if not earlier.finished_manifest():
        return saved <= given
    return saved <= given and context.settings.run.keep_missing and not any(map(ignoring_changes_rows, given - saved))


def run(context: FlowContext, plans: Mapping[str, SplitPlan]) -> dict[str, ManifestDraft]:
    """Tokenize the input into the output folder, or each of its splits into a folder there."""
    if reason := next(iter(plans.values())).tokenizer.engine_reason:
        context.progress.say(f"Using the reference engine: {reason}.")
    prescans = {name: prescan_input(context, plan.ledger, plan.source) for name, plan in plans.items()}
    seen = reduce(or_, (prescanned.labels or LabelsSeen() for prescanned in prescans.values()))
    labels = _number_labels(max(plans.values(), key=lambda plan: len(plan.carried.receipts)), seen)
    return {name: _tokenize_split(context, name, plan, prescans[name], labels) for name, plan in plans.items()}


def _tokenize_split(
    context: FlowContext, split: str, plan: SplitPlan, prescanned: PrescanResult, labels: LabelEncoder | None
) -> ManifestDraft:
    source, ledger, tokenizer = plan.source, plan.ledger, plan.tokenizer
    context.progress.begin(f"Tokenizing {split}".strip(), prescanned.total, prescanned.unit)
    spec = TokenizeSpec(prescanned.spec, tokenizer, plan.layout, labels, ledger.earlier.key_salt)
    plan.carried.check_same_in_manifest({"columns": _column_types(spec)})

    for name in (TOKENIZER_FILE, CONFIG_FILE):
        ledger.put(f"{TOKENIZER}/{name}", (context.pool.scratch / name).read_bytes())
    task = partial(tokenize_partition, spec, ledger.folder)
    done, carried = process_input(context, ledger, source, plan.carried, "tokenize", task, spec, prescanned.partitions)

    receipts = done.receipts
    shards = ledger.finalize_shards(receipts, prescanned.receipts)
    shards, numbered_files = number_input_files(receipts, shards, context.disk_index)
    shards = shards or [write_empty_shard(ledger.folder, spec.schema)]
    check_formats_not_mixed(counts := sum_receipts(receipts))
    totals = sum_receipts(receipts, shards, at_least=TOKENIZE_COUNTS, without=FORMAT_COUNTS) | carried.totals
    check_something_to_train(totals["rows"], totals["skipped"], context.settings)
    warnings = [
        *source.notes,
        *(spec.labels.warnings if spec.labels else ()),
        *_warnings(totals, receipts, ledger.output),
        *fine_tuning_warnings(totals, tokenizer, context.settings),
        *warn_of_mixed_formats(counts),
        *unsplit_file_warnings(context, source, done.receipts),
    ]
    lists = ManifestLists(
        shards, (receipt["key"] for receipt in receipts), carried.inputs(source.files), numbered_files
    )
    facts = context.facts(warnings, done.reused, tokenizer.engine, tokenizer.engine_reason)
    manifest = _build_manifest(plan, spec, totals) | {"has_lineage": have_lineage(shards)}
    return ManifestDraft(manifest, lists, facts, InputPass(spec.records, receipts))


def _number_labels(plan: SplitPlan, seen: LabelsSeen) -> LabelEncoder | None:
    """Rows that are carried over cannot be renumbered, so with those a new class gets the next free number."""
    settings, old = plan.source.spec.settings, plan.carried.manifest
    if not settings.label_column:
        return None
    if not plan.carried.receipts or settings.read.classes:
        return build_label_encoder(settings, seen)
    if old["classes"] is None:
        labels = build_label_encoder(
            settings, replace(seen, integers=seen.integers and old["columns"]["labels"] != "float")
        )
        plan.carried.check_same_in_manifest({"classes": list(labels.classes) if labels.classes else None})
        return labels
    labels = build_label_encoder(settings, replace(seen, integers=False, numbers=False))
    return replace(labels, classes=tuple(dict.fromkeys([*old["classes"], *(labels.classes or ())])))


def _column_types(spec: TokenizeSpec) -> dict[str, str]:
    return {field.name: str(field.type) for field in spec.schema}


def _build_manifest(plan: SplitPlan, spec: TokenizeSpec, totals: Totals) -> Manifest:
    manifest: Manifest = {
        "settings": plan.recorded,
        "tokenizer": plan.recorded["tokenizer"],
        "pad_id": plan.tokenizer.pad_id,
        "eos_id": plan.tokenizer.eos_id,
        "vocab_size": plan.tokenizer.vocab_size,
        "is_padded": plan.layout.pad_id is not None,
        "has_separator": plan.layout.objective is Objective.MASKED or plan.layout.outputs[0].special_token_count > 0,
        "columns": _column_types(spec),
        "splits": 0,
        "kept": [name for name, _ in spec.records.kept],
        "classes": list(spec.labels.classes) if spec.labels and spec.labels.classes is not None else None,
        "totals": totals,
    }
    if plan.layout.objective:
        manifest["objective"] = plan.layout.objective.value
        manifest["input_columns"] = spec.records.describe_columns()
    if plan.layout.outputs[0].pads_left:
        manifest["pad_side"] = "left"
    return manifest


def _warnings(totals: Totals, receipts: Sequence[Receipt], folder: Folder) -> Iterator[str]:
    if count := totals["spelled_special_tokens"]:
        yield (
            f"The text spells {plural(count, 'special token')}, encoded as such, as transformers does. "
            "Pass --split-special-tokens to encode them as plain text."
        )
    yield from skipped_warnings(totals, receipts, folder)
    if not totals["rows"]:
        yield f"The dataset has no rows, from {plural(totals['records'], 'record')}."


COMMAND = Command(
    TOKENIZE,
    TokenizeRequest,
    plan,
    arguments=["tokenizer"],
    split_names=lambda settings: SPLITS if settings.tuning.splits else (),
    compared_late=["ignore"],  # see `_may_ignore_more`
)
