"""The steps that rewrite parts of a span: Metaspace, Prepend, Replace, Strip and their kin."""

import numpy as np

from tokenmill.tasks.common.arrays import Bools, Bytes, Ints
from tokenmill.tasks.encode.compiled.kernel import (
    VECTOR_BYTES,
    byte_range_mask,
    copy_vector,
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
    find_next_match,
)
from tokenmill.tasks.encode.compiled.spans import (
    END,
    Spans,
    allocate_spans,
    append_span,
    copy_origin,
    find_run_end,
    find_run_start,
    truncate_spans,
)
from tokenmill.tasks.encode.regex.split_rules import Pattern
from tokenmill.tasks.encode.unicode import WHITESPACE, load_char_classes

BLANK = ord(" ")
# Which spans get a mark at their start. The last two leave out those that start with one already.
NO_SPAN, EVERY_SPAN, UNMARKED_SPANS, UNMARKED_TEXTS = range(4)
PREFIXED = {"never": NO_SPAN, "every": EVERY_SPAN, "always": UNMARKED_SPANS, "first": UNMARKED_TEXTS}


def insert_space_marks(spans: Spans, *, mark: str, prefix: str, replaces_spaces: bool) -> Spans:
    """Put `mark` before the spans that `prefix` names, and perhaps in place of each space."""
    spelling = np.frombuffer(bytearray(mark.encode()), np.uint8)
    out = allocate_spans(spans, len(spans.starts), (len(spans.text) + len(spans.starts)) * len(spelling))
    size = _insert_space_marks(spelling, PREFIXED[prefix], replaces_spaces, spans, out)
    return truncate_spans(out, len(spans.starts), size)


@kernel
def _insert_space_marks(mark: Bytes, prefixed: int, each: bool, spans: Spans, out: Spans) -> int:
    size, text = 0, spans.text
    for span in range(len(spans.starts)):
        at, end, start = i64(spans.starts[span]), i64(spans.ends[span]), size
        if at < 0:
            append_span(out, span, at, end)
            continue
        is_first = span == 0 or spans.starts[span - 1] == END
        is_marked = (each and text[at] == BLANK) or _starts_with(text, at, mark)
        may_be_marked = prefixed == UNMARKED_SPANS or (prefixed == UNMARKED_TEXTS and is_first)
        if prefixed == EVERY_SPAN or (may_be_marked and not is_marked):
            size = _append_mark(mark, out, size)
            copy_origin(spans, at, out, start, size)
        if not len(out.origins):
            at, size = end, _copy_replacing_spaces(mark, each, text, at, end, out.text, size)
        while at < end:
            byte, at, before = text[at], at + 1, size
            if byte == BLANK and each:
                size = _append_mark(mark, out, size)
            else:
                out.text[size] = byte
                size += 1
            copy_origin(spans, at - 1, out, before, size)
        append_span(out, span, start, size)
    return size


@inline
def _copy_replacing_spaces(mark: Bytes, each: bool, text: Bytes, at: int, end: int, out: Bytes, size: int) -> int:
    """Copy text a vector at a time, with the mark for each space if `each` is set. It traces no origins."""
    for first in range(at, end, VECTOR_BYTES):
        stop = min(first + VECTOR_BYTES, end)
        blanks = byte_range_mask(text, first, BLANK, BLANK) & low_bit_mask((stop - first) * each)
        while blanks:
            blank, blanks = first + lowest_bit(blanks), blanks & (blanks - 1)
            copy_vector(text, at, out, size)
            for place in range(len(mark)):
                out[size + blank - at + place] = mark[place]
            at, size = blank + 1, size + blank - at + len(mark)
        copy_vector(text, at, out, size)
        at, size = stop, size + stop - at
    return size


@inline
def _starts_with(text: Bytes, at: int, mark: Bytes) -> bool:
    same = 0
    while same < len(mark) and text[at + same] == mark[same]:
        same += 1
    return same == len(mark)


@inline
def _append_mark(mark: Bytes, out: Spans, size: int) -> int:
    for at in range(len(mark)):
        out.text[size + at] = mark[at]
    return size + len(mark)


def replace_matches(spans: Spans, *, pattern: Pattern, content: str) -> Spans:
    """Put `content` in place of each match of a pattern, and drop the spans that become empty."""
    spelling, matcher = np.frombuffer(bytearray(content.encode()), np.uint8), build_regex_matcher(pattern)
    out = allocate_spans(spans, len(spans.starts), len(spans.text) * max(len(spelling), 1))
    return truncate_spans(out, *_replace_matches(matcher, allocate_visits(matcher, spans.text), spelling, spans, out))


@kernel
def _replace_matches(matcher: RegexMatcher, visits: Bools, content: Bytes, spans: Spans, out: Spans) -> tuple[int, int]:
    count = size = 0
    for span in range(len(spans.starts)):
        at, end, first_byte = i64(spans.starts[span]), i64(spans.ends[span]), size
        if at < 0:
            count = append_span(out, count, at, end)
        while 0 <= at < end:
            start, stop = find_next_match(matcher, spans.text, at, end, visits)
            for place in range(at, start):
                out.text[size] = spans.text[place]
                copy_origin(spans, place, out, size, size + 1)
                size += 1
            if start < stop:
                before, size = size, _append_mark(content, out, size)
                copy_origin(spans, stop - 1, out, before, size)  # as in the reference, it comes from the last character
            at = stop
        if first_byte < size:
            count = append_span(out, count, first_byte, size)
    return count, size


def strip_whitespace(spans: Spans, *, left: bool, right: bool) -> Spans:
    """Strip whitespace from the chosen ends of each span, and drop the spans that become empty."""
    out = allocate_spans(spans, len(spans.starts))
    return truncate_spans(out, _strip_whitespace(load_char_classes(), left, right, spans, out))


@kernel
def _strip_whitespace(classes: Ints, left: bool, right: bool, spans: Spans, out: Spans) -> int:
    count = 0
    for span in range(len(spans.starts)):
        start, end = i64(spans.starts[span]), i64(spans.ends[span])
        if start >= 0:
            start = find_run_end(classes, spans.text, start, end, WHITESPACE) if left else start
            end = find_run_start(classes, spans.text, end, start, WHITESPACE) if right else end
        if start < 0 or start < end:
            count = append_span(out, count, start, end)
    return count
