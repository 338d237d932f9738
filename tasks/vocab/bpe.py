"""A BPE in the making: the vocabulary that merging starts from, and the merges that have been made.

That vocabulary has the special tokens, the characters, and those with their affixes. The merges are an array with a row
for each.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tokenmill.tasks.common.arrays import Ints
from tokenmill.tasks.dataset.parts import Part, open_part
from tokenmill.tasks.encode.config import BYTE_ALPHABET
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.vocab.trainer_config import BpeRules

# The pair's two ids as one key, the id of the token that they make, and what the reference leaves of their count.
PAIR, TOKEN, REST = range(3)
MERGE_BYTES = 3 * 8
NO_MERGES: Ints = np.empty((0, 3), np.int64)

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


def read_merges(folder: Folder, parts: Iterable[Part]) -> Ints:
    """Read the merges of some rounds, one round after the other."""
    made = [NO_MERGES]
    for part in parts:
        with open_part(folder, part) as handle:
            made.append(np.frombuffer(handle.read(), np.int64).reshape(-1, 3))
    return np.concatenate(made)


def deduplicate_merges(made: Ints) -> Ints:
    """Keep one merge for each pair. As in the reference, a pair that is merged twice keeps its last rank."""
    _, from_end = np.unique(made[::-1, PAIR], return_index=True)
    return made[np.sort(len(made) - 1 - from_end)]


def merged_id_pairs(made: Ints) -> list[tuple[int, int]]:
    """The two ids of each merge."""
    return [divmod(key, 2**32) for key in made[:, PAIR].tolist()]


def vocab_after_merges(first: list[str], made: Ints, prefix: str | None) -> list[str]:
    """The vocabulary that some merges make of the first tokens."""
    tokens = list(first)
    for (left, right), token in zip(merged_id_pairs(made), made[:, TOKEN].tolist(), strict=True):
        if token == len(tokens):
            tokens.append(tokens[left] + tokens[right].removeprefix(prefix or ""))
    return tokens


def token_lengths(made: Ints, vocab_size: int) -> Ints:
    """How many characters of a word each token stands for."""
    lengths = [1] * vocab_size
    for (left, right), token in zip(merged_id_pairs(made), made[:, TOKEN].tolist(), strict=True):
        lengths[token] = lengths[left] + lengths[right]
    return np.array(lengths, np.int32)
