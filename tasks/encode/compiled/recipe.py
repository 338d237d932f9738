"""Which tokenizers the compiled engine covers: an allow-list, never a resemblance. This does not load Numba."""

import re
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any, NamedTuple

from tokenmill.tasks.encode.config import (
    BYTE_ALPHABET,
    BYTE_TOKENS,
    Config,
    dtype_for,
    ends_in_bytes,
    pattern_name,
    steps_of,
    vocab_of,
)
from tokenmill.tasks.encode.reference import vanishing_tokens

# These map each character by itself, but for short clusters of them.
CHARWISE_NORMALIZERS = {
    *("BertNormalizer", "Lowercase", "StripAccents", "Nmt", "Precompiled"),
    *("NFC", "NFD", "NFKC", "NFKD"),
}
SCANNERS = {"BertPreTokenizer": "bert", "Whitespace": "whitespace", "WhitespaceSplit": "whitespace_split"}
METASPACE = "▁"
BPE_BITS = 21  # of an id or a rank, so that a merge fits one integer


class NotCovered(Exception):
    """The compiled engine does not cover a tokenizer.

    The message names the part of the tokenizer that has no kernel.
    """


class StageCall(NamedTuple):
    """A stage by its name in `stages`, and its keywords."""

    stage: str
    options: Mapping[str, Any]


class Recipe(NamedTuple):
    """The way from text to words."""

    normalizing: tuple[StageCall, ...]
    splitting: tuple[StageCall, ...]


def words_recipe_of(config: Config) -> Recipe:
    """The stages from text to words for a tokenizer, whatever its model. Raises NotCovered if a step has no kernel."""
    added, splitters = config["added_tokens"], steps_of(config["pre_tokenizer"])
    if any(token["rstrip"] for token in added) and any(t["lstrip"] and t["content"][0].isspace() for t in added):
        raise NotCovered("added tokens that strip the space with which others start")
    if vanishing := vanishing_tokens(config):
        raise NotCovered(f"the added token {vanishing[0]!a}, which normalizes to nothing")
    if any(step["type"] == "ByteLevel" for step in splitters[:-1]):
        raise NotCovered("pre-tokenizers after ByteLevel")
    # The reference tells a text's first word by its offset in the text as it was, which earlier steps can move.
    if any(step.get("prepend_scheme") == "first" for step in splitters[0 if steps_of(config["normalizer"]) else 1 :]):
        raise NotCovered("Metaspace that marks only the first word, after another step")
    normalizing: list[StageCall] = []
    for is_charwise, group in groupby(steps_of(config["normalizer"]), _is_charwise):
        steps = list(group)
        normalizing += [StageCall("normalize", {"steps": steps})] if is_charwise else map(_normalizing, steps)
    return Recipe(tuple(normalizing), tuple(part for step in splitters for part in _splitting(step)))


def recipe_of(config: Config) -> Recipe:
    """The way from text to the words that the model gets, if there is a kernel for that model too."""
    model, is_byte_level = config["model"], ends_in_bytes(config)
    match model["type"], is_byte_level:
        case "BPE", _:
            for option in ("continuing_subword_prefix", "end_of_word_suffix"):
                if model[option]:
                    raise NotCovered(f"BPE with {option}")
            if max(len(model["merges"]), *model["vocab"].values()) >= 2**BPE_BITS - 1:
                raise NotCovered("BPE with over two million tokens")
            has_every_byte = is_byte_level and model["vocab"].keys() >= set(BYTE_ALPHABET)
            if is_byte_level and model["byte_fallback"] and not has_every_byte:
                raise NotCovered("byte-level BPE with byte_fallback")
            if model["unk_token"] not in (None, *model["vocab"]) and not has_every_byte:
                raise NotCovered("BPE whose unknown token is not in its vocabulary")
        case "WordPiece", False:
            if model["unk_token"] not in model["vocab"]:
                raise NotCovered("WordPiece with no unknown token")
        case "Unigram", False:
            if model["unk_id"] is None:
                raise NotCovered("Unigram with no unknown token")
        case _:
            raise NotCovered(f"{'byte-level ' * is_byte_level}{model['type']} models")
    recipe = words_recipe_of(config)
    if model["type"] == "BPE" and not is_byte_level and not any(s.stage.startswith("split") for s in recipe.splitting):
        return recipe._replace(splitting=(*recipe.splitting, *_harmless_splitting(model)))
    return recipe


def kernels_of(config: Config, *, is_aligned: bool = False) -> object:
    """What decides which kernels and tables a tokenizer needs."""
    return (
        config["model"]["type"],
        dtype_for(vocab_of(config).values()),
        recipe_of(config),
        bool(config["added_tokens"]),
        is_aligned,
    )


def _is_charwise(step: Config) -> bool:
    return step["type"] in CHARWISE_NORMALIZERS or len(step.get("pattern", {}).get("String", "")) == 1


def _normalizing(step: Config) -> StageCall:
    match step:
        case {"type": "Prepend", "prepend": str(mark)} if mark:
            return StageCall("mark_spaces", {"mark": mark, "prefix": "every", "spaces": "none"})
        case {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": str(mark)} if len(mark) == 1:
            return StageCall("mark_spaces", {"mark": mark, "prefix": "never", "spaces": "runs"})
        case {"type": "Strip", "strip_left": left, "strip_right": right}:
            return StageCall("strip", {"left": left, "right": right})
    raise NotCovered(f"this {step['type']} normalizer")


def _splitting(step: Config) -> Iterator[StageCall]:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": prefix_space, "use_regex": use_regex}:
            yield from [StageCall("mark_spaces", {"mark": " ", "prefix": "always", "spaces": "none"})] * prefix_space
            yield from [StageCall("split_words", {"scanner": "gpt2"})] * use_regex
        case {"type": "Metaspace", "replacement": mark, "prepend_scheme": prefix, "split": split}:
            yield StageCall("mark_spaces", {"mark": mark, "prefix": prefix, "spaces": "each"})
            yield from [StageCall("split_before", {"mark": mark})] * split
        case {"type": "Split"} if name := pattern_name(step):
            yield StageCall("split_words", {"scanner": name})
        case {"type": "Digits", "individual_digits": individual}:
            yield StageCall("split_words", {"scanner": "digit" if individual else "digits"})
        case {"type": "Punctuation", "behavior": "Isolated"}:
            yield StageCall("split_words", {"scanner": "punctuation"})
        case {"type": kind} if kind in SCANNERS:
            yield StageCall("split_words", {"scanner": SCANNERS[kind]})
        case _:
            raise NotCovered(f"this {step['type']} pre-tokenizer")


def _harmless_splitting(model: Config) -> Iterator[StageCall]:
    """Llama 2 takes a whole text for one word, which no cache would meet twice. So split it where no merge can."""
    lefts = {left for left, right in model["merges"] if right.startswith(METASPACE)}
    stands_for_others = any(re.search("<0x..>$", left) or left.endswith(model["unk_token"] or "\0") for left in lefts)
    # The neighbours of a character that is dropped can merge across it.
    has_every_byte = model["byte_fallback"] and model["vocab"].keys() >= set(BYTE_TOKENS)
    may_meet = bool(lefts) and model["unk_token"] is None and not has_every_byte
    if METASPACE in model["vocab"] and not (model["ignore_merges"] or stands_for_others or may_meet):
        yield StageCall(
            "split_before", {"mark": METASPACE, "unless_after": "".join(sorted({left[-1] for left in lefts}))}
        )
