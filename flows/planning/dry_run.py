"""`tokenize --dry-run`: plan the run, try a sample of it, and scale that up. The output is not touched."""

from bisect import bisect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, islice
from typing import Any, cast

from tokenmill.flows.context import FlowContext
from tokenmill.flows.incremental import run_on_source
from tokenmill.flows.planning.warnings import fine_tuning_warnings
from tokenmill.flows.runtime.child import run_in_child
from tokenmill.tasks.common.memory import ReportProgress, TaskMemory
from tokenmill.tasks.dataset.receipts import TOKENIZE_COUNTS, sum_counts
from tokenmill.tasks.dataset.summary import DryRun, Totals
from tokenmill.tasks.encode.load import TOKENIZER_FILE
from tokenmill.tasks.encode.tokenizer_info import TokenizerInfo
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.pipeline.rows import TokenizeSpec
from tokenmill.tasks.pipeline.source import DaskSource, Source, StreamSource
from tokenmill.tasks.sample import sample_partitions
from tokenmill.tasks.shape.columns import RowLayout
from tokenmill.tasks.sources.partition import BATCH_BYTES, Partition

SAMPLES = 24  # of a batch each
STARTUP_SECONDS = 2  # of the imports, and of a local cluster and its workers
SUMMED = ("files", "partitions", "input_bytes", "records", "rows", "tokens", "output_bytes", "seconds")

Sampler = Callable[[Sequence[Partition], TaskMemory], dict[str, Any]]


def dry_run(context: FlowContext, source: Source, tokenizer: TokenizerInfo, layout: RowLayout) -> DryRun:
    """The estimates for the whole input, and the sample that they come from."""
    budget, limit = context.pool.budget, context.settings.read.limit
    context.progress.begin("Sampling", None)
    step, scratch = context.settings.run.partition_size, Folder(str(context.pool.scratch))
    # A stream may have no end, so only its start is looked at.
    partitions = places = list(islice(source.partitions(step, scratch), None if source.files else 2))
    is_collection = isinstance(source, DaskSource)
    is_whole = bool(source.files) or (not is_collection and len(partitions) < 2)
    if source.size and len(partitions) < SAMPLES:  # a finer plan gives more places to sample
        places = list(source.partitions(min(max(source.size // SAMPLES, BATCH_BYTES), step), scratch))
    sample: dict[str, Any] = dict.fromkeys((*TOKENIZE_COUNTS, "input_bytes", "output_bytes", "microseconds"), 0)
    places = [replace(places[0], limit=limit)] if limit and places else _spread_evenly(places)
    sample |= _run_sample(context, source, TokenizeSpec(source.spec, tokenizer, layout, None), places)

    size = sum(partition.size for partition in partitions)
    workers = min(budget.workers if budget else 1, len(partitions))
    scale = min(size / max(sample["input_bytes"], 1), (limit or float("inf")) / max(sample["records"], 1))
    seconds = STARTUP_SECONDS + sample.pop("microseconds") / 1e6 * scale / max(workers, 1)

    def estimate(name: str) -> int | None:
        return round(sample[name] * scale) if is_whole else None

    warnings = [*source.notes, *fine_tuning_warnings(cast(Totals, sample), tokenizer, context.settings)]
    facts = context.facts(warnings, engine=tokenizer.engine, engine_reason=tokenizer.engine_reason)
    return {
        **context.dry_run(len(partitions) if is_whole else None, size if is_whole else None, facts),
        "records": estimate("records"),
        "rows": estimate("rows"),
        "tokens": estimate("tokens"),
        "output_bytes": estimate("output_bytes"),
        "seconds": round(seconds) if is_whole else None,
        "skipped": {reason: round(count * scale) for reason, count in sample["skipped"].items() if not is_collection},
        "files": len(source.files),
        "workers": workers,
        "sample": sample,
        "input_columns": source.spec.describe_columns(),
    }


def sum_dry_runs(dry_runs: Sequence[DryRun]) -> DryRun:
    """The estimates for several splits together, with the sample of the first."""
    each: Sequence[Mapping[str, Any]] = dry_runs
    sums = {name: None if any(one[name] is None for one in each) else sum(one[name] for one in each) for name in SUMMED}
    return cast(DryRun, {**each[0], **sums, "skipped": sum_counts(one["skipped"] for one in each)})


def _run_sample(
    context: FlowContext, source: Source, spec: TokenizeSpec, partitions: list[Partition]
) -> dict[str, Any]:
    """Run the sample on a worker if it runs the user's code, since a worker has a memory limit.

    Otherwise it runs in a child process, which starts sooner.
    """
    pool = context.pool
    sampler = partial(sample_partitions, spec, (pool.scratch / TOKENIZER_FILE).read_bytes(), source.needs_schema_sample)
    # A stream is spooled to this machine's scratch folder, which the user's own workers may not see.
    can_be_reached = not (isinstance(source, StreamSource) and pool.is_external)
    if pool.workload.user_code and can_be_reached and partitions:
        task = partial(_sample_on_worker, sampler, [] if isinstance(source, DaskSource) else partitions[1:])
        [(_, sample)] = run_on_source(context, source, "sample", task, partitions[:1])
        return sample
    return run_in_child("samples the input", pool.scratch, partial(sampler, partitions, pool.widest_task_memory))


def _sample_on_worker(
    sampler: Sampler, others: list[Partition], first: Partition, memory: TaskMemory, report: ReportProgress
) -> dict[str, Any]:
    return sampler([first, *others], memory)


def _spread_evenly(partitions: list[Partition]) -> list[Partition]:
    """Partitions at even steps through the bytes of the input, or all of them if they are few."""
    if len(partitions) <= SAMPLES:
        return partitions
    ends = list(accumulate(partition.size for partition in partitions))
    places = (min(bisect(ends, ends[-1] * step // SAMPLES), len(ends) - 1) for step in range(SAMPLES))
    return [partitions[place] for place in dict.fromkeys(places)]
