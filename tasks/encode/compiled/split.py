"""Split spans into words: by a pattern, by classes of characters, or before a mark."""

from itertools import product

import numpy as np

from tokenmill.tasks.common.arrays import Bools, Bytes, Ints
from tokenmill.tasks.encode.compiled.kernel import (
    bit_count,
    byte_range_mask,
    highest_bit,
    i64,
    inline,
    kernel,
    low_bit_mask,
    lowest_bit,
)
from tokenmill.tasks.encode.compiled.regex_matcher import (
    RegexMatcher,
    allocate_visits,
    build_regex_matcher,
    find_match_end,
    find_next_match,
)
from tokenmill.tasks.encode.compiled.spans import (
    Spans,
    allocate_spans,
    append_span,
    find_gap_end,
    find_previous_char,
    find_run_end,
    read_char,
    truncate_spans,
)
from tokenmill.tasks.encode.config import SPLIT_PATTERNS
from tokenmill.tasks.encode.regex.split_rules import GAP, MATCH, Pattern, SplitRule
from tokenmill.tasks.encode.unicode import (
    LETTER,
    NUMBER,
    OTHER,
    PUNCTUATION,
    SPACE,
    WHITESPACE,
    WORD,
    load_char_classes,
)

# The commonest patterns also have rules that find the word starts in 64 bytes at once, with a bit for each byte. A
# scanner that takes a character at a time guesses wrong at the end of nearly every word. These rules have no branch,
# but cover only the common part of each pattern, and leave the rest to the automaton. Each matches all of any text.
GPT2, LLAMA3, QWEN = range(3)
FAST_PATTERNS = {
    Pattern("Regex", SPLIT_PATTERNS[name]): number for number, name in enumerate(("gpt2", "llama3", "qwen"))
}

# These pre-tokenizers as three classes of characters: those that are dropped, those that are each a word, and those
# whose runs are words. Each run of the rest is a word too.
PRE_TOKENIZER_CLASSES = {
    "BertPreTokenizer": (WHITESPACE, PUNCTUATION, 0),
    "Whitespace": (WHITESPACE, 0, WORD),
    "WhitespaceSplit": (WHITESPACE, 0, 0),
}

TAB, LF, CR, BLANK, APOSTROPHE, ZERO, NINE, UPPER_A, UPPER_Z, LOWER_A, LOWER_Z = b"\t\n\r '09AZaz"
DECIDED_BYTES = 60  # of the 64 bytes, so that the character after each is in sight too


def split_by_rule(spans: Spans, *, rule: SplitRule, reads_bytes: bool) -> Spans:
    """Split each span by a pattern. `reads_bytes` says that the step comes after `ByteLevel`."""
    words, matcher = _allocate_word_spans(spans), build_regex_matcher(rule.pattern, reads_bytes=reads_bytes)
    visits = allocate_visits(matcher, spans.text)
    if rule.pattern in FAST_PATTERNS and not (
        reads_bytes or rule.drops_segment(MATCH) or rule.joins_segments(MATCH, MATCH)
    ):
        return truncate_spans(
            words, _split_vectorized(load_char_classes(), FAST_PATTERNS[rule.pattern], matcher, visits, spans, words)
        )
    drops = np.array([rule.drops_segment(GAP), rule.drops_segment(MATCH)])
    joins = np.reshape([rule.joins_segments(*kinds) for kinds in product((GAP, MATCH), repeat=2)], (2, 2))
    return truncate_spans(words, _split_by_matches(matcher, visits, drops, joins, spans, words))


def split_by_char_class(spans: Spans, *, step: str) -> Spans:
    """Split each span as the named pre-tokenizer does, which is one of PRE_TOKENIZER_CLASSES."""
    words = _allocate_word_spans(spans)
    return truncate_spans(words, _split_by_char_class(load_char_classes(), *PRE_TOKENIZER_CLASSES[step], spans, words))


def split_before_mark(spans: Spans, *, mark: str, unless_after: str = "") -> Spans:
    """Start a word at each `mark`, but for those that follow one of the characters `unless_after`."""
    words, kept = _allocate_word_spans(spans), np.array(sorted(map(ord, unless_after)), np.int64)
    return truncate_spans(
        words, _split_before_mark(np.frombuffer(bytearray(mark.encode()), np.uint8), kept, spans, words)
    )


def _allocate_word_spans(spans: Spans) -> Spans:
    return allocate_spans(spans, len(spans.text) + len(spans.starts))


@kernel
def _split_by_matches(
    matcher: RegexMatcher, visits: Bools, drops: Bools, joins: Bools, spans: Spans, out: Spans
) -> int:
    count = 0
    for span in range(len(spans.starts)):
        at, end = i64(spans.starts[span]), i64(spans.ends[span])
        if at < 0:
            count = append_span(out, count, at, end)
        follows_match = False
        while 0 <= at < end:
            start, stop = find_next_match(matcher, spans.text, at, end, visits)
            is_joined = follows_match and joins[MATCH, MATCH]
            if at < start:
                count = _add_segment(out, count, at, start, drops[GAP], follows_match and joins[MATCH, GAP])
                is_joined = joins[GAP, MATCH]
            if start < stop:
                count = _add_segment(out, count, start, stop, drops[MATCH], is_joined)
            at, follows_match = stop, True
    return count


@inline
def _add_segment(out: Spans, count: int, start: int, end: int, is_dropped: bool, is_joined: bool) -> int:
    if is_joined:
        out.ends[count - 1] = end
    return count if is_dropped or is_joined else append_span(out, count, start, end)


@kernel
def _split_vectorized(
    classes: Ints, pattern: int, matcher: RegexMatcher, visits: Bools, spans: Spans, out: Spans
) -> int:
    count, text = 0, spans.text
    for span in range(len(spans.starts)):
        at, end = i64(spans.starts[span]), i64(spans.ends[span])
        if at < 0:
            count = append_span(out, count, at, end)
        while 0 <= at < end:
            if pattern == GPT2:
                starts = find_gpt2_word_starts(classes, text, at, end)
            else:
                starts = find_llama3_word_starts(classes, text, at, end, pattern == LLAMA3)
            if starts:
                count, at = _append_word_spans(out, count, at, starts)
            else:
                stop = find_match_end(matcher, text, at, end, visits)
                count, at = append_span(out, count, at, stop), stop
    return count


@inline
def _append_word_spans(out: Spans, count: int, at: int, starts: int) -> tuple[int, int]:
    """Append a word for each bit of `starts`. It writes eight at a time, so that the loop's branch is predictable."""
    total, last, start = count + bit_count(starts), at + highest_bit(starts), at
    while count < total:
        for _ in range(8):
            stop = at + lowest_bit(starts)
            count, start, starts = append_span(out, count, start, stop), stop, starts & (starts - 1)
    return total, last


@kernel
def _split_by_char_class(classes: Ints, dropped: int, alone: int, together: int, spans: Spans, out: Spans) -> int:
    count, text = 0, spans.text
    for span in range(len(spans.starts)):
        at, end = i64(spans.starts[span]), i64(spans.ends[span])
        if at < 0:
            count = append_span(out, count, at, end)
        while 0 <= at < end:
            char, stop = read_char(text, at)
            if not classes[char] & dropped:
                if classes[char] & together:
                    stop = find_run_end(classes, text, stop, end, together)
                elif not classes[char] & alone:
                    stop = find_gap_end(classes, text, stop, end, dropped | alone | together)
                count = append_span(out, count, at, stop)
            at = stop
    return count


@kernel
def _split_before_mark(mark: Bytes, kept: Ints, spans: Spans, out: Spans) -> int:
    count, text = 0, spans.text
    for span in range(len(spans.starts)):
        start, end = i64(spans.starts[span]), i64(spans.ends[span])
        for at in range(start + 1, end if start >= 0 else start, DECIDED_BYTES):
            marks = low_bit_mask(min(end - at, DECIDED_BYTES))
            for place in range(len(mark)):
                marks &= byte_range_mask(text, at + place, mark[place], mark[place])
            while marks:
                stop, marks = at + lowest_bit(marks), marks & (marks - 1)
                if not len(kept) or not _is_in_sorted(kept, read_char(text, find_previous_char(text, stop))[0]):
                    count, start = append_span(out, count, start, stop), stop
        count = append_span(out, count, start, end)
    return count


@inline
def _is_in_sorted(ordered: Ints, value: int) -> bool:
    low, high = 0, len(ordered)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if ordered[middle] < value else (low, middle)
    return low < len(ordered) and ordered[low] == value


@inline
def find_gpt2_word_starts(classes: Ints, text: Bytes, at: int, end: int) -> int:
    """A bit for each byte after `at` at which a word surely starts, by GPT-2's pattern. A word must start at `at`."""
    odd = byte_range_mask(text, at, APOSTROPHE, APOSTROPHE)
    letters, digits, spaces, odd = _classify_bytes(classes, text, at, end, odd, LETTER | NUMBER | OTHER)
    blanks = byte_range_mask(text, at, BLANK, BLANK)
    changes = (letters ^ (letters << 1)) | (digits ^ (digits << 1)) | (spaces ^ (spaces << 1))
    return _keep_certain_starts((changes & ~(blanks << 1)) | _mark_last_spaces(spaces), odd, end - at)


@inline
def find_llama3_word_starts(classes: Ints, text: Bytes, at: int, end: int, groups_digits: bool) -> int:
    """Mark the word starts after `at` by Llama 3's pattern, which groups digits by three, or Qwen's, which does not."""
    letters, digits, spaces, odd = _classify_bytes(classes, text, at, end, 0, LETTER | OTHER)
    symbols = ~(letters | digits | spaces)
    newlines = byte_range_mask(text, at, LF, LF) | byte_range_mask(text, at, CR, CR)
    indents = spaces & ~newlines

    # A lone symbol or the last of some spaces leads the letters after it, and a blank leads symbols.
    first_symbols = symbols & ~(symbols << 1) & ~(byte_range_mask(text, at, BLANK, BLANK) << 1)
    after_first_symbols = _move_bits_past_runs(byte_range_mask(text, at, 0x80, 0xBF), first_symbols << 1)
    first_letters = letters & ~((letters | indents) << 1) & ~after_first_symbols
    # A contraction may end before its letters do.
    odd |= byte_range_mask(text, at, APOSTROPHE, APOSTROPHE) & first_symbols & letters >> 1 & letters >> 2

    # Symbols take the line ends after them. Other whitespace is a word up to its last line end.
    free_spaces = spaces & ~(newlines & ~(newlines + (newlines & symbols << 1)))
    first_indents = indents & newlines << 1
    blank_lines = _move_bits_past_runs(indents, first_indents) & newlines
    if blank_lines:
        odd |= 1 << highest_bit(first_indents & low_bit_mask(lowest_bit(blank_lines)))
    space_starts = free_spaces & ~(free_spaces << 1) | first_indents | _mark_last_spaces(spaces) & indents

    starts = first_letters | first_symbols | space_starts | (_mark_every_third_bit(digits) if groups_digits else digits)
    # What whitespace becomes depends on its end, which must therefore be in sight.
    known = low_bit_mask(min(lowest_bit(odd), end - at, DECIDED_BYTES))
    return starts & low_bit_mask(highest_bit(known & ~spaces) + 1) & ~1


@inline
def _move_bits_past_runs(runs: int, entries: int) -> int:
    """Move each bit of `entries` past the run that starts there, if one does. An addition carries it there."""
    return (runs + (runs & entries) | entries) & ~runs


@inline
def _mark_every_third_bit(runs: int) -> int:
    """The first bit of each run, and every third after it."""
    thirds = latest = runs & ~(runs << 1)
    while latest:
        latest = latest << 3 & runs & runs << 1 & runs << 2
        thirds |= latest
    return thirds


@inline
def _classify_bytes(classes: Ints, text: Bytes, at: int, end: int, odd: int, covered: int) -> tuple[int, int, int, int]:
    """Return bit masks of letters, digits, whitespace and `odd` bytes, which the automaton has to take.

    Beyond ASCII, every character outside the classes `covered` is odd.
    """
    letters = byte_range_mask(text, at, UPPER_A, UPPER_Z) | byte_range_mask(text, at, LOWER_A, LOWER_Z)
    digits = byte_range_mask(text, at, ZERO, NINE)
    spaces = byte_range_mask(text, at, TAB, CR) | byte_range_mask(text, at, BLANK, BLANK)
    leads = byte_range_mask(text, at, 0xC0, 0xFF) & low_bit_mask(min(end - at, DECIDED_BYTES + 1, lowest_bit(odd)))
    while leads:
        place = lowest_bit(leads)
        char, after = read_char(text, at + place)
        bits, kind = low_bit_mask(after - at - place) << place, classes[char]
        letters |= bits if kind & LETTER else 0
        digits |= bits if kind & NUMBER else 0
        if not kind & covered:
            return letters, digits, spaces | (bits if kind & SPACE else 0), odd | bits
        leads &= leads - 1
    return letters, digits, spaces, odd


@inline
def _mark_last_spaces(spaces: int) -> int:
    return spaces & ~(spaces >> 1)


@inline
def _keep_certain_starts(starts: int, odd: int, size: int) -> int:
    """Keep the starts before the first odd byte, and before the span's last byte, which may see beyond the span."""
    return starts & low_bit_mask(min(lowest_bit(odd), size - 1, DECIDED_BYTES)) & ~1
