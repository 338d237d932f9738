"""Normalize by table, one character at a time.

That is exact but for combining marks that survive a decomposition, which are put in order among their
neighbours. A span that holds one goes to the reference normalizer.
"""

import unicodedata
from typing import Any, NamedTuple

import numpy as np

from tokenmill.tasks.arrays import Bytes, Flags, Ints
from tokenmill.tasks.encode.compiled.kernel import i64, kernel, read_char
from tokenmill.tasks.encode.compiled.spans import SLACK, TOKEN, Spans, blank
from tokenmill.tasks.encode.compiled.unicode import CODE_POINTS, cached_table, every_char

# An entry is 0 for a character that stays, else: start in the pool << 8 | length << 2 | flags.
REPLACED, NEEDS_NEIGHBOURS = 1, 2


class CharMap(NamedTuple):
    entries: Ints  # by code point
    pool: Bytes
    growth: int  # the most bytes that one byte becomes


def build_char_map(normalizer: Any) -> CharMap:
    table = cached_table(normalizer.__getstate__().decode(), lambda: _probe(normalizer))
    entries, pool = table[: CODE_POINTS * 4].view(np.uint32), table[CODE_POINTS * 4 :]
    lengths = (entries[:0x80], entries[0x80:0x800], entries[0x800:0x10000], entries[0x10000:])
    growth = max(-(-int((part >> 2 & 63).max()) // width) for width, part in enumerate(lengths, 1))
    return CharMap(entries, pool, max(growth, 1))


def _probe(normalizer: Any) -> Bytes:
    entries, pool = np.zeros(CODE_POINTS, np.uint32), bytearray()
    stem, dot = "\U0001d16d", "\U0001d165"  # marks out of order, of a kind that BERT does not strip
    reorders = normalizer.normalize_str(stem + dot) == dot + stem
    for chars in every_char():
        for char in chars:
            result = normalizer.normalize_str(char)
            # Python's Unicode is newer than the one that the reference normalizes with, so it misses no mark.
            if reorders and any(map(unicodedata.combining, result)):
                entries[ord(char)] = NEEDS_NEIGHBOURS
            elif result != char:
                entries[ord(char)] = len(pool) << 8 | len(result.encode()) << 2 | REPLACED
                pool += result.encode()
    return np.concatenate([entries.view(np.uint8), np.frombuffer(pool, np.uint8)])


def normalize(chars: CharMap, reference: Any, spans: Spans) -> Spans:
    out = blank(spans, len(spans.starts))
    out = out._replace(text=np.empty(len(spans.text) * chars.growth, np.uint8), firsts=spans.firsts)
    left_over = np.zeros(len(spans.starts), np.bool_)
    size = _normalize(chars, spans, out, left_over)
    if not left_over.any():
        return out._replace(text=out.text[: size + SLACK])
    parts = [out.text[:size]]
    for span in np.flatnonzero(left_over):
        result = reference.normalize_str(spans.text[spans.starts[span] : spans.ends[span]].tobytes().decode()).encode()
        parts.append(np.frombuffer(result, np.uint8))
        out.starts[span], out.ends[span] = size, size + len(result)
        size += len(result)
    return out._replace(text=np.concatenate([*parts, np.zeros(SLACK, np.uint8)]))


@kernel
def _normalize(chars: CharMap, spans: Spans, out: Spans, left_over: Flags) -> int:
    size = 0
    for span in range(len(spans.starts)):
        at, end = i64(spans.starts[span]), i64(spans.ends[span])
        if at == TOKEN:
            out.starts[span], out.ends[span] = TOKEN, end
            continue
        out.starts[span] = size
        while at < end:
            char, after = read_char(spans.text, at)
            entry = i64(chars.entries[char])
            if entry & NEEDS_NEIGHBOURS:
                left_over[span] = True
                break
            if entry:
                for source in range(entry >> 8, (entry >> 8) + (entry >> 2 & 63)):
                    out.text[size] = chars.pool[source]
                    size += 1
            else:
                for source in range(at, after):
                    out.text[size] = spans.text[source]
                    size += 1
            at = after
        out.ends[span] = size
    return size
