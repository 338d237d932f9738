"""Unicode tables, made by asking the installed reference about every code point, once a machine.

The reference normalizes with one version of Unicode and classifies with another, and Python brings a third,
so tables from any other source give wrong ids for some characters.
"""

import hashlib
import os
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Regex, normalizers, pre_tokenizers

from tokenmill.tasks.arrays import Bytes
from tokenmill.tasks.encode.cache import cache_folder

CODE_POINTS = 0x110000

# As regular expressions see a character. Exactly one of these is set.
LETTER, NUMBER, SPACE, OTHER = 1, 2, 4, 8
REGEX_CLASS = LETTER | NUMBER | SPACE | OTHER
# As the reference's own Rust code sees it.
WHITESPACE, PUNCTUATION = 16, 32


def every_char() -> Iterator[str]:
    """All characters, in runs short enough to cost the reference little memory."""
    for start in range(0, CODE_POINTS, 0x800):
        if not 0xD800 <= start < 0xE000:
            yield "".join(map(chr, range(start, start + 0x800)))


def cached_table(name: str, make: Callable[[], NDArray[Any]]) -> NDArray[Any]:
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
def char_classes() -> Bytes:
    return cached_table("classes", _probe_classes)


def _probe_classes() -> Bytes:
    classes = np.full(CODE_POINTS, OTHER, np.uint8)
    for bit, others in ((LETTER, r"\P{L}+"), (NUMBER, r"\P{N}+"), (SPACE, r"\S+")):
        keep_members = normalizers.Replace(Regex(others), "")
        for chars in every_char():
            classes[[ord(char) for char in keep_members.normalize_str(chars)]] = bit
    bert = pre_tokenizers.BertPreTokenizer()
    for chars in every_char():
        # Between letters, whitespace vanishes and punctuation becomes a word of its own.
        words = [word for word, _ in bert.pre_tokenize_str(f"aa{'aa'.join(chars)}aa")]
        classes[[ord(char) for char in set(chars).difference(*words)]] |= WHITESPACE
        classes[[ord(word) for word in words if len(word) == 1]] |= PUNCTUATION
    return classes
