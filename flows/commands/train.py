"""The `train` flow: count the words on the cluster, and merge them in one process or in rounds."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain

from tokenmill.flows.command import Command
from tokenmill.flows.context import FlowContext
from tokenmill.flows.incremental import CompletedPass
from tokenmill.flows.output.carry_over import CarriedOverRows
from tokenmill.flows.planning.cleaning import add_cleaning
from tokenmill.flows.planning.inputs import process_input
from tokenmill.flows.planning.prescan import PrescanResult, prescan_input
from tokenmill.flows.planning.warnings import skipped_warnings, unsplit_file_warnings
from tokenmill.flows.runtime.child import send_to_parent
from tokenmill.flows.training.checkpoints import CheckpointKeys, SelectionCheckpoint, checkpoint_keys
from tokenmill.flows.training.plan import TrainPlan, TrainRequest, merged_vocab_size, plan_train
from tokenmill.flows.training.rounds import merge_in_rounds, run_in_merging_process
from tokenmill.flows.training.unigram import train_pieces
from tokenmill.flows.training.words import select_training_words, write_word_files
from tokenmill.flows.transaction import WHOLE, InputPass, ManifestDraft, Plan, PlannedOutput
from tokenmill.tasks.common.digest import stable_hash
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.units import KiB, format_bytes, plural
from tokenmill.tasks.config.groups import CountSettings, VocabSettings
from tokenmill.tasks.config.settings import TRAIN
from tokenmill.tasks.dataset.check import changed_files
from tokenmill.tasks.dataset.manifest import Manifest, ManifestLists
from tokenmill.tasks.dataset.parts import Part, read_json_part
from tokenmill.tasks.dataset.receipts import Receipt, sum_receipts
from tokenmill.tasks.dataset.summary import DryRun, Totals, TrainingResult
from tokenmill.tasks.encode.load import CONFIG_FILE, TOKENIZER_FILE
from tokenmill.tasks.vocab.count import LARGEST_TOTAL, compile_kernels, count_partition, read_excerpts
from tokenmill.tasks.vocab.rounds import RoundSpec
from tokenmill.tasks.vocab.save import SaveSpec, merge_and_save, save_rounds, save_unigram
from tokenmill.tasks.vocab.select import WordSelection
from tokenmill.tasks.vocab.trainer_config import BASE_FILE, NEW_TOKENS_FILE, words_are_bytes
from tokenmill.tasks.vocab.word_files import LONGEST_WORD_BYTES, WordFile

FILES = (TOKENIZER_FILE, CONFIG_FILE)


def plan(context: FlowContext, request: TrainRequest) -> Plan:
    """Check the recipe, the input, the output and the memory."""
    training = plan_train(context, request)
    names = (*FILES, NEW_TOKENS_FILE) if training.trainer_config.base else FILES
    output = PlannedOutput(training.ledger, training.recorded, training.source.size, names, carried=training.carried)
    whole = Plan({WHOLE: output}, partial(run, context, training, names), partial(_dry_run, context, training))
    return add_cleaning(context, training.source.spec, whole)


def run(context: FlowContext, plan: TrainPlan, names: Sequence[str]) -> ManifestDraft:
    """Train a tokenizer on the input, and save the files with these names in the output folder."""
    source, ledger = plan.source, plan.ledger
    kernels = plan.spec.splitting, plan.spec.engine
    context.compile_once(kernels, partial(compile_kernels, *kernels), "this kind of training")
    prescanned = prescan_input(context, ledger, source)
    context.progress.begin("Counting", prescanned.total, prescanned.unit)
    counted, carried = _count_words(context, plan, prescanned)
    totals = _counted_totals(counted.receipts) | carried.totals

    keys = checkpoint_keys(plan, counted.receipts)
    saved = SelectionCheckpoint.load(ledger, keys.selection)
    selected, words = (saved, []) if saved else select_training_words(context, plan, counted.receipts, keys.selection)
    unfinished = filter(None, map(ledger.reusable, (keys.rounds, keys.pieces)))
    ledger.finalize_shards(counted.receipts, chain([selected.receipt], unfinished, prescanned.receipts))
    if not selected.selection.kept_words:
        raise _no_words_error(selected.selection, totals)

    key = stable_hash(keys.selection, plan.trainer_config.digest, [file.found_in for file in source.files])
    old = ledger.earlier.finished_manifest()
    if old and old["key"] == key and not any(changed_files(context.output, old["files"])):
        trained, files = old["trained"], old["files"]
    else:
        trained = _train(context, plan, counted.receipts, keys, selected, words)
        files = [ledger.put(name, (context.pool.scratch / name).read_bytes()) for name in names]
        # Again, so that nothing of the rounds stays.
        ledger.finalize_shards(counted.receipts, chain([selected.receipt], prescanned.receipts))

    totals = _final_totals(plan, totals, selected.selection, trained)
    manifest: Manifest = {"settings": plan.recorded, "key": key, "trained": trained, "totals": totals, "files": files}
    warnings = [
        *source.notes,
        *skipped_warnings(totals, counted.receipts, context.output),
        *_warnings(plan, totals),
        *trained["warnings"],
        *unsplit_file_warnings(context, source, counted.receipts),
    ]
    facts = context.facts(warnings, counted.reused, plan.spec.engine, plan.engine_reason)
    facts["word_table"] = plan.table_bytes
    lists = ManifestLists(inputs=carried.inputs(source.files))
    return ManifestDraft(manifest, lists, facts, InputPass(prescanned.spec, counted.receipts))


def _dry_run(context: FlowContext, plan: TrainPlan) -> DryRun:
    source = plan.source
    partitions = source.partitions(context.settings.run.partition_size, context.output)
    count = sum(1 for _ in partitions) if source.files else None
    facts = context.facts(source.notes, engine=plan.spec.engine, engine_reason=plan.engine_reason)
    return {**context.dry_run(count, source.size, facts), "word_table": plan.table_bytes}


def _count_words(
    context: FlowContext, plan: TrainPlan, prescanned: PrescanResult
) -> tuple[CompletedPass, CarriedOverRows]:
    if plan.engine_reason:
        context.progress.say(f"Counting on the reference engine: {plan.engine_reason}.")
    spec = replace(plan.spec, records=prescanned.spec)
    task = partial(count_partition, spec)
    return process_input(context, plan.ledger, plan.source, plan.carried, "count", task, spec, prescanned.partitions)


def _counted_totals(counted: Sequence[Receipt]) -> Totals:
    if sum(receipt["counts"].get("weighted_bytes", 0) for receipt in counted) >= LARGEST_TOTAL:
        raise InputError("The counts add up to more than 64 bits hold.", "Scale down the counts or the weights.")
    return sum_receipts(counted, at_least=("records", "text_bytes", "cut_words"), without=("weighted_bytes",))


def _train(
    context: FlowContext,
    plan: TrainPlan,
    counted: Sequence[Receipt],
    keys: CheckpointKeys,
    selected: SelectionCheckpoint,
    words: list[WordFile],
) -> TrainingResult:
    """Train on the selected words, and leave the tokenizer's files in the scratch folder."""
    plan.ledger.record_new_work()
    trainer_config, spec = plan.trainer_config, _round_spec(context, plan, selected.chars)
    saving = SaveSpec(trainer_config, _read_text_samples(context, plan, counted), context.pool.scratch)
    kept_bytes = selected.selection.kept_bytes
    vocab_size = min(trainer_config.rules.vocab_size, trainer_config.base_size + kept_bytes)
    if selected.words and plan.may_merge_at_once(kept_bytes):
        merge = partial(
            merge_and_save, saving, spec, selected.words, kept_bytes + selected.selection.kept_words, send_to_parent
        )
        context.progress.begin("Merging", vocab_size, "tokens")
        return run_in_merging_process(context, merge, kept_bytes, vocab_size)
    if kept_bytes > plan.table_bytes:
        context.progress.say(
            f"The distinct words take {format_bytes(kept_bytes)}, and the table holds "
            f"{format_bytes(plan.table_bytes)}, so they are merged in rounds."
        )
    get_words = cache(lambda: words or write_word_files(context, plan, counted))
    spec = merge_in_rounds(context, plan, spec, keys.rounds, get_words)
    save = partial(save_rounds, saving, spec)
    if trainer_config.unigram:
        save = partial(save_unigram, saving, spec, train_pieces(context, plan, spec, keys.pieces, get_words))
    context.progress.begin("Saving", None)
    return run_in_merging_process(context, save, 0, vocab_size)


def _round_spec(context: FlowContext, plan: TrainPlan, chars: Part) -> RoundSpec:
    trainer_config, folder = plan.trainer_config, plan.ledger.folder
    rules, base = replace(trainer_config.rules, vocab_size=merged_vocab_size(trainer_config)), None
    if trainer_config.unigram:
        rules = replace(rules, max_token_length=trainer_config.unigram.max_piece_length + 1)
    if trainer_config.base:
        folder.write(base := folder.temporary_name(), (context.pool.scratch / BASE_FILE).read_bytes())
    # A character can be a token by itself, and another with the affixes of each place at which it occurs.
    most_first = len(rules.first_tokens) + len(rules.initial_alphabet) + 2 * len(read_json_part(folder, chars)["chars"])
    as_bytes = words_are_bytes(trainer_config.splitting)
    return RoundSpec(folder, rules, plan.spec.count_unit, as_bytes, max(rules.vocab_size, most_first), chars, base)


def _read_text_samples(context: FlowContext, plan: TrainPlan, counted: Sequence[Receipt]) -> dict[str, list[str]]:
    inputs = {file.path: file.found_in for file in plan.source.files} or {path: path for path in plan.source.paths}
    inputs |= {path: "missing inputs" for path in plan.carried.missing if path not in inputs}
    return {} if context.settings[CountSettings].counts else read_excerpts(plan.ledger.folder, counted, inputs)


def _final_totals(plan: TrainPlan, counted: Totals, selection: WordSelection, trained: TrainingResult) -> Totals:
    unit, base_size = plan.spec.count_unit, plan.trainer_config.base_size
    is_whole = selection.kept_words == selection.words and selection.threshold == 1
    threshold = selection.threshold / unit if unit > 1 else selection.threshold
    new: Totals = {"new_tokens": trained["vocab_size"] - base_size} if plan.trainer_config.base else {}
    return {
        **counted,
        **new,
        "threshold": 1 if is_whole else threshold,
        "words": selection.words,
        "word_bytes": selection.word_bytes,
        "kept_words": selection.kept_words,
        "kept_bytes": selection.kept_bytes,
        "exact": is_whole and not counted["cut_words"],
        "share_kept": selection.kept_bytes / selection.word_bytes,
        "alphabet_size": trained["alphabet_size"],
        "bytes_per_token": trained["bytes_per_token"],
        "merges": trained["merges"],
        "vocab_size": trained["vocab_size"],
        "rows": counted["records"] + counted.get("added_by_map", 0) - sum(counted["skipped"].values()),
        "tokens": trained["vocab_size"],
    }


def _no_words_error(selection: WordSelection, totals: Totals) -> InputError:
    if selection.words:
        return InputError("--word-table is too small to keep any word.", "Give at least 1MB.")
    return InputError(
        f"The corpus has no words to train on, in {plural(totals['records'], 'record')}.", "Check the input and --text."
    )


def _warnings(plan: TrainPlan, totals: Totals) -> Iterator[str]:
    size, rules = totals["vocab_size"], plan.trainer_config.rules
    if size < rules.vocab_size:
        is_limiting = {
            "--min-frequency": rules.min_frequency > 1,
            "--max-token-length": bool(rules.max_token_length),
            "--word-table": totals["threshold"] != 1,
        }
        limits = " or ".join(flag for flag, limits in is_limiting.items() if limits)
        remedy = f"Give more text, or relax {limits}" if limits else "Give more text"
        yield (
            f"The vocabulary could not be filled: it has {size:,} of {rules.vocab_size:,} tokens, as no pair is left "
            f"to merge. {remedy}."
        )
    if totals["alphabet_size"] > rules.vocab_size:
        yield (
            f"The special tokens and the alphabet alone make {totals['alphabet_size']:,} tokens, which is over "
            "--vocab-size, so nothing was merged. Raise it, or pass --limit-alphabet."
        )
    if totals["cut_words"]:
        yield f"Cut {plural(totals['cut_words'], 'word')} of over {LONGEST_WORD_BYTES // KiB} KiB into pieces."


COMMAND = Command(
    TRAIN,
    TrainRequest,
    plan,
    arguments=["like", "preset", "extend"],
    compared_late=VocabSettings.model_fields,  # other values of these merge the same word counts again
    redone_in_full="train merges all words again when any text is new, and another tokenizer changes every id.",
)
