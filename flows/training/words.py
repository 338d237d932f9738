"""Sum the partitions' word counts on the workers, and store a selection of the words, or all of them in files."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter

import orjson
import pyarrow as pa

from tokenmill.flows.context import FlowContext
from tokenmill.flows.runtime.bags import PersistedResults, run_bag
from tokenmill.flows.runtime.worker import T, Task, W
from tokenmill.flows.sort import BucketRanges, plan_bucket_ranges
from tokenmill.flows.training.checkpoints import SelectionCheckpoint
from tokenmill.flows.training.plan import TrainPlan
from tokenmill.tasks.common.units import MB
from tokenmill.tasks.dataset.parts import Part, commit_part, new_sink, parts_with_suffix, write_part
from tokenmill.tasks.dataset.receipts import Receipt
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.sort import BucketRange
from tokenmill.tasks.vocab.select import (
    WordHistogram,
    count_histogram,
    rebucket_words,
    select_words,
    sum_counts_to_file,
    sum_word_counts,
)
from tokenmill.tasks.vocab.trainer_config import words_are_bytes
from tokenmill.tasks.vocab.word_files import SCHEMA, WordFile, write_word_table

RANGE_BYTES = 24 * MB  # of counts, that one task adds up

SummedCounts = PersistedResults[BucketRange, pa.Table]


def plan_word_ranges(context: FlowContext, plan: TrainPlan, bucket_files: Iterable[Part]) -> BucketRanges:
    """Divide bucket files of counts into bucket ranges that each fit a task."""
    with_rows = (part for part in bucket_files if part["rows"])
    return plan_bucket_ranges(context, plan.ledger, with_rows, RANGE_BYTES, partial(rebucket_words, plan.ledger.folder))


def run_stage(context: FlowContext, stage: str, name: str, task: Task[W, T], partitions: Sequence[W]) -> list[T]:
    """Run a task on each partition, as the bag `name`, and return the results in their order."""
    context.progress.begin(stage, sum(partition.size for partition in partitions))
    results = {partition.index: result for partition, result in run_bag(context.pool, name, task, partitions)}
    return [results[partition.index] for partition in partitions]


def write_word_files(context: FlowContext, plan: TrainPlan, counted: Sequence[Receipt]) -> list[WordFile]:
    """Write all the distinct words to temporary files, for a rerun, which has the selection and not the files."""
    task = partial(sum_counts_to_file, plan.ledger.folder)
    return run_stage(context, "Adding up", "add-up", task, _counted_ranges(context, plan, counted))


def select_training_words(
    context: FlowContext, plan: TrainPlan, counted: Sequence[Receipt], key: str
) -> tuple[SelectionCheckpoint, list[WordFile]]:
    """Choose the words to train on. Those to be merged in memory go into the checkpoint, and others into files.

    That takes two passes over the summed counts, which Dask holds meanwhile.
    """
    folder, ranges = plan.ledger.folder, _counted_ranges(context, plan, counted)
    size, words, files = sum(buckets.size for buckets in ranges), None, []
    with SummedCounts(context.pool, "add-up", partial(sum_word_counts, folder), ranges) as sums:
        context.progress.begin("Adding up", size)
        histograms = sums.map("histogram", partial(count_histogram, words_are_bytes(plan.spec.splitting)))
        histogram = sum((part for _, part in histograms), WordHistogram())
        selection = histogram.choose_threshold(plan.table_bytes if plan.is_sampling else int(histogram.sizes.sum()))
        context.progress.begin("Selecting", size)
        if plan.may_merge_at_once(selection.kept_bytes):
            words = _store_selected(context, folder, sums, len(ranges), selection.threshold)
        else:
            written = sums.map("store", partial(write_word_table, folder))
            files = sorted((replace(file, index=buckets.index) for buckets, file in written), key=attrgetter("index"))
    chars = orjson.dumps({"chars": histogram.chars.tolist(), "counts": histogram.char_counts.tolist()})
    return SelectionCheckpoint.save(folder, key, selection, write_part(folder, chars, ".json"), words), files


def _counted_ranges(context: FlowContext, plan: TrainPlan, counted: Sequence[Receipt]) -> list[BucketRange]:
    bucket_files = (part for receipt in counted for part in parts_with_suffix(receipt["parts"], ".arrow"))
    return list(plan_word_ranges(context, plan, bucket_files))


def _store_selected(context: FlowContext, folder: Folder, sums: SummedCounts, range_count: int, threshold: int) -> Part:
    # The words arrive in any order, and wait on disk for their turn.
    waiting = [context.pool.scratch / f"selected-{index}" for index in range(range_count)]
    for buckets, words in sums.map("select", partial(select_words, threshold)):
        waiting[buckets.index].write_bytes(words.serialize())
    with new_sink(folder) as sink:
        sink.write(SCHEMA.serialize())
        for path in waiting:
            sink.write(path.read_bytes())
            path.unlink()
    return commit_part(sink, ".arrows")
