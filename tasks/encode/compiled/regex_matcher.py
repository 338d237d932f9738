"""Find a pattern's matches with its automaton, in time that is linear in the text."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tokenmill.tasks.common.arrays import Bools, Bytes, Ints
from tokenmill.tasks.encode.compiled.kernel import byte_range_mask, i64, inline, lowest_bit
from tokenmill.tasks.encode.compiled.spans import read_byte_or_char
from tokenmill.tasks.encode.config import BYTE_ALPHABET
from tokenmill.tasks.encode.regex.automaton import DEAD, START, TEXT_END
from tokenmill.tasks.encode.regex.split_rules import Pattern

CHECKPOINT_BITS = 6  # there is a checkpoint every 64 bytes


class RegexMatcher(NamedTuple):
    """An automaton as a kernel reads it."""

    reads_bytes: bool  # after `ByteLevel`, where each byte has become a character
    classes: Bytes  # by byte or by code point
    class_count: int  # the number of classes. A state goes by the start of its row in `transitions`.
    transitions: Ints  # the next state << 1 | whether a match ends before this character
    min_first_char: int  # of the ASCII characters that can start a match
    max_first_char: int


@lru_cache(16)
def build_regex_matcher(pattern: Pattern, *, reads_bytes: bool = False) -> RegexMatcher:
    """The tables for a pattern."""
    classes, targets, matches = pattern.automaton()
    table = classes.build_lookup_table()
    if reads_bytes:
        table = table[list(map(ord, BYTE_ALPHABET))]
    moves = (targets * classes.size << 1 | matches).astype(np.uint32).ravel()
    openers = np.flatnonzero(targets[START, table[:0x80]] != DEAD).tolist() or [0xFF]
    return RegexMatcher(reads_bytes, table, classes.size, moves, openers[0], openers[-1])


def allocate_visits(matcher: RegexMatcher, text: Bytes) -> Bools:
    """Allocate the flags that say, by checkpoint and state, whether an attempt at a match has been there."""
    return np.zeros(((len(text) >> CHECKPOINT_BITS) + 1, len(matcher.transitions) // matcher.class_count), np.bool_)


@inline
def find_match_end(matcher: RegexMatcher, text: Bytes, at: int, end: int, visits: Bools) -> int:
    """Where the match that starts at `at` ends, or `at` if none does.

    An attempt can read far and then fail, and so could the one from each next character. But one that reaches a
    checkpoint in the same state as an earlier attempt would only fail as that did, so it stops there.
    """
    state, stop = START * matcher.class_count, at
    checkpoint = (at >> CHECKPOINT_BITS) + 2  # so that no ordinary word meets one
    while True:
        limit = min(checkpoint << CHECKPOINT_BITS, end)
        while at < limit:
            char, after = read_byte_or_char(text, at, matcher.reads_bytes)
            move = i64(matcher.transitions[state + matcher.classes[char]])
            stop = at if move & 1 else stop
            state, at = move >> 1, after
            if state == DEAD:
                return stop
        if at >= end:
            return end if matcher.transitions[state + TEXT_END] & 1 else stop
        if visits[checkpoint, state // matcher.class_count]:
            return stop
        visits[checkpoint, state // matcher.class_count] = True
        checkpoint += 1


@inline
def find_next_match(matcher: RegexMatcher, text: Bytes, at: int, end: int, visits: Bools) -> tuple[int, int]:
    """The start and the end of the first match from `at` on. Both are `end` if there is none."""
    while at < end:
        char, after = read_byte_or_char(text, at, matcher.reads_bytes)
        if matcher.transitions[START * matcher.class_count + matcher.classes[char]] != DEAD:
            stop = find_match_end(matcher, text, at, end, visits)
            if stop > at:
                return at, stop
        at = after
        if char < 0x80:  # more of ASCII is likely to follow
            may_open = byte_range_mask(text, at, matcher.min_first_char, matcher.max_first_char) | byte_range_mask(
                text, at, 0x80, 0xFF
            )
            at += lowest_bit(may_open)
    return end, end
