"""Normalize by table, one character at a time.

Where a result may depend on neighbours, as with a letter and its marks, that short cluster goes to the reference
normalizer, once: the answers are remembered.
"""

import unicodedata
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import orjson
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from tokenmill.tasks.common.arrays import Bytes, Ints, lengths_to_offsets
from tokenmill.tasks.common.units import MiB
from tokenmill.tasks.encode.compiled.kernel import copy_vector, i64, inline, kernel
from tokenmill.tasks.encode.compiled.spans import (
    NO_ORIGINS,
    Spans,
    allocate_spans,
    append_span,
    copy_origin,
    pad_for_vector_loads,
    read_char,
    truncate_spans,
)
from tokenmill.tasks.encode.compiled.words import WordTable, empty_word_table, has_room, intern_word
from tokenmill.tasks.encode.config import TokenizerJson
from tokenmill.tasks.encode.protocol import UNSURE
from tokenmill.tasks.encode.reference import build_normalizer
from tokenmill.tasks.encode.unicode import CODE_POINTS, iterate_all_chars, load_or_build_table

# An entry is 0 for a character that stays, else: start in the pool << 10 | length << 3 | flags.
REPLACED, JOINS_PREVIOUS, JOINS_NEXT = 1, 2, 4
LONGEST_BYTES = 127
NORMAL_FORMS = ("NFC", "NFD", "NFKC", "NFKD", "BertNormalizer")

# Letters that extend a grapheme as marks do, then regional indicators and the modifiers of emoji.
EXTENDERS = {*"\u0e33\u0eb3\uff9e\uff9f", *map(chr, [*range(0x1F1E6, 0x1F200), *range(0x1F3FB, 0x1F400)])}
# Letters that are written before the grapheme that they belong to.
PREPENDED = {"\u0d4e", *map(chr, [0x111C2, 0x111C3, 0x113D1, 0x1193F, 0x11941, 0x11A3A, 0x11D46, 0x11F02])}
PREPENDED |= set(map(chr, range(0x11A84, 0x11A8A)))

# A text of this many bytes could be all new clusters. The slots take 4 MiB, and what is not used costs nothing.
CLUSTERS, CLUSTER_BYTES = 170_000, 2 * MiB


class NormalizationTable(NamedTuple):
    """A table of what a normalizer makes of each code point."""

    entries: Ints  # by code point
    pool: Bytes
    most_growth: int  # the most bytes that one byte becomes
    plain_bytes: Ints  # by byte: the one that it becomes, if it is ASCII and no neighbour matters. Else -1.


def build_normalization_table(steps: Sequence[TokenizerJson]) -> NormalizationTable:
    """Build the table for these normalizer steps by asking the reference, or load it from this machine's cache."""
    table = load_or_build_table(orjson.dumps(steps).decode(), lambda: _probe_normalizer(steps))
    entries, pool = table[: CODE_POINTS * 4].view(np.uint32), pad_for_vector_loads(table[CODE_POINTS * 4 :])
    by_width = (entries[:0x80], entries[0x80:0x800], entries[0x800:0x10000], entries[0x10000:])
    growth = max(-(-int((part >> 3 & LONGEST_BYTES).max()) // width) for width, part in enumerate(by_width, 1))
    firsts, plain_bytes = entries[:0x80], np.full(256, -1, np.int16)
    is_one_byte = firsts & 0x3FF == 1 << 3 | REPLACED
    plain_bytes[:0x80] = np.select([firsts == 0, is_one_byte], [np.arange(0x80), pool[firsts >> 10]], -1)
    return NormalizationTable(entries, pool, max(growth, 1), plain_bytes)


def _probe_normalizer(steps: Sequence[TokenizerJson]) -> Bytes:
    entries, pool = np.zeros(CODE_POINTS, np.uint32), bytearray()
    calls = [(step["type"], build_normalizer([step]).normalize_str) for step in steps]
    for chars in iterate_all_chars():
        if set(map(unicodedata.category, chars)) == {"Cn"} and all(call(chars) == chars for _, call in calls):
            entries[ord(chars[0]) : ord(chars[-1]) + 1] = JOINS_PREVIOUS | JOINS_NEXT  # most of Unicode is unassigned
            continue
        for char in chars:
            form, flags = char, 0
            for kind, call in calls:
                before, form = form, call(form)
                flags |= _compute_neighbour_flags(kind, before, form)
            result = form.encode()
            if flags or len(result) > LONGEST_BYTES:
                entries[ord(char)] = flags or JOINS_PREVIOUS
            elif form != char:
                entries[ord(char)] = len(pool) << 10 | len(result) << 3 | REPLACED
                pool += result
    return np.concatenate([entries.view(np.uint8), np.frombuffer(pool, np.uint8)])


def _compute_neighbour_flags(kind: str, before: str, after: str) -> int:
    """Flag a character that a step may join with a neighbour. One that has been deleted lets its neighbours meet.

    The rules may say yes too often, which costs only time. Python's Unicode is newer than the one that the reference
    composes with, and a character that it does not know is taken for a part of a grapheme.
    """
    if kind in NORMAL_FORMS:
        return JOINS_PREVIOUS * (not after or may_reorder_or_compose(before[0]))
    if kind != "Precompiled":
        return 0
    if not before:
        return JOINS_PREVIOUS
    return JOINS_PREVIOUS * may_extend_grapheme(before[0]) | JOINS_NEXT * any(map(may_join_next_char, before))


@cache
def _find_composing_chars() -> set[str]:
    """The characters that compose with one before them."""
    pairs = (unicodedata.decomposition(chr(point)).split() for point in range(0x20000))
    seconds = {chr(int(pair[1], 16)) for pair in pairs if len(pair) == 2 and not pair[0].startswith("<")}
    return seconds | set(map(chr, range(0x1161, 0x11C3)))  # Hangul composes by rule


def may_reorder_or_compose(char: str) -> bool:
    """Whether Unicode normalization may reorder this character, or compose it with the one before."""
    first = unicodedata.normalize("NFKD", char)[0]
    return bool(unicodedata.combining(first)) or first in _find_composing_chars()


def _is_jamo(char: str) -> bool:
    return "\u1100" <= char <= "\u11ff" or "\ua960" <= char <= "\ua97f" or "\ud7b0" <= char <= "\ud7ff"


def may_extend_grapheme(char: str) -> bool:
    """Whether this character may belong to the grapheme of the one before."""
    return unicodedata.category(char) in ("Mn", "Mc", "Me", "Cf", "Cn") or char in EXTENDERS or _is_jamo(char)


def may_join_next_char(char: str) -> bool:
    """Whether the next character may belong to this one's grapheme."""
    is_virama = unicodedata.combining(char) == 9
    return (
        char == "\r" or char in PREPENDED or is_virama or unicodedata.category(char) in ("Cf", "Cn") or _is_jamo(char)
    )


class ClusterCache(NamedTuple):
    """The clusters met so far, with the reference's answers.

    Cluster n becomes `results[offsets[n] : offsets[n + 1]]`, if n is under `answered`.
    """

    table: WordTable
    results: Bytes
    offsets: Ints
    answered: int
    sources: Ints  # if origins are traced: for each byte of the results, the byte of its cluster, or UNSURE


class Normalizer:
    """The stage that normalizes spans, for steps that map each character or short cluster by itself."""

    def __init__(self, steps: Sequence[TokenizerJson], *, is_traced: bool = False) -> None:
        self._chars, self._reference = build_normalization_table(steps), build_normalizer(steps)
        self._find_origins = _build_origin_finder(steps) if is_traced else None
        # After this step has deleted a character, the reference's offsets can be shifted for the rest of the span.
        self._may_shift = is_traced and any(step["type"] == "Precompiled" for step in steps)
        self._reset_clusters(0)
        self._is_consistent = True  # not while clusters lack their answers, which is how Ctrl-C could leave them

    def __call__(self, spans: Spans) -> Spans:
        """The normalized spans. Clusters that are new are sent to the reference, and the pass is repeated."""
        if not self._is_consistent:
            self._reset_clusters(0)
        while True:
            out, self._is_consistent = allocate_spans(spans, len(spans.starts), len(spans.text) * self._growth), False
            count, size, known = _normalize_spans(self._chars, self._clusters, self._may_shift, spans, out)
            if known < 0:
                self._reset_clusters(len(spans.text))
            elif known > self._clusters.answered:
                self._normalize_new_clusters(known)
            else:
                self._is_consistent = True
                return truncate_spans(out, count, size)

    def _reset_clusters(self, size: int) -> None:
        """Empty the cache of clusters, and make room for all those of a text of this size."""
        table = empty_word_table(max(CLUSTERS, size), max(CLUSTER_BYTES, size))
        self._clusters = ClusterCache(
            table, np.empty(0, np.uint8), np.zeros(len(table.offsets), np.int64), 0, NO_ORIGINS
        )
        self._growth = self._chars.most_growth

    def _normalize_new_clusters(self, known: int) -> None:
        table, results, offsets, answered, sources = self._clusters
        asked = [table.text[start:end].tobytes() for start, end in pairwise(table.offsets[answered : known + 1])]
        answers = [self._reference.normalize_str(cluster.decode()).encode() for cluster in asked]
        offsets[answered : known + 1] = len(results) + lengths_to_offsets([len(answer) for answer in answers])
        results = np.concatenate([results, np.frombuffer(b"".join(answers), np.uint8)])
        if self._find_origins:
            found = map(self._find_origins, map(bytes.decode, asked), map(bytes.decode, answers))
            sources = np.concatenate([sources, *found], dtype=np.int32)
        self._clusters = ClusterCache(table, results, offsets, known, sources)
        self._growth = max(self._growth, *(-(-len(new) // len(old)) for old, new in zip(asked, answers, strict=True)))


def _build_origin_finder(steps: Sequence[TokenizerJson]) -> Callable[[str, str], Ints]:
    """Build a function that maps each byte of a short text's normal form to the byte that it came from.

    It takes the text and its normal form. All results are UNSURE if the text would shift the offsets of what follows
    it.
    """
    tokenizer = Tokenizer(models.WordLevel({"": 0}, unk_token=""))
    tokenizer.normalizer = build_normalizer(steps)
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")

    def find_origins(text: str, normal: str) -> Ints:
        *chars, following = [start for start, _ in tokenizer.encode(f"{text}0").offsets] or [UNSURE]
        widths = [len(char.encode()) for char in normal]
        if len(chars) != len(normal) or following != len(text):
            return np.full(sum(widths), UNSURE)
        return np.repeat(lengths_to_offsets([len(char.encode()) for char in text])[chars], widths)

    return find_origins


@kernel
def _normalize_spans(
    chars: NormalizationTable, clusters: ClusterCache, may_shift: bool, spans: Spans, out: Spans
) -> tuple[int, int, int]:
    """Return how many spans and bytes were written, and how many clusters are known, or -1 if they overflow.

    The output is valid only if no new cluster was met.
    """
    count, size, known, text = 0, 0, clusters.answered, spans.text
    for span in range(len(spans.starts)):
        at, end = i64(spans.starts[span]), i64(spans.ends[span])
        if at < 0:
            count = append_span(out, count, at, end)
            continue
        start, last, last_size = size, at, size  # the character before this one, in the input and in the output
        is_sure = True
        while at < end:
            if chars.plain_bytes[text[at]] >= 0 and not len(out.origins):
                while at < end and chars.plain_bytes[text[at]] >= 0:
                    out.text[size], at, size = chars.plain_bytes[text[at]], at + 1, size + 1
                last, last_size = at - 1, size - 1
                continue
            char, after = read_char(text, at)
            entry, before = i64(chars.entries[char]), size
            if not entry & JOINS_PREVIOUS:
                last, last_size = at, size
            if entry & (JOINS_PREVIOUS | JOINS_NEXT):
                after = _find_cluster_end(chars, text, after, end, entry & JOINS_NEXT)
                if not has_room(clusters.table, known, 1, after - last):
                    return 0, 0, -1
                number = intern_word(clusters.table, known, text, last, after - last)
                known += number == known
                if number < clusters.answered:
                    size = _append_bytes(
                        clusters.results, clusters.offsets[number], clusters.offsets[number + 1], out, last_size
                    )
                    is_sure &= not len(out.origins) or _copy_cluster_origins(
                        clusters, number, spans, last, out, last_size
                    )
                    is_sure &= not (may_shift and size == last_size)
            elif entry:
                size = _append_bytes(chars.pool, entry >> 10, (entry >> 10) + (entry >> 3 & LONGEST_BYTES), out, size)
                copy_origin(spans, at, out, before, size)
                is_sure &= not (may_shift and size == before)
            else:
                copy_vector(text, at, out.text, size)
                size += after - at
                copy_origin(spans, at, out, before, size)
            at = after
        for place in range(size if is_sure else start, size):
            out.origins[place] = UNSURE
        if start < size:
            count = append_span(out, count, start, size)
    return count, size, known


@inline
def _copy_cluster_origins(clusters: ClusterCache, number: int, spans: Spans, at: int, out: Spans, size: int) -> bool:
    """Write the origins of a cluster's result, and say whether they are sure."""
    for place in range(clusters.offsets[number], clusters.offsets[number + 1]):
        if clusters.sources[place] == UNSURE:
            return False
        out.origins[size] = spans.origins[at + clusters.sources[place]]
        size += 1
    return True


@inline
def _find_cluster_end(chars: NormalizationTable, text: Bytes, at: int, end: int, draws_next: int) -> int:
    while at < end:
        char, after = read_char(text, at)
        if chars.entries[char] & JOINS_PREVIOUS:
            draws_next |= chars.entries[char] & JOINS_NEXT
        elif draws_next:
            draws_next = chars.entries[char] & JOINS_NEXT
        else:
            break
        at = after
    return at


@inline
def _append_bytes(source: Bytes, start: int, end: int, out: Spans, size: int) -> int:
    for at in range(start, end):
        out.text[size] = source[at]
        size += 1
    return size
