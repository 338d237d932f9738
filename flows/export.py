"""The `export` flow: a set of files for each shard, so that a rerun adds only those of new shards."""

from dataclasses import astuple
from functools import partial

from tokenmill.flows.planning.derive import check_documents, derivation_of
from tokenmill.flows.runtime.context import FlowContext
from tokenmill.flows.runtime.resume import run_missing
from tokenmill.tasks.dataset.summary import DryRun, Summary
from tokenmill.tasks.derive.export import Target, export_shards
from tokenmill.tasks.settings import ExportSettings

DATA_PATH = "data-path.txt"  # the prefixes, for Megatron's --data-path


def run(context: FlowContext) -> Summary | DryRun:
    """Write the dataset in Megatron's or datatrove's format."""
    plan, to = derivation_of(context), context.settings[ExportSettings].to
    warnings = check_documents(plan)
    if context.settings.run.dry_run:
        return plan.dry_run(warnings)
    target = Target(to, plan.manifest["vocab_size"], plan.manifest["tokenizer"]["name"])
    spec = plan.spec(*astuple(target))
    context.claim(plan.ledger)
    plan.begin("Exporting", [DATA_PATH] * (to == "megatron"))
    done = run_missing(
        context, plan.ledger, "export", partial(export_shards, spec, target), spec.key_of, plan.partitions()
    )
    files, lists = plan.ledger.settle(done.receipts), []
    if to == "megatron":
        prefixes = (
            f"{context.output}/{file['name'].removesuffix('.bin')}\n" for file in files if file["name"].endswith(".bin")
        )
        lists.append(plan.ledger.put(DATA_PATH, "".join(prefixes).encode()))
    return plan.finish(done, files, warnings, {"files": lists})
