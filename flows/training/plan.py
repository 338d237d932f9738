"""Every check that `train` can make before work starts: the recipe, the input, the output and the memory."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from tokenmill.flows.command import TextRequest
from tokenmill.flows.context import FlowContext
from tokenmill.flows.output.carry_over import CarriedOverRows
from tokenmill.flows.output.ledger import Ledger
from tokenmill.flows.planning.inputs import match_inputs_with_output
from tokenmill.flows.planning.source import choose_file_grouping, open_input, size_pool_for
from tokenmill.flows.runtime.budget import LOADING_BYTES, format_size_flag
from tokenmill.flows.runtime.child import run_in_child, without_torch
from tokenmill.tasks.common.digest import stable_hash
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.units import GB, MB, format_bytes
from tokenmill.tasks.config.groups import CountSettings, ReadSettings, VocabSettings
from tokenmill.tasks.config.settings import Settings
from tokenmill.tasks.encode.compiled.recipe import choose_engine
from tokenmill.tasks.encode.load import get_tokenizer_name, save_tokenizer_object
from tokenmill.tasks.encode.tokenizer_info import ENTRY_BYTES
from tokenmill.tasks.io.files import is_within, redact_credentials
from tokenmill.tasks.pipeline.source import Source
from tokenmill.tasks.vocab.count import CountSpec, check_compiled_support, match_weight_globs
from tokenmill.tasks.vocab.trainer_config import (
    PRESETS,
    TrainerConfig,
    make_extension_config,
    make_trainer_config,
    trainer_options,
)

TABLES_BYTES = 100 * MB  # beyond a task's usual working memory: the tables that count (60), and one that adds up (40)
SEED_BYTES = 800  # in a worker, while its trie is built
SEEDS_A_TOKEN, LEAST_SEEDS_A_TOKEN, USUAL_SEEDS = 4, 2, 250_000  # of a Unigram

LARGEST_WORD_TABLE = 1 * GB  # so that its places, with a border after each word, stay under 2**31
PROCESS_BYTES = 200 * MB  # of the process that merges: Python, Arrow, Numba and the counts of characters
# A token's share of the pair table (up to 16 slots of 32 bytes), of the heap, and of the tallies and spellings.
MERGING_TOKEN_BYTES = 900
ASSEMBLING_TOKEN_BYTES = 1700  # in Python, as JSON and in the reference, once the table has been freed
# A byte of the table is a cell and two places in the index, of 4 bytes each. The rest is for borders and counts.
TABLE_FACTOR = 14


@dataclass(frozen=True)
class TrainRequest(TextRequest):
    """A corpus, and at most one of four ways to give the new tokenizer's steps. Each is a name, a path or an object."""

    like: Any = None
    preset: str | None = None
    extend: Any = None
    tokenizer: Any = None  # an untrained one
    trainer: Any = None  # one of the `tokenizers` library's, whose options apply


@dataclass(frozen=True)
class TrainPlan:
    """The plan of `train`, once every check has passed."""

    source: Source
    trainer_config: TrainerConfig
    spec: CountSpec
    engine_reason: str | None
    ledger: Ledger
    carried: CarriedOverRows
    recorded: dict[str, Any]
    table_bytes: int  # the most words that are merged at a time
    is_sampling: bool  # if there are more

    def may_merge_at_once(self, word_bytes: int) -> bool:
        """Whether this many bytes of words are merged in one process, and not in rounds."""
        return word_bytes <= self.table_bytes and not (self.trainer_config.unigram or self.trainer_config.base)


def plan_train(context: FlowContext, request: TrainRequest) -> TrainPlan:
    """Make the checks, and return the plan. Nothing is written."""
    settings, pool, given = _reading_counts(context.settings), context.pool, context.settings[VocabSettings]
    earlier = context.find_earlier_runs()
    context.progress.begin("Loading the recipe", None)
    name, trainer_config = _load_trainer_config(context, request)
    source = open_input(context, request, settings)
    engine, reason = choose_engine(partial(check_compiled_support, trainer_config.splitting), settings.run.engine)

    everything = context.settings.recorded()
    counting = {name: value for name, value in everything.items() if name not in VocabSettings.model_fields}
    counting["recipe"] = {"name": name, "sha256": stable_hash(trainer_config.splitting)}
    earlier = earlier.matching_settings(counting)

    tokens = merged_vocab_size(trainer_config)
    seed_bytes = tokens * SEED_BYTES if trainer_config.unigram else 0  # held once the tables are gone
    held_bytes = max(TABLES_BYTES, seed_bytes) + trainer_config.base_size * ENTRY_BYTES["BPE"]
    size_pool_for(context, [choose_file_grouping(context, source)], tokenizer_bytes=held_bytes, compiled=True)
    source, ledger, carried = match_inputs_with_output(context, source, earlier)
    globs = match_weight_globs(settings[CountSettings].weight, source.files, carried.missing)
    if given.word_table and given.merge_table:
        raise InputError(
            "--word-table samples the words, and --merge-table trains on all of them.", "Give one of them."
        )
    word_table = None if trainer_config.unigram or trainer_config.base else given.word_table  # the size of the sample
    if not (given.word_table or given.merge_table):
        _check_not_sampled(ledger)
    asked = word_table or given.merge_table
    table_bytes = asked or largest_table_bytes(pool.ceiling - pool.needs.driver_bytes, tokens)
    if table_bytes > LARGEST_WORD_TABLE:
        flag = "--word-table" if word_table else "--merge-table"
        raise InputError(f"{flag} can be at most {format_bytes(LARGEST_WORD_TABLE)}.", "Give less.")
    # A small corpus has few words and few tokens. What the bound misses is refused once the words are known.
    most = LARGEST_WORD_TABLE if source.size is None else source.size
    check_merge_fits(context, min(asked or 0, most), min(tokens, most + trainer_config.base_size))
    spec = CountSpec(source.spec, trainer_config.splitting, engine, ledger.folder, globs)
    recorded = everything | counting | {"vocab_size": trainer_config.rules.vocab_size, "word_table": word_table}
    recorded.pop("merge_table", None)
    return TrainPlan(source, trainer_config, spec, reason, ledger, carried, recorded, table_bytes, bool(word_table))


def _check_not_sampled(ledger: Ledger) -> None:
    """Refuse to replace a tokenizer that was trained on a sample by one with other ids, unless the user says so."""
    if (old := ledger.earlier.finished_manifest()) and old["totals"]["threshold"] != 1:
        raise InputError(
            f"{ledger.output} was trained on a sample of the words, and training on all would change its ids.",
            f"To keep sampling, pass --word-table {old['settings']['word_table']}. "
            "To train on all, pass --merge-table SIZE or --overwrite.",
        )


def merged_vocab_size(trainer_config: TrainerConfig) -> int:
    """The size at which merging ends. For a Unigram, that is the number of its seeds."""
    size = trainer_config.rules.vocab_size
    return max(min(SEEDS_A_TOKEN * size, USUAL_SEEDS), LEAST_SEEDS_A_TOKEN * size) if trainer_config.unigram else size


def merging_bytes(table_bytes: int, vocab_size: int) -> int:
    """The peak memory of the process that merges this many bytes of words into this many tokens."""
    merging = table_bytes * TABLE_FACTOR + vocab_size * MERGING_TOKEN_BYTES
    return PROCESS_BYTES + max(merging, vocab_size * ASSEMBLING_TOKEN_BYTES)


def largest_table_bytes(free_bytes: int, vocab_size: int) -> int:
    """The most bytes of words that can be merged in this much memory, from 1 MB to LARGEST_WORD_TABLE."""
    size = (free_bytes - PROCESS_BYTES - vocab_size * MERGING_TOKEN_BYTES) // TABLE_FACTOR
    return max(min(size // MB * MB, LARGEST_WORD_TABLE), MB)


def check_merge_fits(context: FlowContext, table_bytes: int, vocab_size: int) -> None:
    """Raise InputError if merging this many bytes of words into this many tokens would exceed the memory ceiling."""
    if (needed := context.pool.needs.driver_bytes + merging_bytes(table_bytes, vocab_size)) > context.pool.ceiling:
        flag = "--word-table" if context.settings[VocabSettings].word_table else "--merge-table"
        words = f" from {format_bytes(table_bytes)} of words" if table_bytes else ""
        raise InputError(
            f"A memory ceiling of {format_bytes(context.pool.ceiling)} is too small for {vocab_size:,} tokens{words}.",
            f"Use --memory {format_size_flag(needed)}{f', or a smaller {flag}' * bool(table_bytes)}.",
        )


def _reading_counts(settings: Settings) -> Settings:
    """A table of counts is read as the text `word` and the kept column `count`."""
    if not settings[CountSettings].counts:
        return settings
    text = ("word",) if settings.read.text == ("text",) else settings.read.text
    return settings.updated(ReadSettings, text=text, keep=("count",))


def _load_trainer_config(context: FlowContext, request: TrainRequest) -> tuple[str, TrainerConfig]:
    """The name to record for the recipe, and its trainer config."""
    own, preset, base, trainer = request.tokenizer, request.preset, request.extend, request.trainer
    choices = [choice for choice in (own, request.like, base, preset) if choice is not None]
    if len(choices) > 1:
        raise InputError("--like, --preset, --extend and tokenizer= each give the recipe.", "Give one of them.")
    if trainer is not None and (base is not None or not choices):
        raise InputError("trainer= needs the untrained tokenizer that it is to train.", "Pass tokenizer= too.")
    if base is None and context.settings[VocabSettings].add_tokens:
        raise InputError("--add-tokens needs --extend with the tokenizer to add them to.", "Or give --vocab-size.")
    if preset is not None and preset not in PRESETS:
        raise InputError(f"choose one of {', '.join(PRESETS)}.", place=f"--preset {preset!r}")
    chosen = choices[0] if choices and preset is None else PRESETS[preset := preset or "gpt2"]()
    name, scratch = get_tokenizer_name(chosen), context.pool.scratch
    if base is not None and name and is_within(name, context.output.url):
        raise InputError(f"--extend reads {name}, which --output would replace.", "Choose another --output.")
    options = {} if trainer is None else trainer_options(trainer)
    make = partial(make_trainer_config, name, scratch, options, context.settings, own is not None)
    if base is not None:
        make = partial(make_extension_config, name, scratch, context.settings)
    if name is None:
        save_tokenizer_object(chosen, scratch)
        return preset or "an object", make()
    context.pool.make_room_for(LOADING_BYTES)
    return redact_credentials(name), run_in_child("loads the tokenizer", scratch, partial(without_torch, make))
