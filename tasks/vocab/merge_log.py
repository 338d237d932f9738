"""The merges that have been made, as an array with a row for each."""

from collections.abc import Iterable

import numpy as np

from tokenmill.tasks.common.arrays import Ints
from tokenmill.tasks.dataset.parts import Part, open_part
from tokenmill.tasks.io.folder import Folder

# The pair's two ids as one key, the id of the token that they make, and what the reference leaves of their count.
PAIR, TOKEN, REST = range(3)
MERGE_BYTES = 3 * 8
NO_MERGES: Ints = np.empty((0, 3), np.int64)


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
