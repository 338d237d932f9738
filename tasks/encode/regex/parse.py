"""Parse the kind of regular expression that tokenizers use, in the syntax of the reference's Oniguruma.

Only the structure is parsed. A set of characters stays as it is written, and the reference says what is in it.
"""

import re
from dataclasses import dataclass
from typing import TypeAlias

MOST_REPEATS, MOST_DEPTH, LONGEST_PATTERN = 50, 20, 20_000

ESCAPED_SET = re.compile(r"\\(?:[pP]\{[^}]+\}|x\{[0-9a-fA-F]+\}|x[0-7][0-9a-fA-F]|u[0-9a-fA-F]{4}|[dDhHsSwWafenrtv])")
BRACKET_PART = re.compile(r"\\.|\[\^?\]?|.", re.DOTALL)
GROUP_START = re.compile(r"\((?:\?(?:[:=!]|i[:)]|<[A-Za-z_]\w*>))?")
QUANTIFIER = re.compile(r"[?*+]|\{(?=,?[0-9])(?P<least>[0-9]*)(?P<comma>,?)(?P<most>[0-9]*)\}")
COUNTS = {"?": (0, 1), "*": (0, None), "+": (1, None)}
# Where case is ignored, a character such as a ligature matches two letters at once. These sets hold no such character.
FOLDABLE_SET = re.compile(r"\[[ -@A-Z_-z]+\]")
LIGATURES = ("ss", "st", "ff", "fi", "fl")


class UnsupportedPattern(Exception):
    """A pattern is not of the kind that becomes tables. The message completes "a pattern with ..."."""


@dataclass(frozen=True, eq=False)
class CharSet:
    """One character from a set."""

    source: str  # the set as a pattern of its own, or the character itself


@dataclass(frozen=True, eq=False)
class Lookahead:
    """A test of the next character, which takes none."""

    source: str
    is_negative: bool


@dataclass(frozen=True, eq=False)
class Concatenation:
    """Each part after the other."""

    parts: tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class Alternation:
    """The first of the parts that leads to a match."""

    parts: tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class Repetition:
    """A part any number of times."""

    part: "Node"
    is_lazy: bool


Node: TypeAlias = CharSet | Lookahead | Concatenation | Alternation | Repetition

NOTHING = Concatenation(())
ANY_CHARACTER = r"[\s\S]"


def parse_regex(pattern: str) -> Node:
    """The tree of a pattern that the reference has accepted. Raises UnsupportedPattern."""
    if len(pattern) > LONGEST_PATTERN:
        raise UnsupportedPattern(f"over {LONGEST_PATTERN:,} characters")
    parser = _RegexParser(pattern)
    tree = parser.parse_alternation(ignores_case=False, depth=0)
    if parser.at < len(pattern):
        raise UnsupportedPattern("a parenthesis that closes no group")
    return tree


def parse_literal(text: str) -> Node:
    """The tree that matches just this text."""
    return Concatenation(tuple(map(CharSet, text)))


def may_match_empty(node: Node) -> bool:
    """Whether a part can match without taking a character."""
    match node:
        case Concatenation(parts):
            return all(map(may_match_empty, parts))
        case Alternation(parts):
            return any(map(may_match_empty, parts))
    return not isinstance(node, CharSet)


class _RegexParser:
    """Each method reads one construct, and leaves `at` after it."""

    def __init__(self, pattern: str) -> None:
        self.pattern, self.at = pattern, 0
        self._repeats: set[Node] = set()

    def parse_alternation(self, *, ignores_case: bool, depth: int) -> Node:
        if depth > MOST_DEPTH:
            raise UnsupportedPattern(f"groups that are nested over {MOST_DEPTH} deep")
        parts = [self._parse_concatenation(ignores_case, depth)]
        while self._consume("|"):
            parts.append(self._parse_concatenation(ignores_case, depth))
        return parts[0] if len(parts) == 1 else Alternation(tuple(parts))

    def _parse_concatenation(self, ignores_case: bool, depth: int) -> Node:
        parts = []
        while self.at < len(self.pattern) and self.pattern[self.at] not in "|)":
            if ignores_case and (letters := self.pattern[self.at : self.at + 2]).lower() in LIGATURES:
                raise UnsupportedPattern(f"{letters!r} where case is ignored")
            parts.append(self._parse_quantifier(self._parse_atom(ignores_case, depth), ignores_case))
        return parts[0] if len(parts) == 1 else Concatenation(tuple(parts))

    def _parse_atom(self, ignores_case: bool, depth: int) -> Node:
        if group := self._consume_match(GROUP_START):
            return self._parse_group(group[0], ignores_case, depth + 1)
        if self._consume("$"):
            return Lookahead(r"[^\n]", is_negative=True)
        if self._consume(r"\z"):
            return Lookahead(ANY_CHARACTER, is_negative=True)
        source = self._parse_char_set()
        return CharSet(_make_case_insensitive(source) if ignores_case else source)

    def _parse_group(self, opening: str, ignores_case: bool, depth: int) -> Node:
        if self.pattern.startswith(("?", "*"), self.at):
            raise UnsupportedPattern(repr(self.pattern[self.at - 1 : self.at + 3]))
        inner = self.parse_alternation(ignores_case=ignores_case or opening.startswith("(?i"), depth=depth)
        if opening == "(?i)":  # it holds to the end of the group around it
            return inner
        self._consume(")")
        if opening not in ("(?=", "(?!"):
            return inner
        if not isinstance(inner, CharSet):
            raise UnsupportedPattern("a look-ahead of more than one character")
        return Lookahead(inner.source, is_negative=opening == "(?!")

    def _parse_char_set(self) -> str:
        start = self.at
        if escaped := self._consume_match(ESCAPED_SET):
            return escaped[0]
        if self._consume("."):
            return r"[^\n]"
        if self.pattern[start] == "[":
            return self._parse_brackets()
        is_escaped = self._consume("\\")
        char = self.pattern[self.at]
        self.at += 1
        is_special = (char.isascii() and char.isalnum()) if is_escaped else char in "^?*+"
        if is_special or QUANTIFIER.match(self.pattern, start):
            raise UnsupportedPattern(f"'{self.pattern[start : self.at]}'")
        return char

    def _parse_brackets(self) -> str:
        start, depth = self.at, 0
        while part := self._consume_match(BRACKET_PART):
            depth += part[0].startswith("[") - (part[0] == "]")
            if not depth:
                return self.pattern[start : self.at]
        raise UnsupportedPattern("a bracket that is not closed")

    def _parse_quantifier(self, part: Node, ignores_case: bool) -> Node:
        if not (quantifier := self._consume_match(QUANTIFIER)):
            return part
        # Oniguruma rewrites such repeats, or ends them by rules of its own.
        if part in self._repeats or may_match_empty(part):
            raise UnsupportedPattern("a repeat of a repeat, or of a part that can be empty")
        if quantifier[0] in COUNTS:
            least, most = COUNTS[quantifier[0]]
            is_possessive = self._consume("+")
            node = (
                _build_possessive(part, least, most)
                if is_possessive
                else _build_repeat(part, least, most, self._consume("?"))
            )
        else:
            node = self._parse_counted_repeat(part, quantifier, ignores_case)
        self._repeats.add(node)
        return node

    def _parse_counted_repeat(self, part: Node, quantifier: re.Match[str], ignores_case: bool) -> Node:
        least = int(quantifier["least"] or 0)
        most = least if not quantifier["comma"] else int(quantifier["most"]) if quantifier["most"] else None
        if ignores_case or not least <= (least if most is None else most) <= MOST_REPEATS:
            raise UnsupportedPattern(f"the count {quantifier[0]}")
        node = _build_repeat(part, least, most, is_lazy=bool(quantifier["comma"]) and self._consume("?"))
        if least and self._consume("+"):  # not possessive in this syntax, but once or more
            return _build_repeat(node, 1, None, is_lazy=False)
        return node

    def _consume(self, text: str) -> bool:
        is_there = self.pattern.startswith(text, self.at)
        self.at += len(text) * is_there
        return is_there

    def _consume_match(self, form: re.Pattern[str]) -> re.Match[str] | None:
        if found := form.match(self.pattern, self.at):
            self.at = found.end()
        return found


def _make_case_insensitive(source: str) -> str:
    is_letter = len(source) == 1 and source.isascii() and source.isalpha()
    if is_letter or FOLDABLE_SET.fullmatch(source):
        return f"(?i:{source})"
    if len(source) == 1 and source.lower() == source.upper():
        return source
    raise UnsupportedPattern(f"'{source}' where case is ignored")


def _build_repeat(part: Node, least: int, most: int | None, is_lazy: bool) -> Node:
    rest: Node = Repetition(part, is_lazy) if most is None else NOTHING
    for _ in range(least, most or 0):
        once_more = Concatenation((part, rest))
        rest = Alternation((NOTHING, once_more) if is_lazy else (once_more, NOTHING))
    return Concatenation((*[part] * least, rest))


def _build_possessive(part: Node, least: int, most: int | None) -> Node:
    """Build a repeat that gives nothing back, so it can stop only before a character that it would not take."""
    if not isinstance(part, CharSet):
        raise UnsupportedPattern("a possessive repeat of a group")
    stop = Lookahead(part.source, is_negative=True)
    return Alternation((part, stop)) if most else Concatenation((_build_repeat(part, least, None, is_lazy=False), stop))
