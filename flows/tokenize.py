"""The `tokenize` flow: run the partitions that have no receipt, and write the manifest."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from tokenmill.flows.call import Call, Summary
from tokenmill.flows.dry_run import dry_run
from tokenmill.flows.plan import Plan, plan_of
from tokenmill.flows.resume import run_missing
from tokenmill.flows.survey import survey
from tokenmill.flows.warnings import skipped_warnings, unsplit_files
from tokenmill.tasks.encode.load import CONFIG_FILE, TOKENIZER_FILE
from tokenmill.tasks.store.folder import Folder
from tokenmill.tasks.store.manifest import TOKENIZER
from tokenmill.tasks.store.receipts import Receipt, totals_of
from tokenmill.tasks.store.shards import write_empty_shard
from tokenmill.tasks.tokenize import COUNTS, Job, tokenize_partition
from tokenmill.tasks.units import plural


def run(call: Call) -> Summary:
    plan, progress = plan_of(call), call.progress
    if call.settings.run.dry_run:
        return dry_run(plan, progress)
    source, ledger, facts = plan.source, plan.ledger, plan.tokenizer
    if facts.engine_reason:
        progress.say(f"Using the reference engine: {facts.engine_reason}.")
    call.claim(ledger)
    partitions, labels, size = survey(call, source)
    job = Job(source.request, facts, plan.layout, labels, ledger.folder, plan.settings)

    progress.begin("Tokenizing", size)
    ledger.begin(plan.recorded, size)
    for name in (TOKENIZER_FILE, CONFIG_FILE):
        ledger.put(f"{TOKENIZER}/{name}", (plan.scratch / name).read_bytes())
    receipts, reused = run_missing(call, ledger, "tokenize", partial(tokenize_partition, job), job.key_of, partitions)
    if reused < len(receipts):
        source.check_unchanged()

    manifest = _manifest(plan, job, receipts, ledger.settle(receipts) or [write_empty_shard(ledger.folder, job.schema)])
    warnings = [
        *source.notes,
        *(labels.warnings if labels else ()),
        *_warnings(manifest["totals"], ledger.folder),
        *unsplit_files(call, source, receipts),
    ]
    engine = {"engine": facts.engine, "reason": facts.engine_reason}
    return call.complete(ledger, manifest, reused=reused, warnings=warnings, **engine)


def _manifest(plan: Plan, job: Job, receipts: Sequence[Receipt], shards: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return {
        "settings": plan.recorded,
        "tokenizer": plan.recorded["tokenizer"],
        "pad_id": plan.tokenizer.pad_id,
        "eos_id": plan.tokenizer.eos_id,
        "vocab_size": plan.tokenizer.vocab_size,
        "is_padded": plan.layout.pad_id is not None,
        "has_separator": plan.layout.special_count > 0,
        "columns": {field.name: str(field.type) for field in job.schema},
        "splits": 0,  # that these rows have been through
        "kept": [name for name, _ in job.request.kept],
        "classes": job.labels and job.labels.classes,
        "totals": dict.fromkeys(COUNTS, 0) | totals_of(receipts, shards),
        "inputs": plan.source.fingerprints,
        "receipts": (receipt["key"] for receipt in receipts),
        "shards": shards,
    }


def _warnings(totals: dict[str, Any], folder: Folder) -> Iterator[str]:
    if count := totals["spelled_special_tokens"]:
        yield (
            f"The text spells {plural(count, 'special token')}, encoded as such, as transformers does. "
            "Pass --split-special-tokens to encode them as plain text."
        )
    yield from skipped_warnings(totals, folder)
    if not totals["rows"]:
        yield f"The dataset has no rows, from {plural(totals['records'], 'record')}."
