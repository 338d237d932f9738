"""The `train` flow: count on the cluster, select the words that fit, and merge in one process."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import orjson

from tokenmill.flows.planning.survey import Surveyed, survey_input
from tokenmill.flows.planning.train import TrainPlan, check_merge_fits, plan_train
from tokenmill.flows.planning.warnings import skipped_warnings, unsplit_files
from tokenmill.flows.runtime.budget import LOADING_BYTES
from tokenmill.flows.runtime.child import in_child, tell
from tokenmill.flows.runtime.context import FlowContext
from tokenmill.flows.runtime.resume import Completed, run_missing_of_source
from tokenmill.flows.runtime.sort import plan_bucket_ranges
from tokenmill.flows.runtime.spilled import SpilledResults
from tokenmill.tasks.dataset.check import changed_files
from tokenmill.tasks.dataset.manifest import Manifest, ManifestLists
from tokenmill.tasks.dataset.parts import keep_part, new_sink, parts_ending, write_part
from tokenmill.tasks.dataset.receipts import Receipt, digest_of, totals_of, write_receipt
from tokenmill.tasks.dataset.summary import DryRun, Summary, Totals, Trained
from tokenmill.tasks.encode.cache import compiling_notice, is_compiled
from tokenmill.tasks.encode.load import CONFIG_FILE, TOKENIZER_FILE
from tokenmill.tasks.errors import InputError
from tokenmill.tasks.settings import CountSettings
from tokenmill.tasks.units import MB, KiB, plural
from tokenmill.tasks.vocab.blueprint import words_are_bytes
from tokenmill.tasks.vocab.census import SCHEMA, Census
from tokenmill.tasks.vocab.excerpts import samples_of
from tokenmill.tasks.vocab.lazy import LazyFunction
from tokenmill.tasks.vocab.limits import LARGEST_TOTAL, LONGEST_WORD_BYTES, merging_bytes

RANGE_BYTES = 24 * MB  # of counts, that one task adds up
FILES = (TOKENIZER_FILE, CONFIG_FILE)


def run(context: FlowContext) -> Summary | DryRun:
    """Train a tokenizer on the input, and save it in the output folder."""
    plan = plan_train(context)
    if context.settings.run.dry_run:
        return _dry_run(context, plan)
    source, ledger = plan.source, plan.ledger
    context.claim(ledger)
    plan.carried.check_whole(ledger)
    ledger.begin(plan.recorded, source.size, FILES)
    _compile_once(context, plan)
    surveyed = survey_input(context, ledger, source)
    context.progress.begin("Counting", surveyed.total, surveyed.unit)
    done = _count(context, plan, surveyed)
    carried, notes = plan.carried.without_moved(done.receipts, context.disk_index)
    counted = Completed(carried.merged_with(done.receipts, context.disk_index), done.reused + len(carried.receipts))
    totals = _counted_totals(counted.receipts) | carried.totals

    selection_key = digest_of((receipt["key"] for receipt in counted.receipts), plan.word_table)
    selection = ledger.reusable(selection_key) or _select(context, plan, counted.receipts, selection_key)
    ledger.settle(counted.receipts, chain([selection], surveyed.receipts))
    if not selection["counts"]["kept_words"]:
        raise _no_words(selection, totals)

    key = digest_of(selection_key, plan.blueprint.digest, [file.found_in for file in source.files])
    old = ledger.finished_manifest()
    if old and old["key"] == key and not any(changed_files(context.output, old["files"])):
        trained, files = old["trained"], old["files"]
    else:
        trained = _merge(context, plan, counted.receipts, selection)
        files = [ledger.put(name, (context.pool.scratch / name).read_bytes()) for name in FILES]

    totals = _final_totals(plan, totals, selection, trained)
    manifest: Manifest = {"settings": plan.recorded, "key": key, "trained": trained, "totals": totals, "files": files}
    warnings = [
        *source.notes,
        *notes,
        *skipped_warnings(totals, context.output),
        *_warnings(plan, totals),
        *trained["warnings"],
        *unsplit_files(context, source, counted.receipts),
    ]
    facts = context.facts(warnings, counted.reused, plan.spec.engine, plan.engine_reason)
    return context.complete(ledger, manifest, ManifestLists(inputs=carried.inputs or source.entries), facts)


def _dry_run(context: FlowContext, plan: TrainPlan) -> DryRun:
    source = plan.source
    partitions = source.partitions(context.settings.run.partition_size, context.output)
    count = sum(1 for _ in partitions) if source.files else None
    facts = context.facts(source.notes, engine=plan.spec.engine, engine_reason=plan.engine_reason)
    return {**context.dry_run(count, source.size, facts), "word_table": plan.word_table}


def _compile_once(context: FlowContext, plan: TrainPlan) -> None:
    """Fill this machine's cache, so that no worker has to compile or probe."""
    splitting, engine = plan.spec.splitting, plan.spec.engine
    if not is_compiled((splitting, engine)):
        context.progress.begin("Compiling", None)
        context.progress.say_once(compiling_notice())
        context.pool.free_up(LOADING_BYTES)
        in_child("compiles", context.pool.scratch, LazyFunction("train", "warm_up", splitting, engine))


def _count(context: FlowContext, plan: TrainPlan, surveyed: Surveyed) -> Completed:
    if plan.engine_reason:
        context.progress.say(f"Counting on the reference engine: {plan.engine_reason}.")
    spec = replace(plan.spec, records=surveyed.spec)
    task = LazyFunction("count", "count_partition", spec)
    return run_missing_of_source(context, plan.ledger, plan.source, "count", task, spec.key_of, surveyed.partitions)


def _counted_totals(counted: Sequence[Receipt]) -> Totals:
    if sum(receipt["counts"].get("weighted_bytes", 0) for receipt in counted) >= LARGEST_TOTAL:
        raise InputError("The counts add up to more than 64 bits hold. Scale down the counts or the weights.")
    return totals_of(counted, at_least=("records", "text_bytes", "cut_words"), without=("weighted_bytes",))


def _select(context: FlowContext, plan: TrainPlan, counted: Sequence[Receipt], key: str) -> Receipt:
    """Two passes over the summed counts, which Dask holds meanwhile: one for the threshold, and one to apply it."""
    folder, progress = plan.ledger.folder, context.progress
    bucket_files = (part for receipt in counted for part in parts_ending(receipt["parts"], ".arrow") if part["rows"])
    rebucket = LazyFunction("count", "rebucket_words", folder)
    ranges = list(plan_bucket_ranges(context, plan.ledger, bucket_files, RANGE_BYTES, rebucket))
    size = sum(buckets.size for buckets in ranges)
    with SpilledResults(context.pool, "add-up", LazyFunction("count", "add_up", folder), ranges) as sums:
        progress.begin("Adding up", size)
        census_of = LazyFunction("select", "census_of", words_are_bytes(plan.spec.splitting))
        census = sum((part for _, part in sums.map("census", census_of)), Census())
        selection = census.selection(plan.word_table)
        progress.begin("Selecting", size)
        # The words arrive in any order, and wait on disk for their turn.
        waiting = [context.pool.scratch / f"selected-{buckets.index}" for buckets in ranges]
        for buckets, words in sums.map("select", LazyFunction("select", "select", selection["threshold"])):
            waiting[buckets.index].write_bytes(words.serialize())
    with new_sink(folder) as sink:
        sink.write(SCHEMA.serialize())
        for path in waiting:
            sink.write(path.read_bytes())
            path.unlink()
    chars = orjson.dumps({"chars": census.chars.tolist(), "counts": census.char_counts.tolist()})
    parts = [keep_part(folder, sink, ".arrows"), write_part(folder, chars, ".json")]
    return write_receipt(folder, key, (), 0, counts=selection, parts=parts)


def _merge(context: FlowContext, plan: TrainPlan, counted: Sequence[Receipt], selection: Receipt) -> Trained:
    pool, progress, folder = context.pool, context.progress, plan.ledger.folder
    kept_bytes = selection["counts"]["kept_bytes"]
    vocab_size = min(plan.blueprint.rules.vocab_size, kept_bytes)
    check_merge_fits(context, kept_bytes, vocab_size)
    plan.ledger.note_work()
    pool.free_up(merging_bytes(kept_bytes, vocab_size))
    inputs = {file.path: file.found_in for file in plan.source.files} or {path: path for path in plan.source.paths}
    inputs |= dict.fromkeys(plan.carried.missing, "missing inputs")
    samples = {} if context.settings[CountSettings].counts else samples_of(folder, counted, inputs)
    progress.begin("Merging", plan.blueprint.rules.vocab_size, "tokens")
    progress.start(0)
    arguments = (plan.blueprint, folder, selection, plan.spec.unit, samples, pool.scratch, tell)
    train = LazyFunction("train", "train", *arguments)
    trained: Trained = in_child("merges", pool.scratch, train, lambda tokens: progress.update(0, tokens, 0))
    return trained


def _final_totals(plan: TrainPlan, counted: Totals, selection: Receipt, trained: Trained) -> Totals:
    counts, unit = selection["counts"], plan.spec.unit
    is_whole = counts["kept_words"] == counts["words"] and counts["threshold"] == 1
    threshold = counts["threshold"] / unit if unit > 1 else counts["threshold"]
    return {
        **counted,
        "threshold": 1 if is_whole else threshold,
        "words": counts["words"],
        "word_bytes": counts["word_bytes"],
        "kept_words": counts["kept_words"],
        "kept_bytes": counts["kept_bytes"],
        "exact": is_whole and not counted["cut_words"],
        "share_kept": counts["kept_bytes"] / counts["word_bytes"],
        "word_table": plan.word_table,
        "alphabet_size": trained["alphabet_size"],
        "bytes_per_token": trained["bytes_per_token"],
        "merges": trained["merges"],
        "vocab_size": trained["vocab_size"],
        "rows": counted["records"] + counted.get("added_by_map", 0) - sum(counted["skipped"].values()),
        "tokens": trained["vocab_size"],
    }


def _no_words(selection: Receipt, totals: Totals) -> InputError:
    if selection["counts"]["words"]:
        return InputError("--word-table is too small to keep any word. Give at least 1MB.")
    return InputError(
        f"The corpus has no words to train on, in {plural(totals['records'], 'record')}. Check the input and --text."
    )


def _warnings(plan: TrainPlan, totals: Totals) -> Iterator[str]:
    size, rules = totals["vocab_size"], plan.blueprint.rules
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
