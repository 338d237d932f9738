"""The quality filters of Gopher, C4 and FineWeb. Each yields its measures of a document, until one breaks its rule.

The rules and their thresholds are in `tasks/config/cleaning.py`, and the decisions are to be those of datatrove.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import repeat
from typing import NamedTuple

import numpy as np

from tokenmill.tasks.cleaning import words
from tokenmill.tasks.common.arrays import Hashes
from tokenmill.tasks.common.memory import TaskMemory
from tokenmill.tasks.config.cleaning import FILTERS, RULES
from tokenmill.tasks.encode.cache import compile_lock
from tokenmill.tasks.encode.unicode import to_code_points

# Bytes of memory for each character, for each line as a Python string, and for each word with its hash table.
CHAR_COST, LINE_COST, WORD_COST = 14, 130, 84

PARAGRAPH_BREAK, LINE_BREAK = re.compile(r"\n\n+"), re.compile(r"\n\n*")  # a literal start is found faster
BULLETS, ELLIPSES = ("-", "•"), ("...", "…")
CITATION = re.compile(r"\[(?:\d*|edit|citation needed)]")
POLICIES = ("terms of use", "privacy policy", "cookie policy", "uses cookies", "use of cookies", "use cookies")
SHORT_LINE_CHARS = 30

Measures = Iterator[tuple[str, float]]  # a rule's name, and the value that it bounds


class WordCounts(NamedTuple):
    """What the rules ask of a text's words. A plain word has a character that is no punctuation."""

    plain_words: int
    plain_chars: int
    lettered_words: int
    stop_words: int  # a bit for each that occurs
    sentences: int


class Words:
    """A text's words, in which punctuation is a word too."""

    def __init__(self, text: str, memory: TaskMemory) -> None:
        tables = to_code_points([text]), words.load_char_classes(), words.build_lexicon()
        cuts = np.zeros(len(text) + 1, np.bool_)
        self.count = words.cut_words(*tables, cuts)
        memory.require(len(text) * CHAR_COST + self.count * WORD_COST, "filtering a long record", len(text))
        self._hashes, self._lengths = np.empty(self.count, np.uint64), np.empty(self.count, np.int32)
        self.counts = WordCounts(*words.measure_words(*tables, cuts, self._hashes, self._lengths))
        self._starts = np.arange(self.count)  # only where a shorter n-gram is repeated can a longer one be

    def count_top_ngram_chars(self, size: int) -> int:
        """The characters in all copies of the most frequent n-gram. No later call may ask for shorter n-grams."""
        chars, repeated = words.count_top_ngram_chars(
            self._hashes, self._lengths, size, self._starts, self._new_table()
        )
        self._starts = self._starts[:repeated]
        return chars

    def count_duplicate_ngram_chars(self, size: int) -> int:
        """The characters in the n-grams that have come before."""
        return words.count_duplicate_ngram_chars(self._hashes, self._lengths, size, self._starts, self._new_table())

    def _new_table(self) -> Hashes:
        return np.zeros((1 << (len(self._starts) * 3 // 2).bit_length(), 2), np.uint64)


@dataclass
class Document:
    """A text on its way through the filters. C4 removes some of its lines."""

    text: str
    is_english: bool
    thresholds: Mapping[str, float | None]  # None for a rule that is turned off
    memory: TaskMemory

    @cached_property
    def words(self) -> Words:
        """The words of the text as it is now."""
        return Words(self.text, self.memory)

    def breaks(self, name: str, value: float) -> bool:
        """Whether a rule applies to this document, and the value lies beyond its threshold."""
        rule, threshold = RULES[name], self.thresholds[name]
        if threshold is None or (rule.needs_english and not self.is_english):
            return False
        return value < threshold if rule.is_minimum else value > threshold

    def set_text(self, text: str) -> None:
        """Replace the text."""
        if text != self.text:
            self.text = text
            vars(self).pop("words", None)


def find_broken_rule(document: Document, filters: Sequence[str]) -> str | None:
    """Run some filters on a document, and return the name of the first rule that it breaks."""
    size = len(document.text)
    document.memory.require(size * CHAR_COST + document.text.count("\n") * LINE_COST, "filtering a long record", size)
    measures = (measure for name in FILTERS if name in filters for measure in MEASURERS[name](document))
    return next((name for name, value in measures if document.breaks(name, value)), None)


@cache
def compile_kernels() -> None:
    """Compile the filters into this machine's cache, unless they are there."""
    with compile_lock(FILTERS):
        sample = Words("A few words.", TaskMemory())
        sample.count_top_ngram_chars(2)
        sample.count_duplicate_ngram_chars(2)


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0


def _count_repeats(parts: Sequence[str]) -> tuple[int, int]:
    """How many of the parts have come before, and their characters."""
    distinct = set(parts)
    return len(parts) - len(distinct), sum(map(len, parts)) - sum(map(len, distinct))


def _measure_gopher(document: Document) -> Measures:
    yield from _measure_repetition(document)
    if document.is_english:
        yield from _measure_word_shapes(document.text, document.words)
    lines = list(map(str.strip, document.text.splitlines()))
    yield "gopher.bullet_lines", _ratio(sum(map(str.startswith, lines, repeat(BULLETS))), len(lines))
    yield "gopher.ellipsis_lines", _ratio(sum(map(str.endswith, lines, repeat(ELLIPSES))), len(lines))
    if document.is_english:
        yield "gopher.too_few_letters", _ratio(document.words.counts.lettered_words, document.words.count)
        yield "gopher.too_few_stop_words", document.words.counts.stop_words.bit_count()


def _measure_repetition(document: Document) -> Measures:
    text = document.text
    for unit, border, whole in (("paragraph", PARAGRAPH_BREAK, text.strip()), ("line", LINE_BREAK, text)):
        repeats, chars = _count_repeats(parts := border.split(whole))
        yield f"gopher.duplicate_{unit}s", repeats / len(parts)
        yield f"gopher.duplicate_{unit}_chars", _ratio(chars, len(text))
    if not document.is_english:
        return
    for size in range(2, 5):
        chars = document.words.count_top_ngram_chars(size)
        yield f"gopher.top_{size}gram", _ratio(chars, len(text))
    for size in range(5, 11):
        chars = document.words.count_duplicate_ngram_chars(size)
        yield f"gopher.duplicate_{size}grams", _ratio(chars, len(text))


def _measure_word_shapes(text: str, found: Words) -> Measures:
    count, mean_length = found.counts.plain_words, _ratio(found.counts.plain_chars, found.counts.plain_words)
    yield "gopher.too_few_words", count
    yield "gopher.too_many_words", count
    yield "gopher.short_words", mean_length
    yield "gopher.long_words", mean_length
    yield "gopher.hashes", _ratio(text.count("#"), found.count)
    yield "gopher.ellipses", _ratio(sum(map(text.count, ELLIPSES)), found.count)


def _measure_c4(document: Document) -> Measures:
    """Remove the short lines and the boilerplate, and measure the others."""
    kept, placeholders, brackets = [], 0, 0
    for line in map(str.strip, document.text.splitlines()):
        chunks = line.split()
        if not chunks or document.breaks("c4.line_words", len(chunks)):
            continue
        if document.breaks("c4.word_length", len(line)) and document.breaks("c4.word_length", max(map(len, chunks))):
            continue
        line = CITATION.sub("", line)
        if "lorem ipsum" in (lower := line.lower()):
            yield "c4.lorem_ipsum", (placeholders := placeholders + 1)
        if "javascript" in lower:
            continue
        if "{" in line:
            yield "c4.curly_bracket", (brackets := brackets + 1)
        if not any(map(lower.__contains__, POLICIES)):
            kept.append(line)
    sentences = 0
    for line in kept:
        if not document.breaks("c4.too_few_sentences", sentences):  # most documents have enough within a few lines
            break
        sentences += Words(line, document.memory).counts.sentences
    yield "c4.too_few_sentences", sentences
    document.set_text("\n".join(kept).strip())


def _measure_fineweb(document: Document) -> Measures:
    text, terminals = document.text, words.TERMINALS
    lines, breaks = list(filter(str.strip, text.split("\n"))), text.count("\n")
    yield "fineweb.unpunctuated_lines", _ratio(sum(line[-1] in terminals for line in lines), len(lines))
    yield "fineweb.short_lines", _ratio(sum(len(line) <= SHORT_LINE_CHARS for line in lines), len(lines))
    yield "fineweb.duplicate_line_chars", _ratio(_count_repeats(lines)[1], len(text) - breaks)
    if document.is_english:
        yield "fineweb.line_breaks", _ratio(breaks, document.words.count)


MEASURERS = {"gopher": _measure_gopher, "c4": _measure_c4, "fineweb": _measure_fineweb}
