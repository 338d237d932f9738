"""The `compare` flow: read each input once, and encode it with every tokenizer."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any, TypedDict

import numpy as np

from tokenmill.flows.command import TextRequest
from tokenmill.flows.context import FlowContext
from tokenmill.flows.incremental import run_on_source
from tokenmill.flows.output.ledger import Ledger
from tokenmill.flows.planning.prescan import prescan_input
from tokenmill.flows.planning.source import open_input, run_inline_if_small, size_pool_for
from tokenmill.flows.planning.tokenizer import load_tokenizer
from tokenmill.flows.runtime.budget import SMALL_CACHE_BYTES
from tokenmill.flows.transaction import PlannedOutput, open_outputs
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.units import plural
from tokenmill.tasks.compare import ComparedTokenizer, TokenCounts, measure_partition
from tokenmill.tasks.encode.load import TOKENIZER_FILE
from tokenmill.tasks.pipeline.source import Source

LOSSY_SHARE = 0.01  # of unknown tokens, from which the other figures flatter a tokenizer


class TokenizerFit(TypedDict):
    """How well one tokenizer fits one input."""

    input: str
    tokenizer: str
    text_bytes: int
    words: int
    tokens: int
    bytes_per_token: float
    tokens_per_word: float
    fallback_share: float  # of the tokens, that are unknown or a single byte of a longer character
    unknown_share: float  # of the tokens, that are unknown
    vocab_share: float  # of the ids, that occur


class Comparison(TypedDict):
    """The result of `compare`."""

    rows: list[TokenizerFit]
    warnings: list[str]


def run(context: FlowContext, inputs: Mapping[str, Any], given: Mapping[str, Any]) -> Comparison:
    """Measure each given tokenizer on each input. The output folder holds only temporary files."""
    settings = context.settings
    sources = {name: open_input(context, TextRequest(data), settings) for name, data in inputs.items()}
    run_inline_if_small(context, sources.values())
    tokenizers = _load_tokenizers(context, next(iter(sources.values())), given)
    all_facts = [one.facts for one in tokenizers.values()]
    size_pool_for(
        context,
        sources.values(),
        tokenizer_bytes=sum(facts.resident_bytes + SMALL_CACHE_BYTES for facts in all_facts),
        loaded_bytes=max(facts.reference_bytes for facts in all_facts),
        compiled=any(facts.engine == "compiled" for facts in all_facts),
    )
    open_outputs(context, [PlannedOutput(ledger := Ledger(context.find_earlier_runs()), {}, None)])

    result = Comparison(rows=[], warnings=[])
    for name, source in sources.items():
        prescanned = prescan_input(context, ledger, source)
        context.progress.begin("Comparing", prescanned.total, prescanned.unit)
        totals, skipped = [TokenCounts(np.zeros(facts.vocab_size, np.bool_)) for facts in all_facts], Counter[str]()
        task = partial(measure_partition, prescanned.spec, list(tokenizers.values()))
        for _, (usages, own_skipped) in run_on_source(context, source, "compare", task, prescanned.partitions):
            skipped.update(own_skipped)
            for total, usage in zip(totals, usages, strict=True):
                total.add(usage)
        if not totals[0].words:
            raise InputError(f"{name} has no words to measure.", "Check the input and --text.")
        result["rows"] += map(partial(_measure_fit, name), tokenizers, totals)
        result["warnings"] += source.notes
        if bad := skipped["bad_record"]:
            result["warnings"].append(f"Skipped {plural(bad, 'bad record')} of {name}.")
    result["warnings"] += (
        f"{row['tokenizer']} loses text of {row['input']}: {row['unknown_share']:.1%} of its tokens are unknown. "
        "One of those can stand for a whole word, so its bytes per token look better than they are."
        for row in result["rows"]
        if row["unknown_share"] >= LOSSY_SHARE
    )
    return result


def _load_tokenizers(context: FlowContext, source: Source, given: Mapping[str, Any]) -> dict[str, ComparedTokenizer]:
    context.progress.begin("Loading the tokenizers", None)
    tokenizers = {}
    for number, (name, tokenizer) in enumerate(given.items()):
        (folder := context.pool.scratch / f"tokenizer-{number}").mkdir()
        say, is_inline = context.progress.say_once, context.pool.is_inline
        facts = load_tokenizer(tokenizer, source.spec, folder, say, encodes_here=is_inline)
        tokenizers[name] = ComparedTokenizer(facts, folder / TOKENIZER_FILE)
    return tokenizers


def _measure_fit(input_name: str, tokenizer_name: str, usage: TokenCounts) -> TokenizerFit:
    tokens = max(usage.tokens, 1)
    return TokenizerFit(
        input=input_name,
        tokenizer=tokenizer_name,
        text_bytes=usage.text_bytes,
        words=usage.words,
        tokens=usage.tokens,
        bytes_per_token=usage.text_bytes / tokens,
        tokens_per_word=usage.tokens / usage.words,
        fallback_share=usage.fallback_tokens / tokens,
        unknown_share=usage.unknown_tokens / tokens,
        vocab_share=float(usage.is_used.mean()),
    )
