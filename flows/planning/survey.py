"""Run the probe and the survey on the workers, for the settings that need them."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

from tokenmill.flows.runtime.context import FlowContext
from tokenmill.flows.runtime.resume import run_on_source
from tokenmill.flows.runtime.worker import T
from tokenmill.tasks.pipeline.reader import RecordReader
from tokenmill.tasks.pipeline.source import Source
from tokenmill.tasks.pipeline.spec import RecordSpec
from tokenmill.tasks.pipeline.survey import probe, survey, with_reader
from tokenmill.tasks.render.labels import Labels
from tokenmill.tasks.sources.partition import Partition


class Surveyed(NamedTuple):
    """What the main pass needs to know of its input."""

    spec: RecordSpec
    partitions: Iterable[Partition]
    labels: Labels | None
    size: int | None  # in bytes, if that is known


def survey_input(context: FlowContext, source: Source, next_stage: str) -> Surveyed:
    """Probe and survey the input as far as the settings require, and then begin the progress of the main pass."""

    def run(
        function: Callable[[RecordReader], T], spec: RecordSpec, partitions: Iterable[Partition]
    ) -> Iterator[tuple[Partition, T]]:
        return run_on_source(context, source, "survey", partial(with_reader, function, spec), partitions)

    spec, read = source.spec, source.spec.settings.read
    partitions = source.partitions(context.settings.run.partition_size, context.output)
    total, unit = (source.size, None) if source.bag is None else (source.bag.npartitions, "partitions")
    context.progress.begin("Surveying", total, unit)
    if source.needs_probe:
        if not read.limit:  # a probe needs one worker, and starting the others later would start the cluster twice
            first = list(islice(partitions, context.pool.worker_limit))
            context.pool.client(len(first))
            partitions = chain(first, partitions)
        spec, partitions = probe(spec, partitions, run)
    surveyed = Surveyed(spec, partitions, None, source.size)
    if read.limit or read.label:
        context.progress.begin("Surveying", None if read.limit else total, None if read.limit else unit)
        kept, labels = survey(spec, partitions, run)
        total = sum(partition.size for partition in kept)
        surveyed = Surveyed(spec, kept, labels, None if unit else total)
    context.progress.begin(next_stage, total, unit)
    return surveyed
