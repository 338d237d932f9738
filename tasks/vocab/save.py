"""Save a trained vocabulary as a tokenizer's files, and measure it. This runs in a process of its own."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa
from tokenizers import AddedToken, Tokenizer

from tokenmill.tasks.common.arrays import Ints
from tokenmill.tasks.common.errors import quote_names
from tokenmill.tasks.dataset.parts import Part, open_part
from tokenmill.tasks.dataset.summary import TrainingResult
from tokenmill.tasks.encode.config import BYTE_ALPHABET, BYTE_TOKENS, TokenizerJson, bytes_to_byte_level, flatten_steps
from tokenmill.tasks.encode.load import TOKENIZER_FILE, USUAL_SPELLINGS, guess_special_token
from tokenmill.tasks.vocab.bpe import deduplicate_merges, merged_id_pairs, vocab_after_merges
from tokenmill.tasks.vocab.rounds import RoundSpec, load_alphabet, load_base_tokenizer, load_initial_vocab
from tokenmill.tasks.vocab.trainer_config import (
    AFFIXES,
    SPECIAL,
    BpeRules,
    TrainerConfig,
    is_byte_level,
    post_processor_steps,
    template_tokens,
    write_tokenizer_config,
)
from tokenmill.tasks.vocab.unigram import Pieces

SCORE_DIGITS = 6  # so few that the scores survive JSON unchanged
BYTE_SCORE = -200.0


class SaveSpec(NamedTuple):
    """What is needed to save a trained tokenizer and to describe it."""

    trainer_config: TrainerConfig
    samples: Mapping[str, list[str]]  # of each input
    scratch: Path  # where the tokenizer's files go


def merge_and_save(
    saving: SaveSpec, spec: RoundSpec, words: Part, cell_count: int, report: Callable[[int], None]
) -> TrainingResult:
    """Merge words that all fit in memory, and save the tokenizer."""
    from tokenmill.tasks.vocab.compiled.cells import lay_out_words
    from tokenmill.tasks.vocab.compiled.merge import train_merges

    alphabet = load_alphabet(spec)
    with open_part(spec.folder, words) as handle:
        cells = lay_out_words(pa.ipc.open_stream(handle), cell_count, alphabet.ids, as_bytes=spec.as_bytes)
    tokens, made = train_merges(cells, alphabet.tokens, spec.rules, spec.count_unit, report)
    del cells
    return _save_merged(saving, len(alphabet.tokens), tokens, made)


def save_rounds(saving: SaveSpec, spec: RoundSpec) -> TrainingResult:
    """Save the tokenizer that the rounds have made."""
    made = spec.read_merges()
    if spec.base:
        base = load_base_tokenizer(spec)
        tokenizer = base.save_extended(made, saving.trainer_config.tokenizer_config, saving.scratch)
        return _build_training_result(saving, tokenizer, len(base.tokens), len(made), [])
    first = load_initial_vocab(spec).tokens
    return _save_merged(saving, len(first), vocab_after_merges(first, made, spec.rules.continuing_subword_prefix), made)


def save_unigram(saving: SaveSpec, spec: RoundSpec, part: Part) -> TrainingResult:
    """Save the pieces as a Unigram, the likeliest first."""
    pieces, specials = Pieces.read(spec.folder, part), spec.rules.first_tokens
    scores = np.round(pieces.scores(), SCORE_DIGITS)
    order = np.argsort(-scores, kind="stable")
    spell = bytes_to_byte_level if spec.as_bytes else bytes.decode
    tokens = [*specials, *(spell(pieces.spellings[number]) for number in order.tolist())]
    # A text that spells a byte's token is not to get it.
    special_scores = [BYTE_SCORE if token in BYTE_TOKENS else 0.0 for token in specials]
    tokenizer = _write_tokenizer(
        saving.trainer_config, tokens, saving.scratch, scores=special_scores + scores[order].tolist()
    )
    return _build_training_result(
        saving, tokenizer, len(specials) + pieces.required, 0, _find_flaws(saving.trainer_config, tokens)
    )


def _save_merged(saving: SaveSpec, alphabet_size: int, tokens: list[str], made: Ints) -> TrainingResult:
    merges = merged_id_pairs(deduplicate_merges(made))
    tokenizer = _write_tokenizer(saving.trainer_config, tokens, saving.scratch, merges=merges)
    return _build_training_result(
        saving, tokenizer, alphabet_size, len(merges), _find_flaws(saving.trainer_config, tokens)
    )


def _build_training_result(
    saving: SaveSpec, tokenizer: Tokenizer, alphabet_size: int, merges: int, flaws: Iterable[str]
) -> TrainingResult:
    return {
        "vocab_size": tokenizer.get_vocab_size(),
        "alphabet_size": alphabet_size,
        "merges": merges,
        "bytes_per_token": {name: _bytes_per_token(tokenizer, texts) for name, texts in saving.samples.items()},
        "warnings": list(flaws),
    }


def _bytes_per_token(tokenizer: Tokenizer, texts: list[str]) -> float | None:
    """Measure compression. The excerpts were drawn by the byte, so it is their tokens per byte that are averaged."""
    tokenizer.no_padding()
    tokenizer.no_truncation()
    texts = [text for text in texts if text]
    try:
        rates = [len(tokenizer.encode(text, add_special_tokens=False)) / len(text.encode()) for text in texts]
    except Exception:  # for want of an unknown token, which has its own warning
        return None
    return round(1 / fmean(rates), 3) if any(rates) else None


def _write_tokenizer(
    recipe: TrainerConfig,
    tokens: list[str],
    folder: Path,
    *,
    merges: Sequence[tuple[int, int]] = (),
    scores: Sequence[float] = (),
) -> Tokenizer:
    """Build the trained tokenizer, save it as the two files that `AutoTokenizer` loads, and return it.

    A BPE needs its `merges`, and a Unigram the `scores` of its tokens.
    """
    config, rules = copy.deepcopy(dict(recipe.config)), recipe.rules
    model, vocab = config["model"], {token: number for number, token in enumerate(tokens)}
    added = {token["content"]: token for token in config["added_tokens"]}
    added |= {token: {"content": token, **SPECIAL} for token in template_tokens(config) if token not in added}
    later = [token for token in added if token not in vocab]
    _renumber_template_tokens(config, vocab | {token: len(vocab) + number for number, token in enumerate(later)})

    model["vocab"] = vocab
    if recipe.unigram:
        model["vocab"] = list(zip(tokens, scores, strict=True))
        model["unk_id"] = vocab.get(recipe.unigram.unk_token or "")
    elif model["type"] == "BPE":
        model["merges"] = [(tokens[left], tokens[right]) for left, right in merges]
        model["continuing_subword_prefix"] = rules.continuing_subword_prefix
        model["end_of_word_suffix"] = rules.end_of_word_suffix
    else:
        model["continuing_subword_prefix"] = (
            "##" if rules.continuing_subword_prefix is None else rules.continuing_subword_prefix
        )
    config |= {"added_tokens": [], "decoder": _choose_decoder(recipe.config, rules)}
    tokenizer = Tokenizer.from_buffer(orjson.dumps(config))
    tokenizer.add_tokens([AddedToken(**token) for token in added.values()])
    (folder / TOKENIZER_FILE).write_text(tokenizer.to_str(), encoding="utf-8")

    extras = _config_with_token_roles(recipe, [token for token, entry in added.items() if entry["special"]])
    write_tokenizer_config(folder, extras)
    return tokenizer


def _renumber_template_tokens(config: dict[str, Any], ids: dict[str, int]) -> None:
    for step in post_processor_steps(config):
        step |= {role: (step[role][0], ids[step[role][0]]) for role in ("cls", "sep") if role in step}
        for entry in step.get("special_tokens", {}).values():
            entry["ids"] = [ids[token] for token in entry["tokens"]]
    if config["padding"]:
        config["padding"]["pad_id"] = ids[config["padding"]["pad_token"]]


def _config_with_token_roles(recipe: TrainerConfig, specials: list[str]) -> dict[str, Any]:
    # transformers would add any other token with a role to the vocabulary.
    extras = {
        name: value
        for name, value in recipe.tokenizer_config.items()
        if not name.endswith("_token") or value in specials
    }
    unknown = recipe.unigram.unk_token if recipe.unigram else recipe.config["model"].get("unk_token")
    if unknown in specials:
        extras.setdefault("unk_token", unknown)
    if "[SEP]" in template_tokens(recipe.config):  # as in BERT, whose pairs differ by their type ids
        extras.setdefault("model_input_names", ["input_ids", "token_type_ids", "attention_mask"])
    usual = {role: token for role in USUAL_SPELLINGS if (token := guess_special_token(role, specials))}
    return usual | extras


def _choose_decoder(config: TokenizerJson, rules: BpeRules) -> TokenizerJson | None:
    """Keep the recipe's decoder, unless it has none or the trainer has other affixes. Then undo its steps."""
    prefix, suffix = rules.continuing_subword_prefix, rules.end_of_word_suffix
    is_as_made = all((config["model"].get(name) or None) == (getattr(rules, name) or None) for name in AFFIXES)
    if config["decoder"] and is_as_made:
        return dict(config["decoder"])
    steps = {
        step["type"]: step for step in (*flatten_steps(config["normalizer"]), *flatten_steps(config["pre_tokenizer"]))
    }
    if steps.get("Replace", {}).get("pattern") == {"String": " "} and (mark := steps["Replace"]["content"]):
        scheme = "always" if "Prepend" in steps else "never"
        steps.setdefault("Metaspace", {"type": "Metaspace", "replacement": mark, "prepend_scheme": scheme})
    parts: list[TokenizerJson] = []
    if is_byte_level(config):
        parts += [_replace_step(affix, "") for affix in (prefix, suffix) if affix]
        parts.append({"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True, "use_regex": True})
    elif config["model"].get("byte_fallback"):
        parts += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    elif prefix or suffix:
        return (
            {"type": "WordPiece", "prefix": prefix, "cleanup": True}
            if prefix
            else {"type": "BPEDecoder", "suffix": suffix}
        )
    if metaspace := steps.get("Metaspace"):
        if not parts and metaspace.get("split"):
            return metaspace
        parts = parts or [{"type": "Fuse"}]  # a token may hold several marks
        # ByteLevel may have put a space of its own before each of Metaspace's words.
        space = " " * steps.get("ByteLevel", {}).get("add_prefix_space", False)
        parts += [
            _replace_step(mark, " ")
            for mark in dict.fromkeys((space + metaspace["replacement"], metaspace["replacement"]))
        ]
        parts += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * (metaspace["prepend_scheme"] != "never")
    return {"type": "Sequence", "decoders": parts} if len(parts) > 1 else parts[0] if parts else config["decoder"]


def _replace_step(old: str, new: str) -> TokenizerJson:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _find_flaws(recipe: TrainerConfig, tokens: list[str]) -> Iterator[str]:
    """Warn of whatever will make the tokenizer lose text, or fail on it."""
    vocab, unknown = set(tokens), recipe.config["model"].get("unk_token")
    if is_byte_level(recipe.config) and (missing := [char for char in BYTE_ALPHABET if char not in vocab]):
        is_limited = recipe.rules.limit_alphabet is not None
        remedy = "Drop --limit-alphabet" if is_limited else "Give the trainer initial_alphabet=ByteLevel.alphabet()"
        yield (
            f"The tokenizer is byte-level and lacks {len(missing)} of the 256 bytes, such as "
            f"{quote_names(missing, 3)}, so it cannot encode every text. {remedy}."
        )
    if recipe.config["model"].get("byte_fallback") and not vocab.issuperset(BYTE_TOKENS):
        yield "The model falls back on bytes, and lacks their tokens, such as '<0xF0>'. Pass it as like= to get them."
    if recipe.config["model"]["type"] == "WordPiece" and recipe.rules.end_of_word_suffix:
        yield "WordPiece never uses a token with a suffix, so those are wasted. Drop --end-of-word-suffix."
    if recipe.unigram and not recipe.unigram.unk_token and not is_byte_level(recipe.config):
        yield "The model has no unknown token, so it fails on a character that it lacks. Give the trainer an unk_token."
    if unknown is not None and unknown not in vocab:
        yield f"The model's unknown token {unknown!r} is not in the vocabulary. Add it to the special tokens."
