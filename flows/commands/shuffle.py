"""The `shuffle` flow: put the rows in buckets by a random key, and sort each range of buckets."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

from tokenmill.flows.command import Command, DatasetRequest
from tokenmill.flows.context import FlowContext
from tokenmill.flows.incremental import CompletedPass, run_missing_partitions
from tokenmill.flows.planning.derive import Derivation, prepare_derivation
from tokenmill.flows.sort import plan_bucket_ranges
from tokenmill.flows.transaction import ManifestDraft, Plan
from tokenmill.tasks.common.memory import WORKING_BYTES
from tokenmill.tasks.config.groups import ShuffleSettings
from tokenmill.tasks.config.settings import dataset_schema
from tokenmill.tasks.dataset.manifest import mark_windows_shuffled, window_info
from tokenmill.tasks.dataset.shards import ShardEntry
from tokenmill.tasks.dataset.stored import StoredDataset
from tokenmill.tasks.derive.shuffle import SORT_COST, sort_buckets, write_row_buckets
from tokenmill.tasks.derive.spec import DeriveSpec
from tokenmill.tasks.sort import rebucket_rows


def plan(context: FlowContext, request: DatasetRequest) -> Plan:
    """Check the dataset, and that a range of its rows can be sorted in memory."""
    sorting_bytes = partial(_sorting_bytes, context.settings.run.partition_size)
    return prepare_derivation(context, request.dataset, extra_bytes=sorting_bytes).as_plan(run)


def run(derivation: Derivation) -> ManifestDraft:
    """Write the dataset's rows in a random order."""
    seed = derivation.context.settings[ShuffleSettings].seed
    spec = derivation.spec(seed)
    key = spec.key(map(spec.receipt_key, derivation.partitions()))
    derivation.context.progress.begin("Spreading", derivation.size)
    done = derivation.receipts_of_identical_run(key) or _shuffle(derivation, spec, seed)
    return derivation.draft_dataset(
        done, {"key": key, "windows": mark_windows_shuffled(window_info(derivation.manifest))}
    )


def _sorting_bytes(partition_size: int, source: StoredDataset, shards: Sequence[ShardEntry]) -> int:
    range_bytes = min(partition_size, sum(size for shard in shards for _, size in shard["row_groups"]))
    return max(int(range_bytes * SORT_COST) - WORKING_BYTES, 0)


def _shuffle(derivation: Derivation, spec: DeriveSpec, seed: int) -> CompletedPass:
    context, ledger = derivation.context, derivation.ledger
    starts = accumulate((shard["rows"] for shard in derivation.shards), initial=0)
    partitions = (replace(one, first_row=start) for one, start in zip(derivation.partitions(), starts, strict=False))
    bucketed = run_missing_partitions(
        context, ledger, "bucket", partial(write_row_buckets, spec, seed), spec.receipt_key, partitions
    )
    files = (part for receipt in bucketed.receipts for part in receipt["parts"])
    ranges = plan_bucket_ranges(context, ledger, files, spec.partition_size, partial(rebucket_rows, spec.output))
    context.progress.begin("Shuffling", ranges.size)
    task = partial(sort_buckets, spec)
    return run_missing_partitions(context, ledger, "shuffle", task, lambda buckets: spec.key(buckets.key), ranges)


COMMAND = Command(
    dataset_schema("shuffle", ShuffleSettings),
    DatasetRequest,
    plan,
    redone_in_full="shuffle writes every row again when any row is new.",
)
