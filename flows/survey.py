"""The pass before the main one, for the two settings that need it: `--limit` and `--label`."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from tokenmill.flows.cluster import Cluster
from tokenmill.flows.progress import Progress
from tokenmill.flows.runner import run_bag
from tokenmill.tasks.read.labels import Labels, LabelsSeen, labels_of
from tokenmill.tasks.read.partition import Partition
from tokenmill.tasks.read.request import Request
from tokenmill.tasks.tokenize import survey_partition


def survey(
    cluster: Cluster, request: Request, partitions: Iterable[Partition], most_bad_records: int, progress: Progress
) -> tuple[Iterable[Partition], Labels | None]:
    """The partitions that hold the first `--limit` records, and the numbers that their labels become."""
    task, seen, kept = partial(survey_partition, request, most_bad_records), LabelsSeen(), []
    if left := request.settings.limit:
        # One at a time, so that nothing past the limit is read, or can fail the run.
        for partition in partitions:
            [(_, (records, labels))] = run_bag(cluster, "survey", task, [replace(partition, limit=left)], progress)
            kept.append(replace(partition, limit=left) if records == left else partition)
            seen, left = seen | labels, left - records
            if not left:
                break
    elif request.settings.label:
        for partition, (_, labels) in run_bag(cluster, "survey", task, partitions, progress):
            kept.append(partition)
            seen |= labels
        kept.sort(key=lambda partition: partition.index)
    else:
        return partitions, None
    return kept, labels_of(request.settings.label, seen) if request.settings.label else None
