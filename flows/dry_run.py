"""`--dry-run`: plan the run, try a sample of it in one process, and scale that up. The output is not touched."""

from bisect import bisect
from dataclasses import replace
from functools import partial
from itertools import accumulate, islice
from typing import Any

from tokenmill.flows.budget import room_in
from tokenmill.flows.child import in_child
from tokenmill.flows.plan import Plan
from tokenmill.flows.progress import Progress
from tokenmill.tasks.read.partition import BATCH_BYTES, Partition
from tokenmill.tasks.room import UNLIMITED, Room
from tokenmill.tasks.sample import sample_partitions
from tokenmill.tasks.store.folder import Folder
from tokenmill.tasks.tokenize import COUNTS, Job

SAMPLES = 24  # of a batch each
STARTUP_SECONDS = 4  # of a local cluster and its workers


def dry_run(plan: Plan, progress: Progress) -> dict[str, Any]:
    source, budget, limit = plan.source, plan.cluster.budget, plan.settings.read.limit
    progress.begin("Sampling", None)
    step, scratch = plan.settings.run.partition_size, Folder(str(plan.scratch))
    # Data in memory may be an iterator with no end, so only its start is looked at.
    partitions = places = list(islice(source.partitions(step, scratch), None if source.files else 2))
    is_whole = bool(source.files) or len(partitions) < 2
    if source.size and len(partitions) < SAMPLES:  # a finer plan gives more places to sample
        places = list(source.partitions(min(max(source.size // SAMPLES, BATCH_BYTES), step), scratch))
    chosen = [replace(places[0], limit=limit)] if limit and places else _spread(places)

    job = Job(source.request, plan.tokenizer, plan.layout, None, plan.ledger.folder, plan.settings)
    room = Room(room_in(budget.limit(1), 1, budget.needs)) if budget else UNLIMITED
    task = partial(sample_partitions, job, chosen, plan.scratch, room)
    sample: dict[str, Any] = dict.fromkeys((*COUNTS, "input_bytes", "output_bytes", "microseconds"), 0)
    sample |= in_child("samples the input", plan.scratch, task)

    size, workers = (
        sum(partition.size for partition in partitions),
        min(budget.workers if budget else 1, len(partitions)),
    )
    scale = min(size / max(sample["input_bytes"], 1), (limit or float("inf")) / max(sample["records"], 1))
    estimates = {name: round(sample[name] * scale) for name in ("records", "rows", "tokens", "output_bytes")}
    estimates["seconds"] = round(STARTUP_SECONDS + sample.pop("microseconds") / 1e6 * scale / max(workers, 1))
    return {
        "dry_run": True,
        "output": str(plan.ledger.folder),
        **(estimates if is_whole else dict.fromkeys(estimates)),
        "skipped": {reason: round(count * scale) for reason, count in sample["skipped"].items()},
        "files": len(source.files),
        "input_bytes": size if is_whole else None,
        "partitions": len(partitions) if is_whole else None,
        "partitions_reused": 0,
        "engine": plan.tokenizer.engine,
        "engine_reason": plan.tokenizer.engine_reason,
        "workers": workers,
        "memory_bytes": budget and budget.ceiling,
        "peak_memory_bytes": progress.meter.peak,
        "sample": sample,
        "warnings": source.notes,
    }


def _spread(partitions: list[Partition]) -> list[Partition]:
    """Partitions at even steps through the bytes of the input, or all of them if they are few."""
    if len(partitions) <= SAMPLES:
        return partitions
    ends = list(accumulate(partition.size for partition in partitions))
    places = (min(bisect(ends, ends[-1] * step // SAMPLES), len(ends) - 1) for step in range(SAMPLES))
    return [partitions[place] for place in dict.fromkeys(places)]
