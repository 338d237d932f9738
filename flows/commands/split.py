"""The `split` flow: one pass over the dataset, which writes each split into a folder of its name."""

from collections.abc import Mapping
from functools import partial

from tokenmill.flows.command import Command, DatasetRequest
from tokenmill.flows.context import FlowContext
from tokenmill.flows.incremental import run_missing_partitions_into
from tokenmill.flows.planning.derive import Derivation, check_output_is_outside, check_unpacked, prepare_derivation
from tokenmill.flows.runtime.bags import run_bag
from tokenmill.flows.transaction import ManifestDraft, Plan, stale_splits
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.config.groups import SplitSettings
from tokenmill.tasks.config.settings import dataset_schema
from tokenmill.tasks.dataset.manifest import read_manifest, window_info
from tokenmill.tasks.dataset.shards import ROW_GROUP_BYTES
from tokenmill.tasks.derive.split import SplitShare, plan_split_shares, split_shard
from tokenmill.tasks.io.folder import DRAFT_BYTES

SPLITS_AT_ONCE = 3  # in one pass, since each holds a row group and its files while it is written


def plan(context: FlowContext, request: DatasetRequest) -> Plan:
    """Check the fractions, the dataset and each split's folder."""
    settings, dataset = context.settings[SplitSettings], request.dataset
    shares = plan_split_shares(dict(settings.fraction), settings.seed, read_manifest(dataset)["splits"])
    # A writer holds a row group, and behind a URL its shard too.
    held_bytes = (min(len(shares), SPLITS_AT_ONCE) - 1) * (ROW_GROUP_BYTES + context.output.is_remote * DRAFT_BYTES)
    prepare = partial(prepare_derivation, context, dataset, extra_bytes=lambda *_: held_bytes)
    derivations = {name: prepare(output=context.output / name) for name in shares}
    outputs = {name: derivation.output for name, derivation in derivations.items()}
    stale, first = stale_splits(context, outputs), next(iter(derivations.values()))
    for folder in stale:
        check_output_is_outside(dataset, folder)
    _check_whole_records(first)
    return Plan(outputs, partial(run, derivations, shares), first.dry_run, stale, {"input_bytes": first.size})


def run(derivations: Mapping[str, Derivation], shares: Mapping[str, SplitShare]) -> dict[str, ManifestDraft]:
    """Split the dataset by record, into one dataset for each split."""
    names, drafts = list(derivations), {}
    for together in (names[start : start + SPLITS_AT_ONCE] for start in range(0, len(names), SPLITS_AT_ONCE)):
        first, specs = derivations[together[0]], {name: derivations[name].spec(shares[name]) for name in together}
        first.context.progress.begin("Splitting", first.size)
        outputs = [(derivations[name].ledger, specs[name].receipt_key) for name in together]
        task = partial(split_shard, [(specs[name], shares[name]) for name in together])
        run_tasks = partial(run_bag, first.context.pool, "split", task)
        passes = run_missing_partitions_into(first.context, outputs, run_tasks, first.partitions())
        for name, done in zip(together, passes, strict=True):
            drafts[name] = derivations[name].draft_dataset(done, {"splits": first.manifest["splits"] + 1})
    return drafts


def _check_whole_records(derivation: Derivation) -> None:
    """Raise InputError if nothing tells which rows hold one record, as parts of it would land in train and in test."""
    if derivation.source.is_packed:
        raise InputError(
            f"{derivation.source.folder} is packed, so one document could land in several splits.",
            "Split the dataset that it was made from, and pack each split.",
        )
    if window_info(derivation.manifest) and not all("records" in shard for shard in derivation.shards):
        raise InputError(
            f"{derivation.source.folder} is a mixture of windows, so one record could land in several splits.",
            "Split the datasets that it was made from, and mix their splits.",
        )


COMMAND = Command(
    dataset_schema("split", SplitSettings),
    DatasetRequest,
    plan,
    split_names=lambda settings: plan_split_shares(dict(settings[SplitSettings].fraction), 0),
    check_forecast=partial(check_unpacked, remedy="Split before you pack, and pack each split."),
)
