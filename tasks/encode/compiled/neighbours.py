"""Which characters a normalizer may treat differently because of those around them.

These rules may say yes too often, which costs only time. Python's Unicode is newer than the one that the
reference composes with, and a character that it does not know is taken for a part of a grapheme.
"""

import unicodedata
from functools import cache

# Letters that extend a grapheme as marks do, then regional indicators and the modifiers of emoji.
EXTENDERS = {*"\u0e33\u0eb3\uff9e\uff9f", *map(chr, [*range(0x1F1E6, 0x1F200), *range(0x1F3FB, 0x1F400)])}
# Letters that are written before the grapheme that they belong to.
PREPENDED = {"\u0d4e", *map(chr, [0x111C2, 0x111C3, 0x113D1, 0x1193F, 0x11941, 0x11A3A, 0x11D46, 0x11F02])}
PREPENDED |= set(map(chr, range(0x11A84, 0x11A8A)))


@cache
def _second_parts() -> set[str]:
    """The characters that compose with one before them."""
    pairs = (unicodedata.decomposition(chr(point)).split() for point in range(0x20000))
    seconds = {chr(int(pair[1], 16)) for pair in pairs if len(pair) == 2 and not pair[0].startswith("<")}
    return seconds | set(map(chr, range(0x1161, 0x11C3)))  # Hangul composes by rule


def may_reorder_or_compose(char: str) -> bool:
    """Whether Unicode normalization may reorder this character, or compose it with the one before."""
    first = unicodedata.normalize("NFKD", char)[0]
    return bool(unicodedata.combining(first)) or first in _second_parts()


def _is_jamo(char: str) -> bool:
    return "\u1100" <= char <= "\u11ff" or "\ua960" <= char <= "\ua97f" or "\ud7b0" <= char <= "\ud7ff"


def may_extend_grapheme(char: str) -> bool:
    """Whether this character may belong to the grapheme of the one before."""
    return unicodedata.category(char) in ("Mn", "Mc", "Me", "Cf", "Cn") or char in EXTENDERS or _is_jamo(char)


def may_draw_next_into_grapheme(char: str) -> bool:
    """Whether the next character may belong to this one's grapheme."""
    is_virama = unicodedata.combining(char) == 9
    return (
        char == "\r" or char in PREPENDED or is_virama or unicodedata.category(char) in ("Cf", "Cn") or _is_jamo(char)
    )
