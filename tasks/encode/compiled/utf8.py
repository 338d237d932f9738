"""Step through valid UTF-8 inside a kernel."""

from tokenmill.tasks.common.arrays import Bytes, Ints
from tokenmill.tasks.encode.compiled.kernel import i64, inline


@inline
def read_char(text: Bytes, at: int) -> tuple[int, int]:
    """The code point at a position, and the position after it."""
    first = i64(text[at])
    if first < 0x80:
        return first, at + 1
    second = i64(text[at + 1]) & 0x3F
    if first < 0xE0:
        return (first & 0x1F) << 6 | second, at + 2
    third = i64(text[at + 2]) & 0x3F
    if first < 0xF0:
        return (first & 0x0F) << 12 | second << 6 | third, at + 3
    return (first & 0x07) << 18 | second << 12 | third << 6 | i64(text[at + 3]) & 0x3F, at + 4


@inline
def read_unit(text: Bytes, at: int, is_byte_level: bool) -> tuple[int, int]:
    """Read the byte, or else the character, at a position. Return it and the position after it."""
    return (i64(text[at]), at + 1) if is_byte_level else read_char(text, at)


@inline
def find_previous_char(text: Bytes, at: int) -> int:
    """Where the character that ends at `at` starts."""
    at -= 1
    while text[at] & 0xC0 == 0x80:
        at -= 1
    return at


@inline
def find_run_end(classes: Ints, text: Bytes, at: int, end: int, members: int) -> int:
    """Where the run of characters that are in one of the classes `members` ends."""
    while at < end:
        char, after = read_char(text, at)
        if not classes[char] & members:
            break
        at = after
    return at


@inline
def find_run_start(classes: Ints, text: Bytes, at: int, start: int, members: int) -> int:
    """Where the run of characters in the classes `members` that ends at `at` starts, but not before `start`."""
    while at > start and classes[read_char(text, find_previous_char(text, at))[0]] & members:
        at = find_previous_char(text, at)
    return at


@inline
def find_gap_end(classes: Ints, text: Bytes, at: int, end: int, members: int) -> int:
    """Where the run of characters that are in none of the classes `members` ends."""
    while at < end:
        char, after = read_char(text, at)
        if classes[char] & members:
            break
        at = after
    return at
