"""Split spans into words, with one scanner for each pre-tokenizer."""

import numpy as np

from tokenmill.tasks.arrays import Bytes
from tokenmill.tasks.encode.compiled.kernel import char_before, i64, inline, kernel, read_char
from tokenmill.tasks.encode.compiled.spans import TOKEN, Spans, blank, push, trimmed
from tokenmill.tasks.encode.compiled.unicode import PUNCTUATION, REGEX_CLASS, SPACE, WHITESPACE, char_classes

GPT2, BERT = range(2)
SCANNERS = {"gpt2": GPT2, "bert": BERT}

BLANK, APOSTROPHE, D, E, L, M, R, S, T, V = b" 'delmrstv"


def split_words(scanner: str, spans: Spans) -> Spans:
    words = blank(spans, len(spans.text) + len(spans.starts))
    _split(SCANNERS[scanner], char_classes(), spans, words)
    return trimmed(words)


@kernel
def _split(scanner: int, classes: Bytes, spans: Spans, out: Spans) -> None:
    count = out.firsts[0] = 0
    for text in range(len(spans.firsts) - 1):
        for span in range(spans.firsts[text], spans.firsts[text + 1]):
            start, end = i64(spans.starts[span]), i64(spans.ends[span])
            if start == TOKEN:
                count = push(out, count, TOKEN, end)
            elif scanner == GPT2:
                count = _scan_gpt2(classes, spans.text, start, end, out, count)
            else:
                count = _scan_bert(classes, spans.text, start, end, out, count)
        out.firsts[text + 1] = count


@inline
def _run_end(classes: Bytes, text: Bytes, at: int, end: int, mask: int, wanted: int) -> int:
    """Where the run of characters whose class under `mask` is `wanted` ends."""
    while at < end:
        char, after = read_char(text, at)
        if classes[char] & mask != wanted:
            break
        at = after
    return at


@inline
def _contraction_end(text: Bytes, at: int, end: int) -> int:
    """The end of 's, 't, 'm, 'd, 're, 've or 'll at `at`, or `at` itself."""
    if text[at] == APOSTROPHE and at + 1 < end:
        first, second = text[at + 1], text[at + 2]
        if first in (S, T, M, D):
            return at + 2
        if at + 2 < end and ((first in (R, V) and second == E) or (first == L and second == L)):
            return at + 3
    return at


@inline
def _scan_gpt2(classes: Bytes, text: Bytes, at: int, end: int, out: Spans, count: int) -> int:
    r"""'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"""
    while at < end:
        stop = _contraction_end(text, at, end)
        if stop == at:
            char, after = read_char(text, at + 1 if text[at] == BLANK and at + 1 < end else at)
            kind = i64(classes[char]) & REGEX_CLASS
            stop = _run_end(classes, text, after, end, REGEX_CLASS, kind)
            if kind == SPACE and stop < end and char_before(text, stop) > at:
                stop = char_before(text, stop)  # the last space of a run is left for the next word
        count = push(out, count, at, stop)
        at = stop
    return count


@inline
def _scan_bert(classes: Bytes, text: Bytes, at: int, end: int, out: Spans, count: int) -> int:
    """Whitespace goes, and each punctuation mark is a word."""
    while at < end:
        char, stop = read_char(text, at)
        if not classes[char] & WHITESPACE:
            if not classes[char] & PUNCTUATION:
                stop = _run_end(classes, text, stop, end, WHITESPACE | PUNCTUATION, 0)
            count = push(out, count, at, stop)
        at = stop
    return count


def prefix_space(spans: Spans) -> Spans:
    """Start each span with a space, as `add_prefix_space` does."""
    out = blank(spans, len(spans.starts))
    out = out._replace(text=np.empty(len(spans.text) + len(spans.starts), np.uint8), firsts=spans.firsts)
    _prefix_space(spans, out)
    return out


@kernel
def _prefix_space(spans: Spans, out: Spans) -> None:
    size = 0
    for span in range(len(spans.starts)):
        start, end = spans.starts[span], spans.ends[span]
        if start == TOKEN:
            push(out, span, TOKEN, end)
            continue
        first = size
        if start < end and spans.text[start] != BLANK:
            out.text[size] = BLANK
            size += 1
        for at in range(start, end):
            out.text[size] = spans.text[at]
            size += 1
        push(out, span, first, size)
