"""Split spans into words, with one scanner for each pre-tokenizer."""

import numpy as np

from tokenmill.tasks.arrays import Bytes, Ints
from tokenmill.tasks.encode.compiled.borders import gpt2_starts, llama3_starts
from tokenmill.tasks.encode.compiled.kernel import i64, inline, kernel
from tokenmill.tasks.encode.compiled.machine import bit_count, highest_bit, lowest_bit
from tokenmill.tasks.encode.compiled.patterns import gpt2_word_end, llama3_word_end, o200k_word_end
from tokenmill.tasks.encode.compiled.spans import Spans, blank, first, push
from tokenmill.tasks.encode.compiled.unicode import NUMERIC, PUNCTUATION, WHITESPACE, WORD, char_classes
from tokenmill.tasks.encode.compiled.utf8 import gap_end, read_char, run_end

PATTERNS = ("gpt2", "llama3", "qwen", "o200k")
GPT2, LLAMA3, QWEN, O200K = range(4)

# The other scanners as three classes of characters: those that are dropped, those that are each a word, and those
# whose runs are words. Each run of the rest is a word too.
CLASSES = {
    "bert": (WHITESPACE, PUNCTUATION, 0),
    "whitespace": (WHITESPACE, 0, WORD),
    "whitespace_split": (WHITESPACE, 0, 0),
    "punctuation": (0, PUNCTUATION, 0),
    "digit": (0, NUMERIC, 0),
    "digits": (0, 0, NUMERIC),
}


def split_words(spans: Spans, *, scanner: str) -> Spans:
    """Split each span into words with the named scanner, which is one of PATTERNS or CLASSES."""
    words = _blank(spans)
    if scanner in CLASSES:
        return first(words, _split_by_class(char_classes(), *CLASSES[scanner], spans, words))
    return first(words, _split_by_pattern(char_classes(), PATTERNS.index(scanner), spans, words))


def split_before(spans: Spans, *, mark: str, unless_after: str = "") -> Spans:
    """Start a word at each `mark`, but for those that follow one of the characters `unless_after`."""
    words, kept = _blank(spans), np.array(sorted(map(ord, unless_after)), np.int64)
    return first(words, _split_before(ord(mark), kept, spans, words))


def _blank(spans: Spans) -> Spans:
    return blank(spans, len(spans.text) + len(spans.starts))


@kernel
def _split_by_pattern(classes: Ints, pattern: int, spans: Spans, out: Spans) -> int:
    count, text = 0, spans.text
    for span in range(len(spans.starts)):
        at, end = i64(spans.starts[span]), i64(spans.ends[span])
        if at < 0:
            count = push(out, count, at, end)
        while 0 <= at < end:
            starts = 0
            if pattern != O200K:
                starts = (
                    gpt2_starts(classes, text, at, end) if pattern == GPT2 else llama3_starts(classes, text, at, end)
                )
            if starts:
                count, at = _push_all(out, count, at, starts)
                continue
            if pattern == GPT2:
                stop = gpt2_word_end(classes, text, at, end)
            elif pattern == O200K:
                stop = o200k_word_end(classes, text, at, end)
            else:
                stop = llama3_word_end(classes, text, at, end, 1 if pattern == QWEN else 3)
            count, at = push(out, count, at, stop), stop
    return count


@inline
def _push_all(out: Spans, count: int, at: int, starts: int) -> tuple[int, int]:
    """Eight at a time, needed or not, so that the number of rounds is easy to guess."""
    total, last, start = count + bit_count(starts), at + highest_bit(starts), at
    while count < total:
        for _ in range(8):
            stop = at + lowest_bit(starts)
            count, start, starts = push(out, count, start, stop), stop, starts & (starts - 1)
    return total, last


@kernel
def _split_by_class(classes: Ints, dropped: int, alone: int, together: int, spans: Spans, out: Spans) -> int:
    count, text = 0, spans.text
    for span in range(len(spans.starts)):
        at, end = i64(spans.starts[span]), i64(spans.ends[span])
        if at < 0:
            count = push(out, count, at, end)
        while 0 <= at < end:
            char, stop = read_char(text, at)
            if not classes[char] & dropped:
                if classes[char] & together:
                    stop = run_end(classes, text, stop, end, together)
                elif not classes[char] & alone:
                    stop = gap_end(classes, text, stop, end, dropped | alone | together)
                count = push(out, count, at, stop)
            at = stop
    return count


@kernel
def _split_before(mark: int, kept: Ints, spans: Spans, out: Spans) -> int:
    count = 0
    for span in range(len(spans.starts)):
        at, end = i64(spans.starts[span]), i64(spans.ends[span])
        if at < 0:
            count = push(out, count, at, end)
        while 0 <= at < end:
            stop = _next_mark(mark, kept, spans.text, at, end)
            count, at = push(out, count, at, stop), stop
    return count


@inline
def _next_mark(mark: int, kept: Ints, text: Bytes, at: int, end: int) -> int:
    last, at = read_char(text, at)
    while at < end:
        char, after = read_char(text, at)
        if char == mark and not _is_in(kept, last):
            break
        last, at = char, after
    return at


@inline
def _is_in(ordered: Ints, value: int) -> bool:
    low, high = 0, len(ordered)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if ordered[middle] < value else (low, middle)
    return low < len(ordered) and ordered[low] == value
