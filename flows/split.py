"""The `split` flow: one pass over the dataset for each split, into a folder of its name."""

from functools import partial
from typing import Final, cast

from tokenmill.flows.planning.derive import Derivation, check_apart, derivation_of
from tokenmill.flows.runtime.context import FlowContext
from tokenmill.flows.runtime.resume import Completed, run_missing
from tokenmill.tasks.dataset.check import summary_of
from tokenmill.tasks.dataset.ledger import publish
from tokenmill.tasks.dataset.manifest import SETTINGS, Manifest, read_manifest
from tokenmill.tasks.dataset.summary import DryRun, Summary
from tokenmill.tasks.derive.split import Share, shares_of, split_shards
from tokenmill.tasks.errors import InputError
from tokenmill.tasks.io.folder import HIDDEN, Folder
from tokenmill.tasks.settings import SplitSettings

SUMMED: Final = ("records", "rows", "tokens", "partitions", "shards", "output_bytes")
PACKED = "The dataset is packed, so parts of one document can land in different splits. Split before you pack."


def run(context: FlowContext) -> Summary | DryRun:
    """Split the dataset by record, into one dataset for each split."""
    settings = context.settings[SplitSettings]
    shares = shares_of(dict(settings.fraction), settings.seed, read_manifest(context.source)["splits"])
    plans = {name: derivation_of(context, context.output / name) for name in shares}
    first = next(iter(plans.values()))
    may_drop = context.settings.run.overwrite or any(plan.ledger.is_overwriting for plan in plans.values())
    stale = _other_splits(context, shares, may_drop=may_drop)
    warnings = [PACKED] if first.source.is_packed else []
    if context.settings.run.dry_run:
        return first.dry_run(warnings)
    for plan in plans.values():
        context.claim(plan.ledger)
    for plan in plans.values():
        plan.begin("Splitting")
    done = {name: _split(name, plan, shares[name]) for name, plan in plans.items()}
    changes: Manifest = {"splits": first.manifest["splits"] + 1}
    manifests = {
        name: plan.prepare_dataset(done[name], plan.source.schema, (), changes) for name, plan in plans.items()
    }
    # Old and new splits would overlap, so none changes until all the new ones are ready.
    for folder in stale:
        with (ledger := context.ledger(folder)).claimed(context.progress.say):
            ledger.discard()
        folder.remove_tree(HIDDEN if folder.list().keys() - {HIDDEN} else "")
    publish([plan.ledger for plan in plans.values()])
    splits = {name: summary_of(context.output / name, manifest) for name, manifest in manifests.items()}
    warnings += (warning for split in splits.values() for warning in split["warnings"])
    totals = {name: sum(split[name] for split in splits.values()) for name in SUMMED}
    facts = context.facts(warnings, sum(split["partitions_reused"] for split in splits.values()))
    summary = {"output": str(context.output), **totals, "skipped": {}, "input_bytes": first.size, **facts}
    return cast(Summary, {**summary, "splits": splits})


def _other_splits(context: FlowContext, shares: dict[str, Share], *, may_drop: bool) -> list[Folder]:
    """The folders of the splits that an earlier run made, and this one does not."""
    if HIDDEN in (names := context.output.list()):
        raise InputError(
            f"{context.output} is an output of its own, and the splits would lie inside it. Choose another."
        )
    folders = (context.output / name for name, entry in names.items() if entry.is_folder and name not in shares)
    stale = [folder for folder in folders if (folder.read_json(SETTINGS) or {}).get("kind") == "split"]
    for folder in stale:
        check_apart(context.source, folder)
    if stale and not may_drop:
        raise InputError(
            f"{stale[0]} is a split of another run. Choose another --output, or pass --overwrite to drop it."
        )
    return stale


def _split(name: str, plan: Derivation, share: Share) -> Completed:
    spec = plan.spec(share)
    plan.context.progress.begin(f"Splitting off {name}", plan.size)
    task = partial(split_shards, spec, share)
    return run_missing(plan.context, plan.ledger, "split", task, spec.key_of, plan.partitions())
