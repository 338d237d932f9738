"""The `dedup` flow: sort the records' keys, link those that agree, choose the duplicates, and write the rest."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple
from functools import partial
from itertools import chain
from operator import attrgetter

from tokenmill.flows.command import Command, DatasetRequest
from tokenmill.flows.context import FlowContext
from tokenmill.flows.incremental import CompletedPass, run_missing_partitions
from tokenmill.flows.planning.derive import Derivation, check_unpacked, prepare_derivation
from tokenmill.flows.runtime.bags import run_bag
from tokenmill.flows.runtime.worker import Task
from tokenmill.flows.sort import plan_bucket_ranges
from tokenmill.flows.transaction import ManifestDraft, Plan
from tokenmill.tasks.common.digest import stable_hash
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.memory import WORKING_BYTES
from tokenmill.tasks.common.units import MiB, plural
from tokenmill.tasks.config.groups import DedupSettings
from tokenmill.tasks.config.settings import dataset_schema
from tokenmill.tasks.dataset.check import check_same_tokenizer
from tokenmill.tasks.dataset.locate import output_root
from tokenmill.tasks.dataset.manifest import DUPLICATES, TOKENIZER, DuplicateSample, listed_shards, read_manifest
from tokenmill.tasks.dataset.parts import Part
from tokenmill.tasks.dataset.receipts import Receipt
from tokenmill.tasks.dataset.summary import Totals
from tokenmill.tasks.dedup.choose import AllLinks, choose_duplicates
from tokenmill.tasks.dedup.detokenize import TOKENIZER_LOADING_COST
from tokenmill.tasks.dedup.keys import NEAR_KERNELS, compile_kernels, identify_keys, write_record_keys
from tokenmill.tasks.dedup.links import RANGE_BYTES, check_links, link_candidates
from tokenmill.tasks.dedup.records import ComparedDataset
from tokenmill.tasks.dedup.remove import RemovalPartition, RemovedDuplicates, remove_duplicates
from tokenmill.tasks.dedup.rule import RULE_VERSION, DuplicateRule
from tokenmill.tasks.dedup.sketches import SketchStore
from tokenmill.tasks.derive.spec import DeriveSpec, ShardRange
from tokenmill.tasks.encode.load import TOKENIZER_FILE
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.sort import BUCKET_FILE_BYTES, BucketRange, rebucket_rows

ENTRIES_BYTES = 300  # about, of one record
# Checking a link costs more than sorting it, so the links are spread over many tasks even if one could hold them all.
CHECKING_TASKS, LEAST_CHECKED_BYTES = 64, 1 * MiB


def plan(context: FlowContext, request: DatasetRequest) -> Plan:
    """Check the source, the datasets of `--against` and the output."""
    source, against = request.dataset, request.against
    names = [str(output_root(folder)) for folder in against]
    if str(output_root(source)) in names:
        raise InputError(f"--against {output_root(source)} is the dataset itself, so no record would be left.")
    datasets, first_row = [], 0
    for folder in (*against, source):  # in this order, so that the records of --against are the ones that stay
        manifest = read_manifest(folder)
        datasets.append(ComparedDataset.of(folder, manifest, first_row))
        first_row += manifest["totals"]["rows"]
    for dataset in datasets[:-1]:
        _check_comparable(dataset, datasets[-1])
        if not context.settings[DedupSettings].near:
            _check_shaped_alike(dataset, datasets[-1])
    is_near = bool(context.settings[DedupSettings].near)
    decodes = is_near and not datasets[-1].stored.is_text
    loading_bytes = _tokenizer_loading_bytes(source) if decodes else 0
    # A task fills a bucket file while it reads and hashes, unless the records are too few.
    bucket_bytes = min(2 * BUCKET_FILE_BYTES, first_row * ENTRIES_BYTES)
    settings = {"against": names or None}
    derivation = prepare_derivation(
        context,
        source,
        extra_bytes=lambda *_: loading_bytes + bucket_bytes,
        others=against,
        more_settings=settings,
        has_kernels=is_near,
    )
    return derivation.as_plan(partial(run, datasets))


def _check_comparable(other: ComparedDataset, source: ComparedDataset) -> None:
    if other.stored.is_text != source.stored.is_text:
        raise InputError(
            f"Only one of {other.stored.folder} and {source.stored.folder} is a text dataset.",
            "Compare text with text, or tokenize both.",
        )
    if not source.stored.is_text:
        check_same_tokenizer([source.stored.folder, other.stored.folder])
    if len(other.text_columns) != len(source.text_columns):
        raise InputError(
            f"{other.stored.folder} has {plural(len(other.text_columns), 'text')} in a row, and {source.stored.folder} "
            f"has {len(source.text_columns)}.",
            "Tokenize both in the same way.",
        )
    theirs, ours = ([column.name for column in one.text_columns] for one in (other, source))
    manifest, own_settings = read_manifest(other.stored.folder), read_manifest(source.stored.folder)["settings"]
    length = manifest["settings"].get("max_length")
    if theirs != ours and sorted(theirs) == sorted(ours):
        difference = "has its texts in another order than"
    elif manifest["totals"].get("truncated_records") and own_settings.get("max_length", length) != length:
        difference = "was truncated to another --max-length than"
    else:
        return
    raise InputError(
        f"{other.stored.folder} {difference} {source.stored.folder}, so copies of its records would not be found.",
        "Tokenize both in the same way.",
    )


def _check_shaped_alike(other: ComparedDataset, source: ComparedDataset) -> None:
    """Raise InputError if one text would have other ids in each dataset, so that no duplicate would be found."""
    if (other.has_windows, other.stride) != (source.has_windows, source.stride):
        difference = "their windows"
    elif other.lacks_special_tokens != source.lacks_special_tokens:
        difference = "--no-special-tokens"
    else:
        return
    raise InputError(
        f"{other.stored.folder} and {source.stored.folder} differ in {difference}, so equal texts have other ids.",
        "Tokenize both in the same way, or pass --near 1 to compare their words.",
    )


def _tokenizer_loading_bytes(source: Folder) -> int:
    """What reading the tokenizer takes, beyond the buffers that are not yet in use by then."""
    return max(source.list(TOKENIZER)[TOKENIZER_FILE].size * TOKENIZER_LOADING_COST - WORKING_BYTES // 2, 0)


def run(datasets: Sequence[ComparedDataset], derivation: Derivation) -> ManifestDraft:
    """Write the last of the datasets without its duplicates, and list those."""
    context = derivation.context
    rule = DuplicateRule.for_source(datasets[-1], context.settings[DedupSettings].near)
    keys = (
        _make_hashing_spec(derivation, rule, one).receipt_key(shards)
        for one in datasets
        for shards in _list_partitions(one)
    )
    key = stable_hash(rule.first_source_row, keys)
    context.progress.begin("Hashing", derivation.size)
    finished, old = derivation.receipts_of_identical_run(key), derivation.ledger.earlier.finished_manifest()
    if finished and old:
        done, conflicts = finished, old["totals"].get("conflicts", 0)
        hashed = _find_kept_hashes(derivation, rule, datasets)
    else:
        if rule.near:
            context.compile_once(NEAR_KERNELS, compile_kernels, "the search for near duplicates")
        passes = [_hash_dataset(derivation, rule, dataset).receipts for dataset in datasets]
        choice, hashed = _find_duplicates(derivation, rule, datasets, passes), chain(*passes)
        done, conflicts = _drop_duplicates(derivation, datasets[-1], choice["parts"]), choice["counts"]["conflicts"]
    duplicates = RemovedDuplicates(derivation.ledger.folder, list(_list_parts(done)), datasets)
    derivation.ledger.folder.write_lines(DUPLICATES, duplicates.to_json_lines())
    sample = old["sample_pairs"] if old and finished else _sample_duplicates(context, duplicates)
    totals: Totals = {"conflicts": conflicts} if rule.has_labels else {}
    # The hashes stay, so that a rerun reads only the shards that are new.
    return derivation.draft_dataset(done, {"key": key, "sample_pairs": sample, "totals": totals}, kept=hashed)


def _list_partitions(dataset: ComparedDataset) -> Iterator[ShardRange]:
    return dataset.partitions(listed_shards(dataset.stored.folder))


def _list_parts(done: CompletedPass) -> Iterator[Part]:
    return (part for receipt in done.receipts for part in receipt["parts"])


def _make_hashing_spec(derivation: Derivation, rule: DuplicateRule, dataset: ComparedDataset) -> DeriveSpec:
    tokenizer = _get_tokenizer_digest(derivation)
    return derivation.spec("keys", RULE_VERSION, rule.hashing_facts, tokenizer, dataset.eos_id, dataset.stride)


def _get_tokenizer_digest(derivation: Derivation) -> str:
    return "" if derivation.source.is_text else derivation.manifest["tokenizer"]["sha256"]


def _find_duplicates(
    derivation: Derivation,
    rule: DuplicateRule,
    datasets: Sequence[ComparedDataset],
    hashed: Sequence[Sequence[Receipt]],
) -> Receipt:
    """The receipt that counts the conflicts, and has a list of duplicates for each partition of the source."""
    context, ledger = derivation.context, derivation.ledger
    first_rows = [partition.first_row for dataset in datasets for partition in _list_partitions(dataset)]
    sketches = (receipt["parts"][-2:] for receipt in chain(*hashed))
    store = SketchStore.of(ledger.folder, first_rows, sketches, rule.field_count)

    spec, placed = derivation.spec("links", RULE_VERSION, astuple(rule)), zip(first_rows, chain(*hashed), strict=True)
    entries = (part | {"first_row": row} for row, receipt in placed for part in receipt["parts"][:-2])
    links = _run_on_buckets(derivation, "Linking", spec, partial(link_candidates, spec, rule), entries, RANGE_BYTES)
    if rule.needs_sketches:
        spec = derivation.spec("checked links", RULE_VERSION, astuple(rule), store.digest)
        share = max(sum(part["weight"] for part in links) // CHECKING_TASKS, LEAST_CHECKED_BYTES)
        task = partial(check_links, spec, rule, store)
        links = _run_on_buckets(derivation, "Comparing", spec, task, links, min(share, RANGE_BYTES))

    borders = [partition.first_row for partition in _list_partitions(datasets[-1])]
    borders.append(rule.first_source_row + derivation.manifest["totals"]["rows"])
    all_links = AllLinks(spec.key(links, borders), links, borders)
    context.progress.begin("Choosing", all_links.size)
    choose = partial(choose_duplicates, rule, store, str(context.pool.scratch))
    return run_missing_partitions(context, ledger, "choose", choose, attrgetter("key"), [all_links]).receipts[0]


def _run_on_buckets(
    derivation: Derivation,
    stage: str,
    spec: DeriveSpec,
    task: Task[BucketRange, Receipt],
    files: Iterable[Part],
    range_bytes: int,
) -> list[Part]:
    """Run a task on each bucket range of some bucket files, and return the parts that it has written."""
    context, ledger = derivation.context, derivation.ledger
    range_bytes = min(spec.partition_size, range_bytes)
    ranges = plan_bucket_ranges(context, ledger, files, range_bytes, partial(rebucket_rows, ledger.folder))
    context.progress.begin(stage, ranges.size)
    return list(
        _list_parts(run_missing_partitions(context, ledger, stage.lower(), task, lambda one: spec.key(one.key), ranges))
    )


def _hash_dataset(derivation: Derivation, rule: DuplicateRule, dataset: ComparedDataset) -> CompletedPass:
    context, spec = derivation.context, _make_hashing_spec(derivation, rule, dataset)
    context.progress.begin("Hashing", sum(partition.size for partition in _list_partitions(dataset)))
    task = partial(write_record_keys, spec, dataset, rule, _get_tokenizer_digest(derivation))
    return run_missing_partitions(
        context, derivation.ledger, "hash", task, partial(identify_keys, spec), _list_partitions(dataset)
    )


def _find_kept_hashes(
    derivation: Derivation, rule: DuplicateRule, datasets: Sequence[ComparedDataset]
) -> Iterator[Receipt]:
    """The receipts of hashing that the output holds for these datasets."""
    for dataset in datasets:
        keys = map(partial(identify_keys, _make_hashing_spec(derivation, rule, dataset)), _list_partitions(dataset))
        yield from filter(None, map(derivation.ledger.reusable, keys))


def _drop_duplicates(derivation: Derivation, source: ComparedDataset, duplicates: Sequence[Part]) -> CompletedPass:
    spec = derivation.spec("remove", source.first_row)
    marked = (RemovalPartition(**vars(one), duplicates=duplicates[one.index]) for one in _list_partitions(source))
    derivation.context.progress.begin("Removing", derivation.size)
    task = partial(remove_duplicates, spec, source)
    return run_missing_partitions(
        derivation.context, derivation.ledger, "dedup", task, lambda one: one.key(spec), marked
    )


def _sample_duplicates(context: FlowContext, duplicates: RemovedDuplicates) -> list[DuplicateSample]:
    """Sample pairs of duplicates for the report. A worker reads the rows, which may be too long for the driver."""
    [(_, sample)] = run_bag(context.pool, "sample", RemovedDuplicates.sample, [duplicates])
    return sample


COMMAND = Command(
    dataset_schema("dedup", DedupSettings),
    DatasetRequest,
    plan,
    takes_against=True,
    check_forecast=partial(check_unpacked, remedy="Deduplicate before you pack."),
)
