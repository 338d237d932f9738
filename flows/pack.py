"""The `pack` flow."""

from functools import partial

from tokenmill.flows.call import Call, Summary
from tokenmill.flows.derive import check_documents, derivation_of
from tokenmill.flows.resume import run_missing
from tokenmill.tasks.derive.pack import pack_stretch, packed_schema, plan_pack
from tokenmill.tasks.errors import InputError, listing
from tokenmill.tasks.settings import PackSettings
from tokenmill.tasks.store.receipts import total
from tokenmill.tasks.store.stored import DOCUMENT_LENGTHS


def run(call: Call) -> Summary:
    plan, settings = derivation_of(call), call.settings[PackSettings]
    warnings, names = check_documents(plan), plan.source.schema.names
    if DOCUMENT_LENGTHS in names and DOCUMENT_LENGTHS not in plan.source.kept:
        raise InputError(f"{plan.source.folder} is packed already. Pack the dataset that it was made from.")
    schema = packed_schema(plan.source)
    if dropped := [name for name in names if name not in (*schema.names, "attention_mask")]:
        warnings.append(f"A packed row holds many documents, so these columns are left out: {listing(dropped)}.")
    if call.settings.run.dry_run:
        return plan.dry_summary(warnings)
    job = plan.job(settings.length, settings.strategy)
    call.claim(plan.ledger)
    plan.begin("Packing")
    task, stretches = partial(pack_stretch, job, settings), plan_pack(plan.shards, settings)
    done = run_missing(call, plan.ledger, "pack", task, job.key_of, stretches)
    counts = total(receipt["counts"] for receipt in done.receipts)
    waste = 1 - counts["tokens"] / (counts["rows"] * settings.length) if counts.get("rows") else 0.0
    return plan.finish_dataset(done, schema, warnings, kept=[], classes=None, totals={"waste": waste})
