"""The `dedup` flow: sort the records' keys, link those that agree, and write the first record of each cluster."""

from collections.abc import Iterator, Sequence
from functools import partial
from operator import attrgetter

from tokenmill.flows.planning.dedup import plan_dedup
from tokenmill.flows.planning.derive import Derivation
from tokenmill.flows.runtime.bags import run_bag
from tokenmill.flows.runtime.context import FlowContext
from tokenmill.flows.runtime.resume import Completed, run_missing
from tokenmill.flows.runtime.sort import plan_bucket_ranges
from tokenmill.tasks.dataset.manifest import DUPLICATES, SamplePair, listed_shards
from tokenmill.tasks.dataset.parts import Part
from tokenmill.tasks.dataset.receipts import digest_of
from tokenmill.tasks.dataset.summary import DryRun, Summary
from tokenmill.tasks.dedup.clusters import AllLinks, cluster_records
from tokenmill.tasks.dedup.keys import key_records
from tokenmill.tasks.dedup.links import RANGE_BYTES, link_records
from tokenmill.tasks.dedup.listing import Duplicates
from tokenmill.tasks.dedup.records import ComparedDataset
from tokenmill.tasks.dedup.remove import MarkedRange, remove_duplicates
from tokenmill.tasks.derive.spec import DeriveSpec, ShardRange
from tokenmill.tasks.setting_groups import DedupSettings
from tokenmill.tasks.sort.keyed import rebucket_rows


def run(context: FlowContext) -> Summary | DryRun:
    """Write the dataset without its duplicates, and list those."""
    plan, datasets = plan_dedup(context)
    if context.settings.run.dry_run:
        return plan.dry_run()
    key = digest_of(_keying_spec(plan, one).key_of(partition) for one in datasets for partition in _partitions(one))
    context.claim(plan.ledger)
    plan.begin("Hashing")
    finished = plan.finished_before(key)
    done = finished or _remove(plan, datasets[-1], _find_duplicates(plan, datasets))
    duplicates = Duplicates(plan.ledger.folder, list(_parts_of(done)), datasets)
    plan.ledger.folder.write_lines(DUPLICATES, duplicates.lines())
    old = plan.ledger.finished_manifest()
    sample = old["sample_pairs"] if old and finished else _sample(context, duplicates)
    return plan.finish_dataset(done, plan.source.schema, changes={"key": key, "sample_pairs": sample})


def _partitions(dataset: ComparedDataset) -> Iterator[ShardRange]:
    return dataset.partitions(listed_shards(dataset.stored.folder))


def _parts_of(done: Completed) -> Iterator[Part]:
    return (part for receipt in done.receipts for part in receipt["parts"])


def _keying_spec(plan: Derivation, dataset: ComparedDataset) -> DeriveSpec:
    near = plan.context.settings[DedupSettings].near
    return plan.spec("keys", near, plan.manifest["tokenizer"]["sha256"], dataset.eos_id, dataset.stride)


def _find_duplicates(plan: Derivation, datasets: Sequence[ComparedDataset]) -> list[Part]:
    """For each partition of the source, the part that lists its duplicates."""
    context, ledger = plan.context, plan.ledger
    near = context.settings[DedupSettings].near
    keyed = [_key(plan, dataset) for dataset in datasets]
    files = (part for done in keyed for part in _parts_of(done))
    spec = plan.spec("links", near)
    range_bytes = min(spec.partition_size, RANGE_BYTES)
    ranges = plan_bucket_ranges(context, ledger, files, range_bytes, partial(rebucket_rows, ledger.folder))
    context.progress.begin("Comparing", ranges.size)
    task = partial(link_records, spec, near)
    links = list(_parts_of(run_missing(context, ledger, "link", task, lambda one: spec.key(one.key), ranges)))

    source = datasets[-1]
    borders = [partition.first_row for partition in _partitions(source)]
    borders.append(source.first_row + plan.manifest["totals"]["rows"])
    all_links = AllLinks(spec.key(links, borders), links, borders)
    context.progress.begin("Clustering", all_links.size)
    cluster = partial(cluster_records, ledger.folder)
    return list(_parts_of(run_missing(context, ledger, "cluster", cluster, attrgetter("key"), [all_links])))


def _key(plan: Derivation, dataset: ComparedDataset) -> Completed:
    context, spec = plan.context, _keying_spec(plan, dataset)
    context.progress.begin("Hashing", sum(partition.size for partition in _partitions(dataset)))
    near = context.settings[DedupSettings].near
    task = partial(key_records, spec, dataset, near, plan.manifest["tokenizer"]["sha256"])
    return run_missing(context, plan.ledger, "hash", task, spec.key_of, _partitions(dataset))


def _remove(plan: Derivation, source: ComparedDataset, duplicates: Sequence[Part]) -> Completed:
    spec = plan.spec("remove", source.first_row)
    marked = (MarkedRange(**vars(one), duplicates=duplicates[one.index]) for one in _partitions(source))
    plan.context.progress.begin("Removing", plan.size)
    task = partial(remove_duplicates, spec, source)
    return run_missing(plan.context, plan.ledger, "dedup", task, lambda one: one.key(spec), marked)


def _sample(context: FlowContext, duplicates: Duplicates) -> list[SamplePair]:
    """A worker reads the rows, since they may be too long for the driver."""
    [(_, sample)] = run_bag(context.pool, "sample", Duplicates.sample, [duplicates])
    return sample
