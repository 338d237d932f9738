"""The steps of a tokenizer that work by a pattern: what each matches, and which words it makes of that."""

from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from tokenmill.tasks.encode.config import SPLIT_PATTERNS, TokenizerJson
from tokenmill.tasks.encode.regex.automaton import (
    DEAD,
    DIGIT_SET,
    PUNCTUATION_SET,
    START,
    TEXT_END,
    Automaton,
    build_automaton,
)
from tokenmill.tasks.encode.regex.parse import CharSet, parse_literal, parse_regex

# A pattern divides a text into segments of these two kinds.
GAP, MATCH = 0, 1
PARSERS = {"Regex": parse_regex, "String": parse_literal, "Set": CharSet}


class Pattern(NamedTuple):
    """A pattern as `tokenizer.json` has it."""

    kind: str  # one of PARSERS
    source: str

    def automaton(self) -> Automaton:
        """Return the pattern's automaton. Raises UnsupportedPattern."""
        return _build_cached_automaton(self)


@lru_cache(32)
def _build_cached_automaton(pattern: Pattern) -> Automaton:
    return build_automaton(PARSERS[pattern.kind](pattern.source))


class SplitRule(NamedTuple):
    """How a step splits a text into words."""

    pattern: Pattern
    behavior: str = "Isolated"
    delimiter: int = MATCH  # the kind of segment that the behavior applies to

    def drops_segment(self, kind: int) -> bool:
        """Whether a segment of this kind is left out."""
        return self.behavior == "Removed" and kind == self.delimiter

    def joins_segments(self, left: int, right: int) -> bool:
        """Whether two neighbouring segments of these kinds are one word."""
        if left == right:
            return self.behavior == "Contiguous" or (left == GAP and not self.drops_segment(GAP))
        return self.behavior == ("MergedWithNext" if left == self.delimiter else "MergedWithPrevious")

    def is_border_local(self, left: str, right: str) -> bool:
        """Whether these two characters alone decide if a word ends between them, and change no word beyond.

        That is so if no attempt at a match gets from the one past the other, or could tell the second from the end of
        the text; and if they are always parted, or never, whether or not each is in a match.
        """
        classes, targets, matches = self.pattern.automaton()
        first, second = classes.classify(ord(left)), classes.classify(ord(right))
        between = targets[:, first]  # every state that an attempt can be in
        if np.any(targets[between, second] != DEAD) or np.any(matches[between, second] != matches[between, TEXT_END]):
            return False
        after = targets[START, second]
        lefts = _segment_kinds(may_match=matches[between, second].any(), must_match=matches[between[START], second])
        rights = _segment_kinds(may_match=after != DEAD, must_match=matches[after].all())
        return len({self.joins_segments(*kinds) for kinds in product(lefts, rights)}) == 1


def _segment_kinds(*, may_match: bool | np.bool_, must_match: bool | np.bool_) -> tuple[int, ...]:
    return (MATCH,) if must_match else (GAP, MATCH) if may_match else (GAP,)


GPT2_RULE = SplitRule(Pattern("Regex", SPLIT_PATTERNS["gpt2"]))


def read_step_pattern(step: TokenizerJson) -> Pattern:
    """The pattern of a `Split` or a `Replace`."""
    [(kind, source)] = step["pattern"].items()
    return Pattern(kind, source)


def build_split_rule(step: TokenizerJson) -> SplitRule | None:
    """The rule of a pre-tokenizer that does nothing but split by a pattern, or None for any other."""
    match step["type"]:
        case "Split":
            return SplitRule(read_step_pattern(step), step["behavior"], GAP if step["invert"] else MATCH)
        case "Punctuation":
            return SplitRule(Pattern("Set", PUNCTUATION_SET), step["behavior"])
        case "Digits":
            return SplitRule(Pattern("Set", DIGIT_SET), "Isolated" if step["individual_digits"] else "Contiguous")
        case "CharDelimiterSplit":
            return SplitRule(Pattern("String", step["delimiter"]), "Removed")
    return None
