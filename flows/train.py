"""The `train` flow: count on the cluster, select the words that fit, and merge in one process."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import orjson
import pyarrow as pa

from tokenmill.flows.budget import LOADING_BYTES
from tokenmill.flows.call import Call, Summary
from tokenmill.flows.child import in_child, tell
from tokenmill.flows.exchange import piles_of
from tokenmill.flows.held import Held
from tokenmill.flows.resume import Done, run_missing
from tokenmill.flows.survey import survey
from tokenmill.flows.train_plan import TrainPlan, check_merge_fits, plan_of
from tokenmill.flows.warnings import skipped_warnings, unsplit_files
from tokenmill.tasks.encode.cache import is_compiled
from tokenmill.tasks.encode.load import CONFIG_FILE, TOKENIZER_FILE
from tokenmill.tasks.errors import InputError
from tokenmill.tasks.read.memory import MEMORY
from tokenmill.tasks.settings import CountSettings
from tokenmill.tasks.store.check import changed_files
from tokenmill.tasks.store.parts import keep_part, new_sink, parts_ending, write_part
from tokenmill.tasks.store.receipts import Receipt, digest_of, totals_of, write_receipt
from tokenmill.tasks.units import MB, KiB, plural
from tokenmill.tasks.vocab.blueprint import words_are_bytes
from tokenmill.tasks.vocab.census import Census
from tokenmill.tasks.vocab.excerpts import samples_of
from tokenmill.tasks.vocab.limits import LARGEST_TOTAL, LONGEST_WORD_BYTES, merging_bytes
from tokenmill.tasks.vocab.remote import Remote

PILE_BYTES = 24 * MB
FILES = (TOKENIZER_FILE, CONFIG_FILE)


def run(call: Call) -> Summary:
    plan, folder = plan_of(call), call.output
    source, ledger, engine = plan.source, plan.ledger, {"engine": plan.job.engine, "reason": plan.engine_reason}
    if call.settings.run.dry_run:
        partitions = (
            sum(1 for _ in source.partitions(call.settings.run.partition_size, folder)) if source.files else None
        )
        return call.dry_summary(partitions, source.size, warnings=source.notes, **engine) | {
            "word_table": plan.word_table
        }
    call.claim(ledger)
    _compile_once(call, plan)
    counted = _count(call, plan)
    totals: dict[str, Any] = dict.fromkeys(("records", "text_bytes", "cut_words", "weighted_bytes"), 0)
    totals |= totals_of(counted.receipts)
    if totals.pop("weighted_bytes") >= LARGEST_TOTAL:
        raise InputError("The counts add up to more than 64 bits hold. Scale down the counts or the weights.")

    key = digest_of([receipt["key"] for receipt in counted.receipts], plan.word_table)
    selection = ledger.reusable(key) or _select(call, plan, counted.receipts, key)
    ledger.settle(counted.receipts, selection)
    if not selection["counts"]["kept_words"]:
        raise _no_words(selection, totals)

    key, old = digest_of(key, plan.blueprint.digest, [file.found_in for file in source.files]), ledger.manifest
    if old and old["key"] == key and not any(changed_files(folder, old["files"])):
        trained, files = old["trained"], old["files"]
    else:
        trained = _merge(call, plan, counted.receipts, selection)
        files = [ledger.put(name, (call.cluster.scratch / name).read_bytes()) for name in FILES]
    totals |= _selection_totals(plan, selection, totals) | {
        name: value for name, value in trained.items() if name != "warnings"
    }
    totals |= {"rows": totals["records"] - sum(totals["skipped"].values()), "tokens": trained["vocab_size"]}
    manifest = {
        "settings": plan.recorded,
        "key": key,
        "trained": trained,
        "totals": totals,
        "files": files,
        "inputs": source.fingerprints,
    }
    warnings = chain(source.notes, skipped_warnings(totals, folder), _warnings(plan, totals), trained["warnings"])
    warnings = chain(warnings, unsplit_files(call, source, counted.receipts))
    return call.complete(ledger, manifest, reused=counted.reused, warnings=warnings, **engine)


def _compile_once(call: Call, plan: TrainPlan) -> None:
    """Fill this machine's cache, so that no worker has to compile or probe."""
    if not is_compiled((plan.job.splitting, plan.job.engine)):
        call.progress.begin("Compiling", None)
        call.cluster.make_room(LOADING_BYTES)
        in_child("compiles", call.cluster.scratch, Remote("train", "warm_up", plan.job.splitting, plan.job.engine))


def _count(call: Call, plan: TrainPlan) -> Done:
    if plan.engine_reason:
        call.progress.say(f"Counting on the reference engine: {plan.engine_reason}.")
    partitions, _, size = survey(call, plan.source)
    call.progress.begin("Counting", size)
    plan.ledger.begin(plan.recorded, size, FILES)
    task = Remote("count", "count_partition", plan.job)
    done = run_missing(call, plan.ledger, "count", task, plan.job.key_of, partitions)
    if done.reused < len(done.receipts):
        plan.source.check_unchanged()
    return done


def _select(call: Call, plan: TrainPlan, counted: Sequence[Receipt], key: str) -> Receipt:
    """Two passes over the summed counts, which Dask holds meanwhile: one for the threshold, and one to apply it."""
    folder, progress = call.output, call.progress
    spreads = [part for receipt in counted for part in parts_ending(receipt["parts"], ".arrow") if part["rows"]]
    piles = piles_of(call, plan.ledger, spreads, PILE_BYTES, Remote("count", "respread_words", folder))
    size = sum(pile.size for pile in piles)
    with new_sink(folder) as sink, Held(call.cluster, Remote("count", "add_up", folder), piles) as held:
        progress.begin("Adding up", size)
        census = sum(held.map(Remote("select", "census_of", words_are_bytes(plan.job.splitting))), Census())
        selection = census.selection(plan.word_table)
        progress.begin("Selecting", size)
        sink.write(pa.schema([("word", pa.binary()), ("count", pa.int64())]).serialize())
        for batch in held.map(Remote("select", "select", selection["threshold"])):
            sink.write(batch.serialize())
    chars = orjson.dumps({"chars": census.chars.tolist(), "counts": census.char_counts.tolist()})
    parts = [keep_part(folder, sink, ".arrows"), write_part(folder, chars, ".json")]
    return write_receipt(folder, key, (), 0, counts=selection, parts=parts)


def _merge(call: Call, plan: TrainPlan, counted: Sequence[Receipt], selection: Receipt) -> dict[str, Any]:
    cluster, progress, kept = call.cluster, call.progress, selection["counts"]["kept_bytes"]
    vocab_size = min(plan.blueprint.rules.vocab_size, kept)
    check_merge_fits(call, kept, vocab_size)
    plan.ledger.reopen()
    cluster.make_room(merging_bytes(kept, vocab_size))
    inputs = {file.path: file.found_in for file in plan.source.files} or {MEMORY: MEMORY}
    samples = {} if call.settings[CountSettings].counts else samples_of(call.output, counted, inputs)
    progress.begin("Merging", plan.blueprint.rules.vocab_size, "tokens")
    progress.start(0)
    train = Remote(
        "train", "train", plan.blueprint, call.output, selection, plan.job.unit, samples, cluster.scratch, tell
    )
    trained: dict[str, Any] = in_child("merges", cluster.scratch, train, lambda tokens: progress.update(0, tokens, 0))
    return trained


def _selection_totals(plan: TrainPlan, selection: Receipt, totals: dict[str, Any]) -> dict[str, Any]:
    counts = selection["counts"]
    is_whole, unit = counts["kept_words"] == counts["words"] and counts["threshold"] == 1, plan.job.unit
    return counts | {
        "exact": is_whole and not totals["cut_words"],
        "threshold": 1 if is_whole else counts["threshold"] / unit if unit > 1 else counts["threshold"],
        "share_kept": counts["kept_bytes"] / counts["word_bytes"],
        "word_table": plan.word_table,
    }


def _no_words(selection: Receipt, totals: dict[str, Any]) -> InputError:
    if selection["counts"]["words"]:
        return InputError("--word-table is too small to keep any word. Give at least 1MB.")
    return InputError(
        f"The corpus has no words to train on, in {plural(totals['records'], 'record')}. Check the input and --text."
    )


def _warnings(plan: TrainPlan, totals: dict[str, Any]) -> Iterator[str]:
    size, rules = totals["vocab_size"], plan.blueprint.rules
    if size < rules.vocab_size:
        limits = ["--min-frequency"] * (rules.min_frequency > 1) + ["--max-token-length"] * bool(rules.max_token_length)
        limits += ["--word-table"] * (totals["threshold"] != 1)
        yield (
            f"The vocabulary could not be filled: it has {size:,} of {rules.vocab_size:,} tokens, as no pair is left "
            f"to merge. Give more text{', or relax ' * bool(limits)}{' or '.join(limits)}."
        )
    if totals["alphabet_size"] > rules.vocab_size:
        yield (
            f"The special tokens and the alphabet alone make {totals['alphabet_size']:,} tokens, which is over "
            "--vocab-size, so nothing was merged. Raise it, or pass --limit-alphabet."
        )
    if totals["cut_words"]:
        yield f"Cut {plural(totals['cut_words'], 'word')} of over {LONGEST_WORD_BYTES // KiB} KiB into pieces."
