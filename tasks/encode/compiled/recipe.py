"""Which tokenizers the compiled engine covers: an allow-list, never a resemblance. This does not load Numba."""

import re
from collections.abc import Callable, Iterator, Mapping
from itertools import groupby
from typing import Any, NamedTuple

from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.encode.config import (
    BYTE_ALPHABET,
    BYTE_TOKENS,
    TokenizerJson,
    choose_id_dtype,
    flatten_steps,
    has_byte_level,
    list_pre_tokenizers,
    read_vocab,
)
from tokenmill.tasks.encode.reference import find_tokens_normalized_away
from tokenmill.tasks.encode.regex.parse import UnsupportedPattern
from tokenmill.tasks.encode.regex.split_rules import GPT2_RULE, Pattern, SplitRule, build_split_rule, read_step_pattern

# These map each character by itself, but for short clusters of them.
CHARWISE_NORMALIZERS = {
    *("BertNormalizer", "Lowercase", "StripAccents", "Nmt", "Precompiled"),
    *("NFC", "NFD", "NFKC", "NFKD"),
}
CLASS_SPLITTERS = {"BertPreTokenizer", "Whitespace", "WhitespaceSplit"}
METASPACE = "▁"
BPE_BITS = 21  # of an id or a rank, so that a merge fits one integer


class UnsupportedTokenizerError(Exception):
    """The compiled engine does not cover a tokenizer.

    The message names the part of the tokenizer that has no kernel.
    """


class StageCall(NamedTuple):
    """A stage by its name in `stages`, and its keywords."""

    stage: str
    options: Mapping[str, Any]


class StagePlan(NamedTuple):
    """The stages that turn text into words: those that normalize, and those that split."""

    normalizing: tuple[StageCall, ...]
    splitting: tuple[StageCall, ...]


def plan_word_stages(config: TokenizerJson) -> StagePlan:
    """The stages from text to words for a tokenizer, whatever its model. Raises NotCovered if a step has no kernel."""
    added, splitters = config["added_tokens"], list_pre_tokenizers(config)
    if any(token["rstrip"] for token in added) and any(t["lstrip"] and t["content"][0].isspace() for t in added):
        raise UnsupportedTokenizerError("added tokens that strip the space with which others start")
    if vanishing := find_tokens_normalized_away(config):
        raise UnsupportedTokenizerError(f"the added token {vanishing[0]!a}, which normalizes to nothing")
    # The reference tells a text's first word by its offset in the text as it was, which earlier steps can move.
    if any(
        step.get("prepend_scheme") == "first" for step in splitters[0 if flatten_steps(config["normalizer"]) else 1 :]
    ):
        raise UnsupportedTokenizerError("Metaspace that marks only the first word, after another step")
    normalizing: list[StageCall] = []
    for is_charwise, group in groupby(flatten_steps(config["normalizer"]), _is_per_character):
        steps = list(group)
        normalizing += [StageCall("normalize", {"steps": steps})] if is_charwise else map(_plan_normalizer, steps)
    splitting: list[StageCall] = []
    for number, step in enumerate(splitters):
        splitting += _plan_pre_tokenizer(
            step, reads_bytes=any(earlier["type"] == "ByteLevel" for earlier in splitters[:number])
        )
    return StagePlan(tuple(normalizing), tuple(splitting))


def plan_encoding_stages(config: TokenizerJson) -> StagePlan:
    """Plan the stages from text to the model's words. Raises an error if a step or the model has no kernel."""
    model, is_byte_level = config["model"], has_byte_level(config)
    match model["type"], is_byte_level:
        case "BPE", _:
            suffix = model["end_of_word_suffix"] or ""
            if model["continuing_subword_prefix"]:
                raise UnsupportedTokenizerError("BPE with continuing_subword_prefix")
            if suffix and model["byte_fallback"]:
                raise UnsupportedTokenizerError("BPE with both end_of_word_suffix and byte_fallback")
            if max(len(model["merges"]), *model["vocab"].values()) >= 2**BPE_BITS - 1:
                raise UnsupportedTokenizerError("BPE with over two million tokens")
            has_every_byte = is_byte_level and all(
                {char, char + suffix} <= model["vocab"].keys() for char in BYTE_ALPHABET
            )
            if is_byte_level and model["byte_fallback"] and not has_every_byte:
                raise UnsupportedTokenizerError("byte-level BPE with byte_fallback")
            if model["unk_token"] not in (None, *model["vocab"]) and not has_every_byte:
                raise UnsupportedTokenizerError("BPE whose unknown token is not in its vocabulary")
        case "WordPiece", False:
            if model["unk_token"] not in model["vocab"]:
                raise UnsupportedTokenizerError("WordPiece with no unknown token")
        case "Unigram", False:
            if model["unk_id"] is None:
                raise UnsupportedTokenizerError("Unigram with no unknown token")
        case _:
            raise UnsupportedTokenizerError(f"{'byte-level ' * is_byte_level}{model['type']} models")
    recipe = plan_word_stages(config)
    if model["type"] == "BPE" and not is_byte_level and not any(s.stage.startswith("split") for s in recipe.splitting):
        return recipe._replace(splitting=(*recipe.splitting, *_plan_split_for_caching(model)))
    return recipe


def describe_needed_kernels(config: TokenizerJson, *, is_aligned: bool = False) -> object:
    """What decides which kernels and tables a tokenizer needs."""
    return (
        config["model"]["type"],
        choose_id_dtype(read_vocab(config).values()),
        plan_encoding_stages(config),
        bool(config["added_tokens"]),
        bool(config["model"].get("ignore_merges")) and choose_id_dtype(config["model"]["vocab"].values()),
        is_aligned,
    )


def _is_per_character(step: TokenizerJson) -> bool:
    return step["type"] in CHARWISE_NORMALIZERS or len(step.get("pattern", {}).get("String", "")) == 1


def _plan_normalizer(step: TokenizerJson) -> StageCall:
    match step:
        case {"type": "Prepend", "prepend": str(mark)} if mark:
            return _plan_space_marks(mark, "every")
        case {"type": "Replace", "content": content}:
            return StageCall(
                "replace_matches", {"pattern": _check_pattern(read_step_pattern(step)), "content": content}
            )
        case {"type": "Strip", "strip_left": left, "strip_right": right}:
            return StageCall("strip_whitespace", {"left": left, "right": right})
    raise UnsupportedTokenizerError(f"this {step['type']} normalizer")


def _plan_pre_tokenizer(step: TokenizerJson, *, reads_bytes: bool) -> list[StageCall]:
    if rule := build_split_rule(step):
        return [_plan_pattern_split(rule, reads_bytes=reads_bytes)]
    match step:
        case _ if reads_bytes:
            raise UnsupportedTokenizerError(f"{step['type']} after ByteLevel")
        case {"type": "ByteLevel", "add_prefix_space": prefix_space, "use_regex": use_regex}:
            return [_plan_space_marks(" ", "always")] * prefix_space + (
                [_plan_pattern_split(GPT2_RULE)] if use_regex else []
            )
        case {"type": "Metaspace", "replacement": mark, "prepend_scheme": prefix, "split": split}:
            marking = _plan_space_marks(mark, prefix, replaces_spaces=True)
            return [marking, StageCall("split_before_mark", {"mark": mark})] if split else [marking]
        case {"type": kind} if kind in CLASS_SPLITTERS:
            return [StageCall("split_by_char_class", {"step": kind})]
    raise UnsupportedTokenizerError(f"this {step['type']} pre-tokenizer")


def _plan_space_marks(mark: str, prefix: str, *, replaces_spaces: bool = False) -> StageCall:
    return StageCall("insert_space_marks", {"mark": mark, "prefix": prefix, "replaces_spaces": replaces_spaces})


def _plan_pattern_split(rule: SplitRule, *, reads_bytes: bool = False) -> StageCall:
    _check_pattern(rule.pattern)
    return StageCall("split_by_rule", {"rule": rule, "reads_bytes": reads_bytes})


def _check_pattern(pattern: Pattern) -> Pattern:
    try:
        pattern.automaton()
    except UnsupportedPattern as cause:
        raise UnsupportedTokenizerError(f"a pattern with {cause}") from None
    return pattern


def _plan_split_for_caching(model: TokenizerJson) -> Iterator[StageCall]:
    """Split where no merge can join, since Llama 2 takes a whole text for one word, which no cache meets twice."""
    lefts = {left for left, right in model["merges"] if right.startswith(METASPACE)}
    stands_for_others = any(re.search("<0x..>$", left) or left.endswith(model["unk_token"] or "\0") for left in lefts)
    # The neighbours of a character that is dropped can merge across it.
    has_every_byte = model["byte_fallback"] and model["vocab"].keys() >= set(BYTE_TOKENS)
    may_meet = bool(lefts) and model["unk_token"] is None and not has_every_byte
    marks_edges = model["ignore_merges"] or model["end_of_word_suffix"]
    if METASPACE in model["vocab"] and not (marks_edges or stands_for_others or may_meet):
        yield StageCall(
            "split_before_mark", {"mark": METASPACE, "unless_after": "".join(sorted({left[-1] for left in lefts}))}
        )


def choose_engine(check_covered: Callable[[], object], wanted: str) -> tuple[str, str | None]:
    """The engine to use, and the reason if it is the reference and nobody asked for that."""
    if wanted == "reference":
        return "reference", None
    try:
        check_covered()
    except UnsupportedTokenizerError as gap:
        if wanted == "compiled":
            raise InputError(f"The compiled engine does not cover {gap}.", "Pass --engine auto or reference.") from None
        return "reference", f"the compiled engine does not cover {gap}"
    return "compiled", None
