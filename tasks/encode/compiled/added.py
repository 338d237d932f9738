"""Take added tokens such as `<|endoftext|>` out of the text: the leftmost first, and there the longest."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tokenmill.tasks.arrays import Bytes, Flags, Ints
from tokenmill.tasks.encode.compiled.kernel import char_before, i64, inline, kernel, read_char
from tokenmill.tasks.encode.compiled.pairs import MISSING
from tokenmill.tasks.encode.compiled.spans import TOKEN, Spans, blank, push, trimmed
from tokenmill.tasks.encode.compiled.trie import Trie, build_trie, longest_match
from tokenmill.tasks.encode.compiled.unicode import WHITESPACE, char_classes


class AddedTokens(NamedTuple):
    trie: Trie  # spelling -> index in the arrays below
    ids: Ints
    lstrip: Flags
    rstrip: Flags
    plain: Flags  # matched, so that it hides the tokens inside it, and then left as text
    opens: Flags  # by byte: some token starts with it
    classes: Bytes


def build_added(tokens: Mapping[str, Mapping[str, Any]], *, split_special: bool) -> AddedTokens:
    """`tokens` maps each spelling to its entry in `tokenizer.json`."""
    spellings, entries = [spelling.encode() for spelling in tokens], list(tokens.values())
    opens = np.zeros(256, np.bool_)
    opens[[spelling[0] for spelling in spellings]] = True
    return AddedTokens(
        trie=build_trie({spelling: index for index, spelling in enumerate(spellings)}),
        ids=np.array([entry["id"] for entry in entries], np.int32),
        lstrip=np.array([entry["lstrip"] for entry in entries]),
        rstrip=np.array([entry["rstrip"] for entry in entries]),
        plain=np.array([entry["special"] and split_special for entry in entries]),
        opens=opens,
        classes=char_classes(),
    )


def find_added(added: AddedTokens, spans: Spans) -> Spans:
    found = blank(spans, len(spans.text) + len(spans.starts))
    _find_added(added, spans, found)
    return trimmed(found)


@kernel
def _find_added(added: AddedTokens, spans: Spans, out: Spans) -> None:
    count = out.firsts[0] = 0
    for text in range(len(spans.firsts) - 1):
        for span in range(spans.firsts[text], spans.firsts[text + 1]):
            start, end = i64(spans.starts[span]), i64(spans.ends[span])
            if start == TOKEN:
                count = push(out, count, TOKEN, end)
            else:
                count = _scan(added, spans.text, start, end, out, count)
        out.firsts[text + 1] = count


@inline
def _scan(added: AddedTokens, text: Bytes, start: int, end: int, out: Spans, count: int) -> int:
    at = start
    while at < end:
        index, stop = longest_match(added.trie, text, at, end) if added.opens[text[at]] else (MISSING, at)
        if index != MISSING and not added.plain[index]:
            before = _skip_back(added.classes, text, at, start) if added.lstrip[index] else at
            if start < before:
                count = push(out, count, start, before)
            count = push(out, count, TOKEN, added.ids[index])
            start = _skip_on(added.classes, text, stop, end) if added.rstrip[index] else stop
        at = max(stop, at + 1)
    return push(out, count, start, end) if start < end else count


@inline
def _skip_back(classes: Bytes, text: Bytes, at: int, start: int) -> int:
    while at > start and classes[read_char(text, char_before(text, at))[0]] & WHITESPACE:
        at = char_before(text, at)
    return at


@inline
def _skip_on(classes: Bytes, text: Bytes, at: int, end: int) -> int:
    while at < end and classes[read_char(text, at)[0]] & WHITESPACE:
        at = read_char(text, at)[1]
    return at
