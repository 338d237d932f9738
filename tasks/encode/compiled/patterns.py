"""The split patterns of byte-level BPE, each as a function that finds where the word at a position ends.

The regular expressions that they stand for are in `tasks/encode/config.py`.
"""

from tokenmill.tasks.arrays import Bytes, Ints
from tokenmill.tasks.encode.compiled.kernel import i64, inline
from tokenmill.tasks.encode.compiled.unicode import LETTER, LOWER, NUMBER, OTHER, REGEX_CLASS, SPACE, UPPER
from tokenmill.tasks.encode.compiled.utf8 import char_before, read_char, run_end

BLANK, CR, LF, SLASH, APOSTROPHE, D, E, L, M, R, S, T, V = b" \r\n/'delmrstv"
LOWER_CASE, LONG_S = 0x20, ord("ſ")


@inline
def gpt2_word_end(classes: Ints, text: Bytes, at: int, end: int) -> int:
    """Where the word that starts at `at` ends, by GPT-2's pattern."""
    stop = _contraction_end(text, at, end, 0)
    if stop > at:
        return stop
    char, after = read_char(text, at + 1 if text[at] == BLANK and at + 1 < end else at)
    stop = run_end(classes, text, after, end, classes[char] & REGEX_CLASS)
    return _less_last_space(text, at, stop, end) if classes[char] & SPACE else stop


@inline
def llama3_word_end(classes: Ints, text: Bytes, at: int, end: int, most_digits: int) -> int:
    """Where the word that starts at `at` ends, by Llama 3's pattern.

    Qwen's pattern is the same with one digit to a word.
    """
    stop = _contraction_end(text, at, end, LOWER_CASE)
    if stop > at:
        return stop
    letters = _after_lead(classes, text, at)
    stop = run_end(classes, text, letters, end, LETTER)
    if stop > letters:
        return stop
    return _no_letters_end(classes, text, at, end, most_digits, LF)


@inline
def o200k_word_end(classes: Ints, text: Bytes, at: int, end: int) -> int:
    """Where the word that starts at `at` ends, by the o200k pattern."""
    letters = _after_lead(classes, text, at)
    stop, capitals = _lower_case_end(classes, text, letters, end)
    if stop == letters and classes[read_char(text, at)[0]] & LOWER:
        return _contraction_end(text, letters, end, LOWER_CASE)  # a mark is a word, if it leads no lower case
    stop = stop if stop > letters else capitals
    if stop > letters:
        return _contraction_end(text, stop, end, LOWER_CASE)
    return _no_letters_end(classes, text, at, end, 3, SLASH)


@inline
def _lower_case_end(classes: Ints, text: Bytes, at: int, end: int) -> tuple[int, int]:
    """The end of UPPER* LOWER+, or `at`, and the end of UPPER*."""
    capitals = run_end(classes, text, at, end, UPPER)
    stop = run_end(classes, text, capitals, end, LOWER)
    if stop == capitals:
        while stop > at and not classes[read_char(text, char_before(text, stop))[0]] & LOWER:
            stop = char_before(text, stop)
    return stop, capitals


@inline
def _after_lead(classes: Ints, text: Bytes, at: int) -> int:
    """Any one character but a letter, a number or a line end may lead a run of letters."""
    char, after = read_char(text, at)
    return at if classes[char] & (LETTER | NUMBER) or char in (CR, LF) else after


@inline
def _no_letters_end(classes: Ints, text: Bytes, at: int, end: int, most_digits: int, trailer: int) -> int:
    """A few digits; or symbols, with the line ends and `trailer`s after them; or whitespace."""
    stop = at
    for _ in range(most_digits):
        if stop < end and classes[read_char(text, stop)[0]] & NUMBER:
            stop = read_char(text, stop)[1]
    if stop > at:
        return stop
    symbols = at + 1 if text[at] == BLANK else at
    stop = run_end(classes, text, symbols, end, OTHER)
    if stop > symbols:
        while stop < end and i64(text[stop]) in (CR, LF, trailer):
            stop += 1
        return stop
    stop = line_end = run_end(classes, text, at, end, SPACE)
    while line_end > at and text[line_end - 1] != CR and text[line_end - 1] != LF:
        line_end -= 1
    return line_end if line_end > at else _less_last_space(text, at, stop, end)


@inline
def _less_last_space(text: Bytes, at: int, stop: int, end: int) -> int:
    """The last of several spaces is left for the next word."""
    return char_before(text, stop) if stop < end and char_before(text, stop) > at else stop


@inline
def _contraction_end(text: Bytes, at: int, end: int, folding: int) -> int:
    """The end of 's, 't, 'm, 'd, 're, 've or 'll at `at`, or `at` itself."""
    if text[at] == APOSTROPHE and at + 1 < end:
        first, second = i64(text[at + 1]) | folding, i64(text[at + 2]) | folding
        if first in (S, T, M, D):
            return at + 2
        if at + 2 < end and ((first in (R, V) and second == E) or (first == L and second == L)):
            return at + 3
        if folding and read_char(text, at + 1)[0] == LONG_S:
            return at + 3
    return at
