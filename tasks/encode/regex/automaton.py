"""A pattern as a deterministic automaton that finds the same matches as a backtracking engine.

A **thread** is what is left of the pattern on one way through it. A **state** is the threads that are alive, in the
order in which backtracking would try them. Once a thread has matched, those after it can never win, and are dropped.
A match is reported with the character after it, so a look-ahead of one character costs nothing.
It reads **classes** of characters, which the pattern cannot tell apart. The reference says what each set holds.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from tokenizers import Regex, normalizers

from tokenmill.tasks.common.arrays import Bools, Bytes, Ints
from tokenmill.tasks.encode.regex.parse import (
    Alternation,
    CharSet,
    Concatenation,
    Lookahead,
    Node,
    Repetition,
    UnsupportedPattern,
    may_match_empty,
)
from tokenmill.tasks.encode.unicode import (
    CODE_POINTS,
    NUMERIC,
    PUNCTUATION,
    iterate_all_chars,
    load_char_classes,
    load_or_build_table,
    to_code_points,
)

# The sets of the steps `Digits` and `Punctuation`, which no regular expression spells.
DIGIT_SET, PUNCTUATION_SET = "a digit", "a punctuation mark"
BUILT_IN_SETS = {DIGIT_SET: NUMERIC, PUNCTUATION_SET: PUNCTUATION}

DEAD, START = 0, 1
TEXT_END = 0  # as a class
MOST_STATES, MOST_CLASSES, MOST_SETS, MOST_THREADS = 256, 256, 200, 2000

Thread = tuple[Node, ...]
State = tuple[Thread, ...]


class CharClasses(NamedTuple):
    """Ranges of code points, each in one class. Class 0 has no character, and stands for the end of the text."""

    starts: Ints
    numbers: Ints  # by range
    members: dict[str, Bools]  # for each set, by class

    @property
    def size(self) -> int:
        """How many classes there are."""
        return int(self.numbers.max()) + 1

    def classify(self, points: Ints | int) -> Ints:
        """The class of each code point."""
        return self.numbers[np.searchsorted(self.starts, points, "right") - 1]

    def build_lookup_table(self) -> Bytes:
        """The class of every code point."""
        return np.repeat(self.numbers.astype(np.uint8), np.diff(self.starts, append=CODE_POINTS))


def build_char_classes(sets: Sequence[str]) -> CharClasses:
    """The fewest classes of which each of these sets is a union."""
    edges = [_find_set_edges(source) for source in sets]
    starts = np.unique(np.concatenate([[0], *edges]))
    is_member = np.array([np.searchsorted(own, starts, "right") % 2 == 1 for own in edges])
    by_class, numbers = np.unique(is_member, axis=1, return_inverse=True)
    members = {source: np.append(False, row) for source, row in zip(sets, by_class, strict=True)}
    return CharClasses(starts, numbers.ravel() + 1, members)


def _find_set_edges(source: str) -> Ints:
    """The code points at which a set starts and stops, in turn."""
    if len(source) == 1:
        return np.array([ord(source), ord(source) + 1])
    return load_or_build_table(f"set {source}", partial(_probe_set_edges, source))


def _probe_set_edges(source: str) -> Ints:
    if source in BUILT_IN_SETS:
        is_member = load_char_classes() & BUILT_IN_SETS[source] != 0
    else:
        is_member = np.ones(CODE_POINTS, np.bool_)
        without_members = normalizers.Replace(Regex(f"{source}+"), "").normalize_str
        for chars in iterate_all_chars():
            is_member[to_code_points(without_members(chars))] = False
    return np.flatnonzero(np.diff(is_member, prepend=False))


class Automaton(NamedTuple):
    """Two tables, each by a state and the class of the next character."""

    classes: CharClasses
    next_states: Ints  # the state after that character
    matches: Bools  # whether a match ends before that character


def build_automaton(tree: Node) -> Automaton:
    """The tables of a pattern. Raises UnsupportedPattern."""
    if may_match_empty(tree):
        raise UnsupportedPattern("an empty match")
    sets = sorted(set(_find_char_sets(tree, set())))
    if len(sets) > MOST_SETS or (classes := build_char_classes(sets)).size > MOST_CLASSES:
        raise UnsupportedPattern("hundreds of different characters")
    states: list[State] = [(), ((tree,),)]
    numbers = {state: number for number, state in enumerate(states)}
    targets, matches = [], []
    for state in states:  # which grows meanwhile
        for char_class in range(classes.size):
            target, is_match = _advance_state(state, classes, char_class)
            if numbers.setdefault(target, len(states)) == len(states):
                states.append(target)
            targets.append(numbers[target])
            matches.append(is_match)
        if len(states) > MOST_STATES:
            raise UnsupportedPattern(f"over {MOST_STATES} states")
    shape = len(states), classes.size
    return Automaton(classes, np.reshape(targets, shape), np.reshape(matches, shape))


def _find_char_sets(node: Node, seen: set[Node]) -> Iterator[str]:
    if isinstance(node, CharSet | Lookahead):
        yield node.source
    elif node not in seen:  # a count repeats one and the same node
        seen.add(node)
        for part in (node.part,) if isinstance(node, Repetition) else node.parts:
            yield from _find_char_sets(part, seen)


def _advance_state(state: State, classes: CharClasses, char_class: int) -> tuple[State, bool]:
    """The state after one character, and whether a match ends before it."""
    alive: dict[Thread, None] = {}
    waiting, seen = list(reversed(state)), set[Thread]()
    while waiting:
        if not (thread := waiting.pop()):
            return tuple(alive), True
        if thread in seen:
            continue
        seen.add(thread)
        if len(seen) > MOST_THREADS:
            raise UnsupportedPattern("thousands of ways to match")
        node, rest = thread[0], thread[1:]
        match node:
            case CharSet(source) if classes.members[source][char_class]:
                alive[rest] = None
            case Lookahead(source, is_negative) if classes.members[source][char_class] != is_negative:
                waiting.append(rest)
            case Concatenation(parts):
                waiting.append(parts + rest)
            case Alternation(parts):
                waiting += ((part, *rest) for part in reversed(parts))
            case Repetition(part, is_lazy):
                waiting += ((part, *thread), rest) if is_lazy else (rest, (part, *thread))
    return tuple(alive), False
