"""The `export` flow: a set of files for each shard, so that a rerun adds only those of new shards."""

from dataclasses import astuple
from functools import partial

from tokenmill.flows.call import Call, Summary
from tokenmill.flows.derive import check_documents, derivation_of
from tokenmill.flows.resume import run_missing
from tokenmill.tasks.derive.export import Target, export_stretch
from tokenmill.tasks.settings import ExportSettings

DATA_PATH = "data-path.txt"  # the prefixes, for Megatron's --data-path


def run(call: Call) -> Summary:
    plan, to = derivation_of(call), call.settings[ExportSettings].to
    warnings = check_documents(plan)
    if call.settings.run.dry_run:
        return plan.dry_summary(warnings)
    target = Target(to, plan.manifest["vocab_size"], plan.manifest["tokenizer"]["name"])
    job = plan.job(*astuple(target))
    call.claim(plan.ledger)
    plan.begin("Exporting", [DATA_PATH] * (to == "megatron"))
    done = run_missing(call, plan.ledger, "export", partial(export_stretch, job, target), job.key_of, plan.stretches())
    files, lists = plan.ledger.settle(done.receipts), []
    if to == "megatron":
        prefixes = (
            f"{call.output}/{file['name'].removesuffix('.bin')}\n" for file in files if file["name"].endswith(".bin")
        )
        lists.append(plan.ledger.put(DATA_PATH, "".join(prefixes).encode()))
    return plan.finish(done, files, warnings, files=lists)
