"""The pass before the main one, for the two settings that need it: `--limit` and `--label`."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tokenmill.flows.call import Call
from tokenmill.flows.runner import run_bag
from tokenmill.flows.source import Source
from tokenmill.tasks.read.labels import Labels, LabelsSeen, labels_of
from tokenmill.tasks.read.partition import Partition
from tokenmill.tasks.tokenize import survey_partition


class Surveyed(NamedTuple):
    partitions: Iterable[Partition]  # that hold the first `--limit` records
    labels: Labels | None  # the numbers that their labels become
    size: int | None


def survey(call: Call, source: Source) -> Surveyed:
    cluster, progress, request, run = call.cluster, call.progress, source.request, call.settings.run
    progress.begin("Surveying", None if request.settings.limit else source.size)
    partitions = source.partitions(run.partition_size, call.output)
    task, seen, kept = partial(survey_partition, request, run.max_bad_records), LabelsSeen(), []
    if left := request.settings.limit:
        # One at a time, so that nothing past the limit is read, or can fail the run.
        for partition in partitions:
            [(_, (records, labels))] = run_bag(cluster, "survey", task, [replace(partition, limit=left)])
            kept.append(replace(partition, limit=left) if records == left else partition)
            seen, left = seen | labels, left - records
            if not left:
                break
    elif request.settings.label:
        for partition, (_, labels) in run_bag(cluster, "survey", task, partitions):
            kept.append(partition)
            seen |= labels
        kept.sort(key=lambda partition: partition.index)
    else:
        return Surveyed(partitions, None, source.size)
    numbers = labels_of(request.settings.label, seen) if request.settings.label else None
    return Surveyed(kept, numbers, sum(partition.size for partition in kept))
