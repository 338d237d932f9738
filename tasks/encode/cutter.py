"""Find where a long document can be cut with no change to its ids.

Two things can go wrong at a cut. A step may have joined the characters on its two sides. So we cut only for
tokenizers whose every step decides by neighbouring characters alone, and only where those steps, run on the
neighbours, keep them apart. For a step with a pattern, its automaton tells where the neighbours do decide.
Or a step may treat the start of a text specially, by adding or stripping a
space. So the next piece starts one character early, and that character's own ids are dropped.
"""

import re
import unicodedata
from functools import cached_property
from itertools import islice
from typing import Any

from tokenizers import Tokenizer

from tokenmill.tasks.common.units import KiB, MiB
from tokenmill.tasks.encode.config import (
    SPLIT_PATTERNS,
    TokenizerJson,
    flatten_steps,
    group_added_tokens,
    list_pre_tokenizers,
)
from tokenmill.tasks.encode.reference import build_pre_tokenizer, find_tokens_normalized_away
from tokenmill.tasks.encode.regex.parse import UnsupportedPattern
from tokenmill.tasks.encode.regex.split_rules import SplitRule, build_split_rule

PIECE_BYTES = 64 * KiB
LONGEST_STRETCH_BYTES = 16 * MiB  # with no safe cut; the reference needs 2 GB for it
NEUTRAL_CHAR = "0"  # a character that normalizers join with no other
MOST_CUT_TRIES = 50  # of each kind of place, in each PIECE_BYTES, so that a text with no safe cut is refused quickly

# What may follow a cut, likeliest first: the start of a run of whitespace, punctuation, a Han character,
# a dash, a curly quote or an ellipsis.
CUT_CANDIDATES = [
    re.compile(pattern)
    for pattern in (
        rb"(?<![ \t\r\n])[ \t\r\n]",
        rb"(?<![!-/:-@\[-`{-~])[!-&(-/:-@\[-`{-~]|\xe3\x80[\x81\x82]|\xef\xbc[\x81\x8c\x9f]",
        rb"[\xe4-\xe9]",
        rb"\xe2\x80[\x90-\xa7]",
    )
]

LOCAL_NORMALIZERS = {
    *("NFC", "NFD", "NFKC", "NFKD", "BertNormalizer", "Lowercase", "StripAccents"),
    *("Nmt", "Precompiled", "Prepend", "Strip"),
}
LOCAL_REPLACEMENTS = (" {2,}", r"\s+", r"\s{2,}|[\n\r\t]")
LOCAL_SPLITTERS = {"BertPreTokenizer", "ByteLevel", "Metaspace", "Whitespace", "WhitespaceSplit"}


class NoSafeCutError(Exception):
    """A stretch of the text is over the limit and has no safe cut."""


def _is_local_normalizer(step: TokenizerJson) -> bool:
    match step:
        case {"type": "Replace", "pattern": {"String": str(literal)}}:
            return len(literal) == 1 or set(literal) <= set(" '`")  # runs of these are never cut
        case {"type": "Replace", "pattern": {"Regex": pattern}}:
            return pattern in LOCAL_REPLACEMENTS
    return step["type"] in LOCAL_NORMALIZERS


def _is_local_splitter(step: TokenizerJson) -> bool:
    if not (rule := build_split_rule(step)):
        return step["type"] in LOCAL_SPLITTERS
    try:
        rule.pattern.automaton()
    except UnsupportedPattern:
        return False
    return True


def _may_end_piece(char: str) -> bool:
    """Whether a character stands by itself and starts no look-ahead. U+0D4E joins the next grapheme."""
    if char in "'`\u0d4e" or char > "\uffff":
        return False
    return all(unicodedata.category(form)[0] in "LNPS" for form in (char, unicodedata.normalize("NFKD", char)[0]))


def _may_start_piece(char: str) -> bool:
    """Whether every split pattern decides on a word border before this character from the one before it alone."""
    if char in "'`" or char > "\uffff":
        return False
    return char in " \t\r\n" or "\u4e00" <= char <= "\u9fff" or unicodedata.category(char)[0] in "PS"


def _joins_punctuation_to_words(step: TokenizerJson) -> bool:
    """Whether a step keeps the matches of Llama 3's pattern or its kin, in which a sign can lead a word of letters."""
    patterns = [{"Regex": SPLIT_PATTERNS[name]} for name in ("llama3", "qwen", "o200k")]
    keeps_matches = (step.get("behavior"), step.get("invert")) in (("Isolated", False), ("Removed", True))
    return keeps_matches and step["pattern"] in patterns


def had_unsafe_cuts(config: TokenizerJson) -> bool:
    """Whether an earlier release could cut where it changed the ids, which took one of these combinations of steps."""
    splitters = flatten_steps(config["pre_tokenizer"])
    plain_bytes = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}
    active = [step for step in splitters if not plain_bytes.items() <= step.items()]
    normalizers = flatten_steps(config["normalizer"])
    has_prefix = any(step["type"] == "Prepend" for step in normalizers)
    joins_spaces = any("Regex" in step.get("pattern", ()) for step in normalizers)
    return (has_prefix and joins_spaces) or (
        any(map(_joins_punctuation_to_words, splitters)) and (len(active) > 1 or has_prefix)
    )


class TextCutter:
    """Finds cuts about every `piece_bytes` that are safe for one tokenizer."""

    def __init__(self, config: TokenizerJson, tokenizer: Tokenizer, piece_bytes: int = PIECE_BYTES) -> None:
        self.piece_bytes = piece_bytes
        self._normalizer, self._splitter = tokenizer.normalizer, tokenizer.pre_tokenizer
        self._splitters = splitters = list_pre_tokenizers(config)
        self._has_only_local_steps = all(map(_is_local_normalizer, flatten_steps(config["normalizer"])))
        self._has_only_local_steps &= all(map(_is_local_splitter, splitters))
        self._has_only_local_steps &= not find_tokens_normalized_away(config)  # such a token matches at every place
        # Each spelling ends in NUL here, so one search finds both a token that spans a cut and one that ends there.
        self._added_tokens = "".join(
            f"{token}\0" for group in group_added_tokens(config, self._normalizer) for token in group
        )
        self._bpe_tokens = _join_plain_bpe_vocab(config["model"], splitters)

    def find_cuts(self, text: memoryview, longest: int = LONGEST_STRETCH_BYTES) -> list[tuple[int, int]]:
        """Find the safe cuts of a text, each as the start and the end of the character before it.

        Raises Uncuttable if the text runs for more than `longest` bytes without one.
        """
        cuts, last, window = [], 0, self.piece_bytes
        while window < len(text):
            if cut := self._find_first_cut(text, window) if self._has_only_local_steps else None:
                cuts.append(cut)
                last = window = cut[1]
            window += self.piece_bytes
            if min(window, len(text)) - last > longest:
                raise NoSafeCutError
        return cuts

    def count_words(self, text: str) -> int:
        """Into how many words the tokenizer splits a text that has no added token."""
        return len(self._split_words(self._normalizer.normalize_str(text) if self._normalizer else text))

    def _find_first_cut(self, text: memoryview, start: int) -> tuple[int, int] | None:
        for place in CUT_CANDIDATES:
            for match in islice(place.finditer(text, start, start + self.piece_bytes), MOST_CUT_TRIES):
                at = match.start()
                left = str(text[max(at - 4, 0) : at], "utf-8", "ignore")[-1]
                if self._is_safe_cut(left, str(text[at : at + 32], "utf-8", "ignore")):
                    return at - len(left.encode()), at
        return None

    def _is_safe_cut(self, left: str, right: str) -> bool:
        if not self._may_cut_between(left, right[0]):
            return False
        alone, joined = left, left + right
        if self._normalizer:
            # At the start of a text, a prefix can merge with `left` and hide what it becomes after other text.
            if not (self._normalizes_apart(left, right) and self._normalizes_apart(NEUTRAL_CHAR + left, right)):
                return False
            alone, joined = self._normalizer.normalize_str(alone), self._normalizer.normalize_str(joined)
        if not self._patterns_decide_locally(alone, joined):
            return False
        before, words = self._split_words(alone), self._split_words(joined)
        if words[: len(before)] == before:
            return True
        # Inside a word, BPE still never merges two characters that no token holds side by side.
        if not self._bpe_tokens or len(before) != 1 or not words or not words[0].startswith(before[0]):
            return False
        first, second = before[0][-1], words[0][len(before[0])]
        known = f"\0{first}\0" in self._bpe_tokens and f"\0{second}\0" in self._bpe_tokens
        return known and first + second not in self._bpe_tokens

    @cached_property
    def _split_rules(self) -> list[tuple[SplitRule, Any]]:
        """The rule of each step that has a pattern, with the pre-tokenizer that the steps before it make."""
        rules = enumerate(map(build_split_rule, self._splitters))
        return [(rule, build_pre_tokenizer(self._splitters[:number])) for number, rule in rules if rule]

    def _patterns_decide_locally(self, alone: str, joined: str) -> bool:
        """Whether each pattern that sees both sides of a cut treats them alike, whatever text surrounds them."""
        for rule, earlier in self._split_rules:
            before, words = _pre_tokenize(earlier, alone), _pre_tokenize(earlier, joined)
            if words[: len(before)] == before:
                return True
            last, whole = before[-1], "".join(words[len(before) - 1 : len(before)])
            if whole == last or not whole.startswith(last) or not rule.is_border_local(last[-1], whole[len(last)]):
                return False
        return True

    def _normalizes_apart(self, left: str, right: str) -> bool:
        alone, joined = self._normalizer.normalize_str(left), self._normalizer.normalize_str(left + right)
        if not alone or len(joined) <= len(alone) or not joined.startswith(alone):
            return False
        return self._may_cut_between(alone[-1], joined[len(alone)])

    def _may_cut_between(self, left: str, right: str) -> bool:
        if left + right in self._added_tokens or left + "\0" in self._added_tokens:
            return False
        return _may_end_piece(left) and _may_start_piece(right)

    def _split_words(self, text: str) -> list[str]:
        return _pre_tokenize(self._splitter, text) if self._splitter else [text]


def _pre_tokenize(pre_tokenizer: Any, text: str) -> list[str]:
    return [word for word, _ in pre_tokenizer.pre_tokenize_str(text)]


def _join_plain_bpe_vocab(model: TokenizerJson, splitters: list[TokenizerJson]) -> str:
    """Join the vocabulary with NULs for searching, if the model is a BPE that ignores word edges. Else return ""."""
    marks_edges = any(model.get(key) for key in ("continuing_subword_prefix", "end_of_word_suffix", "ignore_merges"))
    has_pattern = any(step.get("use_regex") or "Regex" in step.get("pattern", ()) for step in splitters)
    if model["type"] != "BPE" or marks_edges or has_pattern:
        return ""
    return "\0".join(["", *model["vocab"], ""])
