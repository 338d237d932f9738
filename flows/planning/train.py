"""Every check that `train` can make before work starts: the recipe, the input, the output and the memory."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tokenmill.flows.planning.source import fit_to_output, open_input, size_pool_for
from tokenmill.flows.runtime.budget import LOADING_BYTES, flag_value
from tokenmill.flows.runtime.child import in_child, without_torch
from tokenmill.flows.runtime.context import FlowContext
from tokenmill.tasks.dataset.carry_over import CarriedOver
from tokenmill.tasks.dataset.ledger import Ledger
from tokenmill.tasks.dataset.receipts import digest_of
from tokenmill.tasks.encode.facts import choose_engine
from tokenmill.tasks.encode.load import name_of, save_object
from tokenmill.tasks.errors import InputError
from tokenmill.tasks.io.files import redacted
from tokenmill.tasks.pipeline.source import Source
from tokenmill.tasks.settings import CountSettings, Settings, VocabSettings
from tokenmill.tasks.units import MB, format_bytes
from tokenmill.tasks.vocab.blueprint import Blueprint, make_blueprint, trainer_options
from tokenmill.tasks.vocab.limits import LARGEST_WORD_TABLE, merging_bytes, word_table_for
from tokenmill.tasks.vocab.presets import PRESETS
from tokenmill.tasks.vocab.spec import CountSpec, check_covered, globs_of

TABLES_BYTES = 100 * MB  # beyond a task's usual working memory: the table that counts (60), and one that adds up (40)


@dataclass(frozen=True)
class TrainPlan:
    """The plan of `train`, once every check has passed."""

    source: Source
    blueprint: Blueprint
    spec: CountSpec
    engine_reason: str | None
    ledger: Ledger
    carried: CarriedOver
    recorded: dict[str, Any]
    word_table: int


def plan_train(context: FlowContext) -> TrainPlan:
    """Make the checks, and return the plan. Nothing is written."""
    settings, pool, given = _reading_counts(context.settings), context.pool, context.settings[VocabSettings]
    ledger = context.ledger()
    context.progress.begin("Loading the recipe", None)
    name, blueprint = _blueprint_of(context)
    source = open_input(context, settings)
    engine, reason = choose_engine(partial(check_covered, blueprint.splitting), settings.run.engine)

    everything = context.settings.recorded()
    counting = {name: value for name, value in everything.items() if name not in VocabSettings.model_fields}
    counting["recipe"] = {"name": name, "sha256": digest_of(blueprint.splitting)}
    ledger.earlier.check_settings(counting)
    source, carried = fit_to_output(context, source, ledger)
    globs = globs_of(settings[CountSettings].weight, source.files, carried.missing)

    size_pool_for(context, source, tokenizer_bytes=TABLES_BYTES, compiled=True)
    free_bytes = pool.ceiling - pool.needs.driver_bytes
    word_table = (
        given.word_table
        or ledger.saved_settings.get("word_table")
        or word_table_for(free_bytes, blueprint.rules.vocab_size)
    )
    if word_table > LARGEST_WORD_TABLE:
        raise InputError(f"--word-table can be at most {format_bytes(LARGEST_WORD_TABLE)}. Give less.")
    # A small corpus has few words and few tokens. What the bound misses is refused once the words are known.
    most = LARGEST_WORD_TABLE if source.size is None else source.size
    check_merge_fits(context, min(given.word_table or 0, most), min(blueprint.rules.vocab_size, most))
    spec = CountSpec(source.spec, blueprint.splitting, engine, ledger.folder, globs)
    recorded = everything | counting | {"vocab_size": blueprint.rules.vocab_size, "word_table": word_table}
    return TrainPlan(source, blueprint, spec, reason, ledger, carried, recorded, word_table)


def check_merge_fits(context: FlowContext, table_bytes: int, vocab_size: int) -> None:
    """Raise InputError if merging this many bytes of words into this many tokens would exceed the memory ceiling."""
    if (needed := context.pool.needs.driver_bytes + merging_bytes(table_bytes, vocab_size)) > context.pool.ceiling:
        words = f" from {format_bytes(table_bytes)} of words" if table_bytes else ""
        raise InputError(
            f"A memory ceiling of {format_bytes(context.pool.ceiling)} is too small for {vocab_size:,} tokens{words}. "
            f"Use --memory {flag_value(needed)}{', or a smaller --word-table' * bool(table_bytes)}."
        )


def _reading_counts(settings: Settings) -> Settings:
    """A table of counts is read as the text `word` and the kept column `count`."""
    if not settings[CountSettings].counts:
        return settings
    text = ("word",) if settings.read.text == ("text",) else settings.read.text
    read = settings.read.model_copy(update={"text": text, "keep": ("count",)})
    return replace(settings, groups=tuple(read if group is settings.read else group for group in settings.groups))


def _blueprint_of(context: FlowContext) -> tuple[str, Blueprint]:
    """The name to record for the recipe, and its blueprint."""
    own, like, preset, trainer = map(context.arguments.get, ("tokenizer", "like", "preset", "trainer"))
    if sum(choice is not None for choice in (own, like, preset)) > 1:
        raise InputError("--like, --preset and tokenizer= each give the recipe. Give one of them.")
    if trainer is not None and own is None and like is None and preset is None:
        raise InputError("trainer= needs the tokenizer that it is to train. Pass tokenizer= too.")
    if preset is not None and preset not in PRESETS:
        raise InputError(f"--preset {preset!r}: choose one of {', '.join(PRESETS)}.")
    chosen = own if own is not None else like if like is not None else PRESETS[preset := preset or "gpt2"]()
    name, scratch = name_of(chosen), context.pool.scratch
    options = {} if trainer is None else trainer_options(trainer)
    make = partial(make_blueprint, name, scratch, options, context.settings, own is not None)
    if name is None:
        save_object(chosen, scratch)
        return preset or "an object", make()
    context.pool.free_up(LOADING_BYTES)
    return redacted(name), in_child("loads the tokenizer", scratch, partial(without_torch, make))
