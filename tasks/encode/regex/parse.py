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
class Chars:
    """One character from a set."""

    source: str  # the set as a pattern of its own, or the character itself


@dataclass(frozen=True, eq=False)
class Lookahead:
    """A test of the next character, which takes none."""

    source: str
    is_negative: bool


@dataclass(frozen=True, eq=False)
class Series:
    """Each part after the other."""

    parts: tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class Choice:
    """The first of the parts that leads to a match."""

    parts: tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class Loop:
    """A part any number of times."""

    part: "Node"
    is_lazy: bool


Node: TypeAlias = Chars | Lookahead | Series | Choice | Loop

NOTHING = Series(())
ANY_CHARACTER = r"[\s\S]"


def parse(pattern: str) -> Node:
    """The tree of a pattern that the reference has accepted. Raises UnsupportedPattern."""
    if len(pattern) > LONGEST_PATTERN:
        raise UnsupportedPattern(f"over {LONGEST_PATTERN:,} characters")
    parser = _Parser(pattern)
    tree = parser.choice(ignores_case=False, depth=0)
    if parser.at < len(pattern):
        raise UnsupportedPattern("a parenthesis that closes no group")
    return tree


def literal(text: str) -> Node:
    """The tree that matches just this text."""
    return Series(tuple(map(Chars, text)))


def may_be_empty(node: Node) -> bool:
    """Whether a part can match without taking a character."""
    match node:
        case Series(parts):
            return all(map(may_be_empty, parts))
        case Choice(parts):
            return any(map(may_be_empty, parts))
    return not isinstance(node, Chars)


class _Parser:
    """Each method reads one construct, and leaves `at` after it."""

    def __init__(self, pattern: str) -> None:
        self.pattern, self.at = pattern, 0
        self._repeats: set[Node] = set()

    def choice(self, *, ignores_case: bool, depth: int) -> Node:
        if depth > MOST_DEPTH:
            raise UnsupportedPattern(f"groups that are nested over {MOST_DEPTH} deep")
        parts = [self._series(ignores_case, depth)]
        while self._take("|"):
            parts.append(self._series(ignores_case, depth))
        return parts[0] if len(parts) == 1 else Choice(tuple(parts))

    def _series(self, ignores_case: bool, depth: int) -> Node:
        parts = []
        while self.at < len(self.pattern) and self.pattern[self.at] not in "|)":
            if ignores_case and (letters := self.pattern[self.at : self.at + 2]).lower() in LIGATURES:
                raise UnsupportedPattern(f"{letters!r} where case is ignored")
            parts.append(self._quantified(self._atom(ignores_case, depth), ignores_case))
        return parts[0] if len(parts) == 1 else Series(tuple(parts))

    def _atom(self, ignores_case: bool, depth: int) -> Node:
        if group := self._take_match(GROUP_START):
            return self._group(group[0], ignores_case, depth + 1)
        if self._take("$"):
            return Lookahead(r"[^\n]", is_negative=True)
        if self._take(r"\z"):
            return Lookahead(ANY_CHARACTER, is_negative=True)
        source = self._set()
        return Chars(_without_case(source) if ignores_case else source)

    def _group(self, opening: str, ignores_case: bool, depth: int) -> Node:
        if self.pattern.startswith(("?", "*"), self.at):
            raise UnsupportedPattern(repr(self.pattern[self.at - 1 : self.at + 3]))
        inner = self.choice(ignores_case=ignores_case or opening.startswith("(?i"), depth=depth)
        if opening == "(?i)":  # it holds to the end of the group around it
            return inner
        self._take(")")
        if opening not in ("(?=", "(?!"):
            return inner
        if not isinstance(inner, Chars):
            raise UnsupportedPattern("a look-ahead of more than one character")
        return Lookahead(inner.source, is_negative=opening == "(?!")

    def _set(self) -> str:
        start = self.at
        if escaped := self._take_match(ESCAPED_SET):
            return escaped[0]
        if self._take("."):
            return r"[^\n]"
        if self.pattern[start] == "[":
            return self._brackets()
        is_escaped = self._take("\\")
        char = self.pattern[self.at]
        self.at += 1
        is_special = (char.isascii() and char.isalnum()) if is_escaped else char in "^?*+"
        if is_special or QUANTIFIER.match(self.pattern, start):
            raise UnsupportedPattern(f"'{self.pattern[start : self.at]}'")
        return char

    def _brackets(self) -> str:
        start, depth = self.at, 0
        while part := self._take_match(BRACKET_PART):
            depth += part[0].startswith("[") - (part[0] == "]")
            if not depth:
                return self.pattern[start : self.at]
        raise UnsupportedPattern("a bracket that is not closed")

    def _quantified(self, part: Node, ignores_case: bool) -> Node:
        if not (quantifier := self._take_match(QUANTIFIER)):
            return part
        # Oniguruma rewrites such repeats, or ends them by rules of its own.
        if part in self._repeats or may_be_empty(part):
            raise UnsupportedPattern("a repeat of a repeat, or of a part that can be empty")
        if quantifier[0] in COUNTS:
            least, most = COUNTS[quantifier[0]]
            is_possessive = self._take("+")
            node = _possessive(part, least, most) if is_possessive else _repeat(part, least, most, self._take("?"))
        else:
            node = self._counted(part, quantifier, ignores_case)
        self._repeats.add(node)
        return node

    def _counted(self, part: Node, quantifier: re.Match[str], ignores_case: bool) -> Node:
        least = int(quantifier["least"] or 0)
        most = least if not quantifier["comma"] else int(quantifier["most"]) if quantifier["most"] else None
        if ignores_case or not least <= (least if most is None else most) <= MOST_REPEATS:
            raise UnsupportedPattern(f"the count {quantifier[0]}")
        node = _repeat(part, least, most, is_lazy=bool(quantifier["comma"]) and self._take("?"))
        if least and self._take("+"):  # not possessive in this syntax, but once or more
            return _repeat(node, 1, None, is_lazy=False)
        return node

    def _take(self, text: str) -> bool:
        is_there = self.pattern.startswith(text, self.at)
        self.at += len(text) * is_there
        return is_there

    def _take_match(self, form: re.Pattern[str]) -> re.Match[str] | None:
        if found := form.match(self.pattern, self.at):
            self.at = found.end()
        return found


def _without_case(source: str) -> str:
    is_letter = len(source) == 1 and source.isascii() and source.isalpha()
    if is_letter or FOLDABLE_SET.fullmatch(source):
        return f"(?i:{source})"
    if len(source) == 1 and source.lower() == source.upper():
        return source
    raise UnsupportedPattern(f"'{source}' where case is ignored")


def _repeat(part: Node, least: int, most: int | None, is_lazy: bool) -> Node:
    rest: Node = Loop(part, is_lazy) if most is None else NOTHING
    for _ in range(least, most or 0):
        once_more = Series((part, rest))
        rest = Choice((NOTHING, once_more) if is_lazy else (once_more, NOTHING))
    return Series((*[part] * least, rest))


def _possessive(part: Node, least: int, most: int | None) -> Node:
    """A repeat that gives nothing back can stop short only before a character that it would not take."""
    if not isinstance(part, Chars):
        raise UnsupportedPattern("a possessive repeat of a group")
    stop = Lookahead(part.source, is_negative=True)
    return Choice((part, stop)) if most else Series((_repeat(part, least, None, is_lazy=False), stop))
