"""Every check that `tokenize` can make before work starts: the input, the tokenizer, the output and the memory."""

from dataclasses import dataclass
from typing import Any

from tokenmill.flows.planning.source import fit_to_output, open_input, size_pool_for
from tokenmill.flows.planning.tokenizer import load_tokenizer
from tokenmill.flows.runtime.budget import DRIVER_BYTES, LOADING_BYTES
from tokenmill.flows.runtime.context import FlowContext
from tokenmill.tasks.dataset.carry_over import CarriedOver
from tokenmill.tasks.dataset.ledger import Ledger
from tokenmill.tasks.encode.facts import TokenizerFacts
from tokenmill.tasks.encode.load import name_of
from tokenmill.tasks.io.files import redacted
from tokenmill.tasks.pipeline.source import Source
from tokenmill.tasks.shape.layout import Layout, layout_of, outputs_of


@dataclass(frozen=True)
class TokenizePlan:
    """The plan of `tokenize`, once every check has passed. The tokenizer's files are in the pool's scratch folder."""

    source: Source
    tokenizer: TokenizerFacts
    layout: Layout
    ledger: Ledger
    carried: CarriedOver
    recorded: dict[str, Any]  # the settings, as the output stores them


def plan_tokenize(context: FlowContext) -> TokenizePlan:
    """Make the checks, the quick ones first, and return the plan. Nothing is written."""
    settings, pool = context.settings, context.pool
    source = open_input(context, settings)
    ledger = context.ledger()
    outputs_of(settings.shape, source.spec.renderer)

    context.progress.begin("Loading the tokenizer", None)
    pool.free_up(LOADING_BYTES)
    if not settings.run.dry_run and pool.ceiling >= DRIVER_BYTES + LOADING_BYTES:
        pool.prepare()
    tokenizer = context.arguments["tokenizer"]
    facts = load_tokenizer(tokenizer, source.spec, pool.scratch, context.progress.say_once)
    layout = layout_of(settings, source.spec.renderer, facts)

    name = redacted(name_of(tokenizer) or getattr(tokenizer, "name_or_path", "") or "an object")
    recorded = {"tokenizer": {"name": name, "sha256": facts.digest}, **settings.recorded()}
    # A tokenizer that a job trains changes with its corpus, which is no change of settings.
    has_same_name = ledger.saved_settings.get("tokenizer", {}).get("name") == name
    is_retrained = has_same_name and context.arguments.get("is_trained_by_job")
    ledger.earlier.check_settings(settings.recorded() if is_retrained else recorded)
    source, carried = fit_to_output(context, source, ledger)
    carried.check_alike({"tokenizer": recorded["tokenizer"]})
    size_pool_for(context, source, tokenizer_bytes=facts.reference_bytes, compiled=facts.engine == "compiled")
    return TokenizePlan(source, facts, layout, ledger, carried, recorded)
