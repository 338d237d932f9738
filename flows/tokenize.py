"""The `tokenize` flow: run the partitions that have no receipt, and write the manifest."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from importlib.metadata import version
from typing import Any

from tokenmill.flows.plan import Plan
from tokenmill.flows.progress import Progress
from tokenmill.flows.runner import run_bag
from tokenmill.flows.survey import survey
from tokenmill.tasks.encode.load import CONFIG_FILE, TOKENIZER_FILE
from tokenmill.tasks.read import spool
from tokenmill.tasks.read.partition import Partition
from tokenmill.tasks.read.records import too_many_bad_records
from tokenmill.tasks.store.folder import Folder
from tokenmill.tasks.store.manifest import SKIPPED, TOKENIZER
from tokenmill.tasks.store.receipts import Receipt, total
from tokenmill.tasks.store.shards import shard_name, write_empty_shard
from tokenmill.tasks.tokenize import COUNTS, Job, tokenize_partition
from tokenmill.tasks.units import plural

UNSPLIT_RECORDS = 100  # a partition with fewer is large because its records are


def tokenize(plan: Plan, progress: Progress) -> None:
    source, ledger, most_bad = plan.source, plan.ledger, plan.settings.run.max_bad_records
    if plan.tokenizer.engine_reason:
        progress.say(f"Using the reference engine: {plan.tokenizer.engine_reason}.")
    progress.begin("Surveying", None if source.request.settings.limit else source.size)
    partitions: Iterable[Partition] = source.partitions(plan.settings.run.partition_size, ledger.folder)
    partitions, labels = survey(plan.cluster, source.request, partitions, most_bad, progress)
    size = sum(partition.size for partition in partitions) if isinstance(partitions, list) else source.size
    job = Job(source.request, plan.tokenizer, plan.layout, labels, ledger.folder, plan.settings)

    progress.begin("Tokenizing", size)
    files = {f"{TOKENIZER}/{name}": (plan.scratch / name).read_bytes() for name in (TOKENIZER_FILE, CONFIG_FILE)}
    ledger.begin(plan.recorded, size, files)
    receipts, reused = _run(plan, job, partitions, progress)

    shards = ledger.settle(receipts)
    if not shards:
        empty = write_empty_shard(ledger.folder, job.schema)
        shards = [{"name": shard_name(0, 0, empty), **empty}]
    manifest = _manifest(plan, job, receipts, shards)
    run = {
        "partitions_reused": reused,
        "engine": plan.tokenizer.engine,
        "engine_reason": plan.tokenizer.engine_reason,
        "workers": plan.cluster.most_workers,
        "memory_bytes": plan.cluster.budget and plan.cluster.budget.ceiling,
        "peak_memory_bytes": progress.meter.peak,
        "seconds": round(time.monotonic() - plan.started, 2),
        "warnings": [
            *source.notes,
            *(labels.warnings if labels else ()),
            *_warnings(manifest["totals"], ledger.folder),
            *_unsplit(plan, receipts),
        ],
    }
    ledger.complete(manifest, run)


def _run(plan: Plan, job: Job, partitions: Iterable[Partition], progress: Progress) -> tuple[list[Receipt], int]:
    """Every partition's receipt in order, and how many of them an earlier run wrote."""
    receipts: dict[int, Receipt] = {}
    reused, bad, most_bad = 0, 0, plan.settings.run.max_bad_records

    def accept(partition: Partition, receipt: Receipt) -> None:
        nonlocal bad
        receipts[partition.index] = receipt
        if (file := partition.pieces[0].file).format == spool.FORMAT:
            job.folder.remove(file.name)
        if (bad := bad + len(receipt["bad_records"])) > most_bad:
            raise too_many_bad_records(most_bad, receipt["bad_records"][-1])

    def missing() -> Iterator[Partition]:
        nonlocal reused
        for partition in partitions:
            if receipt := plan.ledger.reusable(job.key_of(partition)):
                accept(partition, receipt)
                reused += 1
                progress.reused_bytes += partition.size
            else:
                plan.ledger.reopen()
                yield partition

    for partition, receipt in run_bag(plan.cluster, "tokenize", partial(tokenize_partition, job), missing(), progress):
        accept(partition, receipt)
    return [receipts[index] for index in range(len(receipts))], reused


def _manifest(plan: Plan, job: Job, receipts: list[Receipt], shards: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        "kind": "tokenize",
        "versions": {name: version(name) for name in ("tokenmill", "tokenizers", "pyarrow")},
        "settings": plan.recorded,
        "pad_id": plan.tokenizer.pad_id,
        "eos_id": plan.tokenizer.eos_id,
        "columns": {field.name: str(field.type) for field in job.schema},
        "classes": job.labels and job.labels.classes,
        "totals": {
            **dict.fromkeys(COUNTS, 0),
            **total(receipt["counts"] for receipt in receipts),
            "skipped": total(receipt["skipped"] for receipt in receipts),
            "partitions": len(receipts),
            "shards": len(shards),
            "input_bytes": sum(receipt["input_bytes"] for receipt in receipts),
            "output_bytes": sum(shard["bytes"] for shard in shards),
        },
        "inputs": [{"path": file.path, "bytes": file.size, "stamp": file.stamp} for file in plan.source.files],
        "receipts": [receipt["key"] for receipt in receipts],
        "shards": shards,
    }


def _warnings(totals: dict[str, Any], folder: Folder) -> Iterator[str]:
    if count := totals["spelled_special_tokens"]:
        yield (
            f"The text spells {plural(count, 'special token')}, encoded as such, as transformers does. "
            "Pass --split-special-tokens to encode them as plain text."
        )
    if count := totals["skipped"].get("bad_record"):
        yield f"Skipped {plural(count, 'bad record')}, listed in {folder}/{SKIPPED}."
    if not totals["rows"]:
        yield f"The dataset has no rows, from {plural(totals['records'], 'record')}."


def _unsplit(plan: Plan, receipts: list[Receipt]) -> Iterator[str]:
    """Warn of a file that one worker had to read while others had nothing to do."""
    partitions_of = Counter(path for receipt in receipts for path in receipt["inputs"])
    fair_share = sum(receipt["counts"].get("text_bytes", 0) for receipt in receipts) / max(plan.cluster.most_workers, 2)
    for receipt in receipts if plan.source.files else ():
        counts, [path, *others] = receipt["counts"], receipt["inputs"]
        is_large = counts.get("text_bytes", 0) > max(2 * plan.settings.run.partition_size, fair_share)
        if is_large and not others and partitions_of[path] == 1 and counts["records"] >= UNSPLIT_RECORDS:
            yield f"{path} could not be split, which limited the parallelism. Several smaller files would run faster."
