"""Unigram: the segmentation of a word whose scores have the highest sum. Of equal ones, the first found stays."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.tasks.common.arrays import Bytes, Ints, Tokens
from tokenmill.tasks.encode.compiled.kernel import i64, inline, kernel
from tokenmill.tasks.encode.compiled.spans import read_char
from tokenmill.tasks.encode.compiled.trie import (
    MISSING,
    Trie,
    build_trie,
    find_longest_token,
    get_trie_child,
    get_trie_value,
)
from tokenmill.tasks.encode.config import BYTE_TOKENS

UNKNOWN_PENALTY = 10.0  # below the lowest score


class UnigramTables(NamedTuple):
    """A Unigram model, as the tables that its kernel reads."""

    trie: Trie
    scores: NDArray[np.float64]
    unknown_id: int
    unknown_score: float
    fallback_ids: Ints  # by byte, or MISSING


class ViterbiPaths(NamedTuple):
    """By position in a word: the best path that ends there, and its last token."""

    scores: NDArray[np.float64]
    starts: Ints
    ids: Ints


def build_unigram(model: Mapping[str, Any]) -> UnigramTables:
    """Build the tables from the `model` of a `tokenizer.json`."""
    ids = {piece.encode(): index for index, (piece, _) in enumerate(model["vocab"])}
    scores = np.array([score for _, score in model["vocab"]], np.float64)
    fallback = [ids.get(token.encode(), MISSING) if model["byte_fallback"] else MISSING for token in BYTE_TOKENS]
    return UnigramTables(build_trie(ids), scores, model["unk_id"], scores.min() - UNKNOWN_PENALTY, np.array(fallback))


def encode_unigram(model: UnigramTables, text: Bytes, offsets: Ints, out: Tokens) -> None:
    """Write the ids of each word in `text` to `out`."""
    size = int(np.diff(offsets).max(initial=0)) + 1
    _encode_unigram_words(
        model, text, offsets, ViterbiPaths(np.empty(size), np.empty(size, np.int32), np.empty(size, np.int32)), out
    )


@kernel
def _encode_unigram_words(model: UnigramTables, text: Bytes, offsets: Ints, paths: ViterbiPaths, out: Tokens) -> None:
    for word in range(len(offsets) - 1):
        spelling, ids = text[offsets[word] : offsets[word + 1]], out.ids[out.offsets[word] :]
        _find_best_paths(model, spelling, paths)
        count = _backtrack_best_path(model, spelling, paths, ids)
        for at in range(count // 2):
            ids[at], ids[count - 1 - at] = ids[count - 1 - at], ids[at]
        out.offsets[word + 1] = out.offsets[word] + count


@inline
def _find_best_paths(model: UnigramTables, word: Bytes, paths: ViterbiPaths) -> None:
    for at in range(len(word) + 1):
        paths.scores[at] = -np.inf if at else 0.0
    start = 0
    while start < len(word):
        node, after, is_known = 0, read_char(word, start)[1], False
        for at in range(start, len(word)):
            node = get_trie_child(model.trie, node, word[at])
            if node == MISSING:
                break
            token = get_trie_value(model.trie, node)
            if token != MISSING:
                _update_best_path(paths, start, at + 1, token, model.scores[token])
                is_known |= at + 1 == after
        if not is_known:
            _update_best_path(paths, start, after, model.unknown_id, model.unknown_score)
        start = after


@inline
def _update_best_path(paths: ViterbiPaths, start: int, end: int, token: int, score: float) -> None:
    if score + paths.scores[start] > paths.scores[end]:
        paths.scores[end], paths.starts[end], paths.ids[end] = score + paths.scores[start], start, token


@inline
def _backtrack_best_path(model: UnigramTables, word: Bytes, paths: ViterbiPaths, ids: Ints) -> int:
    """Write the best path's ids, last first, and return how many there are."""
    count, end = 0, len(word)
    while end:
        start, token = i64(paths.starts[end]), i64(paths.ids[end])
        if token == model.unknown_id:
            while start and paths.ids[start] == model.unknown_id:
                start = i64(paths.starts[start])
            count = _encode_unknown_run(model, word, start, end, ids, count)
        else:
            ids[count], count = token, count + 1
        end = start
    return count


@inline
def _encode_unknown_run(model: UnigramTables, word: Bytes, start: int, end: int, ids: Ints, count: int) -> int:
    """A run of unknown tokens is looked up as one. Failing that it is its bytes, or else one unknown token."""
    token, stop = find_longest_token(model.trie, word, start, end)
    if stop < end:
        token, at = model.unknown_id, end
        while at > start and model.fallback_ids[word[at - 1]] != MISSING:
            ids[count + end - at], at = model.fallback_ids[word[at - 1]], at - 1
        if at == start:
            return count + end - start
    ids[count] = token
    return count + 1
