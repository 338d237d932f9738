"""Every check that `tokenize` can make before work starts: the input, the tokenizer, the output and the memory."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tokenmill.flows.budget import DRIVER_BYTES, LOADING_BYTES, needs_of
from tokenmill.flows.call import Call
from tokenmill.flows.child import in_child
from tokenmill.flows.cluster import Cluster
from tokenmill.flows.source import Source, open_source
from tokenmill.tasks.encode.facts import TokenizerFacts, prepare_tokenizer
from tokenmill.tasks.encode.load import name_of, save_object
from tokenmill.tasks.files import is_local, redacted
from tokenmill.tasks.settings import Settings
from tokenmill.tasks.shape.layout import Layout, layout_of, outputs_of
from tokenmill.tasks.store.ledger import Ledger


@dataclass(frozen=True)
class Plan:
    """A call that has passed every check. Nothing has been written yet."""

    settings: Settings
    recorded: dict[str, Any]
    source: Source
    tokenizer: TokenizerFacts
    layout: Layout
    ledger: Ledger
    cluster: Cluster
    scratch: Path  # holds the tokenizer's files


def plan_of(call: Call) -> Plan:
    settings, cluster, tokenizer = call.settings, call.cluster, call.arguments["tokenizer"]
    source = open_source(call.source, settings, call.output)
    ledger = call.ledger()
    outputs_of(settings.shape, source.request)
    call.progress.begin("Loading the tokenizer", None)
    if (name := name_of(tokenizer)) is None:
        save_object(tokenizer, cluster.scratch)
    cluster.make_room(LOADING_BYTES)
    if not settings.run.dry_run and cluster.ceiling >= DRIVER_BYTES + LOADING_BYTES:
        cluster.prepare()
    facts = in_child(
        "loads the tokenizer", cluster.scratch, partial(prepare_tokenizer, name, cluster.scratch, settings)
    )
    layout = layout_of(settings.shape, source.request, facts)
    identity = {"name": redacted(name or getattr(tokenizer, "name_or_path", "") or "an object"), "sha256": facts.digest}
    recorded = {"tokenizer": identity, **settings.recorded()}
    # A tokenizer that a job trains changes with its corpus, which is no change of settings.
    is_retrained = (
        call.arguments.get("is_trained_by_job")
        and ledger.saved_settings.get("tokenizer", {}).get("name") == identity["name"]
    )
    ledger.check_settings(settings.recorded() if is_retrained else recorded)
    if not settings.run.prune:
        ledger.check_inputs(source.paths)
    needs = needs_of(
        reference_bytes=facts.reference_bytes,
        compiled=facts.engine == "compiled",
        remote=source.is_remote or not is_local(call.output.url),
        files=len(source.files),
    )
    cluster.size_for(needs)
    return Plan(settings, recorded, source, facts, layout, ledger, cluster, cluster.scratch)
