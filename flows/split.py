"""The `split` flow: one pass over the dataset for each split, into a folder of its name."""

from functools import partial

from tokenmill.flows.call import Call, Summary
from tokenmill.flows.derive import Derivation, check_apart, derivation_of
from tokenmill.flows.resume import run_missing
from tokenmill.tasks.derive.split import Share, shares_of, split_stretch
from tokenmill.tasks.errors import InputError
from tokenmill.tasks.settings import SplitSettings
from tokenmill.tasks.store.folder import HIDDEN, Folder
from tokenmill.tasks.store.manifest import SETTINGS, read_manifest
from tokenmill.tasks.store.receipts import total
from tokenmill.tasks.store.stored import DOCUMENT_LENGTHS

SUMMED = ("records", "rows", "tokens", "partitions", "shards", "output_bytes")
PACKED = "The dataset is packed, so parts of one document can land in different splits. Split before you pack."


def run(call: Call) -> Summary:
    settings = call.settings[SplitSettings]
    shares = shares_of(dict(settings.fraction), settings.seed, read_manifest(call.source)["splits"])
    plans = {name: derivation_of(call, call.output / name) for name in shares}
    stale, first = _other_splits(call, shares), next(iter(plans.values()))
    warnings = [PACKED] * (DOCUMENT_LENGTHS in first.source.schema.names)
    if call.settings.run.dry_run:
        return first.dry_summary(warnings)
    for plan in plans.values():
        call.claim(plan.ledger)
    # All the old splits go before any new one is written, since the two would overlap.
    for folder in stale:
        with (ledger := call.ledger(folder)).claimed(call.progress.say):
            ledger.discard()
        folder.remove_tree(HIDDEN if folder.list().keys() - {HIDDEN} else "")
    for plan in plans.values():
        plan.begin("Splitting")
    splits = {name: _split(name, plan, shares[name]) for name, plan in plans.items()}
    warnings += (warning for split in splits.values() for warning in split["warnings"])
    totals = total({name: split[name] for name in SUMMED} for split in splits.values())
    facts = call.facts(reused=sum(split["partitions_reused"] for split in splits.values()), warnings=warnings)
    return {"output": str(call.output), **totals, "skipped": {}, "input_bytes": first.size, **facts, "splits": splits}


def _other_splits(call: Call, shares: dict[str, Share]) -> list[Folder]:
    """Those of an earlier run, which this one does not make."""
    if HIDDEN in (names := call.output.list()):
        raise InputError(f"{call.output} is an output of its own, and the splits would lie inside it. Choose another.")
    folders = (call.output / name for name, entry in names.items() if entry.is_folder and name not in shares)
    stale = [folder for folder in folders if (folder.read_json(SETTINGS) or {}).get("kind") == "split"]
    for folder in stale:
        check_apart(call.source, folder)
    if stale and not call.settings.run.overwrite:
        raise InputError(
            f"{stale[0]} is a split of another run. Choose another --output, or pass --overwrite to drop it."
        )
    return stale


def _split(name: str, plan: Derivation, share: Share) -> Summary:
    job = plan.job(share)
    plan.call.progress.begin(f"Splitting off {name}", plan.size)
    done = run_missing(
        plan.call, plan.ledger, "split", partial(split_stretch, job, share), job.key_of, plan.stretches()
    )
    return plan.finish_dataset(done, plan.source.schema, splits=plan.manifest["splits"] + 1)
