"""The vocabulary that merging starts from: the special tokens, the characters, and those with their affixes."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from tokenmill.tasks.common.arrays import Ints
from tokenmill.tasks.encode.config import BYTE_ALPHABET
from tokenmill.tasks.vocab.trainer_config import BpeRules

# Where in a word a character stands. Affixes make a different token of it at each.
PLACES, NOT_FIRST, LAST = 4, 1, 2
LEFT_OUT = -1  # the id of a character that is not in the alphabet


class Alphabet(NamedTuple):
    """The first tokens, and the id that each character starts with at each place in a word."""

    tokens: list[str]
    ids: Ints  # by code point or byte * PLACES + place, or LEFT_OUT


def build_alphabet(rules: BpeRules, chars: Ints, counts: Ints, *, as_bytes: bool) -> Alphabet:
    """Choose the alphabet from the characters' counts.

    `chars` are counted over all the words, so sampling loses none. Ties go by the character, where the reference breaks
    them at random.
    """
    spell = BYTE_ALPHABET.__getitem__ if as_bytes else chr
    found = sorted((spell(entry // PLACES), entry % PLACES, entry) for entry in chars.tolist())
    weights = Counter[str]()
    for entry, count in zip(chars.tolist(), counts.tolist(), strict=True):
        weights[spell(entry // PLACES)] += count
    first = set(rules.initial_alphabet)
    ranked = sorted(first.union(weights), key=lambda char: (char not in first, -weights[char], char))
    vocab = dict.fromkeys([*rules.first_tokens, *sorted(ranked[: rules.limit_alphabet])], 0)
    vocab = {token: number for number, token in enumerate(vocab)}

    ids = np.full(int(chars.max(initial=0)) + 1, LEFT_OUT, np.int32)
    prefix, suffix = rules.continuing_subword_prefix or "", rules.end_of_word_suffix or ""
    for char, place, entry in found:
        if char in vocab:
            token = prefix * bool(place & NOT_FIRST) + char + suffix * bool(place & LAST)
            ids[entry] = vocab.setdefault(token, len(vocab))
    return Alphabet(list(vocab), ids)
