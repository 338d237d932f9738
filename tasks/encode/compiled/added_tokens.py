"""Take added tokens such as `<|endoftext|>` out of the text: the leftmost first, and there the longest."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tokenmill.tasks.common.arrays import Bools, Bytes, Ints
from tokenmill.tasks.encode.compiled.kernel import byte_range_mask, i64, inline, kernel, lowest_bit
from tokenmill.tasks.encode.compiled.spans import (
    ORIGIN,
    TOKEN,
    Spans,
    allocate_spans,
    append_span,
    find_previous_char,
    find_run_end,
    find_run_start,
    read_char,
    truncate_spans,
)
from tokenmill.tasks.encode.compiled.trie import MISSING, Trie, build_trie, find_longest_token
from tokenmill.tasks.encode.unicode import WHITESPACE, WORD, load_char_classes


class AddedTokens(NamedTuple):
    """A tokenizer's added tokens and their options, as arrays that a kernel can search."""

    trie: Trie  # spelling -> index in the arrays below
    ids: Ints
    lstrip: Bools
    rstrip: Bools
    single_word: Bools
    stays_text: Bools  # matched, so that it hides the tokens inside it, and then left as text
    is_first_byte: Bools  # by byte: some token starts with it
    first_byte_ranges: tuple[int, int, int, int]  # two, each from a byte through a byte, that hold all of those
    classes: Ints


def build_added_tokens(tokens: Mapping[str, Mapping[str, Any]], *, split_special: bool) -> AddedTokens:
    """Build the tables for some added tokens. `tokens` maps each spelling to its entry in `tokenizer.json`."""
    spellings, entries = [spelling.encode() for spelling in tokens], list(tokens.values())
    opens = np.zeros(256, np.bool_)
    opens[[spelling[0] for spelling in spellings]] = True
    return AddedTokens(
        trie=build_trie({spelling: index for index, spelling in enumerate(spellings)}),
        ids=np.array([entry["id"] for entry in entries], np.int32),
        lstrip=np.array([entry["lstrip"] for entry in entries]),
        rstrip=np.array([entry["rstrip"] for entry in entries]),
        single_word=np.array([entry["single_word"] for entry in entries]),
        stays_text=np.array([entry["special"] and split_special for entry in entries]),
        is_first_byte=opens,
        first_byte_ranges=_cover_with_two_ranges(np.flatnonzero(opens)),
        classes=load_char_classes(),
    )


def _cover_with_two_ranges(ordered: Ints) -> tuple[int, int, int, int]:
    gap = int(np.diff(ordered, append=ordered[-1]).argmax())
    return int(ordered[0]), int(ordered[gap]), int(ordered[min(gap + 1, len(ordered) - 1)]), int(ordered[-1])


def split_at_added_tokens(added: AddedTokens, spans: Spans) -> Spans:
    """Split the spans at each added token, which becomes a TOKEN span."""
    found = allocate_spans(spans, (4 if len(spans.origins) else 2) * len(spans.text) + len(spans.starts))
    return truncate_spans(found, _split_at_added_tokens(added, spans, found))


@kernel
def _split_at_added_tokens(added: AddedTokens, spans: Spans, out: Spans) -> int:
    count = 0
    for span in range(len(spans.starts)):
        start, end = i64(spans.starts[span]), i64(spans.ends[span])
        count = (
            append_span(out, count, start, end) if start < 0 else _split_span(added, spans.text, start, end, out, count)
        )
    return count


@inline
def _split_span(added: AddedTokens, text: Bytes, start: int, end: int, out: Spans, count: int) -> int:
    at = taken = start
    while at < end:
        if not added.is_first_byte[text[at]]:
            at = _find_byte_in_ranges(added.first_byte_ranges, text, at + 1, end)
            continue
        index, stop = find_longest_token(added.trie, text, at, end)
        is_token = index != MISSING and not added.stays_text[index]
        if is_token and not (added.single_word[index] and _touches_word(added.classes, text, at, stop, start, end)):
            before = find_run_start(added.classes, text, at, taken, WHITESPACE) if added.lstrip[index] else at
            if taken < before:
                count = append_span(out, count, taken, before)
            count = append_span(out, count, TOKEN, added.ids[index])
            taken = (
                find_run_end(added.classes, text, max(stop, taken), end, WHITESPACE) if added.rstrip[index] else stop
            )
            if len(out.origins):
                count = append_span(out, count, ORIGIN, out.origins[before])
                count = append_span(out, count, ORIGIN, out.origins[taken - 1])
        at = max(stop, at + 1)
    return append_span(out, count, taken, end) if taken < end else count


@inline
def _find_byte_in_ranges(ranges: tuple[int, int, int, int], text: Bytes, at: int, end: int) -> int:
    while at < end:
        found = byte_range_mask(text, at, ranges[0], ranges[1]) | byte_range_mask(text, at, ranges[2], ranges[3])
        if found:
            return at + lowest_bit(found)
        at += 64
    return end


@inline
def _touches_word(classes: Ints, text: Bytes, at: int, stop: int, start: int, end: int) -> bool:
    if at > start and classes[read_char(text, find_previous_char(text, at))[0]] & WORD:
        return True
    return stop < end and classes[read_char(text, stop)[0]] & WORD != 0
