"""Unicode tables, made by asking the installed reference about every code point, once a machine.

The reference normalizes with one version of Unicode and classifies with another, and Python brings a third,
so tables from any other source give wrong ids for some characters.
"""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Regex, normalizers, pre_tokenizers

from tokenmill.tasks.common.arrays import Ints
from tokenmill.tasks.encode.cache import cache_folder

CODE_POINTS = 0x110000

# As regular expressions see a character. Exactly one of these is set.
LETTER, NUMBER, SPACE, OTHER = 1, 2, 4, 8
REGEX_CLASS = LETTER | NUMBER | SPACE | OTHER
# As the reference's own Rust code sees it.
WHITESPACE, PUNCTUATION, NUMERIC, WORD = 16, 32, 64, 128

UNSPACED_SCRIPTS = (
    (0x0E00, 0x109F),  # Thai, Lao, Tibetan, Myanmar
    (0x1780, 0x17FF),  # Khmer
    (0x2E80, 0x312F),  # radicals, CJK punctuation, kana, Bopomofo
    (0x3190, 0x9FFF),  # Han
    (0xA000, 0xA4CF),  # Yi
    (0xF900, 0xFAFF),  # Han, compatibility forms
    (0xFF01, 0xFF9F),  # full-width forms, half-width kana
    (0x20000, 0x3FFFF),  # Han, rare
)

NON_MEMBER_PATTERNS = {LETTER: r"\P{L}+", NUMBER: r"\P{N}+", SPACE: r"\S+"}


def iterate_all_chars() -> Iterator[str]:
    """All characters, in runs short enough to cost the reference little memory."""
    for start in range(0, CODE_POINTS, 0x800):
        if not 0xD800 <= start < 0xE000:
            yield np.arange(start, start + 0x800, dtype="<u4").tobytes().decode("utf-32-le")


def load_or_build_table(name: str, make: Callable[[], NDArray[Any]]) -> NDArray[Any]:
    """Load the named table from this machine's cache, or else make it and save it there."""
    path = cache_folder() / f"{hashlib.sha256(name.encode()).hexdigest()[:16]}.npy"
    try:
        table: NDArray[Any] = np.load(path)
    except (OSError, ValueError, EOFError):
        table = make()
        partial = path.with_suffix(f".{os.urandom(4).hex()}.npy")
        np.save(partial, table)
        partial.replace(path)
    return table


@cache
def load_char_classes() -> Ints:
    """The class bits of each code point, such as LETTER and WHITESPACE."""
    return load_or_build_table("classes", _probe_classes)


def _probe_classes() -> Ints:
    classes = np.zeros(CODE_POINTS, np.uint8)
    keepers = {bit: normalizers.Replace(Regex(others), "") for bit, others in NON_MEMBER_PATTERNS.items()}
    bert, digits, runs = pre_tokenizers.BertPreTokenizer(), pre_tokenizers.Digits(), pre_tokenizers.Whitespace()
    for chars in iterate_all_chars():
        for bit, keep_members in keepers.items():
            classes[to_code_points(keep_members.normalize_str(chars))] |= bit
        # Between letters, whitespace vanishes, and what a pre-tokenizer sets apart becomes a word of its own.
        text = f"aa{'aa'.join(chars)}aa"
        words = [word for word, _ in bert.pre_tokenize_str(text)]
        classes[to_code_points(set(chars).difference(*words))] |= WHITESPACE
        classes[to_code_points(word for word in words if len(word) == 1)] |= PUNCTUATION
        classes[to_code_points(word for word, _ in digits.pre_tokenize_str(text) if len(word) == 1)] |= NUMERIC
        classes[to_code_points("".join(word for word, _ in runs.pre_tokenize_str(text) if len(word) > 1))] |= WORD
    classes[classes & REGEX_CLASS == 0] |= OTHER
    return classes


def to_code_points(chars: Iterable[str]) -> Ints:
    """The number of each character."""
    return np.frombuffer("".join(chars).encode("utf-32-le", "surrogatepass"), np.uint32)
